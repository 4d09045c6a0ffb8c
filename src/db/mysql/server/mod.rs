//! Connections to one server.

mod login;
mod relay;
mod routes;
pub mod tap;
mod tls;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, PoolConstraints, PoolOpts, Value};
use tokio::sync::OnceCell;

use self::routes::Routes;
use super::error::{fault, is_denied};
use super::gtid::Gtids;
use super::service::Variables;
use crate::db::driver::{LiveError, SecretUrl, Service, Settings};
use crate::model::Fault;

const CONNECT_WITHIN: Duration = Duration::from_secs(20);
const KEEPALIVE: Duration = Duration::from_secs(30);
const IDLE_FOR: Duration = Duration::from_secs(60);

/// Undoes whatever the server's defaults could do to a read. Text comes in its column's own
/// character set, as it does in the log, and a slow target may keep a read waiting for long.
const SESSION: [&str; 3] = [
    "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
     sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, \
     sql_quote_show_create = 1, net_write_timeout = 86400, character_set_results = NULL \
     /*!50708 , max_execution_time = 0 */ /*!80003 , information_schema_stats_expiry = 0 */ \
     /*M!100101 , max_statement_time = 0 */",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    // MySQL 5.7 passes over the hints by which a page's query sets these.
    "SET max_sort_length = CAST(IF(@@version LIKE '5.7.%', 65536, @@max_sort_length) AS UNSIGNED), \
     sort_buffer_size = CAST(IF(@@version LIKE '5.7.%', 8388608, @@sort_buffer_size) AS UNSIGNED)",
];

pub type TextRow = Vec<Option<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    MySql,
    MariaDb,
}

pub struct Server {
    pub url: SecretUrl,
    pub database: String,
    routes: Routes,
    flavor: OnceCell<Flavor>,
    service: OnceCell<Option<Service>>,
    /// Its log is known to have compressed transactions.
    compresses: AtomicBool,
}

impl Server {
    pub fn new(url: &SecretUrl, settings: &Settings, base: &Path) -> Result<Self, LiveError> {
        // The parser's own words could quote a part of the password.
        let malformed = || {
            LiveError::Settings(format!(
                "the URL of {url} is not of the form mysql://user:password@host:3306/database. \
                 Percent-encode any of `@ / ? # %` in the password"
            ))
        };
        let text = match url.expose().strip_prefix("mariadb://") {
            Some(rest) => format!("mysql://{rest}"),
            None => url.expose().to_owned(),
        };
        let parsed = Opts::from_url(&text).map_err(|_| malformed())?;
        let database = parsed.db_name().ok_or_else(malformed)?.to_owned();
        let limits = PoolConstraints::new(0, settings.connections()).unwrap_or_default();
        let pooling = PoolOpts::new().with_constraints(limits).with_reset_connection(false);
        let mode = tls::mode(&parsed, settings.tls.as_ref())?;
        let section = settings.tls.clone().unwrap_or_default();
        let options = OptsBuilder::from_opts(parsed)
            .prefer_socket(false)
            .tcp_keepalive(Some(KEEPALIVE))
            .max_allowed_packet(Some(1 << 30))
            .stmt_cache_size(1)
            .setup(SESSION.to_vec())
            .pool_opts(pooling.with_inactive_connection_ttl(IDLE_FOR));
        Ok(Self {
            url: url.clone(),
            database,
            routes: Routes::new(options.into(), mode, section, base)?,
            service: OnceCell::new(),
            flavor: OnceCell::new(),
            compresses: AtomicBool::new(false),
        })
    }

    pub fn fault(&self, error: mysql_async::Error) -> Fault {
        fault(&self.url, error)
    }

    /// A connection of the pool.
    pub async fn borrow(&self) -> Result<Conn, Fault> {
        self.in_time(true).await
    }

    /// A connection outside the pool, for a read that lasts.
    pub async fn connect(&self) -> Result<Conn, Fault> {
        self.in_time(false).await
    }

    /// The same, for the log. A [`tap`] costs time, so only a log that needs one gets it.
    pub async fn connect_for_log(&self) -> Result<Conn, Fault> {
        let mut direct = self.connect().await?;
        let setting = "SHOW GLOBAL VARIABLES LIKE 'binlog\\_transaction\\_compression'";
        let setting = self.query_on(&mut direct, setting).await?.1.concat();
        let is_on = setting.last().is_some_and(|value| value.as_deref() == Some("ON"));
        if !(self.compresses.fetch_or(is_on, Relaxed) || is_on) {
            return Ok(direct);
        }
        let opening = login::guarded(self.routes.open_tapped(direct.opts()));
        let cause = match tokio::time::timeout(CONNECT_WITHIN, opening).await {
            Ok(Some(Ok(tapped))) => {
                let _ = direct.disconnect().await;
                return Ok(tapped);
            }
            Ok(Some(Err(error))) => self.fault(error).to_string(),
            Ok(None) | Err(_) => format!("cannot log in to {} a second time", self.url),
        };
        tracing::warn!("compressed transactions are unpacked whole, in memory: {cause}");
        Ok(direct)
    }

    /// Notes that a session compresses its transactions, and says whether that is news.
    pub fn learns_of_compression(&self) -> bool {
        !self.compresses.swap(true, Relaxed)
    }

    async fn in_time(&self, is_pooled: bool) -> Result<Conn, Fault> {
        let url = &self.url;
        let opening = login::guarded(self.routes.open(is_pooled));
        let error = match tokio::time::timeout(CONNECT_WITHIN, opening).await {
            Ok(Some(Ok(conn))) => return Ok(conn),
            Ok(Some(Err(error))) if is_denied(&error) => {
                let advice = login::guarded(self.routes.advise());
                match (tokio::time::timeout(CONNECT_WITHIN, advice).await, error) {
                    (Ok(Some(advice)), mysql_async::Error::Server(error)) => LiveError::Failed(
                        format!("{url}: {} (error {}). {advice}", error.message, error.code),
                    ),
                    (_, error) => return Err(self.fault(error)),
                }
            }
            Ok(Some(Err(error))) => match tls::refusal(&error) {
                Some(refusal) => LiveError::Failed(format!("{url}: {refusal}")),
                None => return Err(self.fault(error)),
            },
            Ok(None) => LiveError::Failed(format!(
                "{url}: cannot log in by the authentication plugin that the server asks for. Give \
                 the user a password and a single plugin, and put that password in `url`"
            )),
            Err(_) => LiveError::Unavailable(format!("{url} does not answer")),
        };
        Err(error.into())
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
        Ok(self.query_on(&mut self.borrow().await?, sql).await?.1)
    }

    /// The names of the columns, if there are rows, and the rows.
    pub async fn query_on(
        &self,
        conn: &mut Conn,
        sql: &str,
    ) -> Result<(Vec<String>, Vec<TextRow>), Fault> {
        let rows: Vec<mysql_async::Row> =
            conn.query(sql).await.map_err(|error| self.fault(error))?;
        let columns = rows.first().into_iter().flat_map(mysql_async::Row::columns_ref);
        let names = columns.map(|column| column.name_str().into_owned()).collect();
        let text = |value: Option<Value>| match value {
            Some(Value::Bytes(bytes)) => Some(String::from_utf8_lossy(&bytes).into_owned()),
            _ => None,
        };
        let rows = rows.into_iter().map(|row| row.unwrap_raw().into_iter().map(text).collect());
        Ok((names, rows.collect()))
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
