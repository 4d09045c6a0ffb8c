//! Google Cloud Spanner and its emulator, over plain gRPC.

mod access;
mod admin;
mod apart;
mod batches;
pub mod channel;
mod client;
mod database;
mod emulator;
mod operation;
pub mod proxy;
mod request;
mod results;
mod schema;
mod service;
mod settings;
mod silence;
mod status;
mod stream;
mod transaction;
pub mod wire;

use std::sync::Arc;

pub use googleapis_tonic_google_spanner_v1::google::spanner::v1 as proto;

pub use self::access::check;
use self::apart::Apart;
use self::client::Client;
use self::database::Database;
use self::service::Service;
pub use self::settings::{Emulator, Priority, Settings};
pub use self::stream::change_stream;
use super::target::{Target, TargetError};

/// The service's default for [`Settings::max_transactions`]. The job finds its level below this.
pub const MOST_TRANSACTIONS: usize = 256;

/// Makes no call, so an outage or a missing database shows at the first use. `job` tags its
/// transactions.
pub async fn open(settings: &Settings, job: &str) -> Result<Arc<dyn Target>, TargetError> {
    settings.validate()?;
    let service = Arc::new(Service::new(settings)?);
    // The emulator aborts every transaction but one.
    let usual = if service.is_emulator() { 1 } else { MOST_TRANSACTIONS };
    let most_transactions = settings.max_transactions.unwrap_or(usual);
    let database = |path: &str, locks_exclusively| {
        let mut client = Client::new(service.clone(), path, settings, job);
        client.locks_exclusively = locks_exclusively;
        Database { client: Arc::new(client), most_transactions }
    };
    Ok(match settings.shadow_database.as_ref().filter(|&path| *path != settings.database) {
        None => Arc::new(database(&settings.database, false)),
        Some(path) => {
            let (data, shadow) = (database(&settings.database, true), database(path, true));
            Arc::new(Apart::new(data, shadow, &settings.shadow_prefix))
        }
    })
}
