//! A source database in memory, like MySQL or like PostgreSQL, and the application that uses it.

mod application;
mod database;
mod ddl;
mod driver;
mod log;
mod schema;
mod server;
mod writer;

pub use application::{Application, Mix};
pub use database::{Database, Table};
pub use driver::Connection;
pub use server::Server;
pub use writer::Login;
