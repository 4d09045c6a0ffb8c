//! MySQL and MariaDB as live sources, on real servers.

#![cfg(feature = "mysql")]

/// Makes a test for each server of each function that takes one.
macro_rules! on_both_servers {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs MySQL"]
            fn mysql() {
                super::$test(&crate::mysql::server::MYSQL);
            }

            #[test]
            #[ignore = "needs MariaDB"]
            fn mariadb() {
                super::$test(&crate::mysql::server::MARIADB);
            }
        }
    )*};
}

mod access;
mod alone;
mod cascades;
mod copy;
mod influences;
mod keyless;
mod keys;
mod log;
mod migration;
mod operations;
mod ordered;
mod restores;
mod schema_changes;
pub mod server;
mod services;
mod source;
mod statements;
mod unnamed;
pub mod values;
mod wire;
