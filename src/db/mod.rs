//! How to talk to each database. All of an engine's SQL is in its folder.

mod cost;
pub mod driver;
pub mod embedded;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod spanner;
pub mod stream;
pub mod target;
