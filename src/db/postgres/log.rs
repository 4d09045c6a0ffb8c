//! The log as events. A transaction is given only once it is visible, so a read that follows any
//! event shows all that came before it.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Postgres;
use super::continuity::Replay;
use super::encoding::Encoding;
use super::error::{PostgresError, UNDEFINED};
use super::pgoutput::{self, Change, Message, Relation};
use super::position::{self, Origin, Position, Transaction};
use super::relation::{Decoded, Followed, Known, ROWS_PER_READ};
use super::revision::Revision;
use super::stream::{Received, Stream};
use super::watch::{CatalogWatch, Visibility};
use crate::beam::lock;
use crate::db::driver::{Catalog, Event, EventSender, Following, LoggedRows};
use crate::model::{Op, RowArena, RowBuilder, RowList};

const BYTES_PER_EVENT: usize = 120 << 10;
/// After so many inserts in a row, more will likely follow. Fewer are not worth an event of their own.
const STREAK: usize = 16;
/// An event is never cut, and narrow rows weigh far more than their bytes.
const INSERTS_PER_EVENT: usize = 2_048;
/// A file of the log, or the publication as it was then, is missing.
const UNREADABLE: [&str; 2] = ["58P01", "42704"];

/// For each table whose logged rows could not be identified, the transaction that asked for a new
/// copy, and the LSN up to which that copy covers it.
pub type Recopies = HashMap<String, (u64, u64)>;

struct Log<'a> {
    source: &'a Postgres,
    events: EventSender,
    /// Nobody listens any more, or the log must be opened anew.
    is_over: bool,
    tables: HashMap<u32, Known>,
    followed: foldhash::HashMap<u32, Arc<Followed>>,
    encoding: Arc<Encoding>,
    catalog: CatalogWatch<'a>,
    /// A domain's rule can change with no table being described anew.
    has_domain_rules: bool,
    /// See [`Following::is_exact`].
    is_exact: bool,
    visibility: Visibility,
    position: Position,
    /// The transaction that is being read, after its commit LSN.
    transaction: Option<(u64, Transaction)>,
    /// The tables for which this transaction has asked for a new copy.
    asked: HashSet<String>,
    /// The table that was just described. A partition's description follows its table's.
    described: Option<u32>,
    /// The table whose next row comes from a partition that the catalog lacks, or whose replica
    /// identity lacks the key. The table is then copied again.
    untraced: Option<u32>,
    run: Option<Run>,
    builder: RowBuilder,
}

/// Consecutive rows of one table that have not been sent yet.
struct Run {
    relation: u32,
    of: Arc<Followed>,
    /// They cannot be read until `arena` is closed.
    rows: Vec<Decoded>,
    arena: RowArena,
    bytes: usize,
    lacking: usize,
    /// How many of the last rows are inserts that could be bare.
    streak: usize,
    /// The inserts that follow `rows`.
    inserted: RowList,
}

impl Run {
    /// With room for so many rows and bytes.
    fn new(relation: u32, of: Arc<Followed>, (count, bytes): (usize, usize)) -> Self {
        let (rows, arena) = (Vec::with_capacity(count), RowArena::with_capacity(bytes));
        let (bytes, lacking, streak, inserted) = Default::default();
        Self { relation, of, rows, arena, bytes, lacking, streak, inserted }
    }

    /// Makes bare inserts of its rows, which are all of the streak.
    fn strip(&mut self) {
        let (mut rows, arena) = (take(&mut self.rows), take(&mut self.arena));
        arena.close(rows.iter_mut().map(|it| &mut it.change.row));
        self.inserted = rows.iter().map(|it| it.change.row.view()).collect();
    }
}

pub async fn follow(source: &Postgres, following: Following<'_>) -> Result<(), PostgresError> {
    let Following { from, catalog, events, saved, is_exact } = following;
    let from = Position::parse(from)?;
    source.slot_before(&from).await?;
    if !source.has_publication().await? {
        let cause = format!("publication {} is gone", source.publication.name);
        return Err(PostgresError::LogLost(cause));
    }
    // A table is copied once the log has opened, so it must be published by then.
    if !source.settings.bystander {
        source.noting_locks(async { source.publish(&source.read_tables().await?).await }).await?;
    }
    let mut stream = Stream::open(source, &from).await?;
    let known = catalog.tables.iter().filter_map(Known::of);
    let has_domain_rules =
        catalog.tables.iter().any(|table| table.checks.iter().any(|it| it.subject.is_some()));
    let mut log = Log {
        source,
        events: events.clone(),
        is_over: false,
        tables: known.map(|known| (known.revision.oid, known)).collect(),
        followed: Default::default(),
        encoding: stream.connection.encoding.clone(),
        catalog: CatalogWatch::new(source, catalog),
        has_domain_rules,
        is_exact,
        visibility: Visibility::default(),
        position: from,
        transaction: None,
        asked: HashSet::new(),
        described: None,
        untraced: None,
        run: None,
        builder: RowBuilder::default(),
    };
    let (origin, replay) = (stream.origin, stream.replay.take());
    let (sender, mut receiver) = mpsc::channel(2);
    let reading = async {
        let rest = match replay {
            Some(replay) => log.replay(replay, &mut receiver).await?,
            None => Bytes::new(),
        };
        log.open(origin, catalog).await?;
        log.read(rest, receiver).await
    };
    let result = tokio::select! {
        result = stream.pump(sender, saved, events) => result,
        result = reading => result,
    };
    match result {
        Err(error) if error.has_code(&UNREADABLE) => Err(PostgresError::LogLost(error.to_string())),
        // The slot may have been invalidated.
        Err(error) if error.has_code(&["55000"]) => {
            source.slot_before(&log.position).await?;
            Err(error)
        }
        result => result,
    }
}

type Batches = mpsc::Receiver<Bytes>;

impl Log<'_> {
    /// Reads up to the position, and gives what has arrived beyond it.
    async fn replay(
        &mut self,
        mut replay: Replay,
        from: &mut Batches,
    ) -> Result<Bytes, PostgresError> {
        while let Some(batch) = from.recv().await {
            let (mut unread, mut rest) = (&batch[..], &batch[..]);
            while let Some(received) = Received::take(&mut rest)? {
                let has_ended = match received {
                    Received::Passed(lsn) => replay.passes(lsn)?,
                    Received::Data(data) => match pgoutput::parse(data)? {
                        // The server describes a table once.
                        Message::Relation(relation) => {
                            self.note_columns(&relation);
                            false
                        }
                        message => replay.ends_at(&message)?,
                    },
                };
                if has_ended {
                    return Ok(batch.slice_ref(unread));
                }
                unread = rest;
            }
        }
        Err(std::io::Error::other("the server ended replication").into())
    }

    /// Reports that the log matches the position, and takes this server as the origin of later
    /// positions.
    async fn open(&mut self, origin: Origin, catalog: &Catalog) -> Result<(), PostgresError> {
        let server = format!("{}/{}", origin.cluster, origin.timeline);
        let is_restarted = origin.is_restarted(&self.position);
        self.send(Event::Opened { server, is_restarted }).await;
        if origin.is_forked(&self.position) {
            // The target may hold rows from beyond the position that only the old timeline had.
            let tables = catalog.tables.iter().map(|table| table.name.clone()).collect();
            self.send(Event::Unlogged { tables }).await;
        }
        if self.position.origin.replace(origin) != Some(origin) {
            self.send(Event::Heartbeat { position: self.position.spell() }).await;
        }
        self.look_at_catalog().await
    }

    async fn read(&mut self, first: Bytes, mut from: Batches) -> Result<(), PostgresError> {
        let mut next = Some(first);
        while let Some(batch) = next {
            let mut rest = &batch[..];
            while let Some(received) = Received::take(&mut rest)? {
                match received {
                    _ if self.is_over => break,
                    // Most rows need no future.
                    Received::Data(data) if let Some(is_full) = self.extend_streak(data) => {
                        if is_full {
                            self.flush_streak().await?;
                        }
                    }
                    Received::Data(data) => match &pgoutput::parse(data)? {
                        Message::Change(change) if self.extends_run(change) => {}
                        message => self.take(message).await?,
                    },
                    Received::Passed(_) if self.transaction.is_some() => {}
                    Received::Passed(lsn) => {
                        if lsn >= self.position.lsn {
                            self.position.lsn = lsn;
                            self.catalog.note_flow();
                        }
                        self.look_at_catalog().await?;
                        self.send(Event::Heartbeat { position: self.position.spell() }).await;
                    }
                }
            }
            next = if self.is_over { None } else { from.recv().await };
        }
        Ok(())
    }

    async fn send(&mut self, event: Event) {
        self.is_over = self.is_over || !self.events.send(event).await;
    }

    async fn look_at_catalog(&mut self) -> Result<(), PostgresError> {
        if self.catalog.finds_change().await? {
            self.break_off().await;
        }
        Ok(())
    }

    /// Ends the log, which is opened anew with the catalog as it is now.
    async fn break_off(&mut self) {
        self.send(Event::CatalogChanged).await;
        self.is_over = true;
    }

    async fn take(&mut self, message: &Message<'_>) -> Result<(), PostgresError> {
        match *message {
            Message::Begin { commit_lsn, transaction } => {
                self.catalog.note_flow();
                let xid = transaction.xid as u32;
                self.visibility.wait_for(self.source, xid).await?;
                if (self.has_domain_rules || self.is_exact)
                    && self.catalog.finds_ddl_paced(xid).await?
                {
                    self.break_off().await;
                    return Ok(());
                }
                self.transaction = Some((commit_lsn, transaction));
                let position = Position::bare(commit_lsn + 1).spell();
                let time = pgoutput::instant(transaction.time);
                self.send(Event::Begin { position, number: Some(commit_lsn), tag: xid, time })
                    .await;
            }
            Message::Commit { end_lsn } => {
                self.flush().await?;
                self.asked.clear();
                if let Some((since, last)) = self.transaction.take() {
                    self.position =
                        Position { lsn: end_lsn, since, last: Some(last), ..self.position };
                }
                self.send(Event::Commit { position: self.position.spell() }).await;
                self.look_at_catalog().await?;
            }
            Message::Relation(ref relation) => self.describe(relation).await?,
            Message::Change(ref change) => self.change(change).await?,
            Message::Truncate { ref relations } => {
                self.flush().await?;
                (self.described, self.untraced) = (None, None);
                for oid in relations {
                    if let Some(Known { table, .. }) = self.tables.get(oid) {
                        self.send(Event::Truncate { table: table.name.clone() }).await;
                    }
                }
            }
            Message::Reversed => self.send(Event::Reversed).await,
            Message::Remark => {}
        }
        Ok(())
    }

    /// Records a table's logged columns, and says whether the catalog has the table.
    fn note_columns(&mut self, relation: &Relation<'_>) -> bool {
        let Some(known) = self.tables.get(&relation.oid) else { return false };
        let followed = Followed::new(known, relation, self.encoding.clone());
        self.followed.insert(relation.oid, Arc::new(followed));
        true
    }

    async fn describe(&mut self, relation: &Relation<'_>) -> Result<(), PostgresError> {
        // The next row may have other columns, or be of another partition.
        if let Some(run) = &mut self.run {
            run.streak = 0;
        }
        if self.note_columns(relation) {
            self.described = Some(relation.oid);
            // This precedes the first row after any DDL on the table. If the log is newer than the
            // catalog, that must be read again before a row that needs the change is given.
            let is_changed = match self.transaction {
                Some((_, Transaction { xid, .. })) => {
                    self.catalog.finds_ddl_through(xid as u32).await?
                }
                None => self.catalog.finds_ddl().await?,
            };
            if is_changed {
                self.break_off().await;
            }
        } else if let Some(root) = self.described.take().and_then(|oid| self.tables.get(&oid)) {
            // A partition that the catalog lacks is newer, or has gone again with its rows.
            let is_traced = root.revision.files.contains_key(&relation.oid)
                && root.is_identified_in(relation, &self.encoding);
            self.untraced = (!is_traced).then_some(root.revision.oid);
        }
        Ok(())
    }

    /// Starts a run with the change, if it can be traced and decoded.
    async fn change(&mut self, change: &Change<'_>) -> Result<(), PostgresError> {
        // A run that follows a full one will likely fill too.
        let full = self.run.as_ref().filter(|run| run.bytes >= BYTES_PER_EVENT);
        let room = full.map_or((0, 0), |run| (run.rows.len(), BYTES_PER_EVENT));
        self.flush().await?;
        self.described = None;
        let is_traced = self.untraced.take() != Some(change.relation);
        let Some(of) = self.followed.get(&change.relation).cloned() else {
            return self.skip().await;
        };
        self.run = Some(Run::new(change.relation, of.clone(), room));
        if !is_traced || !self.extends_run(change) {
            self.ask_for_copy(&of.table.name).await?;
            self.skip().await?;
        }
        Ok(())
    }

    /// Adds the change to the run, if it is of that table and there is room.
    fn extends_run(&mut self, change: &Change<'_>) -> bool {
        let (Some(run), Some(of)) = (&mut self.run, self.followed.get(&change.relation)) else {
            return false;
        };
        let is_described = self.described.is_some() || self.untraced.is_some();
        let is_full = run.bytes >= BYTES_PER_EVENT || run.lacking >= ROWS_PER_READ;
        if is_described || is_full || !run.inserted.is_empty() || !Arc::ptr_eq(&run.of, of) {
            return false;
        }
        let Some(decoded) = of.decode(change, &mut self.builder, &mut run.arena) else {
            return false;
        };
        run.bytes += decoded.change.size();
        run.lacking += usize::from(!decoded.gaps.is_empty());
        let may_be_bare = change.op == Op::Insert && of.is_in_order;
        run.streak = if may_be_bare && decoded.gaps.is_empty() { run.streak + 1 } else { 0 };
        run.rows.push(decoded);
        if (run.streak, run.rows.len()) == (STREAK, STREAK) {
            run.strip();
        }
        true
    }

    /// Adds the message to the run's bare inserts, if it is one more of a streak. Says whether it is full.
    #[inline]
    fn extend_streak(&mut self, message: &[u8]) -> Option<bool> {
        let run = self.run.as_mut().filter(|run| run.streak >= STREAK)?;
        let (relation, count, cells) = pgoutput::insert(message)?;
        (relation == run.relation).then_some(())?;
        run.bytes += run.inserted.try_push(|row| run.of.push_inserted(count, cells, row))?;
        Some(run.bytes >= BYTES_PER_EVENT || run.inserted.len() >= INSERTS_PER_EVENT)
    }

    /// Sends the run, and lets its streak go on.
    async fn flush_streak(&mut self) -> Result<(), PostgresError> {
        let next = self.run.as_ref().map(|Run { relation, of, inserted, .. }| Run {
            streak: STREAK,
            inserted: RowList::with_capacity(inserted.len() * 9 / 8, inserted.size() * 9 / 8),
            ..Run::new(*relation, of.clone(), (0, 0))
        });
        self.flush().await?;
        self.run = next;
        Ok(())
    }

    /// Leaves a row out but counts it, so that the others get the same numbers on every reading of
    /// the log.
    async fn skip(&mut self) -> Result<(), PostgresError> {
        self.flush().await?;
        self.send(Event::Skipped { rows: 1 }).await;
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), PostgresError> {
        let Some(mut run) = self.run.take() else { return Ok(()) };
        let (shape, inserted) = (run.of.shape.clone(), take(&mut run.inserted));
        if !run.rows.is_empty() {
            self.send_rows(run).await?;
        }
        if !inserted.is_empty() {
            self.send(Event::Rows { shape, changes: LoggedRows::Inserted(inserted) }).await;
        }
        Ok(())
    }

    async fn send_rows(&mut self, run: Run) -> Result<(), PostgresError> {
        let Run { of, mut rows, arena, lacking, .. } = run;
        arena.close(rows.iter_mut().flat_map(|row| row.change.rows_mut()));
        let shape = || of.shape.clone();
        // To a bystander it matters only which keys changed.
        if lacking == 0 || self.source.settings.bystander {
            let changes = Vec::from_iter(rows.into_iter().map(|row| row.change)).into();
            self.send(Event::Rows { shape: shape(), changes }).await;
            return Ok(());
        }
        // A row without a key cannot be read, so its table is copied again.
        if of.table.key.is_empty()
            || (self.is_exact && rows.iter().all(|row| of.is_told_but_for_gaps(row)))
        {
            let mut rows = rows.into_iter().peekable();
            while let Some(first) = rows.next() {
                let gaps = first.gaps.clone();
                let alike = std::iter::from_fn(|| rows.next_if(|row| row.gaps == gaps));
                self.send(of.without(&gaps, [first].into_iter().chain(alike))).await;
            }
            return Ok(());
        }
        self.send(Event::Inexact).await;
        // Only an old row that is logged whole tells more than its key.
        let keys =
            self.source.target_keys.as_ref().filter(|_| Revision::of(&of.table).full_identity);
        let target_key = keys.and_then(|keys| keys(&of.shape)).unwrap_or_default();
        let filling = of.fill(&self.source.control, rows, &target_key);
        let mut rows = match self.source.noting_locks(filling).await {
            Err(error) if error.has_code(&UNDEFINED) => {
                self.break_off().await;
                return Ok(());
            }
            result => result?.into_iter().peekable(),
        };
        // The first one spares an exact reading the read. Only this one follows it.
        self.send(Event::Inexact).await;
        while rows.peek().is_some() {
            let changes: Vec<_> = std::iter::from_fn(|| rows.next_if(Option::is_some)?).collect();
            if changes.is_empty() {
                rows.next();
                self.send(Event::Skipped { rows: 1 }).await;
            } else {
                self.send(Event::Rows { shape: shape(), changes: changes.into() }).await;
            }
        }
        Ok(())
    }

    /// Asks for a new copy of the table, unless an earlier request already covers this transaction.
    async fn ask_for_copy(&mut self, table: &str) -> Result<(), PostgresError> {
        if !self.asked.insert(table.to_owned()) {
            return Ok(());
        }
        let (lsn, source) = (self.transaction.map_or(0, |(lsn, _)| lsn), self.source);
        let recopies = || lock(&source.recopies);
        let asked = recopies().get(table).copied();
        match asked {
            Some((first, covered)) if first < lsn && lsn < covered => return Ok(()),
            Some((first, _)) if first == lsn => {}
            // The row may fit the catalog as it is now.
            _ if self.catalog.finds_ddl().await? => {
                self.break_off().await;
                return Ok(());
            }
            _ => {
                let covered = position::lsn(&source.log_head().await?)?;
                recopies().insert(table.to_owned(), (lsn, covered));
            }
        }
        self.send(Event::rewritten(vec![table.to_owned()])).await;
        Ok(())
    }
}
