//! Keeps a row that has no key from going in twice.
//!
//! A synthetic key comes from the event, so the guard knows an event that comes again, but not a
//! second event about the same row. There is one in a second backfill, in a backfill that ran
//! during or after the row's logged insert, and where something else wrote the row under a key of its own.
//! A table's history, under `state.path`, says which events may be such. It is saved before they go
//! on, so of two that tell of one row, the later to arrive becomes a letter.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Claims, Destination};
use crate::db::target::{Lookup, Scan};
use crate::dead_letter::Letter;
use crate::mapping::convert::Converter;
use crate::mapping::{Mapper, Stake, spell_row};
use crate::model::{Batch, Change, Fault, Op, Reason, Refusal, Row, Table, Timestamp, Value};
use crate::retry::patiently;
use crate::schema::cache::Tables;
use crate::sink::guarded::compare::look_up;
use crate::store::{Generation, StoreError, versioned};

pub const PREFIX: &str = "claims/keyless-";
/// A backfill's rows are stamped within this many seconds of each other.
const ONE_BACKFILL: i64 = 60;
/// How many rows are remembered of the log, and how many of the backfill.
const MOST_HASHES: usize = 50_000;
const PAGE: usize = 20_000;

/// By the name of the object that holds each.
pub type Histories = HashMap<String, (History, Option<Generation>)>;

/// Times are the source's, in seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The table had rows when this job first came to it, from changes up to this time.
    inherited_until: Option<i64>,
    /// By shard, schema and table.
    sources: BTreeMap<String, Source>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Source {
    /// The first and last time of its one backfill.
    backfill: Option<(i64, i64)>,
    /// When rows were logged that the backfill may yet bring, by the hash of their values.
    early: BTreeMap<String, i64>,
    /// The first time of those that `early` had no room for.
    forgotten_from: Option<i64>,
    /// The hashes of the backfill's rows.
    copied: BTreeSet<String>,
    /// The backfill had too many rows for that, so any row may be among them.
    is_large: bool,
}

impl Source {
    /// Notes an insert from the log, unless it may repeat a row; then it says why.
    fn admit_logged(&mut self, seconds: i64, hash: impl Fn() -> String) -> Option<&'static str> {
        match self.backfill {
            Some((first, _)) if seconds < first => {
                return Some("it was logged before the table's backfill");
            }
            Some((_, last)) if seconds > last.saturating_add(ONE_BACKFILL) => return None,
            Some(_) if self.is_large || self.copied.contains(&hash()) => {
                return Some("it was logged while the table's backfill may have run");
            }
            _ => {}
        }
        let first = match self.early.len() < MOST_HASHES {
            true => self.early.entry(hash()).or_insert(seconds),
            false => self.forgotten_from.get_or_insert(seconds),
        };
        *first = seconds.min(*first);
        None
    }

    /// The same for a row from a backfill.
    fn admit_copied(&mut self, seconds: i64, hash: impl Fn() -> String) -> Option<&'static str> {
        let (first, last) = self.backfill.unwrap_or((seconds, seconds));
        let latest = seconds.saturating_add(ONE_BACKFILL);
        if latest < first || seconds > last.saturating_add(ONE_BACKFILL) {
            return Some(
                "it is from a second backfill, or from a long one whose files came out of order, \
                 which a replay mends",
            );
        }
        self.backfill = Some((first.min(seconds), last.max(seconds)));
        if (!self.early.is_empty() && self.early.get(&hash()).is_some_and(|at| *at <= latest))
            || self.forgotten_from.is_some_and(|logged| logged <= seconds)
        {
            return Some("the log told of inserts that this backfill may have seen");
        }
        if !self.is_large && self.copied.insert(hash()) && self.copied.len() > MOST_HASHES {
            (self.copied, self.is_large) = (BTreeSet::new(), true);
        }
        None
    }

    /// Differs after any change, and is cheaper than a clone to compare with.
    fn summary(&self) -> impl PartialEq + Send + use<> {
        let times = self.early.values().fold(0_i64, |sum, at| sum.wrapping_add(*at));
        let sizes = (self.early.len(), self.copied.len());
        (self.backfill, sizes, times, self.forgotten_from, self.is_large)
    }
}

impl Claims {
    /// Takes out of the batch the rows that the target may have under other keys.
    pub(super) async fn take_repeats(
        &self,
        batch: &mut Batch,
        stake: &Stake,
    ) -> Result<Vec<Letter>, Fault> {
        let mut tables = self.catalog.current();
        if tables.schema.table(&stake.target).is_none() {
            tables = self.catalog.read_after(Instant::now()).await?;
        }
        let destination = Destination::of(&batch.shape, &self.mapping, &tables.schema);
        let Some(destination) = destination.filter(Destination::exists) else {
            return Ok(Vec::new());
        };
        let table = &destination.table;
        let mut causes = self.note_in_history(batch, stake, &tables, &destination).await?;
        if causes.iter().all(Option::is_none) {
            return Ok(Vec::new());
        }
        // An event that has been applied is no new row, and one that gives no row is not either.
        let (mut mapper, mut converter) = (Mapper::new(self.mapping.clone()), Converter::default());
        let mut key_of = |change: &Change| {
            let (shape, place) = (batch.shape.clone(), batch.place.clone());
            let mapped =
                mapper.map(Batch { shape, place, changes: vec![change.clone()].into() }).0?;
            Some(converter.convert(mapped, &tables.schema).0?.key(0).to_row())
        };
        let keys: Vec<Option<Row>> = batch
            .changes
            .iter()
            .zip(&causes)
            .map(|(change, cause)| cause.and_then(|_| key_of(change)))
            .collect();
        let values: Vec<_> = keys.iter().flatten().map(Row::view).collect();
        let (target, by) = (&*self.catalog.target, &table.key_columns());
        let lookup = Lookup { table, by, values: &values, columns: by, limit: None };
        let present: HashSet<Row> =
            HashSet::from_iter(patiently(|| look_up(target, lookup)).await?);
        for (cause, key) in causes.iter_mut().zip(&keys) {
            cause.take_if(|_| key.as_ref().is_none_or(|key| present.contains(key)));
        }
        let mut letters = Vec::new();
        for (change, cause) in std::mem::take(&mut batch.changes).into_iter().zip(causes) {
            let Some(cause) = cause else {
                batch.changes.push(change);
                continue;
            };
            let message = format!(
                "`{}` has a synthetic key, and may have this row under another: {cause}. To start \
                 afresh, stop the job, empty the table and backfill it again",
                table.name
            );
            let refusal = Refusal::new(Reason::MayRepeat, message);
            letters.push(Letter::of(&batch.shape, &batch.place, &change, refusal));
        }
        Ok(letters)
    }

    /// For each change, why it may repeat a row.
    async fn note_in_history(
        &self,
        batch: &Batch,
        stake: &Stake,
        tables: &Tables,
        to: &Destination,
    ) -> Result<Vec<Option<&'static str>>, Fault> {
        let shard = to.shard.as_ref().map(|(_, id)| format!("/{id}")).unwrap_or_default();
        let rows = to.table.name.to_lowercase() + &shard;
        let name = format!("{PREFIX}{:032x}.json", xxh3_128(rows.as_bytes()));
        let (shape, scope) = (&batch.shape, stake.scope.as_deref().unwrap_or_default());
        // Streams that share a table each have a backfill of their own.
        let stream = if stake.merges { shape.stream.as_str() } else { "" };
        let source = format!("{scope}/{stream}/{}.{}", shape.schema, shape.table);
        let says_backfill =
            ["backfill", "dump"].iter().any(|word| shape.read_method.contains(word));
        let mut histories = self.histories.lock().await;
        let (mut history, mut generation, mut is_saved) = match histories.remove(&name) {
            Some((history, generation)) => (history, generation, true),
            None => match (
                versioned::read(&self.state, &name).await?,
                to.has_rows(&self.catalog).await?,
            ) {
                (Some((saved, generation)), true) => (saved, Some(generation), true),
                (None, true) => (self.inherit(tables, &to.table).await?, None, false),
                // An empty table has no history.
                (saved, false) => (History::default(), saved.map(|(_, at)| at), false),
            },
        };
        loop {
            let (until, own) =
                (history.inherited_until, history.sources.entry(source.clone()).or_default());
            let before = own.summary();
            let admit = |change: &Change| {
                let is_backfill = says_backfill || change.version.is_backfill();
                let seconds =
                    change.version.seconds().filter(|_| is_backfill || change.op == Op::Insert)?;
                let hash = || format!("{:016x}", xxh3_64(spell_row(&change.row).as_bytes()));
                match is_backfill {
                    _ if until.is_some_and(|until| is_backfill || seconds <= until) => Some(
                        "the table had rows before this job came to it, as after Google's template",
                    ),
                    true => own.admit_copied(seconds, hash),
                    false => own.admit_logged(seconds, hash),
                }
            };
            let causes = batch.changes.iter().map(admit).collect();
            if !is_saved || own.summary() != before {
                match self.state.swap(&name, versioned::encode(&history), generation).await {
                    Ok(saved) => generation = Some(saved),
                    Err(StoreError::Conflict { .. }) => {
                        let (saved, newer) = versioned::read(&self.state, &name).await?.unzip();
                        (is_saved, generation) = (saved.is_some(), newer);
                        history = saved.unwrap_or(history);
                        continue;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            histories.insert(name, (history, generation));
            return Ok(causes);
        }
    }

    /// The history of a table whose rows something else wrote.
    async fn inherit(&self, tables: &Tables, table: &Table) -> Result<History, Fault> {
        let (target, shadow) = (&self.catalog.target, tables.shadow_of(&table.name));
        let mut newest = None;
        if let Some((shadow, time)) = shadow.and_then(|it| Some((it, it.position("timestamp")?))) {
            let (columns, mut after) = ([shadow.key_columns(), vec![time]].concat(), None::<Row>);
            loop {
                let from = after.as_ref().map(Row::view);
                let scan = Scan { table: shadow, columns: &columns, after: from, limit: PAGE };
                let page = patiently(|| target.scan(scan)).await?;
                let Some(last) = page.last() else { break };
                after = Some(last.view().split_at(shadow.key.len()).0.to_row());
                for row in &page {
                    if let Value::Int(seconds) = row.view().get(shadow.key.len()) {
                        newest = newest.max(Some(seconds));
                    }
                }
            }
        }
        let inherited_until = Some(newest.unwrap_or(Timestamp::now().seconds()));
        Ok(History { inherited_until, ..History::default() })
    }
}
