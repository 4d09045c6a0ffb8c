//! A schema that the application can run on, kept right through deploys, on real servers.

#![cfg(all(feature = "mysql", feature = "postgres"))]

mod deploys;
mod django;
mod expressions;
mod pitfalls;
pub mod rig;
mod rules;
