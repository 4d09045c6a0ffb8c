//! Connections to one server.
//!
//! They are our own, over the packets of `mysql_common`, since client libraries lend no bytes: they
//! allocate for each value, copy each event of the log, and unpack a compressed transaction whole.
//! Nor do they take our verifier of certificates.

mod conn;
mod endpoint;
mod login;
mod packets;
mod pool;

use std::path::Path;
use std::time::Duration;

use tokio::sync::OnceCell;

pub use self::conn::{Conn, Field, Next, serialized};
use self::endpoint::Endpoint;
use self::pool::{Lease, Pool};
use super::error::{WireError, fault};
use super::gtid::Gtids;
use super::service::Variables;
use crate::db::driver::{LiveError, SecretUrl, Service, Settings, Tls};
use crate::model::Fault;

const CONNECT_WITHIN: Duration = Duration::from_secs(20);

/// Undoes whatever the server's defaults could do to a read. Text comes in its column's own
/// character set, as it does in the log, and a slow target may keep a read waiting for long.
const SESSION: &str = concat!(
    "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
     sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, \
     sql_quote_show_create = 1, net_write_timeout = 86400, character_set_results = NULL \
     /*!50708 , max_execution_time = 0 */ /*!80003 , information_schema_stats_expiry = 0 */ \
     /*M!100101 , max_statement_time = 0 */; ",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; ",
    // MySQL 5.7 passes over the hints by which a page's query sets these.
    "SET max_sort_length = CAST(IF(@@version LIKE '5.7.%', 65536, @@max_sort_length) AS UNSIGNED), \
     sort_buffer_size = CAST(IF(@@version LIKE '5.7.%', 8388608, @@sort_buffer_size) AS UNSIGNED)",
);

pub type TextRow = Vec<Option<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    MySql,
    MariaDb,
}

pub struct Server {
    pub url: SecretUrl,
    pub database: String,
    endpoint: Endpoint,
    pool: Pool,
    flavor: OnceCell<Flavor>,
    service: OnceCell<Option<Service>>,
}

impl Server {
    pub fn new(url: &SecretUrl, settings: &Settings, base: &Path) -> Result<Self, LiveError> {
        let endpoint = Endpoint::new(url, settings.tls.as_ref(), base)?;
        Ok(Self {
            url: url.clone(),
            database: endpoint.database.clone(),
            endpoint,
            pool: Pool::new(settings.connections()),
            service: OnceCell::new(),
            flavor: OnceCell::new(),
        })
    }

    pub fn fault(&self, error: WireError) -> Fault {
        fault(&self.url, error)
    }

    /// A connection of the pool.
    pub async fn borrow(&self) -> Result<Lease<'_>, Fault> {
        self.in_time(self.pool.lease(self.open())).await
    }

    /// A connection outside the pool, for a read that lasts.
    pub async fn connect(&self) -> Result<Conn, Fault> {
        self.in_time(self.open()).await
    }

    async fn open(&self) -> Result<Conn, WireError> {
        // A login's state is large, and would otherwise be part of every query's.
        let mut conn = Box::pin(login::open(&self.endpoint)).await?;
        conn.run(SESSION).await?;
        Ok(conn)
    }

    async fn in_time<T>(
        &self,
        opening: impl Future<Output = Result<T, WireError>>,
    ) -> Result<T, Fault> {
        let opened = tokio::time::timeout(CONNECT_WITHIN, opening).await;
        let silent = |_| LiveError::Unavailable(format!("{} does not answer", self.url));
        opened.map_err(silent)?.map_err(|error| match &error {
            WireError::Io(cause) => {
                self.fault(Tls::refusal(cause).map_or(error, WireError::Refused))
            }
            _ => self.fault(error),
        })
    }

    /// The service that runs it, if any.
    pub async fn service(&self) -> Result<Option<Service>, Fault> {
        let ask = async || Ok(Variables::read(self).await?.service);
        self.service.get_or_try_init(ask).await.copied()
    }

    /// Its name in its cluster, if it is an Aurora reader at present.
    pub async fn aurora_reader(&self) -> Result<Option<String>, Fault> {
        if self.service().await? != Some(Service::Aurora) {
            return Ok(None);
        }
        let variables = Variables::read(self).await?;
        let name = variables.get("aurora_server_id").unwrap_or_default();
        Ok(variables.is_aurora_reader().then(|| name.to_owned()))
    }

    pub async fn flavor(&self) -> Result<Flavor, Fault> {
        let ask = async || {
            let version = self.value("SELECT VERSION()").await?;
            Ok(if version.contains("MariaDB") { Flavor::MariaDb } else { Flavor::MySql })
        };
        self.flavor.get_or_try_init(ask).await.copied()
    }

    /// The transactions that it has logged.
    pub async fn head(&self) -> Result<Gtids, Fault> {
        Ok(Gtids::parse(&self.value(Gtids::head_query(self.flavor().await?)).await?)?)
    }

    pub async fn query(&self, sql: &str) -> Result<Vec<TextRow>, Fault> {
        Ok(self.query_on(&mut *self.borrow().await?, sql).await?.1)
    }

    /// See [`Conn::query`].
    pub async fn query_on(
        &self,
        conn: &mut Conn,
        sql: &str,
    ) -> Result<(Vec<String>, Vec<TextRow>), Fault> {
        conn.query(sql).await.map_err(|error| self.fault(error))
    }

    /// The rows of a query that has `N` columns at least. `NULL` is empty.
    pub async fn table<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>, Fault> {
        Ok(self.query(sql).await?.into_iter().map(first).collect())
    }

    /// The log's file and offset, and the databases that it is limited to and leaves out.
    pub async fn log_status<const N: usize>(&self) -> Result<Vec<[String; N]>, Fault> {
        let is_new = self.flavor().await? == Flavor::MySql
            && self.borrow().await?.server_version() >= (8, 2, 0);
        self.table(if is_new { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }).await
    }

    /// The first value of a query; empty if there is none.
    pub async fn value(&self, sql: &str) -> Result<String, Fault> {
        Ok(self.table(sql).await?.into_iter().next().map(|[value]| value).unwrap_or_default())
    }
}

/// A row's first `N` values. `NULL` is empty.
pub fn first<const N: usize>(row: TextRow) -> [String; N] {
    let mut values = row.into_iter();
    std::array::from_fn(|_| values.next().flatten().unwrap_or_default())
}
