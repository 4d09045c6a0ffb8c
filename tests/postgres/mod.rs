//! PostgreSQL as a live source, on a real server.

mod access;
mod catalog;
mod encodings;
mod identity;
mod keys;
mod large_objects;
mod migration;
mod ordered;
mod padding;
mod readme;
mod restore;
mod rows;
mod schema;
mod server;
mod services;
mod slot;
mod state;
pub mod values;

pub use migration::Migration;
pub use server::Database;
