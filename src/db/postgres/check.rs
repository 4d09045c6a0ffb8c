//! What `check` finds in a PostgreSQL server, each with the statement that mends it.

use serde::Deserialize;

use super::error::PostgresError;
use super::revision::Revision;
use super::slot::Slot;
use super::wire::Connection;
use super::{Postgres, service};
use crate::db::driver::{AURORA_READER, Catalog, Service};
use crate::model::Finding;

const OLDEST: u32 = 140_000;
const DECODES_ON_STANDBY: u32 = 160_000;

#[derive(Deserialize)]
pub struct Server {
    pub version: u32,
    standby: bool,
    wal_level: String,
    free_slots: i64,
    keeps_without_limit: bool,
    any_standby_is_synchronous: bool,
    may_create: bool,
    schemas: Vec<String>,
    /// The tables that the role does not own, by OID.
    foreign: Vec<u32>,
}

impl Postgres {
    pub(super) async fn server(&self) -> Result<Server, PostgresError> {
        let query = "SELECT current_setting('server_version_num')::int AS version,
            pg_is_in_recovery() AS standby,
            current_setting('wal_level') AS wal_level,
            current_setting('max_replication_slots')::int
                - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
            current_setting('max_slot_wal_keep_size', true) IS NOT DISTINCT FROM '-1'
                AS keeps_without_limit,
            current_setting('synchronous_standby_names') LIKE '%*%' AS any_standby_is_synchronous,
            has_database_privilege(current_database(), 'CREATE') AS may_create,
            ARRAY(SELECT nspname FROM pg_namespace) AS schemas,
            ARRAY(SELECT oid::int8 FROM pg_class
                  WHERE relkind IN ('r', 'p') AND NOT pg_has_role(relowner, 'USAGE')) AS foreign";
        let none = || PostgresError::Protocol("no row where one was due".into());
        self.control.select(query).await?.pop().ok_or_else(none)
    }

    /// What keeps the server from decoding its log at all.
    async fn decoding_problems(&self, server: &Server) -> Result<Vec<Finding>, PostgresError> {
        let (service, mut found) = (self.control.service().await?, Vec::new());
        if server.version < OLDEST {
            found.push(Finding::problem("server", "it is older than PostgreSQL 14", "Upgrade it"));
        } else if server.standby && service == Some(Service::Aurora) {
            let cause = "an Aurora reader cannot decode the log";
            found.push(Finding::problem("server", cause, "Give the cluster's endpoint as `url`"));
        } else if server.standby && server.version < DECODES_ON_STANDBY {
            let cause = "a standby older than 16 cannot decode its log";
            let remedy = "Give the primary as `url`, and this server as `copy_url`";
            found.push(Finding::problem("server", cause, remedy));
        }
        if server.wal_level != "logical" {
            let cause = format!("it is {}", server.wal_level);
            found.push(Finding::problem("wal_level", cause, service::to_decode(service)));
        }
        let has_replica = service == Some(Service::Aurora) && self.settings.copy_url.is_some();
        if has_replica && self.rows.is_aurora_reader().await? {
            let (cause, remedy) = AURORA_READER;
            found.push(Finding::problem("replica", cause, service::sentence(remedy)));
        }
        Ok(found)
    }

    /// Fails with the first of those.
    pub(super) async fn refuse_unfit(&self) -> Result<(), PostgresError> {
        match self.decoding_problems(&self.server().await?).await?.into_iter().next() {
            Some(Finding { place, cause, remedy, .. }) => Err(PostgresError::Unfit {
                cause: format!("PostgreSQL's {place}: {cause}"),
                remedy,
            }),
            None => Ok(()),
        }
    }

    pub(super) async fn findings(&self, catalog: &Catalog) -> Result<Vec<Finding>, PostgresError> {
        let server = self.server().await?;
        let service = self.control.service().await?;
        if let Some(service) = service {
            tracing::info!("{} is on {service}", self.settings.url);
        }
        let mut found = self.decoding_problems(&server).await?;
        if server.version < OLDEST || self.control.is_aurora_reader().await? {
            return Ok(found);
        }
        for schema in self.settings.schemas.iter().filter(|name| !server.schemas.contains(name)) {
            let remedy = "Correct `schemas` in [source]";
            found.push(Finding::problem(format!("schema {schema}"), "it does not exist", remedy));
        }
        if server.keeps_without_limit {
            let cause = "it sets no limit, so the source's disk fills while the job is stopped";
            let remedy = service::to_limit_slots(service);
            found.push(Finding::warning("max_slot_wal_keep_size", cause, remedy));
        }
        // A service sets this itself, and lets nobody change it.
        if server.any_standby_is_synchronous && service.is_none() {
            let cause = "its `*` may pick this job as a standby that commits wait for";
            let remedy = "List the standbys by name";
            found.push(Finding::warning("synchronous_standby_names", cause, remedy));
        }
        found.extend(self.replication_finding().await?);
        found.extend(self.slot_finding(&server).await?);
        let gap = self.publication_gap(&catalog.tables).await?;
        let lacks_rights = server.standby
            || gap.added.iter().any(|oid| server.foreign.contains(oid))
            || !(server.may_create || self.has_publication().await?);
        if lacks_rights && !gap.statements.is_empty() {
            found.push(Finding::problem(
                format!("publication {}", self.publication.name),
                "the role cannot set it up, which takes CREATE on the database and owning the tables",
                format!("As their owner on the primary, run: {}", gap.statements.join("; ")),
            ));
        }
        found.extend(gap.problems);
        for table in &catalog.tables {
            let Revision { watched, unpadded, .. } = Revision::of(table);
            for column in unpadded {
                found.push(Finding::warning(
                    format!("column {}.{column}", table.name),
                    "it arrives without trailing spaces, since a foreign key joins a char(n) to \
                     another type or length, and only PostgreSQL ignores that padding",
                    "Have the application write it to Spanner without them",
                ));
            }
            let Some(watched) = watched else { continue };
            let harm = if watched.lacks_identity {
                " (publishing it would break the application's updates and deletes)"
            } else {
                ""
            };
            let cause = format!(
                "it {}, so it is not followed in the log{harm}; it is scanned for changes, and \
                 copied again whole after each",
                watched.cause
            );
            found.push(Finding::warning(format!("table {}", table.name), cause, watched.remedy));
        }
        Ok(found)
    }

    pub(super) async fn replication_connection(&self) -> Result<Connection, PostgresError> {
        match Connection::open(&self.control.endpoint, true).await {
            Err(error) if error.has_code(&[service::NOT_PERMITTED]) => {
                let service = self.control.service().await?;
                let remedy = service::to_replicate(service, &self.control.endpoint.user);
                Err(PostgresError::Unfit { cause: error.to_string(), remedy })
            }
            opened => opened,
        }
    }

    async fn replication_finding(&self) -> Result<Option<Finding>, PostgresError> {
        let (endpoint, service) = (&self.control.endpoint, self.control.service().await?);
        match Connection::open(endpoint, true).await {
            Ok(_) => Ok(None),
            Err(error @ PostgresError::Server(_)) => {
                let remedy = if error.has_code(&["53"]) {
                    service::to_raise(service, "max_wal_senders")
                } else {
                    service::to_replicate(service, &endpoint.user)
                };
                Ok(Some(Finding::problem("replication connection", error, remedy)))
            }
            Err(error) => Err(error),
        }
    }

    async fn slot_finding(&self, server: &Server) -> Result<Option<Finding>, PostgresError> {
        let place = format!("slot {}", self.slot.name);
        let to_raise = async || {
            let service = self.control.service().await?;
            Ok::<_, PostgresError>(service::to_raise(service, "max_replication_slots"))
        };
        let (cause, remedy) = match self.find_slot().await? {
            None if !self.slot.is_own => ("it does not exist", self.create_slot_statement()),
            None if server.free_slots < 1 => ("no slot is free", to_raise().await?),
            Some(Slot { fits: false, .. }) => {
                ("it is for another database or plugin", "Name another as `slot`".into())
            }
            Some(Slot { lost: true, .. }) => {
                ("it has lost its log", "Run `spanferry recopy PIPELINE --all`".into())
            }
            own if server.free_slots <= i64::from(own.is_none()) => {
                let cause = "no other slot is free, and `cutover` needs one while it runs";
                return Ok(Some(Finding::warning(place, cause, to_raise().await?)));
            }
            _ => return Ok(None),
        };
        Ok(Some(Finding::problem(place, cause, remedy)))
    }
}
