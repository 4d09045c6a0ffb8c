//! What can keep TiCDC's files from being read.

use crate::format::ticdc::{Protocol, Table};
use crate::model::{Classify, ErrorClass, Fault};

#[derive(Debug, thiserror::Error)]
pub enum TicdcError {
    #[error("{0} names files of the other protocol; correct `source.protocol`")]
    OtherProtocol(String),
    #[error(
        "{file} has no commit timestamps, so its rows cannot be ordered; create the changefeed \
         anew with {}",
        match protocol {
            Protocol::CanalJson => "`enable-tidb-extension=true` in its sink URI",
            Protocol::Csv => "`include-commit-ts = true` under [sink.csv]",
        }
    )]
    NoCommitTs { file: String, protocol: Protocol },
    #[error(
        "{file}, record {record}: {cause}; TiCDC's files do not tell, so set `source.{key}` to \
         what the changefeed uses"
    )]
    Unstated { file: String, record: u64, key: &'static str, cause: String },
    /// It is waited for before it is reported, as its writer may not have finished.
    #[error("{file} {cause}; restore it, or raise `source.wait_seconds` if it is still on its way")]
    Incomplete { file: String, cause: String },
    #[error(
        "{statement} at version {version} may have changed rows of {table} that TiCDC does not \
         list; {remedy}, then add the version to `source.skip_ddl`"
    )]
    UnlistedRows { table: String, statement: String, version: u64, remedy: String },
}

impl Classify for TicdcError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Incomplete { .. } | Self::UnlistedRows { .. } => ErrorClass::Failed,
            _ => ErrorClass::Usage,
        }
    }
}

pub fn incomplete(file: &str, cause: &str) -> Fault {
    TicdcError::Incomplete { file: file.into(), cause: cause.into() }.into()
}

pub fn unlisted_rows(table: &Table, statement: String, version: u64, remedy: String) -> Fault {
    let table = format!("{}.{}", table.database, table.name);
    TicdcError::UnlistedRows { table, statement, version, remedy }.into()
}
