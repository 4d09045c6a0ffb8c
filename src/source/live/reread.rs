//! Answers one request: finds its keys, and gives each the row that the source has now, or a delete.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::collation;
use super::database::Database;
use super::keyless::synthetic_key;
use super::position::{About, Children, Effect, RereadRequest};
use super::reread_queue::write_journal;
use crate::db::driver::{Kind, LogPosition, Table};
use crate::db::target::Columns;
use crate::model::{
    Batch, Change, Fault, KeyPart, Op, Row, RowBuilder, RowView, Shape, Value, Version, distinct,
};
use crate::source::{Draft, Search};

/// How many keys one query asks for. The first asks for few, as the rows may be large.
const KEYS_AT_ONCE: [usize; 2] = [32, 1_000];

#[derive(Default)]
pub struct Reread {
    table: Arc<Table>,
    shape: Arc<Shape>,
    place: Arc<str>,
    keys: Vec<Row>,
    /// How many columns at the end of the key are in the target's key only.
    placing: usize,
    /// For a keyless table, whose keys are deleted unread: the version to do that in.
    surplus: Option<Version>,
    /// The digests of rows that need not be given again.
    waiting: HashSet<u64>,
    /// See [`RereadRequest::cascade_depth`].
    depth: Option<u8>,
    /// The children of all these rows are to be read again already.
    passed_on: bool,
    /// Requests about children. They wait for the log to pass the reads, as it may yet bring
    /// children of a row that the reads have found gone.
    further: Vec<RereadRequest>,
    /// How many of them are in the journal, and under which names.
    journaled: (usize, Vec<String>),
    /// The rest of a walk over stale rows.
    rest: Option<RereadRequest>,
    records: u64,
    weight: usize,
}

/// What is left of a request once its rows are given out.
pub struct Answer {
    pub follow_ups: Vec<RereadRequest>,
    /// The entries of the journal that stand in for them.
    pub journal: Vec<String>,
    /// If rows were read, a position that they are not ahead of.
    pub head: Option<LogPosition>,
}

impl Reread {
    /// Finds the keys that a request is about.
    pub async fn look(db: &Database, request: &RereadRequest, place: &str) -> Result<Self, Fault> {
        let Some(table) = db.catalog.table(&request.table) else { return Ok(Self::default()) };
        let (mut table, own_key) = (table.clone(), table.key.len());
        if matches!(request.about, About::Below(_)) && !table.key.is_empty() {
            // A row that has moved to another key of the target is gone from the old one.
            let more = db.context.target.key_sources(&Arc::new(table.shape()));
            let mut more = more.unwrap_or_default();
            more.retain(|column| !table.key_columns().contains(column));
            let more = more.into_iter().map(|column| KeyPart { column, descending: false });
            Arc::make_mut(&mut table).key.extend(more);
        }
        let (shape, placing) = (Arc::new(table.shape()), table.key.len() - own_key);
        let mut reread = Self { table, shape, placing, place: place.into(), ..Self::default() };
        (reread.depth, reread.further) = (request.cascade_depth(), request.then.clone());
        match &request.about {
            About::Keys(keys) => reread.keys.clone_from(keys),
            About::Waiting { keys, digests } => {
                reread.keys.clone_from(keys);
                reread.waiting.extend(digests);
            }
            About::Children(children) => reread.find_children(db, children).await?,
            About::Below(stale) | About::Surplus { stale, .. } => {
                let (keys, rest) = stale.page(&*db.context.target, &reread.shape).await?;
                let about = rest.map(|stale| match request.about {
                    About::Surplus { rows, .. } => About::Surplus { stale, rows },
                    _ => About::Below(stale),
                });
                reread.keys = keys;
                reread.rest = about.map(|about| RereadRequest { about, ..request.clone() });
            }
        }
        if let About::Surplus { stale, rows } = &request.about {
            // A row of the new copy that still waits is below the floor too, and must stay.
            let is_copied = |key: Value<'_>| matches!(key, Value::Int(key) if synthetic_key(key as u64) <= *rows);
            reread.keys.retain(|key| !is_copied(key.view().get(0)));
            reread.surplus = Some(stale.floor.clone());
        }
        let (mut seen, columns) = (HashSet::new(), reread.table.key_columns());
        reread.keys.retain(|key| seen.insert(comparable(&reread.table, &columns, key.view())));
        Ok(reread)
    }

    async fn find_children(&mut self, db: &Database, children: &Children) -> Result<(), Fault> {
        let Some(by) = self.shape.positions(&children.columns) else { return Ok(()) };
        let (links, key) = (db.cascades.from(&self.table.name), self.table.key_columns());
        self.passed_on = children.effect == Some(Effect::Deleted);
        let referenced = links.iter().filter(|_| self.passed_on).flat_map(|it| &it.parent_columns);
        let wanted = with_key(&self.table, referenced.chain(&children.columns));

        let mut values = children.old.clone();
        values.extend(collation::spellings(db, (&self.table, &self.shape), &by, &values).await?);
        let search =
            Search { table: &self.shape, by: &by, values: &distinct(values), wanted: &wanted };
        let old = db.context.target.rows_where(search).await?;
        let (narrow, by) =
            (narrowed(&self.table, &wanted), places(&wanted, &self.table, &children.columns));
        let new = db.driver.read_where(&narrow, &by, &distinct(children.new.clone())).await?;
        self.further.extend(links.iter().filter_map(|link| match children.effect? {
            Effect::Updated => link.carry(children),
            Effect::Deleted => {
                let columns = places(&wanted, &self.table, &link.parent_columns);
                let values = old.iter().map(|row| row.view().pick(&columns));
                link.after_delete(values.collect(), children.depth)
            }
        }));
        self.keys =
            old.iter().chain(&new).map(|row| row.view().split_at(key.len()).0.to_row()).collect();
        Ok(())
    }

    /// The requests about the children of the values that the target is about to lose, as `rows`
    /// take the place of what it has for `keys`.
    async fn children_left(
        &self,
        db: &Database,
        keys: &[Row],
        (rows, gone): (&[Row], &[Row]),
    ) -> Result<Vec<RereadRequest>, Fault> {
        let (table, links) = (&*self.table, db.cascades.from(&self.table.name));
        if self.passed_on || self.surplus.is_some() || links.is_empty() {
            return Ok(Vec::new());
        }
        // A row under another parent may be a new one, whose cascade the log has yet to bring. A
        // read for a cascade keeps that cascade open instead.
        let is_in_path = db.cascades.passes_through(&table.name);
        let own = table.foreign_keys.iter().filter(|key| key.acts());
        let own = own.filter(|_| is_in_path && self.depth.is_none()).flat_map(|key| &key.columns);
        let own: Vec<String> = own.map(|&at| table.columns[at].name.clone()).collect();
        let wanted = with_key(table, links.iter().flat_map(|it| &it.parent_columns).chain(&own));
        let (key, asked) = (table.key_columns(), if is_in_path { keys } else { gone });
        let search = Search { table: &self.shape, by: &key, values: asked, wanted: &wanted };
        let held = match wanted.len() == key.len() || asked.is_empty() {
            true => Vec::new(),
            false => db.context.target.rows_where(search).await?,
        };
        let plain = |row: &Row| comparable(table, &wanted, row.view());
        let key_of = |row: &Row| plain(row).view().split_at(key.len()).0.to_row();
        let now = rows.iter().map(|row| row.view().pick(&wanted));
        let now: HashMap<_, _> = now.map(|row| (key_of(&row), row)).collect();

        let (mut requests, depth, own) =
            (Vec::new(), self.depth.unwrap_or(0), places(&wanted, table, &own));
        for link in links {
            let columns = places(&wanted, table, &link.parent_columns);
            let pick = |row: &Row| row.view().pick(&columns);
            let is_in_key = columns.iter().all(|&at| at < key.len());
            let mut lost: Vec<_> = gone.iter().filter(|_| is_in_key).map(pick).collect();
            let (mut updated, mut replaced) = (Vec::new(), Vec::new());
            for old in &held {
                let differs = |new: &Row, columns: &[usize]| {
                    plain(old).view().pick(columns) != plain(new).view().pick(columns)
                };
                match now.get(&key_of(old)) {
                    Some(new) if differs(new, &columns) => {
                        updated.push((pick(old), pick(new)));
                        replaced.push(pick(old));
                    }
                    Some(new) if differs(new, &own) => replaced.push(pick(old)),
                    Some(_) => {}
                    None => lost.push(pick(old)),
                }
            }
            requests.extend(link.orphans(lost, depth));
            requests.extend(link.after_update(updated, depth));
            requests.extend(link.children_of(replaced, depth));
        }
        Ok(requests)
    }

    /// Reads some keys into the draft. After the last it gives the answer.
    pub async fn step(
        &mut self,
        db: &Database,
        version: &Version,
        draft: &mut Draft,
    ) -> Result<Option<Answer>, Fault> {
        let [few, many] = KEYS_AT_ONCE;
        let count = match self.weight.checked_div(self.records as usize) {
            Some(each) => (draft.limit / each).clamp(1, many),
            None => few,
        };
        let first = self.keys.len().saturating_sub(count);
        if first < self.keys.len() {
            self.read(db, first, version, draft).await?;
            self.keys.truncate(first);
        }
        if !self.keys.is_empty() {
            return Ok(None);
        }
        let has_read = self.records > 0 || !self.further.is_empty();
        let head = if has_read { Some(db.driver.head().await?) } else { None };
        self.further.iter_mut().for_each(|request| request.not_before.clone_from(&head));
        let follow_ups = self.further.drain(..).chain(self.rest.take()).collect();
        Ok(Some(Answer { follow_ups, journal: std::mem::take(&mut self.journaled.1), head }))
    }

    /// What follows from the rows that were given so far.
    pub fn break_off(self) -> Answer {
        Answer { follow_ups: self.further, journal: self.journaled.1, head: None }
    }

    async fn read(
        &mut self,
        db: &Database,
        first: usize,
        version: &Version,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        let keys = &self.keys[first..];
        let key = self.shape.positions(&self.shape.primary_key).unwrap_or_default();
        let rows = match self.surplus {
            Some(_) => Vec::new(),
            None if self.placing == 0 => db.driver.read_where(&self.table, &key, keys).await?,
            // The other columns may be NULL, which matches no row.
            None => {
                let own = &key[..key.len() - self.placing];
                let values = keys.iter().map(|key| key.view().split_at(own.len()).0.to_row());
                db.driver.read_where(&self.table, own, &distinct(values)).await?
            }
        };
        let plain = |values: &Row| comparable(&self.table, &key, values.view());
        let found: HashSet<_> = rows.iter().map(|row| plain(&row.view().pick(&key))).collect();
        let gone: Vec<_> =
            keys.iter().filter(|key| !found.contains(&plain(key))).cloned().collect();

        let further = self.children_left(db, keys, (&rows, &gone)).await?;
        self.further.extend(further);
        let (count, names) = &mut self.journaled;
        if *count < self.further.len() {
            names.push(write_journal(db, &self.further[*count..]).await?);
            *count = self.further.len();
        }

        let width = self.shape.columns.len();
        let deletes = gone.iter().map(|values| (Op::Delete, widened(values, &key, width)));
        let version = self.surplus.as_ref().unwrap_or(version);
        let changes = deletes.chain(rows.into_iter().map(|row| (Op::Insert, row)));
        let is_news =
            |(op, row): &(Op, Row)| *op == Op::Delete || !self.waiting.contains(&digest(row));
        let changes = changes.filter(is_news).zip(self.records + 1..);
        let changes =
            changes.map(|((op, row), record)| Change::new(op, version.clone(), row, record));
        let changes: Vec<_> = changes.collect();
        self.records += changes.len() as u64;
        self.weight += changes.iter().map(Change::weight).sum::<usize>();
        draft.add_batch(Batch {
            shape: self.shape.clone(),
            place: self.place.clone(),
            changes: changes.into(),
        });
        Ok(())
    }
}

/// Some of a table's columns, with its key's first.
fn with_key<'a>(table: &Table, names: impl Iterator<Item = &'a String>) -> Vec<usize> {
    let mut columns = Columns(table.key_columns());
    columns.add(&Vec::from_iter(names.filter_map(|name| table.position(name))));
    columns.0
}

fn places(columns: &[usize], table: &Table, names: &[String]) -> Vec<usize> {
    let place = |name| columns.iter().position(|&at| table.columns[at].name == name);
    names.iter().map(String::as_str).filter_map(place).collect()
}

/// It may differ between releases, which only costs a re-read.
pub fn digest(row: &Row) -> u64 {
    xxhash_rust::xxh3::xxh3_64(row.view().packed())
}

/// The table with only these columns, of which its key's come first.
pub fn narrowed(table: &Table, columns: &[usize]) -> Table {
    Table {
        columns: columns.iter().map(|&column| table.columns[column].clone()).collect(),
        key: table.key.iter().zip(0..).map(|(part, column)| KeyPart { column, ..*part }).collect(),
        indexes: Vec::new(),
        foreign_keys: Vec::new(),
        ..table.clone()
    }
}

/// A row that has these values in these columns, and `NULL` in the others.
pub fn widened(values: &Row, columns: &[usize], width: usize) -> Row {
    let place = |column| columns.iter().position(|&at| at == column);
    Row::of((0..width).map(|column| place(column).map_or(Value::Null, |at| values.view().get(at))))
}

/// Values of these columns, in a form that is the same whether the source or the target gave them.
pub fn comparable(table: &Table, columns: &[usize], values: RowView<'_>) -> Row {
    let mut plain = RowBuilder::default();
    for (at, value) in values.iter().enumerate() {
        let kind = columns.get(at).and_then(|&at| table.columns.get(at)).map(|it| &it.kind);
        let is_number = matches!(kind, Some(Kind::Int | Kind::Bool | Kind::Decimal { .. }));
        match value {
            Value::Bool(truth) => plain.push(Value::Text(if truth { "1" } else { "0" })),
            Value::Float32(number) => plain.push(Value::Float(f64::from(number) + 0.0)),
            Value::Float(number) => plain.push(Value::Float(number + 0.0)),
            Value::Decimal(digits) | Value::Text(digits) if is_number && digits.contains('.') => {
                plain.push(Value::Text(digits.trim_end_matches('0').trim_end_matches('.')));
            }
            Value::Decimal(text) => plain.push(Value::Text(text)),
            Value::Int(_) | Value::Date(_) | Value::Timestamp(_) => {
                plain.push(Value::Text(&value.to_string()));
            }
            _ => plain.push(value),
        }
    }
    plain.finish()
}
