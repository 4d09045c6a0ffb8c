//! What a live source can be told to do.

use serde::{Deserialize, Serialize};

use crate::db::driver::cells;
use crate::model::Row;

/// Goes to [`Source::command`](crate::source::Source::command) as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Reads the rows that have these keys again, and deletes those that are gone.
    Reread {
        shard: Option<String>,
        table: String,
        #[serde(with = "cells::many")]
        keys: Vec<Row>,
    },
    /// Copies these tables again. With none or all, it is [`Command::Reset`].
    Recopy { tables: Vec<String> },
    /// Gives up the position in the log, and copies every table again.
    Reset,
}

impl Command {
    pub fn reread(shard: Option<String>, table: &str, keys: &[Row]) -> Self {
        Self::Reread { shard, table: table.to_owned(), keys: keys.to_vec() }
    }

    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }
}
