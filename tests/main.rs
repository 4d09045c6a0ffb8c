//! Every integration test, in one binary. Those that need a server are ignored by plain
//! `cargo test`; `tests/run` starts the servers and runs them too.

#[cfg(feature = "jemalloc")]
#[path = "../src/allocator.rs"]
mod allocator;
mod beam;
mod cluster;
mod control;
mod files;
mod job;
mod layers;
mod live;
mod mapping;
mod mysql;
mod postgres;
mod rollback;
mod schema;
mod selftest;
mod simulation;
mod stores;
mod support;
mod targets;
mod template;
mod ticdc;
mod verify;
