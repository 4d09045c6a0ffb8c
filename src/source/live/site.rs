//! What the parts of one shard share.

use std::sync::Arc;

use crate::db::driver::{Driver, Settings};
use crate::source::Context;

pub struct Site {
    pub settings: Settings,
    pub driver: Arc<dyn Driver>,
    pub context: Context,
}

impl Site {
    /// Names something of this shard, for people.
    pub fn name(&self, what: impl std::fmt::Display) -> String {
        match &self.settings.shard {
            Some(shard) => format!("{shard}: {what}"),
            None => what.to_string(),
        }
    }
}
