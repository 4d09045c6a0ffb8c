//! TiCDC's cloud-storage layout as a source.
//!
//! Each index names a stream of files. The streams are merged by commit timestamp, up to the
//! checkpoint in `metadata`, below which every transaction is whole. A schema change waits for the
//! rows at and below its own timestamp. No record is dropped here: one that was written twice has
//! the same version both times, and the target's guard supersedes it.

mod commit;
mod ddl;
mod effect;
mod error;
mod lines;
mod listing;
mod merge;
mod settings;
mod statement;
mod stream;
mod survey;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

pub use lines::Lines;
pub use settings::Settings;
pub use survey::survey;

use super::files::{bad_position, read_position, require_folder};
use super::{Context, Draft, Feedback, Progress, Resume, Slice, Source};
use crate::format::ticdc::layout::{LOGICAL_BITS, METADATA};
use crate::model::{Fault, WaitKind};
use crate::store::{Store, StoreError};
use commit::Commits;
use ddl::Barrier;
use effect::{Effect, History};
use error::{TicdcError, incomplete, unlisted_rows};
use listing::{Definition, Listing};
use merge::Merge;
use stream::Cursor;

const FORMAT: u32 = 2;
/// A transaction that weighs this part of the memory budget is given in pieces. A slice's weight
/// would not do, since that shrinks with the target's rate limit.
const CUTS_A_BUDGET: usize = 8;
/// The folder of the source's state that holds the copies of schema files.
const SCHEMA_COPIES: &str = "schemas";
const REDEFINE: &str = "find the statement that the changefeed's filter left out, and make the same \
    change in the target";
/// How long one slice may take to gather.
const GATHERING: Duration = Duration::from_millis(100);
/// The time between two reads of `metadata`, or of a file that is not complete.
const LOCAL_POLL: Duration = Duration::from_millis(200);
const BUCKET_POLL: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
struct Position {
    format: u32,
    /// The `source.path` that `streams` are in.
    path: String,
    /// Where each stream goes on, by the name of its index.
    streams: BTreeMap<String, Cursor>,
    /// The schema files whose statements are dealt with.
    statements: BTreeSet<String>,
}

/// What a slice adds to the position once it has finished.
#[derive(Default)]
struct Step {
    moves: Vec<(String, Cursor)>,
    statements: Vec<String>,
    commit_ts: u64,
    /// It ends within a commit timestamp, or within the replay that completes one.
    is_inside: bool,
}

/// Opens the source at its last position.
pub async fn open(settings: &Settings, context: Context) -> Result<Box<dyn Source>, Fault> {
    let (encoding, store) =
        (settings.encoding()?, Store::open(&settings.path, &context.base).await?);
    if !context.follow {
        require_folder(&store)?;
    }
    let copies = context.state.child(SCHEMA_COPIES);
    let mut position = match &context.position {
        None => {
            // Statements from before a `reset` must not be carried out again.
            for copy in copies.list("").await? {
                copies.delete(&copy.name).await?;
            }
            Position { path: settings.path.clone(), ..Position::default() }
        }
        Some(saved) => read_position(saved, "TiCDC", FORMAT)?,
    };
    if position.path != settings.path {
        // Another changefeed's files have the same names, and the guard drops what comes twice.
        let folder = store.location("");
        tracing::warn!("`source.path` has changed, so {folder} is read from its start");
        position.streams.clear();
    }
    (position.format, position.path) = (FORMAT, settings.path.clone());
    Ok(Box::new(Changefeed {
        settings: settings.clone(),
        listing: Listing::new(store.clone(), Some(copies), encoding.clone()),
        merge: Merge::new(store, encoding, position.streams.clone()).shared_by(context.workers),
        context,
        refresh: None,
        is_listed: false,
        next_poll: Instant::now(),
        waiting: None,
        statements: VecDeque::new(),
        seen: position.statements.clone(),
        barrier: None,
        commits: Commits::default(),
        step: Step::default(),
        unfinished: VecDeque::new(),
        position,
        finished_ts: 0,
        is_inside: false,
        is_drained: false,
        reloads_schema: false,
    }))
}

struct Changefeed {
    settings: Settings,
    context: Context,
    listing: Listing,
    refresh: Option<AbortOnDropHandle<Result<Option<Listing>, Fault>>>,
    is_listed: bool,
    next_poll: Instant,
    /// What is incomplete, and since when.
    waiting: Option<(String, Instant)>,

    merge: Merge,
    /// The schema changes still to come, oldest first.
    statements: VecDeque<Arc<Definition>>,
    /// The schema files that are in `statements`, or dealt with.
    seen: BTreeSet<String>,
    barrier: Option<Barrier>,
    commits: Commits,
    /// Everything below the checkpoint has been given out.
    is_drained: bool,
    reloads_schema: bool,

    /// What the slice that is being filled will add to the position.
    step: Step,
    unfinished: VecDeque<Step>,
    position: Position,
    finished_ts: u64,
    is_inside: bool,
}

impl Changefeed {
    fn poll_interval(&self) -> Duration {
        if self.listing.store.is_bucket() { BUCKET_POLL } else { LOCAL_POLL }
    }

    /// Looks for new files, once all that was known has been given out.
    async fn poll(&mut self, deadline: Instant) -> Result<(), Fault> {
        let is_wanted = !self.is_listed || (self.is_drained && self.context.follow);
        if is_wanted && self.refresh.is_none() && self.next_poll <= Instant::now() {
            let refresh = tokio::spawn(self.listing.clone().refreshed(!self.is_listed));
            self.refresh = Some(AbortOnDropHandle::new(refresh));
        }
        let Some(refresh) = &mut self.refresh else { return Ok(()) };
        let Ok(refreshed) = timeout_at(deadline, refresh).await else { return Ok(()) };
        (self.refresh, self.next_poll) = (None, Instant::now() + self.poll_interval());
        let checked = |found: Option<Listing>| found.map(|it| self.with_checkpoint(it)).transpose();
        let refreshed = refreshed.map_err(StoreError::from)?.and_then(checked);
        let refreshed = refreshed.inspect_err(|_| self.is_listed = false)?;
        if let Some(listing) = refreshed {
            let changes = listing.changes(self.merge.indexes()).into_iter();
            let new = changes.filter(|definition| self.seen.insert(definition.path.clone()));
            self.statements.extend(new.cloned());
            self.statements.make_contiguous().sort_by_key(|definition| definition.file.version);
            self.merge.adopt(&listing);
            (self.listing, self.is_listed, self.is_drained) = (listing, true, false);
            if self.listing.checkpoint.is_none() {
                tracing::warn!("{}", self.without_metadata());
            }
        }
        Ok(())
    }

    /// A batch run must not succeed when there are data files but it can read none.
    fn with_checkpoint(&self, listing: Listing) -> Result<Listing, Fault> {
        if listing.checkpoint.is_none() && !listing.indexes.is_empty() && !self.context.follow {
            let cause = "is missing, though there are data files; check `source.path`";
            return Err(incomplete(&self.listing.store.location(METADATA), cause));
        }
        Ok(listing)
    }

    fn without_metadata(&self) -> String {
        let metadata = self.listing.store.location(METADATA);
        format!("there is no {metadata} yet, so no row is read; check `source.path`")
    }

    async fn fill(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let deadline = Instant::now() + GATHERING;
        self.poll(deadline).await?;
        if !self.is_listed
            || self.is_drained
            || (self.waiting.is_some() && Instant::now() < self.next_poll)
        {
            return Ok(());
        }
        if let Some(barrier) = &mut self.barrier {
            if barrier.advance(&*self.context.target, draft).await? {
                self.step.statements.push(barrier.definition.path.clone());
                (self.barrier, self.reloads_schema) = (None, true);
            }
            return Ok(());
        }
        let checkpoint = self.listing.checkpoint.unwrap_or(0);
        let statement = self.statements.front().map(|definition| definition.file.version);
        let statement = statement.filter(|&version| version < checkpoint);
        // Rows come first at a tie.
        let end = statement.map_or(checkpoint, |version| version + 1);
        let reversion = loop {
            let Ok(next) = timeout_at(deadline, self.merge.peek()).await else { return Ok(()) };
            let next = next?.filter(|&commit_ts| commit_ts < end);
            let reversion = next.and_then(|_| self.merge.reversion());
            let reversion = reversion.filter(|(table, at)| {
                !self.settings.skip_ddl.contains(at)
                    && effect::destination(&*self.context.target, table).is_some()
            });
            let next = next.filter(|_| reversion.is_none());
            self.waiting = None;
            let given = self.commits.give(next, self.context.budget / CUTS_A_BUDGET, draft);
            if self.commits.is_empty() {
                self.merge.confirm();
            }
            if let Some(commit_ts) = given {
                self.step.commit_ts = self.step.commit_ts.max(commit_ts);
                if draft.slice.weight >= draft.limit || Instant::now() >= deadline {
                    return Ok(());
                }
            }
            match next.and_then(|_| self.merge.take()) {
                Some(item) => self.commits.add(item),
                None => break reversion,
            }
        };
        self.commits.deal(self.context.workers, draft);
        match (reversion, self.statements.front().filter(|_| statement.is_some())) {
            (None, None) => self.is_drained = true,
            // A schema change waits until all earlier rows have finished.
            _ if !draft.slice.work.is_empty() || !self.unfinished.is_empty() => {}
            (Some((table, version)), _) => {
                let statement = "a return to earlier columns".into();
                return Err(unlisted_rows(&table, statement, version, REDEFINE.into()));
            }
            (None, Some(definition)) => {
                let effect = match self.settings.skip_ddl.contains(&definition.file.version) {
                    true => Effect::None,
                    false => {
                        let (read, target) = (self.merge.indexes(), &*self.context.target);
                        History::before(definition, &self.listing, read, target).effect()
                    }
                };
                self.barrier = Some(Barrier::new(Arc::clone(definition), effect)?);
                self.statements.pop_front();
            }
        }
        Ok(())
    }

    /// Starts or continues the wait for an incomplete file. Fails once `wait_seconds` are over.
    fn wait_for(&mut self, fault: Fault) -> Result<(), Fault> {
        let Some(error @ TicdcError::Incomplete { .. }) = fault.downcast_ref() else {
            return Err(fault);
        };
        let (_, since) = self.waiting.get_or_insert_with(|| {
            tracing::warn!("waiting: {error}");
            (error.to_string(), Instant::now())
        });
        if since.elapsed().as_secs() >= self.settings.wait_seconds {
            return Err(fault);
        }
        self.next_poll = Instant::now() + self.poll_interval();
        Ok(())
    }

    fn apply(&mut self, step: Step) {
        self.position.streams.extend(step.moves);
        self.position.statements.extend(step.statements);
        (self.finished_ts, self.is_inside) = (self.finished_ts.max(step.commit_ts), step.is_inside);
    }
}

#[async_trait]
impl Source for Changefeed {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        let mut draft = Draft::new(self.unfinished.len() as u64 + 1, weight);
        let filled = self.fill(&mut draft).await;
        self.commits.deal(self.context.workers, &mut draft);
        match filled {
            // The work so far goes out first. The next call meets the error again.
            Err(_) if !draft.slice.work.is_empty() => {}
            Err(fault) => self.wait_for(fault)?,
            Ok(()) => {}
        }
        let (mut slice, mut step) = (draft.slice, std::mem::take(&mut self.step));
        (step.moves, step.is_inside) = (self.merge.moves(), self.commits.is_inside);
        slice.settled = !self.commits.is_inside && self.barrier.is_none() && self.is_listed;
        if !slice.work.is_empty() {
            slice.reload_schema = std::mem::take(&mut self.reloads_schema);
            self.unfinished.push_back(step);
            return Ok(slice);
        }
        match self.unfinished.back_mut() {
            Some(last) => {
                last.moves.append(&mut step.moves);
                last.statements.append(&mut step.statements);
                last.is_inside = step.is_inside;
            }
            None => self.apply(step),
        }
        slice.caught_up = self.is_drained && self.is_listed;
        let is_idle = self.waiting.is_some() || (slice.caught_up && self.context.follow);
        let pause = if is_idle && self.unfinished.is_empty() { 50 } else { 1 };
        tokio::time::sleep(Duration::from_millis(pause)).await;
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        if let Feedback::Finished(_) = feedback
            && let Some(step) = self.unfinished.pop_front()
        {
            self.apply(step);
        }
        Ok(())
    }
}

#[async_trait]
impl Resume for Changefeed {
    fn at_boundary(&self) -> bool {
        !self.is_inside
    }

    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        serde_json::to_value(&self.position).map_err(bad_position)
    }

    fn progress(&self) -> Progress {
        let millis = |commit_ts: u64| (commit_ts >> LOGICAL_BITS) as f64;
        let lag = self.listing.checkpoint.and_then(|checkpoint| match self.finished_ts {
            _ if self.is_drained && self.unfinished.is_empty() => Some(0.0),
            0 => None,
            finished => Some((millis(checkpoint) - millis(finished)) / 1_000.0),
        });
        let waiting = self.waiting.iter().map(|(cause, _)| cause.clone());
        let unstarted =
            (self.is_listed && self.listing.checkpoint.is_none()).then(|| self.without_metadata());
        Progress {
            lag_seconds: lag,
            position: (self.finished_ts > 0).then(|| format!("commit ts {}", self.finished_ts)),
            waits: waiting.clone().map(|cause| WaitKind::Source.because(cause)).collect(),
            warnings: waiting.chain(unstarted.clone()).collect(),
            problems: Vec::from_iter(unstarted),
            ..Progress::default()
        }
    }
}
