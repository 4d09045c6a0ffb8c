//! One database of a live source, as its log, copy and re-reads share it.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::cascades::Cascades;
use crate::db::driver::{Catalog, Connect, Driver, LiveError, Settings};
use crate::model::Fault;
use crate::source::Context;

pub struct Database {
    pub settings: Settings,
    pub driver: Arc<dyn Driver>,
    pub context: Context,
    pub catalog: Arc<Catalog>,
    pub cascades: Cascades,
}

impl Database {
    /// It has no tables yet.
    pub fn connect(
        settings: Settings,
        connect: Connect<'_>,
        context: Context,
    ) -> Result<Self, Fault> {
        let (driver, (catalog, cascades)) = (connect(&settings)?, Default::default());
        Ok(Self { settings, driver, context, catalog, cascades })
    }

    /// Names something of this shard, for people.
    pub fn name(&self, what: impl std::fmt::Display) -> String {
        match &self.settings.shard {
            Some(shard) => format!("{shard}: {what}"),
            None => what.to_string(),
        }
    }
}

/// A driver's call that runs beside the source.
pub type Call = AbortOnDropHandle<Result<(), Fault>>;

pub async fn result_of(call: &mut Call) -> Result<(), Fault> {
    call.await.map_err(|error| LiveError::Failed(format!("reading the source failed: {error}")))?
}
