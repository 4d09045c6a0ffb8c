//! The rows that may have changed since they were compared, and their next comparison.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::links::{Effect, Links, Reached};
use super::listener::{Writes, Written};
use super::spellings::Spellings;
use crate::model::{Fault, Row};
use crate::ops::verify::TableReport;
use crate::ops::verify::balance::Balance;
use crate::ops::verify::lookups::trace;
use crate::ops::verify::pair::{Origin, Pair};
use crate::ops::verify::reading::{Entry, Reading, Suspect};
use crate::ops::verify::recheck::{differing, judge_strays, keys_of, recheck};
use crate::ops::verify::sides::Sides;
use crate::run::watch::{Note, Request};

/// Past this many rows, a table is compared whole instead.
const MOST_ROWS: usize = 1_000_000;
/// So many rows are judged at once.
const ROWS_PER_RECHECK: usize = 20_000;
const MOST_LISTED: usize = 100;

/// What is still to be compared, by the target's table.
#[derive(Default)]
pub struct Changed {
    rows: BTreeMap<String, BTreeSet<Suspect>>,
    pub reached: Reached,
    pub spellings: Spellings,
    /// Tables whose changed rows are not known.
    pub whole: BTreeSet<String>,
    pub compared: u64,
    /// The tables that were found to differ.
    pub differing: BTreeMap<String, TableReport>,
    /// Their mismatches, by table and key, so that each counts once.
    counted: HashSet<(String, String)>,
}

impl Changed {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.reached.is_empty() && self.whole.is_empty()
    }

    /// Takes in what the log has shown, and gives the tables of the target that it concerns.
    pub fn hear(&mut self, sides: &Sides, writes: Writes) -> BTreeSet<String> {
        let mut tables = BTreeSet::new();
        for ((shard, table), written) in writes.tables {
            let Some((pair, index)) = sides.member(&shard, &table) else { continue };
            tables.insert(pair.table.name.clone());
            let Written::Rows { rows, .. } = written else {
                self.whole.insert(pair.table.name.clone());
                continue;
            };
            let (member, rows) = (&pair.members[index], Vec::from_iter(rows));
            let (mut keys, placed): (HashSet<_>, _) = if member.is_placed_by_key() {
                (rows.iter().cloned().collect(), pair.place(index, &rows))
            } else {
                let key = member.table.key_columns();
                (
                    rows.iter().map(|row| row.view().pick(&key)).collect(),
                    pair.place_rows(index, rows),
                )
            };
            placed.iter().for_each(|it| _ = keys.remove(&it.origin.key));
            let placed = placed.into_iter().map(|it| (it.key, it.origin));
            // A row whose key cannot be converted is missing, if the source still has it.
            let others = keys.into_iter().map(|key| (None, Origin { member: index, key }));
            self.add(pair, placed.chain(others).map(|(key, it)| Suspect { key, origin: Some(it) }));
        }
        self.reached.merge(writes.reached);
        tables
    }

    /// Takes in what a commit of the job has touched.
    pub fn note(&mut self, sides: &Sides, links: &Links, request: &Request, note: Note) {
        for (table, touched) in note.tables {
            let (Some(Ok(pair)), Some(held)) =
                (sides.pairs.get(&table), request.tables.get(&table))
            else {
                continue;
            };
            for member in pair.members.iter().filter(|_| !touched.released.is_empty()) {
                for (at, link) in links.from(&member.table.shard, &member.table.name) {
                    match link.values_in(sides, held, &touched.released) {
                        Some(values) => self.reached.add(links, at, Effect::Deleted, values),
                        None => drop(self.reached.lost.insert(at)),
                    }
                }
            }
            self.add_keys(pair, touched.keys);
        }
    }

    pub fn add_keys(&mut self, pair: &Pair, keys: impl IntoIterator<Item = Row>) {
        self.add(pair, keys.into_iter().map(|key| Suspect { key: Some(key), origin: None }));
    }

    pub fn add(&mut self, pair: &Pair, suspects: impl IntoIterator<Item = Suspect>) {
        let (name, mut suspects) = (&pair.table.name, suspects.into_iter().peekable());
        if suspects.peek().is_none() || self.whole.contains(name) {
            return;
        }
        let rows = self.rows.entry(name.clone()).or_default();
        rows.extend(suspects);
        if pair.is_numbered() || rows.len() > MOST_ROWS {
            self.rows.remove(name);
            self.whole.insert(name.clone());
        }
    }

    /// Compares the rows that are known by key. Those that are still changing stay.
    pub async fn compare_rows(
        &mut self,
        sides: &Sides,
        links: &Links,
        balance: &mut Balance,
    ) -> Result<(), Fault> {
        self.find_children(sides, links).await?;
        for (table, suspects) in std::mem::take(&mut self.rows) {
            let Some(Ok(pair)) = sides.pairs.get(&table) else { continue };
            let mut suspects = Vec::from_iter(suspects);
            // A key that is known with its origin need not be compared without it too.
            suspects.reverse();
            suspects.dedup_by(|bare, other| bare.origin.is_none() && bare.key == other.key);
            for suspects in suspects.chunks(ROWS_PER_RECHECK) {
                self.judge(sides, pair, suspects.to_vec(), balance).await?;
            }
        }
        Ok(())
    }

    async fn judge(
        &mut self,
        sides: &Sides,
        pair: &Pair,
        mut suspects: Vec<Suspect>,
        balance: &mut Balance,
    ) -> Result<(), Fault> {
        self.compared += suspects.len() as u64;
        let (table, was_keyed) = (&pair.table.name, pair.is_keyed());
        // Such a row names only its last writer, which may have taken another row's place.
        if was_keyed && !pair.is_traced_by_key() {
            for (key, origins) in trace(pair, keys_of(&suspects)).await? {
                let claim = |origin| Suspect { key: Some(key.clone()), origin: Some(origin) };
                suspects.extend(origins.into_iter().map(claim));
            }
        }
        // Most agree at once, and only the others need the job to catch up again.
        let suspects = differing(pair, &suspects).await?;
        let entries = suspects.into_iter().map(|row| (Entry { row, digest: 0 }, 1));
        balance.add(Reading::Known(entries.collect())).await?;
        let verdict = recheck(sides, pair, balance).await?;
        let strays = judge_strays(pair, verdict.strays).await?;
        if pair.trust.failure().is_some() || was_keyed != pair.is_keyed() {
            self.whole.insert(table.clone());
            return Ok(());
        }
        self.add(pair, verdict.changing.into_iter().chain(strays.changing));
        for mismatch in verdict.mismatches.into_iter().chain(strays.mismatches) {
            if self.counted.insert((table.clone(), mismatch.key.clone())) {
                let report =
                    self.differing.entry(table.clone()).or_insert_with(|| TableReport::new(table));
                report.count(&mismatch);
                report.listed.extend((report.listed.len() < MOST_LISTED).then_some(mismatch));
            }
        }
        Ok(())
    }
}
