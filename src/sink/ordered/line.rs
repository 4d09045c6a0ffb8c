//! One shard's commits, one after another.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::OrderedSink;
use super::cascade::Resolver;
use super::net::{Known, Net, Obstacle};
use super::position::Positions;
use crate::db::target::{Attempts, Cost, RefusalCode, TargetError, Transaction, cost};
use crate::dead_letter::Tally;
use crate::model::{Classify, ErrorClass, Fault, Part, Timestamp, Writes};
use crate::retry::Backoff;
use crate::sink::guarded::outcome::Success;
use crate::sink::guarded::probe::Health;
use crate::source::{Cascade, Lapse, LapseKind, Point, Run, ShardName};

/// Transactions share a commit up to about so many bytes of rows.
const MOST_BYTES: usize = 4 << 20;
/// And so many cells, which leaves room for index entries.
const MOST_CELLS: usize = 40_000;

#[derive(Clone)]
pub struct Line {
    positions: Positions,
    shard: ShardName,
    /// The transaction that the position row holds.
    at: u64,
    merged: Arc<HashSet<String>>,
}

/// One thing that a transaction did.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// The write at this index. One of a new key stands for the delete of the old key too.
    Write(&'a Writes, usize),
    Cascade(&'a Cascade),
}

/// Each step with its transaction and row.
pub type Steps<'a> = Vec<([u64; 2], Step<'a>)>;

pub fn in_order<'a>(writes: &'a [Writes], run: &'a Run) -> Steps<'a> {
    let mut steps = Vec::with_capacity(writes.iter().map(Writes::len).sum());
    for batch in writes {
        let whole = batch.iter().enumerate().filter(|(_, write)| write.part != Part::OldKey);
        steps.extend(whole.map(|(at, write)| {
            (write.change.version.place().unwrap_or_default(), Step::Write(batch, at))
        }));
    }
    // The sort is stable, so a cascade follows the change that set it off.
    steps.extend(run.cascades.iter().map(|it| ([it.transaction, it.row], Step::Cascade(it))));
    steps.sort_by_key(|(place, _)| *place);
    steps
}

/// Why an attempt did not commit.
enum Failure {
    Obstacle(Obstacle),
    Target(TargetError),
}

impl From<TargetError> for Failure {
    fn from(error: TargetError) -> Self {
        Self::Target(error)
    }
}

/// When a commit took effect and how many rows it wrote; `None` if an earlier attempt had done it.
type Landed = Option<(Timestamp, usize)>;

impl Line {
    pub fn new(positions: Positions, shard: ShardName, at: u64, merged: HashSet<String>) -> Self {
        Self { positions, shard, at, merged: Arc::new(merged) }
    }

    /// Commits a run. After a lapse, its first transactions may have been committed.
    pub async fn commit(
        &mut self,
        sink: &OrderedSink,
        run: &Run,
        steps: &Steps<'_>,
    ) -> Result<Result<Vec<Success>, Lapse>, Fault> {
        // A run that was killed has committed more than its checkpoint shows.
        let fresh = steps.partition_point(|([transaction, _], _)| *transaction <= self.at);
        let mut done = vec![Success { tally: count(&steps[..fresh], false), ..Success::default() }];
        let mut parts = cut(steps, fresh, sink.pace.most_rows());
        // A filter may have taken all the changes for which a partial row is unfit.
        parts.extend((parts.is_empty() && !run.partial.is_empty()).then_some(fresh..fresh));
        parts.reverse();
        while let Some(part) = parts.pop() {
            let own = &steps[part.clone()];
            let last = own.last().map_or(self.at, |([transaction, _], _)| *transaction);
            let end = run.ends.get(run.ends.partition_point(|it| it.transaction < last));
            let end = end.filter(|_| !own.is_empty());
            sink.pace.admit(own.len()).await;
            match self.persist(sink, run, own, end).await? {
                Ok((landed, took)) => {
                    self.at = last;
                    let tally = Tally { commits: end.is_some().into(), ..count(own, true) };
                    let (commit, rows) = landed.map(|(at, rows)| ((at, took), rows as u64)).unzip();
                    let tables = tables_of(own);
                    sink.catalog.written.fetch_add(rows.unwrap_or(0), Ordering::Relaxed);
                    done.push(Success { tally, commit, rows: rows.unwrap_or(0), tables });
                }
                Err(Obstacle::Lapse(lapse)) => return Ok(Err(lapse)),
                Err(Obstacle::TooLarge(reason)) => match middle(steps, &part) {
                    Some(middle) => parts.extend([middle..part.end, part.start..middle]),
                    None => return Ok(Err(LapseKind::TooLarge.because(reason))),
                },
            }
        }
        Ok(Ok(done))
    }

    /// Attempts again after each abort and outage.
    async fn persist(
        &self,
        sink: &OrderedSink,
        run: &Run,
        steps: &[([u64; 2], Step<'_>)],
        end: Option<&Point>,
    ) -> Result<Result<(Landed, Duration), Obstacle>, Fault> {
        let (catalog, attempts) = (&*sink.catalog, Attempts::default());
        let (mut backoff, mut has_failed) = (Backoff::between(FIRST_PAUSE, LONGEST_PAUSE), false);
        loop {
            let (turn, moment) = (catalog.serialize().await, sink.probe.now());
            let (began, transaction) = (Instant::now(), catalog.target.begin_attempt(&attempts));
            let attempted = self.attempt(sink, transaction, run, steps, end).await;
            drop(turn);
            let error = match attempted {
                Ok(landed) => {
                    catalog.note_trouble(None);
                    return Ok(Ok((landed, began.elapsed())));
                }
                Err(Failure::Obstacle(obstacle)) => return Ok(Err(obstacle)),
                Err(Failure::Target(error)) => error,
            };
            // An outage is no reason to leave the mode.
            let may_be_outage = matches!(
                error,
                TargetError::Broke(_)
                    | TargetError::Refused { code: RefusalCode::FailedPrecondition, .. }
            );
            if may_be_outage {
                let health = sink.probe.await_writes(catalog, moment).await?;
                if !std::mem::replace(&mut has_failed, true) || matches!(health, Health::WasDown) {
                    continue;
                }
            }
            match error {
                TargetError::Refused { message, .. } => {
                    let reason = format!("the target refuses a transaction: {message}");
                    return Ok(Err(Obstacle::Lapse(LapseKind::Refusal.because(reason))));
                }
                TargetError::Broke(_) => {
                    return Ok(Err(Obstacle::TooLarge(format!("a commit keeps failing: {error}"))));
                }
                error if error.class() == ErrorClass::Unavailable => {
                    let fault = Fault::from(error);
                    catalog.note_trouble(Some(&fault).filter(|it| !it.is_conflict));
                    backoff.wait_out(&fault).await;
                }
                error => return Err(error.into()),
            }
        }
    }

    /// Without an `end` there are no steps, and it only examines the run.
    async fn attempt(
        &self,
        sink: &OrderedSink,
        mut transaction: Box<dyn Transaction>,
        run: &Run,
        steps: &[([u64; 2], Step<'_>)],
        end: Option<&Point>,
    ) -> Result<Landed, Failure> {
        let tables = sink.catalog.current();
        let resolver = Resolver::new(run, &sink.mapping, &tables, &self.merged);
        let resolver = resolver.map_err(Failure::Obstacle)?;
        let Some(end) = end else { return Ok(None) };
        let mut known = Known::default();
        let deciding = async {
            match self.positions.read_own(&mut *transaction, &self.shard).await? {
                held if held >= end.transaction => return Ok(None),
                held if held != self.at => return Err(TargetError::Fenced.into()),
                _ => {}
            }
            // Each round reads what the last one found that it lacks, all at once.
            loop {
                let mut net = Net::new(&tables, &known);
                let reduced =
                    steps.iter().try_for_each(|(_, step)| resolver.apply(&mut net, *step));
                let reduced = reduced.and_then(|()| net.spare_children());
                match net.finish() {
                    Ok(change) => return reduced.map(|()| Some(change)).map_err(Failure::Obstacle),
                    Err(wanted) => {
                        let read = known.read(&mut *transaction, &tables, wanted).await?;
                        read.map_err(Failure::Obstacle)?;
                    }
                }
            }
        };
        let change = match deciding.await {
            Ok(Some(change)) => change,
            other => {
                transaction.rollback().await;
                return other.map(|_| None);
            }
        };
        let advance = self.positions.advance(&self.shard, end, change.deleted_from(&tables));
        let mut mutations = change.mutations(&tables);
        let rows = mutations.iter().map(|it| it.rows().len()).sum();
        mutations.extend(advance.mutations());
        if !mutations.iter().map(cost).sum::<Cost>().fits() {
            transaction.rollback().await;
            let reason = format!("a transaction of {rows} rows does not fit one commit");
            return Err(Failure::Obstacle(Obstacle::TooLarge(reason)));
        }
        Ok(Some((transaction.commit(&mutations).await?, rows)))
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Groups the transactions from the step `start` on into commits.
fn cut(steps: &Steps<'_>, start: usize, most_rows: usize) -> Vec<Range<usize>> {
    let (mut parts, mut end) = (Vec::<Range<usize>>::new(), start);
    let (mut bytes, mut cells) = (0, 0);
    for transaction in steps[start..].chunk_by(|(one, _), (other, _)| one[0] == other[0]) {
        let (mut own_bytes, mut own_cells, mut goes_first) = (0, 0, false);
        for (_, step) in transaction {
            match *step {
                Step::Write(batch, at) => {
                    own_bytes += batch.row(at).packed().len();
                    own_cells += batch.header.layout.columns.len();
                }
                // Only what is committed is known to be spelled as its parent is.
                Step::Cascade(cascade) => goes_first |= cascade.is_collated,
            }
        }
        (bytes, cells, end) = (bytes + own_bytes, cells + own_cells, end + transaction.len());
        let has_room = !goes_first && bytes <= MOST_BYTES && cells <= MOST_CELLS;
        match parts.last_mut().filter(|part| has_room && end - part.start <= most_rows) {
            Some(part) => part.end = end,
            None => {
                parts.push(end - transaction.len()..end);
                (bytes, cells) = (own_bytes, own_cells);
            }
        }
    }
    parts
}

/// Where a transaction begins, near the middle of the part.
fn middle(steps: &Steps<'_>, part: &Range<usize>) -> Option<usize> {
    let starts = (part.start + 1..part.end).filter(|&at| steps[at].0[0] != steps[at - 1].0[0]);
    starts.min_by_key(|at| at.abs_diff(part.start.midpoint(part.end)))
}

fn batches<'a>(steps: &[([u64; 2], Step<'a>)]) -> impl Iterator<Item = &'a Writes> {
    steps.iter().filter_map(|(_, step)| match step {
        Step::Write(batch, _) => Some(*batch),
        Step::Cascade(_) => None,
    })
}

fn count(steps: &[([u64; 2], Step<'_>)], is_applied: bool) -> Tally {
    let mut tally = Tally::default();
    for batch in batches(steps) {
        let counts = tally.table(&batch.header.shape.table);
        *(if is_applied { &mut counts.applied } else { &mut counts.superseded }) += 1;
    }
    tally
}

fn tables_of(steps: &[([u64; 2], Step<'_>)]) -> Vec<String> {
    let names = batches(steps).map(|batch| &batch.header.layout.table);
    std::collections::BTreeSet::from_iter(names).into_iter().cloned().collect()
}
