//! One Spanner database as a [`Target`].

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::client::Client;
use super::request::Request;
use super::transaction::{ReadWrite, look_up};
use super::wire::key_set;
use super::{admin, schema};
use crate::db::target::{Attempts, Lookup, Scan, Target, TargetError, Transaction};
use crate::model::{Row, Schema, Timestamp, Type};

const SCAN_DEADLINE: Duration = Duration::from_secs(600);
/// As long as Spanner keeps a snapshot by default.
const QUERY_DEADLINE: Duration = Duration::from_secs(3_600);

#[derive(Clone)]
pub struct Database {
    pub client: Arc<Client>,
    pub most_transactions: usize,
}

#[async_trait]
impl Target for Database {
    async fn schema(&self) -> Result<Schema, TargetError> {
        schema::read(&self.client).await
    }

    async fn alter(&self, statements: &[String]) -> Result<(), TargetError> {
        admin::alter(&self.client, statements).await
    }

    async fn await_ddl(&self) -> Result<(), TargetError> {
        admin::await_ddl(&self.client).await
    }

    fn begin(&self) -> Box<dyn Transaction> {
        Box::new(ReadWrite::new(self.client.clone()))
    }

    fn begin_attempt(&self, attempts: &Attempts) -> Box<dyn Transaction> {
        Box::new(ReadWrite::attempt(self.client.clone(), attempts))
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        look_up(&self.client, lookup, None).await
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError> {
        let Scan { table, columns, after, limit } = scan;
        if limit == 0 {
            // To Spanner, a limit of 0 is none.
            return Ok(Vec::new());
        }
        let request = Request::read(table, columns, Some(limit), &|out| key_set::after(out, after));
        Ok(self.client.read_once(request, SCAN_DEADLINE).await?.rows)
    }

    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError> {
        Ok(self.client.read_once(Request::query(sql, columns), QUERY_DEADLINE).await?.rows)
    }

    fn most_transactions(&self) -> usize {
        self.most_transactions
    }

    fn silent_since(&self) -> Option<Timestamp> {
        self.client.service.silence.since()
    }
}
