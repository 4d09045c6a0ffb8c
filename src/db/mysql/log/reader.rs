//! Turns the server's events into transactions.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::code;
use super::columns::Columns;
use super::effects::{Effects, copy_again, unlogged};
use super::lookahead::Reshaping;
use super::query::Query;
use super::rows::{self, Form};
use super::sent::Sent;
use super::statement::{Statement, classify};
use super::table_map::{self, Description, Layout, Names};
use super::witness::{Commit, Trail};
use crate::db::driver::{Event, LiveError, LogPosition, POSITION_TABLE, Table};
use crate::db::mysql::charset::Charsets;
use crate::db::mysql::error::is_log_lost;
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::influence::Influence;
use crate::db::mysql::input::Input;
use crate::db::mysql::server::Flavor;
use crate::db::mysql::types::Cells;
use crate::format::sql::Name;
use crate::model::{Fault, Op, Shape, Timestamp, uuid_text};

/// The server's mark on an event that a reader need not know.
const IGNORABLE: u16 = 0x80;
/// An XA transaction that is larger is not held; its tables are copied again if it commits.
const MOST_HELD_BYTES: usize = 32 << 20;

pub struct Reader<'a> {
    effects: Effects<'a>,
    columns: Columns<'a>,
    charsets: &'a Charsets,
    flavor: Flavor,
    /// With the transaction under way.
    pub gtids: Gtids,
    /// After the last whole transaction.
    position: LogPosition,
    trail: Trail,
    /// The UUID of the last GTID, and its text.
    origin: Option<([u8; 16], String)>,
    /// By table id.
    tables: HashMap<u64, Mapped<'a>, foldhash::fast::RandomState>,
    transaction: Option<Transaction>,
    /// The migrated tables whose rows it has given.
    touched: Vec<&'a Table>,
    /// XA transactions that may yet commit, by their id.
    prepared: HashMap<String, Held>,
    cells: Cells,
    /// See [`Following::is_exact`](crate::db::driver::Following::is_exact).
    pub is_exact: bool,
    pub marks_reversed: bool,
}

/// A table that the log has described.
struct Mapped<'a> {
    event: Vec<u8>,
    migrated: Option<&'a Table>,
    influence: Option<&'a Influence>,
    /// If its rows matter and can be decoded.
    layout: Option<Layout>,
}

#[derive(Default)]
struct Transaction {
    position: LogPosition,
    /// It lasts until a commit, and not for one statement only.
    is_open: bool,
    /// Those that are copied again if it commits.
    unlogged: BTreeSet<String>,
    xa: Option<(String, Held)>,
}

/// The changes of an XA transaction, which count only once it commits.
#[derive(Default)]
struct Held {
    events: Vec<Event>,
    bytes: usize,
    /// The migrated tables that they can change.
    tables: BTreeSet<String>,
    unlogged: BTreeSet<String>,
}

impl<'a> Reader<'a> {
    pub fn new(
        effects: Effects<'a>,
        columns: Columns<'a>,
        charsets: &'a Charsets,
        flavor: Flavor,
        gtids: Gtids,
        position: LogPosition,
        trail: Trail,
    ) -> Self {
        let (tables, transaction, prepared, cells) = Default::default();
        Self {
            effects,
            columns,
            charsets,
            flavor,
            gtids,
            position,
            trail,
            origin: None,
            tables,
            transaction,
            touched: Vec::new(),
            prepared,
            cells,
            is_exact: false,
            marks_reversed: false,
        }
    }

    /// Adds what an event means to `out`.
    pub async fn read(&mut self, sent: &Sent<'_>, out: &mut Vec<Event>) -> Result<(), Fault> {
        let (kind, mut input) = (sent.kind, Input(sent.data));
        self.trail.note(sent).ok_or_else(|| self.stop("the log was reset".to_owned()))?;
        let understood = match kind {
            _ if let Some(form) = Form::of(kind) => self.rows(input, form, out)?,
            code::TABLE_MAP => self.table_map(input.0, out).await?,
            code::XID => self.transaction.is_some().then(|| self.commit(out)),
            code::QUERY | code::COMPRESSED_QUERY | code::EXECUTE_LOAD => {
                match Query::read(input, kind, sent.flags, self.flavor) {
                    Some(query) => Some(self.statement(&query, out).await?),
                    None => None,
                }
            }
            code::MARIADB_GTID => self.begin_mariadb(sent, out),
            _ if code::GTIDS.contains(&kind) => self.begin_mysql(sent, out),
            code::XA_PREPARE => {
                input.byte().map(|is_one_phase| self.prepare(is_one_phase != 0, out))
            }
            _ if code::HEARTBEATS.contains(&kind) => {
                let is_idle = self.transaction.is_none();
                out.extend(is_idle.then(|| Event::Heartbeat { position: self.position.clone() }));
                Some(())
            }
            // MySQL removes what a crash left of a transaction, and MariaDB does not.
            code::FORMAT if self.flavor == Flavor::MariaDb => Some(self.abandon(out)?),
            _ => (code::FRAMING.contains(&kind)
                || code::WITHOUT_CHANGES.contains(&kind)
                || sent.flags & IGNORABLE != 0)
                .then_some(()),
        };
        understood.ok_or_else(|| {
            self.stop(format!("the log has an event of type {kind} that is not understood"))
        })
    }

    fn stop(&self, cause: String) -> Fault {
        LiveError::LogLost(format!("{cause}, at {}", self.gtids)).into()
    }

    fn begin_mysql(&mut self, sent: &Sent, out: &mut Vec<Event>) -> Option<()> {
        // The trail has just read it.
        let Commit { uuid, tag, number, .. } = self.trail.witness.commit.as_ref()?;
        let origin = self.origin.take().filter(|(last, _)| last == uuid);
        let (_, text) = self.origin.insert(origin.unwrap_or_else(|| (*uuid, uuid_text(uuid))));
        self.gtids.add_next(text, tag, *number);
        self.begin(sent.seconds, 0, out).map(drop)
    }

    fn begin_mariadb(&mut self, sent: &Sent, out: &mut Vec<Event>) -> Option<()> {
        const STANDALONE: u8 = 1;
        const PREPARED_XA: u8 = 64;
        let mut input = Input(sent.data);
        let (number, domain, flags) = (input.little(8)?, input.little(4)?, input.byte()?);
        self.gtids.advance(domain as u32, sent.server_id, number);
        let transaction = self.begin(sent.seconds, flags.into(), out)?;
        transaction.is_open = flags & STANDALONE == 0;
        transaction.xa = (flags & PREPARED_XA != 0).then(Default::default);
        Some(())
    }

    /// Gives `None` if the last transaction has not ended, as when its rows could not be unpacked.
    fn begin(&mut self, seconds: u32, tag: u32, out: &mut Vec<Event>) -> Option<&mut Transaction> {
        self.transaction.is_none().then_some(())?;
        self.touched.clear();
        let (position, time) = (self.gtids.position(), Timestamp::new(seconds.into(), 0));
        out.push(Event::Begin { position: position.clone(), number: None, tag, time });
        Some(self.transaction.insert(Transaction { position, ..Transaction::default() }))
    }

    fn commit(&mut self, out: &mut Vec<Event>) {
        if let Some(transaction) = self.transaction.take() {
            out.extend(unlogged(transaction.unlogged));
            self.position = self.trail.witness.position(&transaction.position);
            out.push(Event::Commit { position: self.position.clone() });
        }
        // Ids change whenever the server reopens a table, so the old ones would pile up.
        if self.tables.len() > 10_000 {
            self.tables.clear();
        }
    }

    /// Ends a transaction that a crash has cut short. The server has rolled it back, and will give
    /// its GTID to another.
    pub fn abandon(&mut self, out: &mut Vec<Event>) -> Result<(), LiveError> {
        if let Some(mut transaction) = self.transaction.take() {
            self.gtids = Gtids::parse(&self.position.0)?;
            transaction.unlogged.append(&mut take_names(&mut self.touched));
            out.extend(unlogged(transaction.unlogged));
            out.push(Event::Commit { position: self.position.clone() });
        }
        Ok(())
    }

    fn prepare(&mut self, is_one_phase: bool, out: &mut Vec<Event>) {
        if let Some(transaction) = &mut self.transaction
            && let Some((xid, mut held)) = transaction.xa.take()
        {
            held.unlogged = std::mem::take(&mut transaction.unlogged);
            if is_one_phase { held.release(out) } else { drop(self.prepared.insert(xid, held)) }
        }
        self.commit(out);
    }

    async fn table_map(&mut self, event: &[u8], out: &mut Vec<Event>) -> Result<Option<()>, Fault> {
        let Some((id, database, table, body)) = table_map::header(event) else { return Ok(None) };
        if self.marks_reversed && table == POSITION_TABLE.as_bytes() {
            out.push(Event::Reversed);
        }
        if self.tables.get(&id).is_some_and(|known| known.event == event) {
            return Ok(Some(()));
        }
        let [database, table] =
            [database, table].map(|it| String::from_utf8_lossy(it).into_owned());
        let name = Name { database, table };
        let migrated = self.effects.migrated(&name).find(|table| table.unsupported.is_none());
        let influence = self.effects.influences(&name).next();
        let layout = match migrated.map(Arc::as_ref).or(influence.map(|it| &it.parent)) {
            Some(table) => match self.layout(body, &name, table, out).await {
                Err(fault) if migrated.is_none() && is_log_lost(&fault) => None,
                layout => Some(layout?),
            },
            None => None,
        };
        let migrated = migrated.map(Arc::as_ref);
        self.tables.insert(id, Mapped { event: event.to_vec(), migrated, influence, layout });
        Ok(Some(()))
    }

    async fn layout(
        &mut self,
        body: Input<'_>,
        name: &Name,
        table: &Table,
        out: &mut Vec<Event>,
    ) -> Result<Layout, Fault> {
        let description = Description::read(body, table, self.flavor)?;
        let past = match description.has_names() {
            true => None,
            false => self.columns.of(name, &Gtids::parse(&self.position.0)?).await?,
        };
        // Earlier rows may have been read by the wrong labels.
        if past.as_ref().is_some_and(|it| it.relabels(table)) {
            out.extend(copy_again(self.effects.descendants(&table.name)));
        }
        let layout = description.layout(table, past, self.charsets).await?;
        if layout.names == Names::Unknown {
            tracing::warn!(
                "the log names no columns of {name} at {}, and the catalog cannot tell what they \
                 were, so what its rows may have changed is copied again",
                self.gtids
            );
        }
        Ok(layout)
    }

    fn rows(
        &mut self,
        mut input: Input<'_>,
        form: Form,
        out: &mut Vec<Event>,
    ) -> Result<Option<()>, Fault> {
        let mapped = input.little(6).and_then(|id| self.tables.get(&id));
        let (Some(mapped), Some(transaction)) = (mapped, &mut self.transaction) else {
            return Ok(None);
        };
        let is_migrated = mapped.migrated.is_some();
        let layout = mapped.layout.as_ref().filter(|_| is_migrated || form.op != Op::Insert);
        // What changed in a parent is told from its old values, so those must be true.
        let widens = self.is_exact && mapped.influence.is_none();
        let decoded = layout.and_then(|it| rows::decode(input, form, it, widens, &mut self.cells));
        let (decoded, marks) = decoded.unzip();
        for mark in marks.into_iter().flatten().filter(|_| self.is_exact) {
            transaction.give(mark, 0, out);
        }
        let names = layout.map_or(Names::Log, |layout| layout.names);
        // Whether the catalog can name these rows may differ when the log is read again. They count
        // either way, so that the later rows of the transaction keep their versions.
        let count = decoded.as_ref().map(|(_, changes)| changes.count());
        let mut skipped = count.filter(|_| names != Names::Log).unwrap_or(0);
        let decoded = decoded.filter(|_| names != Names::Unknown);
        if let Some(influence) = mapped.influence
            && let Some(event) =
                influence.follow(form.op, decoded.as_ref(), &mut transaction.unlogged)
        {
            if let Some((_, held)) = &mut transaction.xa {
                held.tables.extend(influence.dependents.iter().cloned());
            }
            if let Event::Rows { changes, .. } = &event {
                skipped = skipped.saturating_sub(changes.count());
            }
            transaction.give(event, input.0.len(), out);
        }
        if skipped > 0 && (!is_migrated || names == Names::Unknown) {
            transaction.give(Event::Skipped { rows: skipped as u64 }, size_of::<Event>(), out);
        }
        let Some((layout, table)) = layout.zip(mapped.migrated) else { return Ok(Some(())) };
        if names == Names::Unknown {
            match form.op {
                Op::Insert => _ = transaction.unlogged.insert(table.name.clone()),
                _ => transaction.unlogged.extend(self.effects.descendants(&table.name)),
            }
            return Ok(count.map(drop));
        }
        let Some((shape, changes)) = decoded else { return Ok(None) };
        // A column that could not be read must not pass for one that has not changed.
        // Nor one that MariaDB's `REPLACE`, which is logged as an update, has set to its default.
        let may_replace = self.flavor == Flavor::MariaDb && form.op == Op::Update;
        let given = if may_replace { &shape } else { &layout.shape };
        if self.is_exact && table.columns.iter().any(|it| !given.columns.contains(&it.name)) {
            transaction.give(Event::Inexact, 0, out);
        }
        let has_key = |shape: &Shape| shape.primary_key.iter().all(|it| shape.columns.contains(it));
        let is_partial = !Arc::ptr_eq(&shape, &layout.shape);
        if is_partial && !layout.keyless && has_key(&layout.shape) && !has_key(&shape) {
            let cause = format!(
                "a client with its own `binlog_row_image` logged a row of `{}` without its key",
                shape.table
            );
            return Err(self.stop(cause));
        }
        if !self.touched.iter().rev().any(|&it| std::ptr::eq(it, table)) {
            self.touched.push(table);
        }
        if let Some((_, held)) = &mut transaction.xa
            && !held.tables.contains(&shape.table)
        {
            held.tables.extend(self.effects.descendants(&shape.table));
        }
        transaction.give(Event::Rows { shape, changes }, input.0.len(), out);
        Ok(Some(()))
    }

    async fn statement(&mut self, query: &Query<'_>, out: &mut Vec<Event>) -> Result<(), Fault> {
        let Some(mut transaction) = self.transaction.take() else {
            return Err(self.stop("the log has a statement without a GTID".to_owned()));
        };
        let (sql, at, effects) =
            (query.decode(self.charsets).await?, &self.gtids, &mut self.effects);
        let statement = classify(&sql, &query.database, query.dialect);
        if Reshaping::of(&statement, query).is_some_and(|ddl| self.columns.pass(&ddl)) {
            self.tables.clear();
        }
        match statement {
            Statement::Begin => transaction.is_open = true,
            Statement::Commit => transaction.is_open = false,
            Statement::Rollback { ends } => {
                out.extend(copy_again(take_names(&mut self.touched)));
                transaction.is_open = !ends;
            }
            Statement::XaStart => {
                (transaction.is_open, transaction.xa) = (true, Some(Default::default()))
            }
            Statement::XaEnd(xid) => transaction.xa.get_or_insert_default().0 = xid,
            Statement::XaRollback(xid) => {
                self.prepared.remove(&xid);
                transaction.is_open = false;
            }
            Statement::XaCommit(xid) => {
                match self.prepared.remove(&xid) {
                    Some(held) => held.release(out),
                    None => {
                        tracing::warn!(
                            "an XA transaction that was prepared before the log was opened has committed, so every table is copied again"
                        );
                        out.extend(copy_again(effects.everything()));
                    }
                }
                transaction.is_open = false;
            }
            Statement::DropDatabase(database) => effects.drop_database(&database, at, out),
            Statement::Truncate(table) => effects.truncate(&table, query, out),
            Statement::Alter { alter, begins, query: filling } => {
                if let Some(write) = filling {
                    transaction.unlogged.extend(effects.write(write, query, at).await?);
                }
                effects.alter(&sql, alter, at, out);
                transaction.is_open |= begins;
            }
            Statement::Write(write) => {
                transaction.unlogged.extend(effects.write(write, query, at).await?);
            }
            Statement::Program { replaces, views } => {
                effects.change_programs(replaces, at, out);
                effects.change_views(&views, out);
            }
            Statement::Harmless => {}
        }
        if !self.transaction.insert(transaction).is_open {
            self.commit(out);
        }
        Ok(())
    }
}

fn take_names(tables: &mut Vec<&Table>) -> BTreeSet<String> {
    tables.drain(..).map(|table| table.name.clone()).collect()
}

impl Transaction {
    fn give(&mut self, rows: Event, bytes: usize, out: &mut Vec<Event>) {
        let Some((_, held)) = &mut self.xa else { return out.push(rows) };
        held.bytes += bytes;
        held.events.push(rows);
        if held.bytes > MOST_HELD_BYTES {
            held.events.clear();
        }
    }
}

impl Held {
    fn release(self, out: &mut Vec<Event>) {
        out.extend(unlogged(self.unlogged));
        if self.bytes > MOST_HELD_BYTES {
            out.extend(copy_again(self.tables))
        } else {
            out.extend(self.events)
        }
    }
}
