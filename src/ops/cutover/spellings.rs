//! Children that match their parent only by the source's collation: `Ops` under `ops`.
//!
//! The target compares bytes, so it does not find them by their parent's value, and once a cascade
//! has taken them the source no longer knows them. So their spellings are gathered beforehand: by
//! one scan before the verification, and from the log after it. They are looked for whenever their
//! link reaches any child.

use std::collections::{BTreeMap, BTreeSet};

use super::links::{Link, Links, MOST_VALUES, refers};
use crate::db::driver::Table;
use crate::model::{ErrorClass, Fault, Row};
use crate::ops::verify::sides::{Shard, Sides};
use crate::retry::patiently;
use crate::source::live::narrowed;

/// By loose link: the values of children that no parent has exactly; `None` if they are not known.
#[derive(Default)]
pub struct Spellings(BTreeMap<usize, Option<BTreeSet<Row>>>);

impl Spellings {
    pub async fn gather(&mut self, sides: &Sides, links: &Links) -> Result<(), Fault> {
        for (at, link) in links.all.iter().enumerate().filter(|(_, link)| link.is_loose) {
            let Some(shard) = shard_of(sides, link) else { continue };
            let children = Table { key: Vec::new(), ..narrowed(&link.child, &link.key.columns) };
            let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<Row>>(1);
            let checking = async {
                while let Some(rows) = receiver.recv().await {
                    self.check(sides, links, at, BTreeSet::from_iter(rows)).await?;
                }
                Ok(())
            };
            tokio::try_join!(shard.driver.read_all(&children, sender), checking)?;
        }
        Ok(())
    }

    /// Keeps those of these values of children that no parent has exactly.
    pub async fn check(
        &mut self,
        sides: &Sides,
        links: &Links,
        at: usize,
        mut values: BTreeSet<Row>,
    ) -> Result<(), Fault> {
        let (link, known) = (&links.all[at], self.0.entry(at).or_insert(Some(BTreeSet::new())));
        let (Some(shard), Some(odd)) = (shard_of(sides, link), known.as_mut()) else {
            return Ok(());
        };
        values.retain(refers);
        let asked = Vec::from_iter(values.iter().cloned());
        match patiently(|| shard.driver.read_parents(&link.child, &link.key, &asked)).await {
            Ok(found) => found.iter().for_each(|parent| _ = values.remove(parent)),
            // The user may not read a parent that is not migrated, and then any value may be one.
            Err(fault) if fault.class() != ErrorClass::Unavailable => tracing::debug!("{fault}"),
            Err(fault) => return Err(fault),
        }
        odd.append(&mut values);
        known.take_if(|odd| odd.len() > MOST_VALUES);
        Ok(())
    }

    pub fn of(&self, link: usize) -> Option<Vec<Row>> {
        self.0
            .get(&link)
            .map_or(Some(Vec::new()), |odd| Some(odd.as_ref()?.iter().cloned().collect()))
    }
}

fn shard_of<'a>(sides: &'a Sides, link: &Link) -> Option<&'a Shard> {
    sides.shards.iter().find(|shard| shard.name == link.child.shard)
}
