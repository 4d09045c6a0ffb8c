//! The `[source]` section for a live database.

mod tls;

use std::fmt;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use globset::{Glob, GlobSet};
use serde::Deserialize;

pub use self::tls::{Tls, TlsMode, is_local};
use super::{LiveError, is_own_table};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The database whose log is followed.
    pub url: SecretUrl,
    /// A replica of it, to read rows from.
    pub copy_url: Option<SecretUrl>,
    /// Databases with the same tables, in place of `url`.
    pub shards: Vec<Shard>,
    /// Which shard these settings are for; see [`Settings::by_shard`].
    #[serde(skip)]
    pub shard: Option<String>,
    pub tls: Option<Tls>,
    /// Patterns of the tables to migrate; all if empty.
    pub tables: Vec<String>,
    pub exclude_tables: Vec<String>,

    /// Connections of each process for reading rows; see [`Settings::connections`].
    pub max_connections: Option<NonZeroUsize>,
    /// Rows copied a second.
    pub max_rows_per_second: Option<NonZeroU32>,
    /// The copy waits while `copy_url` or one of `replicas` is further behind.
    pub max_replica_lag_seconds: Option<f64>,
    pub replicas: Vec<SecretUrl>,
    /// The copy waits while this gives anything but 0, false, NULL or no row.
    pub throttle_query: Option<String>,
    /// The most rows in a page; by default its bytes decide.
    pub page_rows: Option<NonZeroUsize>,
    /// Copies from the last key to the first.
    pub newest_first: bool,
    /// Stops at the first table that fails.
    pub fail_fast: bool,
    /// Compares each page with what the target then holds.
    pub verify_pages: bool,
    pub schema_changes: SchemaChanges,

    /// PostgreSQL: the schemas to migrate; all if empty.
    pub schemas: Vec<String>,
    /// PostgreSQL: by default named after the job.
    pub slot: Option<String>,
    /// PostgreSQL: by default named after the job.
    pub publication: Option<String>,
    /// The job's name; see [`Settings::by_shard`].
    #[serde(skip)]
    pub job: String,
    /// Set for a second reader of a running job's log, such as `cutover`. The driver then changes
    /// nothing in the source.
    #[serde(skip)]
    pub bystander: bool,
    /// The log tells which transactions the way back wrote.
    #[serde(skip)]
    pub marks_reversed: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shard {
    pub name: String,
    pub url: SecretUrl,
    pub copy_url: Option<SecretUrl>,
}

/// What happens when the source's schema changes and the target's no longer fits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    /// The job waits for `schema --apply`.
    #[default]
    Pause,
    /// New tables and nullable columns are added to the target; anything else pauses.
    Add,
    /// Every change that loses no data is made in the target; one that does pauses.
    Follow,
    /// The job goes on, and changes that do not fit become dead letters.
    Ignore,
}

/// A URL that may hold a password. It prints without it.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct SecretUrl(String);

/// Which tables the settings select.
#[derive(Clone, Debug)]
pub struct Selection {
    included: GlobSet,
    excluded: GlobSet,
}

impl Settings {
    /// Settings for each shard, or for the one database, ready for a driver.
    pub fn by_shard(&self, job: &str) -> Result<Vec<Self>, LiveError> {
        let invalid = |message: &str| Err(LiveError::Settings(message.to_owned()));
        let whole = Self { job: job.to_owned(), shards: Vec::new(), ..self.clone() };
        if self.tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) {
            return invalid("[source.tls] needs both `cert` and `key`, or neither");
        }
        let watches = self.copy_url.is_some()
            || !self.replicas.is_empty()
            || self.shards.iter().any(|shard| shard.copy_url.is_some());
        if !self.replicas.is_empty() && self.max_replica_lag_seconds.is_none() {
            return invalid("[source] has `replicas`, so it needs `max_replica_lag_seconds`");
        }
        if self.max_replica_lag_seconds.is_some() && !watches {
            return invalid("[source] `max_replica_lag_seconds` needs `replicas` or `copy_url`");
        }
        match (self.url.0.is_empty(), self.shards.is_empty()) {
            (false, true) => return Ok(vec![whole]),
            (true, false) if self.copy_url.is_none() => {}
            (true, true) => return invalid("[source] needs `url`, or [[source.shards]]"),
            _ => return invalid("with [[source.shards]], `url` and `copy_url` go in each shard"),
        }
        let mut names = std::collections::HashSet::new();
        if let Some(twice) = self.shards.iter().find(|shard| !names.insert(&shard.name)) {
            return invalid(&format!("two shards are named `{}`; rename one", twice.name));
        }
        let of = |Shard { name, url, copy_url }| Self {
            shard: Some(name),
            url,
            copy_url,
            ..whole.clone()
        };
        Ok(self.shards.iter().cloned().map(of).collect())
    }

    pub fn connections(&self) -> usize {
        self.max_connections.map_or(8, NonZeroUsize::get)
    }

    pub fn selection(&self) -> Result<Selection, LiveError> {
        let compile = |patterns: &[String]| {
            let globs: Result<Vec<_>, _> = patterns.iter().map(|text| Glob::new(text)).collect();
            globs.and_then(GlobSet::new).map_err(|error| {
                LiveError::Settings(format!("[source] has a bad table pattern: {error}"))
            })
        };
        Ok(Selection { included: compile(&self.tables)?, excluded: compile(&self.exclude_tables)? })
    }
}

impl Selection {
    pub fn has(&self, table: &str) -> bool {
        (self.included.is_empty() || self.included.is_match(table))
            && !self.excluded.is_match(table)
            && !is_own_table(table)
    }
}

impl SecretUrl {
    pub fn new(url: impl Into<String>) -> Self {
        Self(url.into())
    }

    /// The whole URL, for connecting and nothing else.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The files and Unix sockets that it names, for either engine.
    pub fn paths(&self) -> Vec<PathBuf> {
        let Ok(url) = url::Url::parse(&self.0) else { return Vec::new() };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let host = percent_encoding::percent_decode_str(host).decode_utf8_lossy();
        let named = url.query_pairs().chain([("host".into(), host)]);
        let paths = named.filter(|(name, value)| match &**name {
            "host" => value.starts_with('/'),
            name => ["socket", "sslrootcert", "sslcert", "sslkey"].contains(&name),
        });
        paths.map(|(_, path)| path.into_owned().into()).collect()
    }
}

/// The host, port and database alone. An unescaped password may hold any delimiter, so nothing
/// before the last `@` is shown.
impl fmt::Display for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((_, rest)) = self.0.split_once("://") else { return f.write_str("the source") };
        let place = rest.rsplit('@').next().unwrap_or_default();
        f.write_str(place.split('?').next().unwrap_or_default())
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
