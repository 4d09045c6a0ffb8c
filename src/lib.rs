//! Moves a live database into Google Cloud Spanner and accounts for every change.

#![forbid(unsafe_code)]
// Some modules export names that only `internal` passes on. CI lints with that feature.
#![cfg_attr(not(feature = "internal"), allow(unused_imports))]
// Shared helpers have no user once an engine or the server is left out.
#![cfg_attr(
    not(all(feature = "mysql", feature = "postgres", feature = "server")),
    allow(dead_code)
)]

#[warn(missing_docs)]
pub mod beam;
#[doc(hidden)]
pub mod cli;
mod config;
mod connect;
#[cfg(feature = "server")]
mod control;
mod db;
mod dead_letter;
mod format;
#[warn(missing_docs)]
mod io;
#[warn(missing_docs)]
pub mod job;
mod mapping;
mod model;
mod ops;
mod retry;
mod run;
mod schema;
mod sink;
mod source;
mod store;

/// The layers under [`job`], for this crate's tests, benchmarks and fuzz targets. They are no part
/// of the public API, and change between releases.
#[cfg(feature = "internal")]
#[doc(hidden)]
pub mod internal {
    macro_rules! expose {
        ($($layer:ident),*) => { $(pub mod $layer { pub use crate::$layer::*; })* };
    }
    #[cfg(feature = "server")]
    expose!(control);
    pub mod run {
        pub use crate::connect::*;
        pub use crate::run::binding::Reset;
        pub use crate::run::job::execute;
        pub use crate::run::parts::Parts;
        pub use crate::run::{Request, Status, status, submit};
        pub use crate::sink::storage::StorageSink;
    }
    expose!(db, dead_letter, format, mapping, model, ops, schema, sink, source, store);
}
