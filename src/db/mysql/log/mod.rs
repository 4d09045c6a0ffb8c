//! Reads the binary log as a replica would.

mod alter;
mod code;
mod columns;
mod effects;
#[cfg(fuzzing)]
pub mod fuzz;
mod json;
mod lookahead;
mod numbers;
mod payload;
mod programs;
mod query;
mod reader;
mod renames;
mod rows;
mod sent;
mod statement;
mod stream;
mod table_map;
mod values;
mod watchdog;
mod witness;

use self::columns::Columns;
use self::effects::Effects;
pub use self::lookahead::Lookahead;
use self::reader::Reader;
pub use self::renames::renames;
use self::stream::{Start, Stream};
use self::watchdog::Watchdog;
pub use self::witness::Witness;
use self::witness::{Trail, identity_query};
use super::error::is_log_lost;
use super::gtid::Gtids;
use super::home::Home;
use super::influence::Influences;
use super::server::{Flavor, Server, first};
use super::{MySql, check};
use crate::db::driver::{Catalog, Event, Following, LiveError, unless_refused};
use crate::format::sql::quote;
use crate::model::Fault;

pub async fn follow(source: &MySql, following: Following<'_>) -> Result<(), Fault> {
    let (server, Following { from, catalog, events, is_exact, .. }) = (&source.server, following);
    let (flavor, gtids) = (server.flavor().await?, Gtids::parse(&from.0)?);
    // Opened before the checks below. If it still works after them, the server that they checked is
    // the one that sends the log.
    let mut conn = server.connect().await?;
    check::refuse(server, check::gaps(server).await?)?;
    open_memory_tables(server, catalog).await?;
    let facts = format!("SELECT ({}), ({})", identity_query(flavor), Gtids::head_query(flavor));
    let [identity, head] =
        first(server.query_on(&mut conn, &facts).await?.1.pop().unwrap_or_default());
    let head = Gtids::parse(&head)?;
    // MySQL's own transactions are left for it to check when the stream opens, since
    // `gtid_executed` lacks those that are logged but not yet committed.
    if !gtids.suit(flavor) || !head.includes(&gtids.without(&identity)) {
        return Err(LiveError::LogLost(format!(
            "{} lacks transactions that the job has applied: it is at `{head}`, and the job at \
             `{gtids}`. If it is a replica, let it catch up",
            server.url
        ))
        .into());
    }
    let known = Witness::of_position(from)?;
    let mut is_restarted = false;
    if let Some(witness) = &known {
        witness.prove(server, &identity, &gtids).await?;
        is_restarted = !witness.is_of(&identity) || witness.predates_start(server).await?;
    }
    if is_restarted {
        source.forget_lookahead().await;
    }
    // On an idle server no commit would replace the witness, and each reopening would be a restart.
    let is_outdated = is_restarted && gtids.includes(&head);
    let position = match known.filter(|witness| witness.is_of(&identity) && !is_outdated) {
        Some(_) => from.clone(),
        None => Witness::of_end(server).await?.position(&gtids.position()),
    };

    let home = Home::of(server).await?;
    let influences = Influences::read(server, &home, catalog).await?;
    let is_followed = |table: &str| catalog.table(table).is_some_and(|it| it.unsupported.is_none());
    if let Some((table, cause)) = influences.unseen.iter().find(|(table, _)| is_followed(table)) {
        return Err(LiveError::Failed(format!("cannot follow `{table}`: {cause}")).into());
    }
    let mut stream = Stream::open(server, conn, Start::After(&gtids)).await?;
    let mut out = vec![Event::Opened { server: identity.clone(), is_restarted }];
    // A batch run would end before the server's first heartbeat, and save no witness.
    if position != *from && gtids.includes(&head) {
        out.push(Event::Heartbeat { position: position.clone() });
    }
    let effects = Effects::new(server, &home, catalog, &influences);
    let tables = catalog.tables.iter().map(|table| home.table(&table.name));
    let tables = tables.chain(influences.tables.iter().map(|it| it.name.clone()));
    let columns = Columns::new(source, &home, tables.collect());
    let trail = Trail::new(identity);
    let mut reader =
        Reader::new(effects, columns, &source.charsets, flavor, gtids.clone(), position, trail);
    (reader.is_exact, reader.marks_reversed) = (is_exact, source.settings.marks_reversed);
    let mut watchdog = Watchdog::new(server);
    loop {
        let ending = match stream.next().await {
            Ok(sent) => {
                if code::HEARTBEATS.contains(&sent.kind) {
                    watchdog.heartbeat(&reader.gtids, sent.end).await?;
                }
                reader.read(&sent, &mut out).await?;
                None
            }
            // A crash can cut MariaDB's file short in an event. Opened anew at the last whole
            // transaction, the log goes on in the next file.
            Err(fault) if flavor == Flavor::MariaDb && is_cut_short(&fault) => {
                reader.abandon(&mut out)?;
                let cut = format!("a crash has cut a file of the log of {} short", server.url);
                Some(if reader.gtids != gtids { LiveError::Unavailable(cut).into() } else { fault })
            }
            Err(fault) => return Err(fault),
        };
        for event in out.drain(..) {
            if !events.send(event).await {
                return Ok(());
            }
        }
        if let Some(fault) = ending {
            return Err(fault);
        }
    }
}

fn is_cut_short(fault: &Fault) -> bool {
    is_log_lost(fault) && fault.to_string().contains("truncated in the middle of event")
}

/// Opens each `MEMORY` table. A restart empties these, but the server logs that only when each is
/// next opened.
async fn open_memory_tables(server: &Server, catalog: &Catalog) -> Result<(), Fault> {
    let listing = "SELECT table_name FROM information_schema.tables \
        WHERE table_schema = DATABASE() AND engine = 'MEMORY'";
    for [table] in server.table(listing).await? {
        if catalog.table(&table).is_some() {
            let read = format!("SELECT 1 FROM {} LIMIT 1", quote(&table));
            // If it is gone, the log says so.
            unless_refused(server.query(&read).await)?;
        }
    }
    Ok(())
}

/// Opens the log at its end, to see whether this user may.
pub async fn may_be_read(server: &Server) -> Result<(), Fault> {
    let head = server.head().await?;
    let mut stream = Stream::open(server, server.connect().await?, Start::After(&head)).await?;
    stream.next().await.map(drop)
}
