//! Transforms that bring the elements of a key together, in the whole collection or in each window.

mod aggregate;
mod co_group;
mod combine;
mod combine_fn;
mod count;
mod group;
mod groupable;
mod panes;
mod partial;
mod sessions;

pub use co_group::{CoGroupAll, CoGroupByKey};
pub use combine::{CombineGlobally, CombinePerKey};
pub use combine_fn::{CombineFn, Fold, Sum};
pub use count::{Count, CountGlobally, CountPerElement, CountPerKey, Distinct};
pub use group::GroupByKey;
pub use groupable::Groupable;
