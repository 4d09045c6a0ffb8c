//! Finds the DDL between the reader and the log's end, by reading that stretch on a second connection.

use super::alter::Alter;
use super::code;
use super::is_cut_short;
use super::query::Query;
use super::statement::{Statement, classify};
use super::stream::{Start, Stream};
use super::witness::{Commit, identity_query, is_later, next_file};
use crate::db::driver::LiveError;
use crate::db::mysql::charset::Charsets;
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::home::Home;
use crate::db::mysql::input::Input;
use crate::db::mysql::server::{Flavor, Server};
use crate::format::sql::Name;
use crate::model::{Fault, uuid_text};

/// It outlives a reader, since the log is opened anew after each DDL.
#[derive(Default)]
pub struct Lookahead {
    server: String,
    /// It has the DDL after `from`, up to `to`.
    from: Gtids,
    to: Gtids,
    /// The file and offset that it has come to.
    place: (String, u64),
    /// Each after its own GTID.
    found: Vec<(Gtids, Reshaping)>,
}

/// A statement that may change which columns a table has, or what they mean.
#[derive(Clone)]
pub enum Reshaping {
    Tables {
        /// Those whose earlier columns cannot be told from their later ones.
        changed: Vec<Name>,
        /// Those that at most gain columns, and gain or lose indexes.
        kept: Vec<Name>,
        added: Vec<String>,
    },
    Database(String),
    /// It is not understood.
    Anything,
}

impl Reshaping {
    pub fn of(statement: &Statement, query: &Query<'_>) -> Option<Self> {
        match statement {
            Statement::Alter {
                alter: Alter { named, rewritten, dropped, added, adds_if_missing, .. },
                ..
            } => {
                let is_changed = |name: &Name| {
                    query.is_uncertain
                        || *adds_if_missing
                        || rewritten.contains(name)
                        || dropped.iter().any(|(table, _)| table == name)
                };
                let (changed, kept) = named.iter().cloned().partition(is_changed);
                Some(Self::Tables { changed, kept, added: added.clone() })
            }
            Statement::DropDatabase(database) => Some(Self::Database(database.clone())),
            Statement::Write(write) if write.words.is_empty() => Some(Self::Anything),
            _ => None,
        }
    }

    pub fn concerns(&self, home: &Home, table: &Name) -> bool {
        match self {
            Self::Tables { changed, kept, .. } => {
                changed.iter().chain(kept).any(|name| home.same_table(name, table))
            }
            Self::Database(database) => home.same(database, &table.database),
            Self::Anything => true,
        }
    }

    /// The columns that it adds to a table that it concerns; `None` if it may do more.
    pub fn added_to(&self, home: &Home, table: &Name) -> Option<&[String]> {
        let Self::Tables { changed, added, .. } = self else { return None };
        (!changed.iter().any(|name| home.same_table(name, table))).then_some(added)
    }
}

impl Lookahead {
    /// All that follows `from` and is in the log by now, each after its GTID.
    pub async fn after(
        &mut self,
        server: &Server,
        charsets: &Charsets,
        from: &Gtids,
    ) -> Result<Vec<(Gtids, Reshaping)>, Fault> {
        let flavor = server.flavor().await?;
        let identity = server.value(identity_query(flavor)).await?;
        if identity != self.server || !from.includes(&self.from) || !self.to.includes(from) {
            *self = Self { server: identity, to: from.clone(), ..Self::default() };
        }
        self.from.clone_from(from);
        self.found.retain(|(gtid, _)| !from.includes(gtid));
        // Not `gtid_executed`, which gets a DDL a moment after the catalog shows it.
        let [file, offset] = server.log_status().await?.pop().unwrap_or_default();
        let offset = offset.parse().map_err(|_| {
            LiveError::Unavailable(format!("{} does not tell where its log ends", server.url))
        })?;
        let end = (file, offset);
        while !has_reached(&self.place, &end) {
            let before = self.to.clone();
            match self.read(server, charsets, &end).await {
                // Opened anew at the last whole transaction, the log goes on in the next file.
                Err(fault) if flavor == Flavor::MariaDb && is_cut_short(&fault) => {
                    (self.to != before).then_some(()).ok_or(fault)?;
                }
                read => read?,
            }
        }
        Ok(self.found.clone())
    }

    /// If it is broken off, it has lost only the transaction under way.
    async fn read(
        &mut self,
        server: &Server,
        charsets: &Charsets,
        end: &(String, u64),
    ) -> Result<(), Fault> {
        let (flavor, conn) = (server.flavor().await?, server.connect().await?);
        let mut stream = Stream::open(server, conn, Start::After(&self.to)).await?;
        let (mut place, mut gtid) = ((String::new(), 0), Gtids::default());
        let mut idle_at = None;
        while !has_reached(&place, end) {
            let sent = stream.next().await?;
            let (kind, mut input) = (sent.kind, Input(sent.data));
            let garbled = || {
                LiveError::LogLost(format!(
                    "the log has an event of type {kind} that is not understood, after {}",
                    self.to
                ))
            };
            match kind {
                code::ROTATE => place = (next_file(&sent).ok_or_else(garbled)?, 0),
                code::MARIADB_GTID => {
                    let (number, domain) =
                        input.little(8).zip(input.little(4)).ok_or_else(garbled)?;
                    self.to.append(std::mem::take(&mut gtid));
                    gtid.advance(domain as u32, sent.server_id, number);
                }
                _ if code::GTIDS.contains(&kind) => {
                    let Commit { uuid, tag, number, .. } = Commit::of(&sent).ok_or_else(garbled)?;
                    self.to.append(std::mem::take(&mut gtid));
                    gtid.add(&uuid_text(&uuid), &tag, number, number);
                }
                code::QUERY | code::COMPRESSED_QUERY => {
                    let query = Query::read(input, kind, sent.flags, flavor).ok_or_else(garbled)?;
                    let sql = query.decode(charsets).await?;
                    let statement = classify(&sql, &query.database, query.dialect);
                    self.found
                        .extend(Reshaping::of(&statement, &query).map(|it| (gtid.clone(), it)));
                }
                _ if code::HEARTBEATS.contains(&kind) => {
                    // The server also sends these while it skips what precedes the start.
                    let at = (place.0.clone(), sent.end);
                    if idle_at.replace(at.clone()) == Some(at) {
                        let short = format!("{} has not sent its log up to its end", server.url);
                        return Err(LiveError::Unavailable(short).into());
                    }
                    if memchr::memmem::find(sent.data, place.0.as_bytes()).is_none() {
                        continue;
                    }
                }
                _ => {}
            }
            // A compressed transaction's events come after the one that has its offset.
            if kind != code::ROTATE && kind != code::PAYLOAD {
                place.1 = place.1.max(sent.end.into());
            }
        }
        self.to.append(gtid);
        self.place = place;
        Ok(())
    }
}

fn has_reached((file, offset): &(String, u64), end: &(String, u64)) -> bool {
    is_later(file, &end.0) || (*file == end.0 && *offset >= end.1)
}
