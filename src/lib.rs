//! Moves a live database into Google Cloud Spanner and accounts for every change.

#![forbid(unsafe_code)]

#[warn(missing_docs)]
pub mod beam;
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "server")]
mod control;
mod dead_letter;
mod format;
#[warn(missing_docs)]
pub mod job;
mod model;
mod source;
mod store;
mod target;
mod transform;

/// The layers under [`job`], for this crate's tests, benchmarks and fuzz targets. They are no part
/// of the public API, and change between releases.
#[doc(hidden)]
pub mod internal {
    macro_rules! expose {
        ($($layer:ident),*) => { $(pub mod $layer { pub use crate::$layer::*; })* };
    }
    #[cfg(feature = "server")]
    expose!(control);
    pub mod job {
        pub use crate::job::open::*;
        pub use crate::job::parts::Parts;
        pub use crate::job::run::execute;
        pub use crate::job::storage::StorageSink;
    }
    expose!(dead_letter, format, model, source, store, target, transform);
}
