//! Follows the source's foreign keys from changed rows to all that they can reach, on both sides.

use std::collections::{BTreeSet, HashSet};

use super::changed::Changed;
use super::links::{Effect, Link, Links};
use crate::db::target::Lookup;
use crate::model::{Fault, Row};
use crate::ops::verify::pair::Pair;
use crate::ops::verify::reading::Suspect;
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::sink::guarded::view::Matcher;

const VALUES_AT_ONCE: usize = 2_000;

impl Changed {
    /// Turns the children that were reached into rows to compare, at any depth.
    pub(super) async fn find_children(
        &mut self,
        sides: &Sides,
        links: &Links,
    ) -> Result<(), Fault> {
        for (link, values) in std::mem::take(&mut self.reached.spelled) {
            self.spellings.check(sides, links, link, values).await?;
        }
        // It ends the walk round a cycle.
        let mut seen = HashSet::new();
        while let Some(((at, effect), mut values)) = self.reached.values.pop_first() {
            match self.spellings.of(at) {
                Some(odd) => values.extend(odd),
                None => drop(self.reached.lost.insert(at)),
            }
            values.retain(|values| seen.insert((at, effect as u8, values.clone())));
            for values in Vec::from_iter(values).chunks(VALUES_AT_ONCE) {
                self.visit(sides, links, at, effect, values).await?;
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
    async fn visit(
        &mut self,
        sides: &Sides,
        links: &Links,
        at: usize,
        effect: Effect,
        values: &[Row],
    ) -> Result<(), Fault> {
        let Link { child, key, is_loose, .. } = &links.all[at];
        let found = sides.member(&child.shard, &child.name).and_then(|(pair, index)| {
            Some((pair, index, Matcher::of(&pair.members[index].plan, &key.columns).ok()?))
        });
        let Some((pair, index, matcher)) = found else {
            self.reached.lost.insert(at);
            return Ok(());
        };
        let member = &pair.members[index];
        let rows = patiently(|| member.driver.read_where(child, &key.columns, values)).await?;
        let held = rows_where(pair, &matcher, values).await?;

        for (next, link) in links.from(&child.shard, &child.name) {
            let referred = link.referred(member.shape()).unwrap_or_default();
            if effect == Effect::Updated && !referred.iter().any(|it| key.columns.contains(it)) {
                continue;
            }
            self.reached.add(
                links,
                next,
                effect,
                rows.iter().map(|row| row.view().pick(&referred)),
            );
            // A row that the source has lost and the target never had leads nowhere.
            match link.values_in(sides, &pair.plan().layout.columns, &held) {
                Some(values) if !member.plan.projection.has_filter() => {
                    self.reached.add(links, next, effect, values);
                }
                _ => drop(self.reached.lost.insert(next)),
            }
        }
        if *is_loose {
            let spelled = self.reached.spelled.entry(at).or_default();
            spelled.extend(rows.iter().map(|row| row.view().pick(&key.columns)));
        }
        if pair.is_numbered() {
            let has_any = !(rows.is_empty() && held.is_empty());
            self.whole.extend(has_any.then(|| pair.table.name.clone()));
        } else {
            let expected = pair.expect(index, rows).into_iter();
            self.add(pair, expected.map(|it| Suspect { key: it.key, origin: Some(it.origin) }));
            self.add_keys(pair, held.iter().map(|row| pair.key_of(row).to_row()));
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
