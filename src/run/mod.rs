//! A run of a job: its wiring, coordinator, checkpoint and supervisor.

pub mod binding;
mod breaker;
pub mod checkpoint;
mod coordinator;
pub mod error;
pub mod feed;
mod filing;
mod heartbeat;
mod hosting;
pub mod job;
mod messages;
pub mod parts;
pub mod read;
pub mod requests;
pub mod retries;
pub mod reverse;
pub mod state;
pub mod status;
mod submit;
pub mod supervisor;
mod vitals;
pub mod watch;
mod wiring;

pub use job::{Job, RunOptions};
pub use requests::Request;
pub use state::State;
pub use status::{Ledger, LetterCount, Status, Totals};
#[cfg(feature = "server")]
pub use submit::hand_over;
pub use submit::{status, submit};
