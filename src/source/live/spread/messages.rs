//! What the processes say to each other about shards. None of it is stored.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::beam::{Calls, Reply};
use crate::db::driver::LiveError;
use crate::dead_letter::Owner;
use crate::model::{Classify, ErrorClass, Fault, Remedy, Shape, Timestamp};
use crate::source::live::codec::{decode, encode};
use crate::source::live::handle::{Fact, Notice, Turn};
use crate::source::live::{Command, Saved};
use crate::source::{Progress, Reading, Work};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Refresh(Option<Owner>),
    /// For process 0.
    Waiting(Arc<Shape>),
    /// Each names a shard by its place in the pipeline file. This one gives its [`State`].
    Open(usize, Box<Opening>),
    Call(usize, Call),
}

/// What only process 0 knows of a shard's [`Context`](crate::source::Context), and its position.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub job: String,
    pub generation: u64,
    pub started: Timestamp,
    pub follow: bool,
    pub budget: usize,
    pub saved: Json<Saved>,
    pub was_killed: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// It is answered when the log has an event, and dropped at the next call.
    Arrival,
    /// It gives the shard's [`State`] and the result of the method.
    Method(Vec<Told>, Method),
}

/// What has waited for a call.
#[derive(Serialize, Deserialize)]
pub enum Told {
    Finished(Vec<Vec<u8>>),
    Notice(Notice),
}

/// Those of [`Handle`](crate::source::live::handle::Handle).
#[derive(Serialize, Deserialize)]
pub enum Method {
    Sync,
    Next(Turn),
    Command(Json<Command>),
    LookAtSchema,
    Position,
    Saved,
    Tidy,
    Close,
}

/// A shard's part of a slice, and the error that came after it.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub work: Vec<Work>,
    pub weight: usize,
    pub reload_schema: bool,
    pub failure: Option<Failure>,
}

/// A shard's answers at the end of a call.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub facts: Vec<Fact>,
    /// Whether each unfinished slice ends at a boundary, oldest first.
    pub boundaries: VecDeque<bool>,
    pub reading: Reading,
    pub deploys: u64,
    pub schemas_in_use: Vec<String>,
    /// These grow with the tables, so they come only when they are due.
    pub progress: Option<Json<Progress>>,
    pub tables: Option<Tables>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Tables {
    pub shapes: Vec<Arc<Shape>>,
    /// Those whose rows can change unlogged.
    pub unlogged: HashSet<String>,
}

/// A [`Fault`] of another process.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    #[serde(with = "Class")]
    class: ErrorClass,
    is_conflict: bool,
    remedy: Option<Remedy>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorClass")]
enum Class {
    Unavailable,
    Usage,
    Failed,
}

impl Failure {
    pub fn of(fault: Fault) -> Self {
        let (message, class) = (fault.to_string(), fault.class());
        Self { message, class, is_conflict: fault.is_conflict, remedy: fault.remedy }
    }

    /// As process 0 reports it.
    pub fn in_process(mut self, process: usize) -> Fault {
        if process > 0 {
            self.message = format!("in process {process}, {}", self.message);
        }
        self.into()
    }
}

impl Classify for Failure {
    fn class(&self) -> ErrorClass {
        self.class
    }

    fn is_conflict(&self) -> bool {
        self.is_conflict
    }

    fn remedy(&self) -> Option<Remedy> {
        self.remedy
    }
}

/// For a type that leaves out fields, which bincode cannot read back.
pub struct Json<T>(pub T);

impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(&self.0).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        serde_json::from_str(&text).map(Self).map_err(de::Error::custom)
    }
}

pub async fn call<T: DeserializeOwned>(
    calls: &Calls,
    process: usize,
    request: &Request,
) -> Result<T, Fault> {
    let reply = calls.call(process, encode(request)?).await.ok_or_else(|| {
        LiveError::Failed(format!(
            "process {process} has dropped a request about a shard; see its log, and run the job \
             again to resume from the checkpoint"
        ))
    })?;
    decode::<Result<T, Failure>>(&reply)?.map_err(|failure| failure.in_process(process))
}

/// Ends a [`call`].
pub fn answer<T: Serialize>(reply: Reply, result: Result<T, Fault>) {
    match encode(&result.map_err(Failure::of)) {
        Ok(bytes) => reply.send(bytes),
        Err(fault) => tracing::error!("{fault}"),
    }
}
