//! What every live source shares, tried on PostgreSQL.

#![cfg(feature = "postgres")]

mod cascades;
mod letters;
mod start;
