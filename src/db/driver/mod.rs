//! What a live source's engine must provide: a [`Log`], [`Rows`] and [`Admin`].

mod admin;
mod catalog;
pub mod cells;
mod error;
mod log;
mod rows;
mod service;
mod settings;
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub mod socket;
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub mod tls;
mod write;

use std::sync::Arc;

pub use self::error::LiveError;
pub use self::{admin::*, catalog::*, log::*, rows::*, service::*, settings::*, write::*};
use crate::model::{Fault, Shape};

/// One database of one engine. It connects when first used, and keeps to
/// [`Settings::max_connections`](Settings).
///
/// No call is retried inside a driver: a lost connection is an error of the class `Unavailable`.
pub trait Driver: Log + Rows + Admin {}

impl<T: Log + Rows + Admin> Driver for T {}

/// Makes an engine's driver for these settings.
pub type Connect<'a> = &'a (dyn Fn(&Settings) -> Result<Arc<dyn Driver>, Fault> + Sync);

/// Tells which of a table's columns the target's key is made from; `None` if it has no such table.
pub type TargetKeys = Arc<dyn Fn(&Arc<Shape>) -> Option<Vec<usize>> + Send + Sync>;
