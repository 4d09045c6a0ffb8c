//! A migration: its pipeline file, wiring, checkpoint and ledger.
//!
//! ```no_run
//! use spanferry::job::{Fault, Job, RunOptions};
//!
//! async fn migrate() -> Result<(), Fault> {
//!     let ledger = Job::load("pipeline.toml").await?.run(&RunOptions::default()).await?;
//!     println!("{} of {} changes applied", ledger.totals.applied, ledger.totals.read);
//!     Ok(())
//! }
//! ```

#[allow(missing_docs, reason = "only `internal` shows it")]
pub(crate) mod binding;
mod breaker;
pub(crate) mod browse;
mod canonical;
pub(crate) mod check;
pub(crate) mod checkpoint;
mod claims;
mod coordinator;
pub(crate) mod cutover;
pub(crate) mod demo;
pub(crate) mod error;
pub(crate) mod explain;
mod heartbeat;
pub mod io;
pub(crate) mod live;
mod messages;
pub(crate) mod metrics;
pub(crate) mod mirror;
#[allow(missing_docs, reason = "only `internal` shows it")]
pub(crate) mod open;
#[allow(missing_docs, reason = "only `internal` shows it")]
pub(crate) mod parts;
pub(crate) mod pipeline_file;
pub(crate) mod requests;
pub(crate) mod retries;
pub(crate) mod run;
pub(crate) mod schema;
pub(crate) mod status;
pub(crate) mod step;
pub(crate) mod storage;
mod stored;
mod submit;
pub(crate) mod supervisor;
mod tables;
pub(crate) mod template;
pub(crate) mod verify;
mod wiring;

pub(crate) use open::state;
pub use pipeline_file::{PipelineError, PipelineFile, Problem};
pub(crate) use requests::Request;
pub use run::{Job, RunOptions};
pub(crate) use status::Status;
pub use status::{Ledger, LetterCount, Totals};
pub use step::Event;
pub(crate) use submit::{status, submit};

pub use crate::model::{
    Date, ErrorClass, Fault, Op, Reason, Row, RowView, Tag, Timestamp, Value, Values,
};
