//! Learns of every change to either side, from before a verification until the fence.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::changed::Changed;
use super::links::Links;
use super::listener::{Listener, Writes, Written, interrupted};
use crate::db::driver::Catalog;
use crate::model::Fault;
use crate::ops::verify::balance::Balance;
use crate::ops::verify::sides::Sides;
use crate::run::watch::Watch;

const KEEP_UP_EVERY: Duration = Duration::from_secs(10);

pub struct Tracker<'a> {
    sides: &'a Sides,
    links: Arc<Links>,
    listener: Listener,
    watch: &'a Watch,
    /// Each shard's, as it was last read.
    catalogs: Vec<Catalog>,
    balance: Balance,
    pub changed: &'a mut Changed,
    /// How many notes the job has left.
    pub notes: usize,
}

impl<'a> Tracker<'a> {
    pub async fn start(
        sides: &'a Sides,
        links: Arc<Links>,
        watch: &'a Watch,
        changed: &'a mut Changed,
    ) -> Result<Self, Fault> {
        let listener = Listener::start(sides, &links).await?;
        changed.spellings.gather(sides, &links).await?;
        let catalogs = sides.shards.iter().map(|shard| shard.catalog.clone()).collect();
        let balance = Balance::open().await?;
        Ok(Self { sides, links, listener, watch, catalogs, balance, changed, notes: 0 })
    }

    /// Takes in what the source's log has named, and gives the tables of the target that it concerns.
    pub async fn hear_log(&mut self) -> Result<BTreeSet<String>, Fault> {
        Ok(self.changed.hear(self.sides, self.listener.writes().await?))
    }

    /// The same for the changes that only the catalog tells of.
    pub async fn hear_catalog(&mut self) -> Result<BTreeSet<String>, Fault> {
        let mut writes = Writes::default();
        for (shard, known) in self.sides.shards.iter().zip(&mut self.catalogs) {
            let catalog = shard.driver.catalog().await?;
            let outline = |of: &Catalog| {
                Vec::from_iter(of.tables.iter().map(|it| (it.shape(), it.foreign_keys.clone())))
            };
            if outline(&catalog) != outline(known) {
                return Err(interrupted());
            }
            for (old, new) in known.tables.iter().zip(&catalog.tables) {
                if shard.driver.rewritten(old, new) {
                    writes.tables.insert((shard.name.clone(), new.name.clone()), Written::Unknown);
                }
            }
            *known = catalog;
        }
        Ok(self.changed.hear(self.sides, writes))
    }

    /// Takes in what the job has written.
    pub async fn hear_job(&mut self) -> Result<(), Fault> {
        let Self { sides, links, watch, changed, .. } = self;
        self.notes += watch.take(|note| changed.note(sides, links, &watch.request, note)).await?;
        Ok(())
    }

    pub async fn compare_rows(&mut self) -> Result<(), Fault> {
        self.changed.compare_rows(self.sides, &self.links, &mut self.balance).await
    }

    /// Compares the rows that have changed so far, while the source is still being written.
    pub async fn catch_up(&mut self) -> Result<(), Fault> {
        self.hear_log().await?;
        self.sides.catch_up().await?;
        self.hear_job().await?;
        self.compare_rows().await
    }

    /// Does that now and then, so that the changes of a long verification do not pile up.
    pub async fn keep_up(&mut self, until: &CancellationToken) -> Result<(), Fault> {
        while until.run_until_cancelled(tokio::time::sleep(KEEP_UP_EVERY)).await.is_some() {
            self.catch_up().await?;
        }
        Ok(())
    }
}
