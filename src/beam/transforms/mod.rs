//! The transforms, a family to a file.

mod async_par_do;
mod collect;
mod create;
mod elementwise;
mod exchange;
mod flatten;
mod par_do;
mod per_epoch;
mod side_input;

pub use async_par_do::{AsyncDoFn, AsyncParDo};
pub use collect::{Collect, Collected};
pub use create::Create;
pub use elementwise::{Filter, FlatMap, Map, Partition};
pub(crate) use exchange::WithinProcess;
pub(super) use exchange::hash_of;
pub use exchange::{Exchange, Reshuffle};
pub use flatten::Flatten;
pub use par_do::{DoFn, ParDo};
pub use per_epoch::{Epoch, InBatches, PerEpoch};
