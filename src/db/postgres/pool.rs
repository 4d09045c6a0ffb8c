//! Connections for queries, opened on demand and kept for the next.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use super::endpoint::Endpoint;
use super::error::PostgresError;
use super::wire::Connection;
use crate::beam::lock;
use crate::db::driver::Service;

#[derive(Clone)]
pub struct Pool {
    pub endpoint: Arc<Endpoint>,
    idle: Arc<Mutex<Vec<Connection>>>,
    room: Arc<Semaphore>,
    service: Arc<OnceCell<Option<Service>>>,
}

/// Returns to its pool when dropped, unless a reply is outstanding or a transaction open.
pub struct Lease {
    connection: Option<Connection>,
    pool: Pool,
    _room: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(endpoint: Endpoint, size: usize) -> Self {
        let room = Arc::new(Semaphore::new(size.clamp(1, Semaphore::MAX_PERMITS)));
        Self { endpoint: Arc::new(endpoint), idle: Arc::default(), room, service: Arc::default() }
    }

    /// The service that runs the server, if any. It may take a connection of the pool.
    pub async fn service(&self) -> Result<Option<Service>, PostgresError> {
        self.service.get_or_try_init(|| super::service::recognize(self)).await.copied()
    }

    /// Aurora's readers count as standbys, but refuse the functions that tell of one.
    pub async fn is_aurora_reader(&self) -> Result<bool, PostgresError> {
        Ok(self.service().await? == Some(Service::Aurora)
            && !self.query("SELECT WHERE pg_is_in_recovery()").await?.is_empty())
    }

    pub async fn lease(&self) -> Result<Lease, PostgresError> {
        let room = self.room.clone().acquire_owned().await.map_err(std::io::Error::other)?;
        let connection = match self.take_open() {
            Some(connection) => connection,
            None => Connection::open(&self.endpoint, false).await?,
        };
        Ok(Lease { connection: Some(connection), pool: self.clone(), _room: room })
    }

    /// The rows of statements that run as one transaction.
    pub async fn query(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, PostgresError> {
        self.lease().await?.query(sql).await
    }

    /// See [`Connection::value`].
    pub async fn value(&self, sql: &str) -> Result<String, PostgresError> {
        self.lease().await?.value(sql).await
    }

    /// The rows of a `SELECT`, whose columns are named as the fields of `T`.
    pub async fn select<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>, PostgresError> {
        self.select_after("", sql).await
    }

    /// Like [`Pool::select`], after statements that give no rows and each end in `;`.
    pub async fn select_after<T: DeserializeOwned>(
        &self,
        first: &str,
        sql: &str,
    ) -> Result<Vec<T>, PostgresError> {
        let rows =
            self.query(&format!("{first}SELECT row_to_json(found) FROM ({sql}) found")).await?;
        let parse = |json: String| {
            serde_json::from_str(&json)
                .map_err(|error| PostgresError::Protocol(format!("an unexpected row ({error})")))
        };
        rows.into_iter().flatten().flatten().map(parse).collect()
    }

    /// An idle connection that the server has not closed meanwhile.
    fn take_open(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        std::iter::from_fn(|| idle.pop()).find_map(|mut connection| {
            let is_quiet = futures::FutureExt::now_or_never(connection.receive()).is_none();
            is_quiet.then_some(connection)
        })
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("a lease holds its connection until it is dropped")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("a lease holds its connection until it is dropped")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let reusable = self.connection.take().filter(|it| it.idle && !it.in_transaction);
        lock(&self.pool.idle).extend(reusable);
    }
}
