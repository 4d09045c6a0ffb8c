//! The sink of the way back: Spanner's transactions, into the old database.
//!
//! # Why it is right
//!
//! It keeps to the protocol of the [ordered sink](super::ordered).
//!
//! - **A commit holds the net change of whole transactions** (`net`), and a shard's commits follow
//!   one another in Spanner's order.
//! - **It happens once.** It also moves the job's [position row](position), which it has locked and
//!   read first. What that row covers is not written again, and a run that it does not name writes
//!   nothing.
//! - **Nothing happens twice inside the database.** Triggers and cascades are off, as the stream
//!   has all that Spanner did (`apply`).
//! - **No value changes.** Each row is read back, and must convert to Spanner's (`inverse`).
//! - **A row that is refused becomes a letter**, and the rest of its transaction commits. A note of
//!   it commits too, and stays until the letter or a later change of its row is applied. So a
//!   letter is never lost in a crash, and its replay neither repeats nor goes back in time.

mod apply;
mod inverse;
mod line;
mod net;
pub mod position;
mod route;
mod routes;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{BoxFuture, FutureExt, try_join_all};
use tokio::time::Instant;

use self::line::{Committed, Line};
use self::net::Step;
use self::position::Position;
pub use self::route::{Route, is_left, stays_behind};
pub use self::routes::Routes;
use super::guarded::outcome::Success;
use super::guarded::repair::Signal;
use super::{Outcomes, Sink, WaitingRows};
use crate::beam::{
    self, AsyncDoFn, AsyncParDo, BoxError, Epoch, Exchange, FlatMap, PCollection, PerEpoch, lock,
};
use crate::db::driver::{Driver, POSITION_TABLE, Reference, Writer};
use crate::db::target::Target;
use crate::dead_letter::Letter;
use crate::mapping::Mapping;
use crate::model::{
    Batch, Classify, ErrorClass, Fault, Finding, Remedy, Row, Shape, Value, Version,
};
use crate::retry::{Backoff, patiently};
use crate::source::{HeldRows, Newest, Placement, TableEvents, TargetView};

/// A refusal stands only by schemas that were read this lately.
const FRESH: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum RollbackError {
    #[error("a later run of the way back has taken over, so this one stops; nothing is lost")]
    Fenced,
    #[error(
        "the old database has no row of this job in `{POSITION_TABLE}`. Either `rollback.url` names \
         another database, or it was cleaned up or restored to before the cutover"
    )]
    Gone,
    #[error("the old database went back in time; the next run goes on from where it is now")]
    WentBack,
    #[error("the table `{POSITION_TABLE}` is not as this release makes it: {0}")]
    Altered(String),
    #[error("the way back cannot go on:\n{}", Vec::from_iter(.0.iter().map(Finding::to_string)).join("\n"))]
    Unfit(Vec<Finding>),
    #[error(
        "the change stream {0}: it was dropped. Changes may be missing, so the way back has ended"
    )]
    Dropped(String),
    #[error("{0}")]
    Usage(String),
}

impl Classify for RollbackError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::WentBack => ErrorClass::Unavailable,
            Self::Unfit(_) | Self::Dropped(_) | Self::Usage(_) => ErrorClass::Usage,
            Self::Fenced | Self::Gone | Self::Altered(_) => ErrorClass::Failed,
        }
    }

    fn remedy(&self) -> Option<Remedy> {
        matches!(self, Self::Dropped(_)).then_some(Remedy::GiveUp)
    }
}

/// One of the old databases, through both of its logins.
#[derive(Clone)]
pub struct Shard {
    pub name: Option<String>,
    pub driver: Arc<dyn Driver>,
    pub writer: Arc<dyn Writer>,
}

impl Shard {
    /// A place in a finding, with the shard if it is one of several.
    pub fn place(&self, place: &str) -> String {
        self.name
            .as_ref()
            .map_or_else(|| place.to_owned(), |name| format!("{place} of shard {name}"))
    }
}

#[derive(Clone)]
pub struct RollbackSink(Arc<Shared>);

struct Shared {
    shards: Vec<Shard>,
    spanner: Arc<dyn Target>,
    mapping: Arc<Mapping>,
    leave: Vec<String>,
    routes: Mutex<Option<Arc<Routes>>>,
    /// One for each shard, once the run has claimed them.
    lines: tokio::sync::Mutex<Vec<Line>>,
    /// Their positions, to be read while they commit.
    positions: Mutex<Vec<Position>>,
    /// The outage that a commit is waiting out.
    trouble: Mutex<Option<String>>,
}

impl RollbackSink {
    /// `leave` names the tables and columns of Spanner that do not come back.
    pub fn new(
        shards: Vec<Shard>,
        spanner: Arc<dyn Target>,
        mapping: Arc<Mapping>,
        leave: Vec<String>,
    ) -> Self {
        let (routes, lines, positions, trouble) = Default::default();
        Self(Arc::new(Shared {
            shards,
            spanner,
            mapping,
            leave,
            routes,
            lines,
            positions,
            trouble,
        }))
    }

    pub fn shards(&self) -> &[Shard] {
        &self.0.shards
    }

    /// Reads both schemas again.
    pub async fn survey(&self) -> Result<Arc<Routes>, Fault> {
        let (Shared { shards, spanner, mapping, leave, .. }, began) = (&*self.0, Instant::now());
        let catalogs = try_join_all(shards.iter().map(|shard| shard.driver.catalog()));
        let schemas = tokio::try_join!(async { Ok(spanner.schema().await?) }, catalogs)?;
        let routes = Arc::new(Routes::new(schemas, mapping, leave, began));
        *lock(&self.0.routes) = Some(routes.clone());
        Ok(routes)
    }

    /// What keeps the logins from writing the tables of these routes.
    pub async fn check(&self, routes: &Routes, creates: bool) -> Result<Vec<Finding>, Fault> {
        let mut findings = Vec::new();
        for (at, shard) in self.shards().iter().enumerate() {
            let tables = Vec::from_iter(routes.in_shard(at).map(|route| route.table.clone()));
            let own = shard.writer.check(&tables, creates).await?.into_iter();
            findings.extend(own.map(|it| Finding { place: shard.place(&it.place), ..it }));
        }
        Ok(findings)
    }

    /// The foreign keys that nothing enforces while rows come back: they are off in the old
    /// database, and Spanner lacks one of their ends.
    pub async fn loose_keys(&self, routes: &Routes) -> Result<Vec<(&Shard, Reference)>, Fault> {
        let mut keys = Vec::new();
        for (at, shard) in self.shards().iter().enumerate() {
            let tables = Vec::from_iter(routes.in_shard(at).map(|route| route.table.clone()));
            let own = shard.writer.references(&tables, &routes.foreign_keys(at)).await?;
            keys.extend(own.into_iter().map(|key| (shard, key)));
        }
        Ok(keys)
    }

    /// Fences earlier runs in each shard. It must come before any epoch.
    pub async fn claim(&self, job: &str) -> Result<(), Fault> {
        let shards = self.shards().iter().enumerate();
        let lines = shards.map(|(at, shard)| Line::claim(&*shard.writer, at, job));
        let lines = try_join_all(lines).await?;
        *lock(&self.0.positions) = lines.iter().map(|line| line.position).collect();
        *self.0.lines.lock().await = lines;
        Ok(())
    }

    /// For each shard, as of its last commit.
    pub fn positions(&self) -> Vec<Position> {
        lock(&self.0.positions).clone()
    }

    pub fn trouble(&self) -> Option<String> {
        lock(&self.0.trouble).clone()
    }

    async fn routes_since(&self, since: Option<Instant>) -> Result<Arc<Routes>, Fault> {
        let known = lock(&self.0.routes).clone();
        match known.filter(|routes| since.is_none_or(|since| routes.read_at >= since)) {
            Some(routes) => Ok(routes),
            None => patiently(|| self.survey()).await,
        }
    }

    /// The number of a row's shard. One that names none goes to the first, to be refused there.
    fn shard_of(&self, column: Option<&str>, shape: &Shape, row: &Row) -> usize {
        let is_it = |name: &String| column.is_some_and(|it| it.eq_ignore_ascii_case(name));
        let named = shape.columns.iter().position(is_it).map(|at| row.view().get(at));
        let is_named = |shard: &Shard| shard.name.as_deref().map(Value::Text) == named;
        self.shards().iter().position(is_named).unwrap_or(0)
    }

    fn shard_column(&self) -> Option<&str> {
        self.0.mapping.column_of_shards().filter(|_| self.shards().len() > 1)
    }

    async fn commit(&self, batches: &[Batch]) -> Result<Vec<Committed>, Fault> {
        let (mut steps, column) = (vec![Vec::new(); self.shards().len()], self.shard_column());
        for Batch { shape, changes, .. } in batches {
            for change in changes {
                steps[self.shard_of(column, shape, &change.row)].push(Step { shape, change });
            }
        }
        steps.iter_mut().for_each(|own| own.sort_by_key(|step| step.place()));
        let mut lines = self.0.lines.lock().await;
        if lines.is_empty() {
            let message = "a file among the letters is not the way back's own; move it away";
            return Err(RollbackError::Usage(message.into()).into());
        }
        let work = lines.iter_mut().zip(self.shards()).zip(&steps).filter(|it| !it.1.is_empty());
        let done = work.map(|((line, shard), steps)| self.persist(line, &*shard.writer, steps));
        let done = try_join_all(done).await?;
        *lock(&self.0.positions) = lines.iter().map(|line| line.position).collect();
        Ok(done)
    }

    /// Attempts again after each outage, and after any failure that older schemas may explain.
    async fn persist(
        &self,
        line: &mut Line,
        writer: &dyn Writer,
        steps: &[Step<'_>],
    ) -> Result<Committed, Fault> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        let is_replay = steps.iter().any(|step| step.change.redelivery.is_some());
        let mut routes = self.routes_since(is_replay.then_some(began)).await?;
        loop {
            let doubts_refusals = routes.read_at + FRESH < began;
            match line.commit(writer, &routes, steps, doubts_refusals).await {
                Ok(Some(done)) => {
                    *lock(&self.0.trouble) = None;
                    return Ok(done);
                }
                Err(fault) if fault.downcast_ref::<RollbackError>().is_some() => return Err(fault),
                Err(fault) if fault.class() == ErrorClass::Unavailable => {
                    *lock(&self.0.trouble) = Some(fault.to_string());
                    backoff.wait_out(&fault).await;
                }
                Err(fault) if routes.read_at >= began => return Err(fault),
                Ok(None) | Err(_) => routes = self.routes_since(Some(began)).await?,
            }
        }
    }
}

impl Sink for RollbackSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        let committed = batches
            .apply("to worker 0", Exchange::by(|_: &Batch| 0))
            .apply("whole epochs", PerEpoch)
            .apply("commit in line", AsyncParDo::new(self.clone()));
        let none = |name| signals.apply(name, FlatMap::new(|_: Signal| None::<Letter>));
        Outcomes {
            success: committed.success,
            retry: signals.apply("no retries", FlatMap::new(|_: Signal| None)),
            spilled: none("no spills"),
            severe: committed.severe,
            skipped: none("none skipped"),
        }
    }

    fn view(&self, _: WaitingRows) -> Arc<dyn TargetView> {
        Arc::new(self.clone())
    }
}

beam::outputs! {
    pub struct CommitOutputs => Commits {
        success: Success,
        severe: Letter,
    }
}

impl AsyncDoFn for RollbackSink {
    type Input = Epoch<Batch>;
    type Outputs = CommitOutputs;

    fn concurrency(&self) -> usize {
        1
    }

    fn process(
        &mut self,
        epoch: Epoch<Batch>,
    ) -> BoxFuture<'static, Result<CommitOutputs, BoxError>> {
        let sink = self.clone();
        async move {
            let mut out = CommitOutputs::default();
            for Committed { success, letters } in sink.commit(&epoch.elements).await? {
                out.success.emit(success);
                out.severe.extend(letters);
            }
            Ok(out)
        }
        .boxed()
    }
}

impl Placement for RollbackSink {}

impl TableEvents for RollbackSink {}

#[async_trait]
impl HeldRows for RollbackSink {
    /// A letter is outdated once its row has no note of a refusal, or only newer ones.
    async fn newest(&self, table: &Arc<Shape>, rows: Vec<Row>) -> Result<Vec<Newest>, Fault> {
        let (routes, lines) = (self.routes_since(None).await?, self.0.lines.lock().await);
        let newest = |row: &Row| {
            let shard = self.shard_of(self.shard_column(), table, row);
            routes.of(table, shard).ok().filter(|route| !route.is_keyless())?;
            let refusals = lines.get(shard)?.refusals.as_ref()?;
            Some(Newest::Version(match refusals.of_row(net::digest(table, row)).next() {
                Some([at, number]) => Version::logged(0, at, number),
                None => Version::reread(0, i64::MAX as u64),
            }))
        };
        Ok(rows.iter().map(|row| newest(row).unwrap_or(Newest::Unknown)).collect())
    }
}
