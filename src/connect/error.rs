//! A pipeline file that asks its source or target for what that kind cannot do.

use crate::model::{Classify, ErrorClass};

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("this needs a target with tables, and `storage` has none")]
    NoTables,
    #[error("`unlogged_cascades` names `{table}`, which {problem}")]
    UnloggedCascade { table: String, problem: &'static str },
}

impl Classify for ConnectError {
    fn class(&self) -> ErrorClass {
        ErrorClass::Usage
    }
}
