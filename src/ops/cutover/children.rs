//! Follows the source's foreign keys from changed rows to all that they can reach, on both sides.
//!
//! A child may match its parent only by the source's collation: `Ops` under `ops`. The target
//! compares bytes, so it does not find such a child by its parent's value, and once a cascade has
//! deleted it the source does not either. So these variants are gathered beforehand, by one scan and
//! then from the log, and are looked up whenever their link reaches any child.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::links::{Effect, Link, MOST_VALUES, refers};
use super::tracker::Tracker;
use crate::db::driver::{Table, unless_refused};
use crate::db::target::Lookup;
use crate::model::{Fault, Row};
use crate::ops::verify::compare::Candidate;
use crate::ops::verify::pair::Pair;
use crate::retry::patiently;
use crate::sink::guarded::view::Matcher;
use crate::source::live::narrowed;

const VALUES_AT_ONCE: usize = 2_000;

/// By link: the values of children that no parent has exactly; `None` if there are too many.
pub type Variants = BTreeMap<usize, Option<BTreeSet<Row>>>;

impl Tracker<'_> {
    pub(super) async fn scan_for_variants(&mut self) -> Result<(), Fault> {
        for (at, link) in self.links.all.iter().enumerate().filter(|(_, link)| link.is_collated) {
            let children = Table { key: Vec::new(), ..narrowed(&link.child, &link.key.columns) };
            let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<Row>>(1);
            let checking = async {
                while let Some(rows) = receiver.recv().await {
                    self.add_variants(at, BTreeSet::from_iter(rows)).await?;
                }
                Ok(())
            };
            tokio::try_join!(link.driver.read_all(&children, sender), checking)?;
        }
        Ok(())
    }

    /// Keeps those of these values of children that no parent has exactly.
    async fn add_variants(&mut self, at: usize, mut values: BTreeSet<Row>) -> Result<(), Fault> {
        let Link { driver, child, key, .. } = &self.links.all[at];
        let known = self.variants.entry(at).or_insert(Some(BTreeSet::new()));
        values.retain(refers);
        let Some(variants) = known.as_mut().filter(|_| !values.is_empty()) else { return Ok(()) };
        let asked = Vec::from_iter(values.iter().cloned());
        // The user may not read a parent that is not migrated, and then any value may be a variant.
        let parents = unless_refused(patiently(|| driver.read_parents(child, key, &asked)).await)?;
        parents.iter().flatten().for_each(|parent| _ = values.remove(parent));
        variants.append(&mut values);
        known.take_if(|variants| variants.len() > MOST_VALUES);
        Ok(())
    }

    /// Turns the children that were reached into rows to compare, at any depth.
    pub(super) async fn find_children(&mut self) -> Result<(), Fault> {
        let Self { sides, links, .. } = *self;
        for (link, values) in std::mem::take(&mut self.reached.spelled) {
            self.add_variants(link, values).await?;
        }
        // Foreign keys may form a cycle.
        let mut seen = HashSet::new();
        while let Some(((at, effect), mut values)) = self.reached.values.pop_first() {
            match self.variants.get(&at) {
                Some(Some(variants)) => values.extend(variants.iter().cloned()),
                Some(None) => drop(self.reached.lost.insert(at)),
                None => {}
            }
            values.retain(|values| seen.insert((at, effect as u8, values.clone())));
            for values in Vec::from_iter(values).chunks(VALUES_AT_ONCE) {
                self.visit(at, effect, values).await?;
            }
        }
        let mut given_up = BTreeSet::new();
        while let Some(at) = self.reached.lost.pop_first() {
            // A log that has its cascades names these rows itself.
            let Link { child, is_hidden: true, .. } = &links.all[at] else { continue };
            if given_up.insert(at) {
                let pair = sides.member(&child.shard, &child.name);
                self.whole.extend(pair.map(|(pair, _)| pair.table.name.clone()));
                self.reached.lost.extend(links.from(&child.shard, &child.name).map(|(at, _)| at));
            }
        }
        Ok(())
    }

    /// Notes the children that either side has under these values, and what they reach in turn.
    async fn visit(&mut self, at: usize, effect: Effect, values: &[Row]) -> Result<(), Fault> {
        let Self { sides, links, .. } = *self;
        let Link { driver, child, key, is_collated, .. } = &links.all[at];
        let found = sides.member(&child.shard, &child.name).and_then(|(pair, index)| {
            Some((pair, index, Matcher::of(&pair.members[index].plan, &key.columns).ok()?))
        });
        let Some((pair, index, matcher)) = found else {
            self.reached.lost.insert(at);
            return Ok(());
        };
        let member = &pair.members[index];
        let rows = patiently(|| driver.read_where(child, &key.columns, values)).await?;
        let held = rows_where(pair, &matcher, values).await?;

        for (next, link) in links.from(&child.shard, &child.name) {
            let referred = link.referred(member.shape()).unwrap_or_default();
            if effect == Effect::Updated && !referred.iter().any(|it| key.columns.contains(it)) {
                continue;
            }
            let in_source = rows.iter().map(|row| row.view().pick(&referred));
            self.reached.add(links, next, effect, in_source);
            // A row that the source has lost and the target never had leads nowhere.
            match link.values_in(sides, &pair.plan().layout.columns, &held) {
                Some(values) if !member.plan.projection.has_filter() => {
                    self.reached.add(links, next, effect, values);
                }
                _ => drop(self.reached.lost.insert(next)),
            }
        }
        if *is_collated {
            let spelled = self.reached.spelled.entry(at).or_default();
            spelled.extend(rows.iter().map(|row| row.view().pick(&key.columns)));
        }
        if pair.is_numbered() {
            let has_any = !(rows.is_empty() && held.is_empty());
            self.whole.extend(has_any.then(|| pair.table.name.clone()));
        } else {
            self.add(pair, pair.expect(index, rows).iter().map(|it| it.candidate()));
            self.add(pair, held.iter().map(|row| Candidate::in_target(pair.key_of(row).to_row())));
        }
        Ok(())
    }
}

/// The target's rows that have one of these values of the source.
async fn rows_where(pair: &Pair, matcher: &Matcher<'_>, values: &[Row]) -> Result<Vec<Row>, Fault> {
    let values: BTreeSet<_> = values.iter().filter_map(|row| matcher.convert(row.view())).collect();
    let values: Vec<_> = values.iter().map(Row::view).collect();
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let (table, by, columns) = (&pair.table, matcher.positions(), pair.columns());
    let lookup = Lookup { table, by: &by, values: &values, columns: &columns, limit: None };
    patiently(|| pair.target.read(lookup)).await
}
