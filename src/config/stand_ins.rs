//! Parts that are open already, and take the place of what a pipeline file names.

use std::sync::Arc;

use crate::db::driver::{self, Driver, Writer};
use crate::db::stream::ChangeStream;
use crate::db::target::Target;
use crate::store::Store;

/// Gives a shard's driver.
pub type Drivers = Arc<dyn Fn(&driver::Settings) -> Arc<dyn Driver> + Send + Sync>;

/// Gives a shard's writer.
pub type Writers = Arc<dyn Fn(&driver::Settings) -> Arc<dyn Writer> + Send + Sync>;

/// `explain` draws a job over an empty target this way, and the simulations run one in memory.
#[derive(Clone, Default)]
pub struct StandIns {
    pub drivers: Option<Drivers>,
    pub target: Option<Arc<dyn Target>>,
    pub writers: Option<Writers>,
    pub stream: Option<Arc<dyn ChangeStream>>,
    pub state: Option<Store>,
    pub letters: Option<Store>,
    /// One process reaches a live source as a cluster reaches its shards.
    pub hosts_shards: bool,
}
