//! What a cutback does otherwise than a cutover.
//!
//! The proof is the same, with the sides' parts exchanged. The old database's log names all that the
//! way back writes, and all that anyone else does. A reader of the change stream, apart from the
//! job's, names all that the application writes in Spanner.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Halt;
use super::rollback::require_none;
use crate::db::stream::ChangeStream;
use crate::model::{ErrorClass, Fault, Finding, Row};
use crate::ops::verify::pair::Pair;
use crate::ops::verify::sides::Sides;
use crate::retry::{Backoff, patiently};
use crate::run::reverse::{Saved, WayBack};
use crate::run::status;
use crate::sink::rollback::Routes;
use crate::source::change_stream::Reader;

pub struct Cutback(WayBack);

impl Cutback {
    pub(super) async fn check(sides: &Sides) -> Result<Self, Halt> {
        let cutback = Self(patiently(|| WayBack::open(&sides.file)).await?);
        cutback.require_everything(sides).await?;
        Ok(cutback)
    }

    /// What a comparison of rows does not show, by one reading of both schemas.
    pub(super) async fn require_fit(&self, sides: &Sides) -> Result<(), Halt> {
        let routes = self.require_everything(sides).await?;
        self.require_no_orphans(&routes).await
    }

    /// Spanner may have more than the mapping leads to. It gives the routes as they are now.
    async fn require_everything(&self, sides: &Sides) -> Result<Arc<Routes>, Halt> {
        let saved = Saved::read(status(&sides.file).await?.position.as_ref())?;
        let inspection = patiently(|| self.0.inspect()).await?;
        self.0.refuse(&inspection, &saved)?;
        require_none("not everything has come back", &self.0.problems(&inspection, &saved))?;
        Ok(inspection.routes)
    }

    /// Rows that stayed behind may refer to one that Spanner has deleted, and the other way round.
    async fn require_no_orphans(&self, routes: &Routes) -> Result<(), Halt> {
        let (sink, mut findings) = (&self.0.sink, Vec::new());
        for (shard, key) in patiently(|| sink.loose_keys(routes)).await? {
            if patiently(|| shard.writer.has_orphans(&key)).await? {
                let place = shard.place(&format!("foreign key {}", key.name));
                let remedy = format!("Delete or mend the rows of {};", key.orphans);
                findings.push(Finding::problem(place, "rows break it", remedy));
            }
        }
        require_none("the old database has orphans", &findings)
    }

    /// Moves the old database's counters past the keys that it has now.
    pub(super) async fn advance_counters(&self, sides: &Sides) -> Result<(), Fault> {
        for member in sides.pairs.values().flatten().flat_map(|pair| &pair.members) {
            let table = &member.table;
            for shard in self.0.sink.shards().iter().filter(|shard| shard.name == table.shard) {
                patiently(|| shard.writer.advance_counters(table)).await?;
            }
        }
        Ok(())
    }
}

/// Reads the change stream beside the job, to learn of every write without trusting the job.
pub struct StreamListener {
    stream: Arc<dyn ChangeStream>,
    reader: Reader,
}

impl StreamListener {
    /// It learns of every commit after its return.
    pub async fn open(stream: Arc<dyn ChangeStream>) -> Result<Self, Fault> {
        let reader = Reader::after(stream.clone(), patiently(|| stream.now()).await?);
        Ok(Self { stream, reader })
    }

    /// Gives `each` the key of every row that was written since the last call, or `None` where a
    /// change does not tell it. It returns their tables.
    pub async fn writes(
        &mut self,
        sides: &Sides,
        mut each: impl FnMut(&Pair, Option<Row>),
    ) -> Result<BTreeSet<String>, Fault> {
        let (head, mut backoff) = (patiently(|| self.stream.now()).await?, Backoff::default());
        let mut tables = BTreeSet::new();
        while self.reader.frontier() < head {
            let commits = match self.reader.advance().await {
                Err(fault) if fault.class() == ErrorClass::Unavailable => {
                    backoff.wait_out(&fault).await;
                    continue;
                }
                commits => commits?,
            };
            for (shape, change) in commits.into_iter().flat_map(|commit| commit.changes) {
                let Some(Ok(pair)) = sides.pairs.get(&shape.table) else { continue };
                let key = shape.positions(&pair.plan().layout.columns[..pair.plan().key_len]);
                each(pair, key.map(|key| change.row.view().pick(&key)));
                tables.extend((!tables.contains(&shape.table)).then(|| shape.table.clone()));
            }
        }
        Ok(tables)
    }
}
