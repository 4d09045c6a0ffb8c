//! Carries a planned commit through to an outcome for each of its entries.
//!
//! The first attempt checks no constraint. If the target refuses it, the next reads what blocks each row and
//! leaves those out. What is still refused is halved until the refused rows stand alone, and so is
//! what keeps failing without an answer. A row is blamed only once a [`Probe`] has cleared the
//! database.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::attempt::{self, Checks, Settled};
use super::bulk::Bulk;
use super::collapse::collapse;
use super::entry::Entry;
use super::outcome::Committed;
use super::pace::Pace;
use super::plan::Commit;
use super::probe::{Health, Moment, Probe};
use super::record::Fence;
use super::refusal;
use crate::beam::lock;
use crate::db::target::{Attempts, RefusalCode, TargetError};
use crate::model::{Classify, ErrorClass, Fault, Reason, Refusal, Uniqueness, VersionKind};
use crate::retry::Backoff;
use crate::schema::cache::{SchemaCache, Shadows, Tables};

/// So many aborts in a row mean contention that fewer transactions would ease.
const ABORTS_AS_PUSHBACK: u32 = 3;
/// How often a commit is sent again unchanged after each kind of failure.
const MOST_ABORTS: u32 = 32;
const MOST_OUTAGES: u32 = 7;
const MOST_BREAKS: u32 = 1;
/// It is not for its size that a commit of so few rows fails.
const FEW_ROWS: usize = 16;
/// A row that breaks its commits becomes a letter after so many rounds and the first of these times
/// if other rows of its table have been written, and otherwise after the second.
const ROUNDS: u32 = 3;
const PATIENCE: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(1_800)];
/// How far the source's clock may be ahead of Spanner's.
const CLOCK_SKEW_SECONDS: i64 = 60;

/// Shared by all the workers of a process.
pub struct Committer {
    pub catalog: Arc<SchemaCache>,
    pub pace: Pace,
    pub fence: SetOnce<Option<Fence>>,
    probe: Probe,
    /// When each table was last written, once any commit has kept failing.
    written_at: OnceLock<Mutex<HashMap<String, Instant>>>,
}

/// Some of a planned commit.
struct Part {
    commit: Commit,
    finds_blockers: bool,
    /// How often it was refused just before a probe that passed.
    refusals: u32,
    /// How many rounds of its attempts have ended without an answer, and when the first did.
    rounds: Option<(u32, Instant)>,
    /// The rows of the part that it is half of, if that one broke.
    broke_at: Option<usize>,
}

impl Part {
    fn new(commit: Commit, finds_blockers: bool) -> Self {
        Self { commit, finds_blockers, refusals: 0, rounds: None, broke_at: None }
    }

    fn of(entries: impl IntoIterator<Item = Entry>) -> Self {
        Self::new(Commit { wave: 0, runs: collapse(entries) }, false)
    }

    /// The first half comes last, and so is taken first.
    fn halves(self, finds_blockers: bool) -> impl Iterator<Item = Self> {
        self.commit.halve().into_iter().rev().map(move |half| Self::new(half, finds_blockers))
    }
}

/// A planned commit on its way.
struct Course {
    began: Instant,
    /// The `broke_at` of the last part, if that passed.
    half_passed: Option<usize>,
    work: Vec<Part>,
    done: Committed,
    pauses: Backoff,
}

impl Course {
    fn new(work: Vec<Part>) -> Self {
        let (half_passed, done, pauses) = Default::default();
        Self { began: Instant::now(), half_passed, work, done, pauses }
    }
}

impl Committer {
    pub fn new(catalog: Arc<SchemaCache>, pace: Pace) -> Self {
        let (fence, probe, written_at) = Default::default();
        Self { catalog, pace, fence, probe, written_at }
    }

    pub async fn commit(&self, commit: Commit, checks: Checks) -> Result<Committed, Fault> {
        let checks = Checks { fence: self.fence.wait().await.clone(), ..checks };
        // Most of what repair tries stays blocked, so it pays afterwards, for what it wrote.
        self.pace.admit(if checks.finds_blockers { 0 } else { commit.rows() }).await;
        let work = by_kind(commit).map(|commit| Part::new(commit, checks.finds_blockers)).collect();
        self.finish(Course::new(work), checks).await
    }

    /// Commits a bulk. Rows that need a decision, and all after a failure, get ordinary attempts.
    pub async fn insert(&self, bulk: Bulk) -> Result<Committed, Fault> {
        let checks = Checks { fence: self.fence.wait().await.clone(), ..Checks::default() };
        self.pace.admit(bulk.rows()).await;
        let (mut course, kind) = (Course::new(Vec::new()), bulk.version().kind());
        let tables = self.catalog.guarded(kind).await?;
        let table = attempt::bulk::table_for(&tables, &bulk);
        let Some(table) = table.filter(|_| bulk.rows() <= self.pace.bearable_rows()) else {
            course.work.push(Part::of(bulk.entries()));
            return self.finish(course, checks).await;
        };
        let (shadows, attempts) = (shadows(&tables, kind)?, Attempts::default());
        let attempt = || {
            let transaction = self.catalog.target.begin_attempt(&attempts);
            attempt::bulk::attempt(transaction, &tables, shadows, (table, &bulk), &checks)
        };
        let moment = self.probe.now();
        match self.persist(attempt).await {
            Ok((inserted, took)) => {
                if let Some(at) = inserted.committed_at {
                    self.note_commit([&bulk.header().layout.table]);
                    let rows = bulk.rows() - inserted.undecided.len();
                    course.done.record_inserts(bulk.header(), rows as u64, (at, took));
                }
                course.work.push(Part::of(inserted.undecided));
            }
            Err(error) => {
                let part = Part::of(bulk.entries());
                self.after_error(&mut course, part, &tables, moment, error).await?;
            }
        }
        self.finish(course, checks).await
    }

    async fn finish(&self, mut course: Course, checks: Checks) -> Result<Committed, Fault> {
        while let Some(part) = course.work.pop() {
            let Part { commit, finds_blockers, .. } = &part;
            let Some(kind) = commit.runs.first().map(|run| run.kind) else { continue };
            // Rows that repair has put together need each other.
            if !checks.finds_blockers && commit.rows() > self.pace.bearable_rows() {
                let finds_blockers = *finds_blockers;
                course.work.extend(part.halves(finds_blockers));
                continue;
            }
            // Another process may have converted a row by a newer schema.
            if !commit.runs.iter().all(|run| attempt::knows(&self.catalog.current(), run)) {
                self.catalog.read_after(course.began).await?;
            }
            let tables = self.prepare_shadows(commit, kind).await?;
            let shadows = shadows(&tables, kind)?;
            let mut checks = Checks { finds_blockers: *finds_blockers, ..checks.clone() };
            if checks.holders.as_ref().is_some_and(|it| !it.parted(&tables).is_empty()) {
                checks.settled = Settled::No;
            }
            let (attempts, moment) = (Attempts::default(), self.probe.now());
            let attempt = || {
                let transaction = self.catalog.target.begin_attempt(&attempts);
                attempt::attempt(transaction, &tables, shadows, &commit.runs, &checks)
            };
            let other_half = course.half_passed.take();
            match self.persist(attempt).await {
                Ok((attempted, took)) => {
                    // Only when both halves pass was it the size that broke the whole.
                    if let Some(rows) = part.broke_at.filter(|_| part.broke_at == other_half) {
                        self.pace.cut_to(rows.div_ceil(2));
                    }
                    course.half_passed = part.broke_at;
                    if attempted.committed_at.is_some() {
                        self.note_commit(commit.runs.iter().map(|run| &run.table));
                    }
                    course.done.record(commit, attempted, took);
                }
                Err(error) => self.after_error(&mut course, part, &tables, moment, error).await?,
            }
        }
        let done = course.done;
        let rows = done.successes.iter().map(|success| success.rows).sum();
        self.catalog.written.fetch_add(rows, Ordering::Relaxed);
        if checks.finds_blockers {
            self.pace.admit(rows as usize).await;
        }
        Ok(done)
    }

    fn note_commit<'a>(&self, tables: impl IntoIterator<Item = &'a String>) {
        self.catalog.note_trouble(None);
        if let Some(times) = self.written_at.get() {
            lock(times).extend(tables.into_iter().map(|table| (table.clone(), Instant::now())));
        }
    }

    async fn after_error(
        &self,
        course: &mut Course,
        part: Part,
        tables: &Tables,
        moment: Moment,
        error: TargetError,
    ) -> Result<(), Fault> {
        match error {
            TargetError::Refused { code, message } => {
                self.after_refusal(course, part, tables, moment, (code, message)).await
            }
            error if error.class() == ErrorClass::Unavailable => {
                self.after_failures(course, part, moment, error).await
            }
            error => Err(error.into()),
        }
    }

    async fn after_refusal(
        &self,
        course: &mut Course,
        part: Part,
        tables: &Tables,
        moment: Moment,
        (code, message): (RefusalCode, String),
    ) -> Result<(), Fault> {
        let is_alone = refusal::is_about_one_row(code);
        if !is_alone && !part.finds_blockers {
            course.work.push(Part::new(part.commit, true));
            return Ok(());
        } else if part.commit.rows() > 1 {
            course.work.extend(part.halves(!is_alone));
            return Ok(());
        }
        let Some(changes) = part.commit.runs.first().and_then(|run| run.keys.first()) else {
            return Ok(());
        };
        let reason = refusal::reason(tables, &changes.newest, code);
        if let Some(wait) = refusal::until_past(tables, &changes.newest, CLOCK_SKEW_SECONDS) {
            tokio::time::sleep(wait).await;
            course.work.push(part);
            return Ok(());
        }
        if refusal::may_be_the_databases(code, reason) {
            // The first refusal had no probe before it, and so proves nothing.
            let refusals = match self.probe.await_writes(&self.catalog, moment).await? {
                Health::WasDown => Some(1),
                Health::Up { proofs } => (part.refusals < proofs).then_some(part.refusals + 1),
            };
            if let Some(refusals) = refusals {
                course.work.push(Part { refusals, ..part });
                return Ok(());
            }
        }
        if reason != Reason::CheckViolated
            && self.catalog.read_after(course.began).await?.whole != tables.whole
        {
            course.work.push(part);
        } else {
            let rest = course.done.refuse(part.commit, Refusal::new(reason, message));
            course.work.extend(rest.map(|rest| Part::new(rest, false)));
        }
        Ok(())
    }

    /// For a part whose attempts keep ending without an answer.
    async fn after_failures(
        &self,
        course: &mut Course,
        part: Part,
        moment: Moment,
        error: TargetError,
    ) -> Result<(), Fault> {
        let written_at = self.written_at.get_or_init(Default::default);
        if let Health::WasDown = self.probe.await_writes(&self.catalog, moment).await? {
            course.work.push(Part { rounds: None, ..part });
            return Ok(());
        }
        let (rows, broke) = (part.commit.rows(), matches!(error, TargetError::Broke(_)));
        let table = part.commit.runs.first().map_or("", |run| &run.table);
        let failing = format!("a commit of {rows} rows of `{table}` keeps failing");
        let (rounds, since) = part.rounds.unwrap_or((0, Instant::now()));
        let others_pass = lock(written_at).get(table).is_some_and(|at| *at >= course.began);
        let is_proven = rounds >= ROUNDS && since.elapsed() > PATIENCE[usize::from(!others_pass)];
        if rows > if broke { 1 } else { FEW_ROWS } {
            tracing::warn!("{failing}, so it is halved: {error}");
            let (finds_blockers, broke_at) = (part.finds_blockers, broke.then_some(rows));
            course.work.extend(part.halves(finds_blockers).map(|half| Part { broke_at, ..half }));
        } else if broke && is_proven {
            let message = format!("each commit of this row fails, while others pass: {error}");
            let rest = course.done.refuse(part.commit, Refusal::new(Reason::Refused, message));
            course.work.extend(rest.map(|rest| Part::new(rest, false)));
        } else {
            let message = format!("{failing}: {error}");
            let fault = TargetError::Unavailable { message, retry_after: None }.into();
            self.catalog.note_trouble(Some(&fault));
            course.pauses.wait_out(&fault).await;
            course.work.insert(0, Part { rounds: Some((rounds.saturating_add(1), since)), ..part });
        }
        Ok(())
    }

    /// The schema, once the shadow tables have all that the commit needs.
    async fn prepare_shadows(
        &self,
        commit: &Commit,
        kind: VersionKind,
    ) -> Result<Arc<Tables>, Fault> {
        let tables = self.catalog.guarded(kind).await?;
        for run in &commit.runs {
            let shadow = tables.shadows(kind).zip(tables.schema.position(&run.table));
            if shadow.is_some_and(|(shadows, table)| !shadows.of_tables[table].keeps_history)
                && run.keys.iter().any(|it| {
                    matches!(it.newest.header().identity.uniqueness, Uniqueness::Converted(_))
                })
            {
                self.catalog.add_key_history(&run.table, kind).await?;
            }
        }
        self.catalog.guarded(kind).await
    }

    /// Attempts again after aborts and outages, until they are too many to be chance.
    async fn persist<T, Attempt: Future<Output = Result<T, TargetError>>>(
        &self,
        attempt: impl Fn() -> Attempt,
    ) -> Result<(T, Duration), TargetError> {
        let (mut aborts, mut breaks, mut outages) = (0, 0, Backoff::default());
        loop {
            let turn = self.pace.turn().await;
            let alone = self.catalog.serialize().await;
            let began = Instant::now();
            let attempted = attempt().await;
            drop(alone);
            match attempted {
                Ok(attempted) => {
                    turn.went_well();
                    return Ok((attempted, began.elapsed()));
                }
                Err(TargetError::Aborted { retry_after, .. }) if aborts < MOST_ABORTS => {
                    aborts += 1;
                    match aborts >= ABORTS_AS_PUSHBACK {
                        true => turn.was_pushed_back(),
                        false => drop(turn),
                    }
                    let jitter = Duration::from_millis(fastrand::u64(..=1 << aborts.min(7)));
                    tokio::time::sleep(retry_after.unwrap_or(jitter)).await;
                }
                Err(error @ TargetError::Unavailable { retry_after, .. })
                    if outages.failures() < MOST_OUTAGES =>
                {
                    turn.was_pushed_back();
                    let (fault, asked) =
                        (error.into(), tokio::time::sleep(retry_after.unwrap_or_default()));
                    self.catalog.note_trouble(Some(&fault));
                    tokio::join!(outages.wait_out(&fault), asked);
                }
                Err(TargetError::Broke(_)) if breaks < MOST_BREAKS => {
                    breaks += 1;
                    turn.was_pushed_back();
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn shadows(tables: &Tables, kind: VersionKind) -> Result<&Shadows, TargetError> {
    tables.shadows(kind).ok_or_else(|| TargetError::Failed("the shadow tables are gone".into()))
}

/// Each kind of version has its own shadow columns.
fn by_kind(mut commit: Commit) -> impl Iterator<Item = Commit> {
    std::iter::from_fn(move || {
        let kind = commit.runs.first()?.kind;
        Some(Commit {
            wave: commit.wave,
            runs: commit.runs.extract_if(.., |run| run.kind == kind).collect(),
        })
    })
}
