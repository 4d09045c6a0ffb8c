//! One shard's commits, one after another.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::RollbackError;
use super::apply::apply;
use super::net::{Chain, Step, reduce};
use super::position::{Place, Position, Refusals, Tables};
use super::routes::Routes;
use crate::db::driver::Writer;
use crate::db::stream::CommitTime;
use crate::dead_letter::Letter;
use crate::model::{Fault, Refusal, Tag, Timestamp};
use crate::sink::guarded::outcome::Success;

pub struct Line {
    shard: usize,
    tables: Tables,
    /// As this run last wrote it.
    pub position: Position,
    /// As of that. `None` while a transaction is open, or after one whose end is unknown.
    pub refusals: Option<Refusals>,
}

/// What became of the changes of one commit.
#[derive(Default)]
pub struct Committed {
    pub success: Success,
    pub letters: Vec<Letter>,
}

impl Line {
    /// Makes this run the one that may write.
    pub async fn claim(writer: &dyn Writer, shard: usize, job: &str) -> Result<Self, Fault> {
        let tables = Tables::find(writer, job).await?.ok_or(RollbackError::Gone)?;
        let mut writing = writer.begin().await?;
        let held = tables.lock(&mut *writing).await?;
        let position = Position { generation: held.generation + 1, ..held };
        tables.set(&mut *writing, position).await?;
        let refusals = Some(tables.refusals(&mut *writing).await?);
        writing.commit().await?;
        Ok(Self { shard, tables, position, refusals })
    }

    /// One attempt at whole transactions or letters. If `doubts_refusals`, it gives `None` and
    /// commits nothing once a change is refused.
    pub async fn commit(
        &mut self,
        writer: &dyn Writer,
        routes: &Routes,
        steps: &[Step<'_>],
        doubts_refusals: bool,
    ) -> Result<Option<Committed>, Fault> {
        let (began, known) = (Instant::now(), self.refusals.take());
        let mut writing = writer.begin().await?;
        let held = self.tables.lock(&mut *writing).await?;
        let own = self.position;
        if held.generation > own.generation {
            return Err(RollbackError::Fenced.into());
        } else if held.generation < own.generation
            || held.commits < own.commits
            || held.through < own.through
        {
            return Err(RollbackError::WentBack.into());
        }
        let mut refusals = match known.filter(|_| held == own) {
            Some(known) => known,
            None => self.tables.refusals(&mut *writing).await?,
        };

        let (mut done, mut fresh, mut through) = (Committed::default(), Vec::new(), held.through);
        for &step in steps {
            let at = CommitTime(step.place()[0]);
            match (step.change.redelivery.is_some(), refusals.at(&step.place())) {
                (true, Some(_)) => fresh.push(step),
                (false, _) if at > held.through => {
                    fresh.push(step);
                    through = at;
                }
                // It was read before, by a run that committed more than its checkpoint shows.
                (false, Some(refusal)) => done.refuse(step, refusal.clone()),
                (_, None) => done.count(step, false),
            }
        }
        let (chains, mut edits) = reduce(&fresh, routes, self.shard);
        apply(&mut *writing, &mut edits).await?;
        if doubts_refusals && edits.iter().any(|edit| edit.refusal.is_some()) {
            return Ok(None);
        }
        let mut changed = BTreeSet::new();
        for (chain, edit) in chains.iter().zip(edits) {
            done.conclude(chain, edit.refusal, &mut refusals, &mut changed);
        }
        if !changed.is_empty() {
            self.tables.store(&mut *writing, &refusals, &changed).await?;
        }
        let commits = held.commits + u64::from(!fresh.is_empty());
        let position = Position { commits, through, ..held };
        self.tables.set(&mut *writing, position).await?;
        writing.commit().await?;
        (self.position, self.refusals) = (position, Some(refusals));
        if !fresh.is_empty() {
            let tables = BTreeSet::from_iter(fresh.iter().map(|step| &step.shape.table));
            done.success.tables = tables.into_iter().cloned().collect();
            done.success.commit = Some((Timestamp::now(), began.elapsed()));
            done.success.tally.commits = 1;
        }
        Ok(Some(done))
    }
}

impl Committed {
    fn count(&mut self, step: Step<'_>, is_applied: bool) {
        let tables = &mut self.success.tally.tables;
        let counts = match tables.get_mut(&step.shape.table) {
            Some(counts) => counts,
            None => tables.entry(step.shape.table.clone()).or_default(),
        };
        *(if is_applied { &mut counts.applied } else { &mut counts.superseded }) += 1;
    }

    /// No later change frees what a row lacks, since the rest of its transaction is applied.
    fn refuse(&mut self, step: Step<'_>, refusal: Refusal) {
        let place = CommitTime(step.place()[0]).to_string();
        self.letters
            .push(Letter::of(step.shape, &place, step.change, refusal).moved_to(Tag::Severe));
    }

    /// Gives each change of a chain its outcome, and notes the places where `refusals` changes.
    fn conclude(
        &mut self,
        Chain { steps, is_keyed }: &Chain<'_>,
        refusal: Option<Refusal>,
        refusals: &mut Refusals,
        changed: &mut BTreeSet<Place>,
    ) {
        let Some(&last) = steps.last() else { return };
        if !refusals.is_empty() {
            let mut ended = Vec::from_iter(steps.iter().map(|step| step.place()));
            if *is_keyed {
                ended.extend(refusals.of_row(last.digest()).filter(|it| *it <= last.place()));
            }
            changed.extend(ended.into_iter().filter(|place| refusals.remove(place)));
        }
        self.success.rows += u64::from(refusal.is_none());
        for &step in steps {
            match &refusal {
                Some(refusal) if !is_keyed || step.place() == last.place() => {
                    refusals.insert(step.place(), step.digest(), refusal.clone());
                    changed.insert(step.place());
                    self.refuse(step, refusal.clone());
                }
                _ => self.count(step, refusal.is_none()),
            }
        }
    }
}
