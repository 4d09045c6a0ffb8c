//! Keeps a row that has no key from going in twice.
//!
//! A synthetic key comes from the event, so the guard knows an event that comes again, but not a
//! second event about the same row. There is one in a second backfill, in a backfill that ran
//! during or after the row's logged insert, and where something else wrote the row under a key of its own.
//! A table's history, under `state.path`, says which events may be such. It is saved before they go
//! on, so of two that tell of one row, the later to arrive becomes a letter.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Claims, FOLDER};
use crate::db::target::Lookup;
use crate::dead_letter::Letter;
use crate::mapping::convert::Converter;
use crate::mapping::{Mapper, Stake, spell_row};
use crate::model::{Batch, Change, Fault, Op, Reason, Refusal, Row, Table, Timestamp, Value};
use crate::retry::patiently;
use crate::schema::cache::Tables;
use crate::schema::shadow;
use crate::store::{Generation, StoreError, versioned};

/// A backfill's rows are stamped within this many seconds of each other.
const ONE_BACKFILL: i64 = 60;
/// How many rows are remembered of the log, and how many of the backfill.
const MOST_EARLY: usize = 1_000;
const PAGE: usize = 20_000;

/// By the name of the object that holds each.
#[derive(Default)]
pub struct Histories(Mutex<HashMap<String, (History, Option<Generation>)>>);

/// Times are the source's, in seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct History {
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
    /// The hashes of the backfill's rows. Once it is full, any row may be among them.
    #[serde(default)]
    copied: BTreeSet<String>,
}

impl Source {
    fn note_logged(&mut self, hash: impl Fn() -> String, seconds: i64) {
        let first = match self.early.len() < MOST_EARLY {
            true => self.early.entry(hash()).or_insert(seconds),
            false => self.forgotten_from.get_or_insert(seconds),
        };
        *first = seconds.min(*first);
    }
}

impl History {
    /// Notes an insert, unless it may repeat a row; then it says why.
    fn admit(&mut self, source: &str, change: &Change, is_backfill: bool) -> Option<&'static str> {
        let seconds = change.version.seconds()?;
        if self.inherited_until.is_some_and(|until| is_backfill || seconds <= until) {
            return Some(
                "the table had rows before this job came to it, as after Google's template",
            );
        }
        let source = self.sources.get_mut(source)?;
        let hash = || format!("{:016x}", xxh3_64(spell_row(&change.row).as_bytes()));
        match source.backfill {
            Some((_, last)) if !is_backfill => {
                if seconds <= last {
                    return Some("it was logged before the table's backfill");
                }
                if seconds <= last.saturating_add(ONE_BACKFILL) {
                    if source.copied.len() >= MOST_EARLY || source.copied.contains(&hash()) {
                        return Some("it was logged while the table's backfill may have run");
                    }
                    source.note_logged(hash, seconds);
                }
            }
            None if !is_backfill => source.note_logged(hash, seconds),
            known => {
                let (first, last) = known.unwrap_or((seconds, seconds));
                if seconds < first.saturating_sub(ONE_BACKFILL)
                    || seconds > last.saturating_add(ONE_BACKFILL)
                {
                    return Some(
                        "it is from a second backfill, or from a long one whose files came out of \
                         order, which a replay mends",
                    );
                }
                source.backfill = Some((first.min(seconds), last.max(seconds)));
                let logged =
                    if source.early.is_empty() { None } else { source.early.get(&hash()).copied() };
                if logged.is_some_and(|logged| logged <= seconds.saturating_add(ONE_BACKFILL))
                    || source.forgotten_from.is_some_and(|logged| logged <= seconds)
                {
                    return Some("the log told of inserts that this backfill may have seen");
                }
                if source.copied.len() < MOST_EARLY {
                    source.copied.insert(hash());
                }
            }
        }
        None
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
        let Some(table) = tables.schema.table(&stake.target) else { return Ok(Vec::new()) };
        let mut causes = self.note_in_history(batch, stake, &tables, table).await?;
        if causes.iter().all(Option::is_none) {
            return Ok(Vec::new());
        }
        // An event that has been applied is no new row, and one that gives no row is not either.
        let (mut mapper, mut converter) = (Mapper::new(self.mapping.clone()), Converter::default());
        let mut key_of = |change: &Change| {
            let (shape, place) = (batch.shape.clone(), batch.place.clone());
            let mapped = mapper.map(Batch { shape, place, changes: vec![change.clone()] }).0?;
            Some(converter.convert(mapped, &tables.schema).0?.key(0).to_row())
        };
        let keys: Vec<Option<Row>> = batch
            .changes
            .iter()
            .zip(&causes)
            .map(|(change, cause)| cause.and_then(|_| key_of(change)))
            .collect();
        let values: Vec<_> =
            keys.iter().flatten().map(Row::view).collect::<HashSet<_>>().into_iter().collect();
        let columns = table.key_columns();
        let lookup =
            Lookup { table, by: &columns, values: &values, columns: &columns, limit: None };
        let present: HashSet<Row> = match values.is_empty() {
            true => HashSet::new(),
            false => patiently(|| self.catalog.target.read(lookup)).await?.into_iter().collect(),
        };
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
        table: &Table,
    ) -> Result<Vec<Option<&'static str>>, Fault> {
        let name =
            format!("{FOLDER}keyless-{:032x}.json", xxh3_128(table.name.to_lowercase().as_bytes()));
        let (shape, scope) = (&batch.shape, stake.scope.as_deref().unwrap_or_default());
        // Streams that share a table each have a backfill of their own.
        let stream = if stake.merges { shape.stream.as_str() } else { "" };
        let source = format!("{scope}/{stream}/{}.{}", shape.schema, shape.table);
        let says_backfill =
            ["backfill", "dump"].iter().any(|word| shape.read_method.contains(word));
        let mut histories = self.histories.0.lock().await;
        let (mut history, mut generation, mut is_saved) = match histories.remove(&name) {
            Some((history, generation)) => (history, generation, true),
            None => {
                let (saved, generation) =
                    versioned::read::<History>(&self.state, &name).await?.unzip();
                let first = self.first_history(saved.clone(), tables, table).await?;
                (first.clone(), generation, saved == Some(first))
            }
        };
        loop {
            let mut next = history.clone();
            next.sources.entry(source.clone()).or_default();
            let admit = |change: &Change| {
                let is_backfill = says_backfill || change.version.is_backfill();
                (is_backfill || change.op == Op::Insert)
                    .then(|| next.admit(&source, change, is_backfill))?
            };
            let causes = batch.changes.iter().map(admit).collect();
            if next != history || !is_saved {
                match self.state.swap(&name, versioned::encode(&next), generation).await {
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
            histories.insert(name, (next, generation));
            return Ok(causes);
        }
    }

    /// The history that a run starts from. A table that is empty has none.
    async fn first_history(
        &self,
        saved: Option<History>,
        tables: &Tables,
        table: &Table,
    ) -> Result<History, Fault> {
        let (target, key) = (&self.catalog.target, table.key_columns());
        if patiently(|| target.scan(table, &key, None, 1)).await?.is_empty() {
            return Ok(History::default());
        }
        if let Some(saved) = saved {
            return Ok(saved);
        }
        let shadow = shadow::find(&self.catalog.guarding.prefix, &tables.whole, &table.name);
        let mut newest = None;
        if let Some((shadow, time)) = shadow.and_then(|it| Some((it, it.position("timestamp")?))) {
            let (columns, mut after) = ([shadow.key_columns(), vec![time]].concat(), None::<Row>);
            loop {
                let page = patiently(|| {
                    target.scan(shadow, &columns, after.as_ref().map(Row::view), PAGE)
                })
                .await?;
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
