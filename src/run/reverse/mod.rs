//! The way back, as a job of its own.
//!
//! [`PipelineFile::reversed`] gives it its own checkpoint and letters. The coordinator runs it like
//! any other, from the change stream ([`source`]) into the old database
//! ([`rollback`](crate::sink::rollback)).
//!
//! # Why nothing is missed, and nothing loops
//!
//! A cutover makes the stream before its freeze. Once its proof is done, it stores Spanner's time as
//! the way back's first position, then its receipt, and only then seals the way there. So the
//! position is after the last row that came from the old database and before the application's
//! first, and the way back runs only when the way there no longer can.

mod lookout;
mod saved;
mod source;

use std::sync::Arc;

use futures::FutureExt;
use serde::{Deserialize, Serialize};

pub use self::saved::Saved;
pub use self::source::Command;
use self::source::Reverse;
use super::checkpoint::Head;
use super::parts::Parts;
use crate::config::PipelineFile;
use crate::connect::{self, rollback};
use crate::db::driver::Writer;
use crate::db::stream::{ChangeStream, Definition};
use crate::model::{Fault, Finding, Table};
use crate::schema::shadow;
use crate::sink::rollback::{RollbackError, RollbackSink, Routes, is_left};
use crate::source::Source;
use crate::source::live::saved_positions;
use crate::store::versioned;

/// Under `state.path`. It tells a cutover's fence from that of a `cleanup` without one.
pub const RECEIPT: &str = "verify/cutover.json";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub proven: String,
    /// The cutover prepared the way back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
}

impl Receipt {
    pub async fn read(file: &PipelineFile) -> Result<Option<Self>, Fault> {
        Ok(versioned::read(&connect::state(file).await?, RECEIPT).await?.map(|(it, _)| it))
    }
}

/// The file of the way back, if a cutover has prepared that.
pub async fn begun(file: &PipelineFile) -> Result<Option<PipelineFile>, Fault> {
    let has_begun = !file.is_reversed
        && file.source.live().is_some()
        && Receipt::read(file).await?.is_some_and(|receipt| receipt.rollback)
        && Head::read_or_new(file).await?.sealed;
    Ok(has_begun.then(|| file.reversed()))
}

/// The file of the direction that the job has now: for its status, its letters and `verify`.
pub async fn current(file: PipelineFile) -> Result<PipelineFile, Fault> {
    Ok(begun(&file).await?.unwrap_or(file))
}

/// The file of the way back, or why there is none.
pub async fn required(file: &PipelineFile) -> Result<PipelineFile, Fault> {
    if let Some(reversed) = begun(file).await? {
        return Ok(reversed);
    }
    let message = match (Head::read_or_new(file).await?.sealed, &file.rollback) {
        (true, _) => {
            "the job ended without a way back: its cutover had no [rollback], or it was cleaned up \
             without one. Spanner's changes since then were not recorded"
        }
        (false, Some(_)) => {
            "by its `state.path`, the job has not been cut over; `spanferry cutover` prepares the way \
             back. If it has been, put that folder back: the way back cannot go on without it"
        }
        (false, None) => "the pipeline file has no [rollback]; add it before `spanferry cutover`",
    };
    Err(RollbackError::Usage(message.into()).into())
}

/// Both ends of a job's way back.
pub struct WayBack {
    pub stream: Arc<dyn ChangeStream>,
    pub sink: RollbackSink,
    /// For each shard, the source's own login.
    readers: Vec<Arc<dyn Writer>>,
    leave: Vec<String>,
    shadow_prefix: String,
}

/// The schemas, the stream and the logins, as they were at one time.
pub struct Inspection {
    pub routes: Arc<Routes>,
    pub stream: Option<Definition>,
    /// What keeps the logins from writing rightly.
    pub denials: Vec<Finding>,
}

impl WayBack {
    pub async fn open(file: &PipelineFile) -> Result<Self, Fault> {
        let (mapping, spanner) = (connect::mapping(file).await?, connect::target(file).await?);
        let schema = Arc::new(spanner.schema().await?);
        let (shards, leave) =
            (rollback::shards(file, &mapping, &schema)?, rollback::settings(file)?.leave.clone());
        Ok(Self {
            stream: rollback::stream(file)?,
            readers: rollback::readers(file)?,
            shadow_prefix: connect::guarding(file, &mapping, &schema)?.prefix,
            sink: RollbackSink::new(shards, spanner, mapping, leave.clone()),
            leave,
        })
    }

    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        let describing = async { Ok(self.stream.describe().await?) };
        let (routes, stream) = tokio::try_join!(self.sink.survey(), describing)?;
        Ok(Inspection { denials: self.denials(&routes, false).await?, routes, stream })
    }

    /// What keeps the logins from writing rightly. If `creates`, they must also create tables.
    pub async fn denials(&self, routes: &Routes, creates: bool) -> Result<Vec<Finding>, Fault> {
        let mut findings = Vec::new();
        for (shard, reader) in self.sink.shards().iter().zip(&self.readers) {
            let differs = || async {
                Ok::<_, Fault>(shard.writer.identity().await? != reader.identity().await?)
            };
            // A restart between two calls changes the identity too.
            if differs().await? && differs().await? {
                let remedy = "Name the source's own database, on its primary, in both.";
                let cause = "it leads to another database than the source's `url`";
                findings.push(Finding::problem(shard.place("rollback.url"), cause, remedy));
            }
        }
        if findings.is_empty() { self.sink.check(routes, creates).await } else { Ok(findings) }
    }

    /// The tables of which the stream no longer has every change. The user may give one up, as
    /// Spanner drops none that a stream names.
    fn unwatched<'a>(&self, inspection: &Inspection, saved: &'a Saved) -> Vec<&'a String> {
        let Some(stream) = &inspection.stream else { return Vec::new() };
        let lost = saved.watched.iter().filter(|it| !stream.tables.contains(*it));
        lost.filter(|it| !is_left(&self.leave, it)).collect()
    }

    /// Fails if there are [`obstacles`](Self::obstacles).
    pub fn refuse(&self, inspection: &Inspection, saved: &Saved) -> Result<(), Fault> {
        if inspection.stream.is_none() {
            return Err(RollbackError::Dropped(self.stream.name().to_owned()).into());
        }
        let findings = self.obstacles(inspection, saved);
        if findings.is_empty() { Ok(()) } else { Err(RollbackError::Unfit(findings).into()) }
    }

    /// Why going on could miss a change, or apply one wrongly.
    pub fn obstacles(&self, inspection: &Inspection, saved: &Saved) -> Vec<Finding> {
        let (place, mut findings) =
            (format!("change stream {}", self.stream.name()), inspection.denials.clone());
        if inspection.stream.is_none() {
            let ended = "Changes may be missing, so the way back has ended.";
            findings.push(Finding::problem(place, "it was dropped", ended));
        } else if let Some(table) = self.unwatched(inspection, saved).first() {
            let cause = format!("it no longer has every change of `{table}`");
            let remedy = "Undo that, and write each row that `spanferry verify` then lists again in \
                Spanner. If the table may stay behind, list it in `rollback.leave` instead.";
            findings.push(Finding::problem(place, cause, remedy));
        }
        findings.retain(|finding| finding.is_problem);
        findings
    }

    /// What keeps some rows from coming back, since either schema has changed.
    pub fn problems(
        &self,
        Inspection { routes, stream, .. }: &Inspection,
        saved: &Saved,
    ) -> Vec<Finding> {
        let mut findings = routes.findings(self.sink.shards());
        for Table { name, .. } in self.others(routes) {
            let is_streamed = stream.as_ref().is_some_and(|it| it.tables.contains(name));
            let stayed = saved.tables.contains_key(name) && !saved.watched.contains(name);
            let cause = match (is_streamed, routes.leads_to(name)) {
                (true, true) => continue,
                // The cutover has warned of it.
                (false, false) if stayed => continue,
                (true, false) => "no table of the old database goes to it",
                (false, _) => "the change stream lacks it",
            };
            findings.push(Finding::problem(
                format!("Spanner's table {name}"),
                format!("{cause}, so its rows do not come back"),
                format!(
                    "List it in `rollback.leave`; or see that the old database has it and the \
                     stream `{}` names it, and copy the rows that it has by then.",
                    self.stream.name()
                ),
            ));
        }
        findings.retain(|finding| finding.is_problem);
        findings
    }

    /// Spanner's tables, but for those of jobs and those that stay behind.
    pub fn others<'a>(&'a self, routes: &'a Routes) -> impl Iterator<Item = &'a Table> {
        routes.schema.tables().iter().filter(|table| {
            !shadow::is_own(&self.shadow_prefix, table) && !is_left(&self.leave, &table.name)
        })
    }
}

/// The parts of a run of the way back. `file` is reversed.
pub(super) async fn parts(file: &PipelineFile) -> Result<Parts, Fault> {
    let way = Arc::new(crate::retry::patiently(|| WayBack::open(file)).await?);
    let there = Head::read(&connect::state_there(file).await?).await?;
    let logs =
        there.and_then(|head| head.position).as_ref().map(saved_positions).unwrap_or_default();
    let parts =
        Parts::around(Arc::new(way.sink.clone()), file, &*connect::mapping(file).await?).await?;
    let open = move |context| {
        let opening = Reverse::open(way.clone(), context, logs.clone());
        async { Ok(Box::new(opening.await?) as Box<dyn Source>) }.boxed()
    };
    Ok(Parts { open_source: Box::new(open), ..parts })
}
