//! Many jobs behind an HTTP API, and the metrics and status page that show them.

mod access;
mod admission;
mod client;
mod error;
mod history;
mod jobs;
mod letters;
mod metrics;
mod registry;
mod routes;
mod runner;
mod secrets;
mod server;
mod token;
mod worker;

pub use self::access::Listener;
pub use self::admission::{Environment, boundary};
pub use self::client::Client;
pub use self::error::ControlError;
pub use self::registry::{Entry, Registry, Role, Wanted};
pub use self::routes::show_job;
pub use self::server::serve;
pub use self::token::TOKEN_VARIABLE;
pub use self::worker::work;
