//! A database's server: its settings, its load, and what a job leaves in it.

use async_trait::async_trait;

use super::{Catalog, LogPosition, Sequence, Table};
use crate::model::{ErrorClass, Fault, Finding};

/// What a running job finds amiss in its server, with the remedy.
#[derive(Clone, Debug)]
pub struct Warning {
    pub text: String,
    /// Whether it needs a person; otherwise it is advice.
    pub is_problem: bool,
}

/// Asks about the server. The defaults describe a healthy primary in which a job makes nothing.
#[async_trait]
pub trait Admin: Send + Sync {
    /// What is wrong with the server's settings, the grants and the tables, for this engine.
    async fn check(&self, catalog: &Catalog) -> Result<Vec<Finding>, Fault>;

    /// The transactions that have written to the catalog's tables and are still open.
    async fn open_writes(&self, catalog: &Catalog) -> Result<OpenWrites, Fault>;

    /// The tables that the settings select and the catalog lacks, with their names alone.
    async fn passed_over(&self, _catalog: &Catalog) -> Result<Vec<Table>, Fault> {
        Ok(Vec::new())
    }

    /// The selected tables that are left out because a tool may have made them, although they may
    /// be the user's. Nothing reports success until the settings say which.
    async fn undecided(&self) -> Result<Vec<Finding>, Fault> {
        Ok(Vec::new())
    }

    /// The highest value that a sequence may have given; `None` if the user may not see that.
    async fn last_value(&self, _sequence: &Sequence) -> Result<Option<i64>, Fault> {
        Ok(None)
    }

    /// The first value that the settings' `throttle_query` gives, as text.
    async fn throttle_value(&self) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    /// How many seconds this server is behind its primary; `None` if it is not replicating.
    async fn replica_lag(&self) -> Result<Option<f64>, Fault> {
        Ok(None)
    }

    /// What endangers the log that a job at `position` still needs, each with its remedy.
    async fn warnings(&self, _position: &LogPosition) -> Result<Vec<Warning>, Fault> {
        Ok(Vec::new())
    }

    /// For how many seconds the log is kept, if the server purges it by age.
    async fn retention(&self) -> Result<Option<u32>, Fault> {
        Ok(None)
    }

    /// What [`Log::start`](super::Log::start) made in the source, for people.
    async fn leftovers(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    async fn remove_leftovers(&self) -> Result<(), Fault> {
        Ok(())
    }
}

/// What a server shows of the transactions that have written and not yet committed.
#[derive(Debug)]
pub enum OpenWrites {
    /// The catalog's tables that they have written to.
    Tables(Vec<String>),
    /// The server does not say which tables they have written to.
    Transactions(Vec<OpenTransaction>),
    /// The server is a replica, so those of its primary cannot be seen.
    Replica { remedy: &'static str },
    /// The user may not see them without this grant.
    Hidden { grant: &'static str },
}

#[derive(Debug)]
pub struct OpenTransaction {
    pub id: String,
    /// For people.
    pub description: String,
    /// Whether its session uses another database than the source's.
    pub is_elsewhere: bool,
}

/// `None` if the server refused the query. An outage is still an error.
pub fn unless_refused<T>(result: Result<T, impl Into<Fault>>) -> Result<Option<T>, Fault> {
    match result.map_err(Into::into) {
        Err(fault) if fault.class() == ErrorClass::Unavailable => Err(fault),
        result => Ok(result.ok()),
    }
}
