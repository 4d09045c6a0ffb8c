//! What every live source shares, tried on PostgreSQL.

#![cfg(feature = "postgres")]

mod bulk;
mod cascades;
mod deploys;
mod keyless;
mod keys;
mod letters;
mod remapping;
mod start;
