//! The log, as each engine's real driver gives it.
//!
//! | | MySQL | PostgreSQL |
//! |---|---|---|
//! | Cascades | Not logged | Logged |
//! | DDL | In the log, at its place | Noticed in the catalog, up to half a second later |
//! | Rows of an older definition | Given as they were | Filled up from the source |
//! | What is confirmed | Kept | Gone |
//! | After a failover | Goes on | Has every table copied again |

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use spanferry::internal::db::driver::{
    Catalog, Column, Event, EventSender, Following, LiveError, Log, LogPosition, Logged,
    LoggedRows, Rows, Table,
};
use spanferry::internal::model::{Engine, Fault, Op, Row, Value};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::database::{Cause, Cells, Change, packed, pick};
use super::ddl::Ddl;
use super::driver::Connection;
use super::server::{Commit, Entry, Image, Position};

const HEARTBEAT: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

#[async_trait]
impl Log for Connection {
    async fn start(&self, _: &Catalog) -> Result<LogPosition, Fault> {
        self.head().await
    }

    async fn head(&self) -> Result<LogPosition, Fault> {
        self.ask(|| Ok(self.server.state().head().spell())).await
    }

    fn reaches(&self, position: &LogPosition, goal: &LogPosition) -> bool {
        !position.0.is_empty() && Position::parse(position).commit >= Position::parse(goal).commit
    }

    async fn follow(&self, following: Following<'_>) -> Result<(), Fault> {
        let Following { from, catalog, events, saved, is_exact } = following;
        let (position, looked_at) = (Position::parse(from), None);
        let mut reader =
            Reader { connection: self, catalog, events, position, looked_at, is_exact };
        match reader.read(saved).await {
            Err(End::Failed(fault)) => Err(fault),
            _ => Ok(()),
        }
    }

    async fn confirm(&self, position: &LogPosition) -> Result<(), Fault> {
        self.ask(|| Ok(())).await.map(|()| self.release(position))
    }

    fn hides_cascades(&self) -> bool {
        self.server.engine == Engine::MySql
    }
}

impl Connection {
    fn is_slot(&self) -> bool {
        self.server.engine == Engine::Postgres && !self.settings.bystander
    }

    /// A slot forgets what is confirmed, so a job that confirms too early loses its log.
    fn release(&self, position: &LogPosition) {
        if self.is_slot() && self.life.is_alive() && !position.0.is_empty() {
            let (Position { commit, era }, mut state) =
                (Position::parse(position), self.server.state());
            if era.restores == state.era.restores {
                state.oldest = state.oldest.max(commit);
            }
        }
    }
}

enum End {
    Closed,
    Failed(Fault),
}

impl<E: Into<Fault>> From<E> for End {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

struct Reader<'a> {
    connection: &'a Connection,
    catalog: &'a Catalog,
    events: EventSender,
    position: Position,
    looked_at: Option<Instant>,
    is_exact: bool,
}

impl Reader<'_> {
    async fn read(&mut self, saved: watch::Receiver<LogPosition>) -> Result<(), End> {
        let server = &self.connection.server;
        self.open().await?;
        loop {
            self.connection.release(&saved.borrow().clone());
            if self.looked_at.is_none_or(|at| at.elapsed() >= BETWEEN_LOOKS) {
                self.look_at_catalog().await?;
            }
            let next = {
                let state = server.state();
                if state.era != self.position.era {
                    return Err(LiveError::Unavailable("the server has gone away".into()).into());
                }
                state.log.get(self.position.commit + 1).cloned()
            };
            match next {
                Some(commit) => self.transaction(&commit).await?,
                None if timeout(HEARTBEAT, server.changed.notified()).await.is_ok() => {
                    self.connection.life.stirs().await;
                }
                None => self.send(Event::Heartbeat { position: self.position.spell() }).await?,
            }
        }
    }

    async fn open(&mut self) -> Result<(), End> {
        let Connection { server, settings, .. } = self.connection;
        let from = self.position;
        let admit = || {
            let state = server.state();
            if from.era.restores != state.era.restores {
                Err(LiveError::LogLost("the source was restored".into()).into())
            } else if from.commit < state.oldest && !settings.bystander {
                Err(LiveError::LogLost(format!("the log after #{} is gone", from.commit)).into())
            } else {
                Ok(state.era)
            }
        };
        let era = self.connection.ask(admit).await?;
        tracing::debug!("the log is opened after #{}", from.commit);
        self.position.era = era;
        let (name, is_restarted) = (format!("server{}", era.failovers), era != from.era);
        self.send(Event::Opened { server: name, is_restarted }).await?;
        if server.engine == Engine::Postgres && is_restarted {
            let tables = self.catalog.tables.iter().map(|table| table.name.clone()).collect();
            self.send(Event::Unlogged { tables }).await?;
            self.send(Event::Heartbeat { position: self.position.spell() }).await?;
        }
        Ok(())
    }

    /// The connection may stall or break before any event.
    async fn send(&self, event: Event) -> Result<(), End> {
        if matches!(event, Event::Inexact | Event::Unchecked | Event::Widened) {
            // These are the driver's own, and cross no connection.
            return self.events.send(event).await.then_some(()).ok_or(End::Closed);
        }
        let life = &self.connection.life;
        if life.one_in(6) || life.frozen.is_cancelled() {
            life.stirs().await;
        }
        self.connection.holds()?;
        self.events.send(event).await.then_some(()).ok_or(End::Closed)
    }

    async fn look_at_catalog(&mut self) -> Result<(), End> {
        self.looked_at = Some(Instant::now());
        if self.connection.is_slot() && self.connection.server.database().catalog() != *self.catalog
        {
            self.send(Event::CatalogChanged).await?;
            return Err(End::Closed);
        }
        Ok(())
    }

    async fn transaction(&mut self, commit: &Commit) -> Result<(), End> {
        let is_postgres = self.connection.server.engine == Engine::Postgres;
        self.position.commit += 1;
        let position = self.position.spell();
        if is_postgres && commit.entries.iter().all(|entry| matches!(entry, Entry::Ddl(_))) {
            return self.send(Event::Heartbeat { position }).await;
        }
        if self.is_exact {
            self.look_at_catalog().await?;
        }
        let number = is_postgres.then_some(self.position.commit as u64);
        self.send(Event::Begin { position: position.clone(), number, tag: 0, time: commit.time })
            .await?;
        let mut run: Option<Event> = None;
        for entry in &commit.entries {
            let event = match entry {
                Entry::Row(change, image) if is_postgres => {
                    self.postgres_row(change, *image).await?
                }
                Entry::Row(change, image) => match self.catalog.table(&change.table.name) {
                    Some(_) if change.cause != Cause::Cascade => {
                        if self.is_exact && change.cause == Cause::Unchecked {
                            self.send(Event::Unchecked).await?;
                        }
                        let (row, is_widened) = mysql_row(change, *image, self.is_exact);
                        if is_widened {
                            for event in run.take().into_iter().chain([Event::Widened]) {
                                self.send(event).await?;
                            }
                            self.send(row).await?;
                            continue;
                        }
                        row
                    }
                    _ => continue,
                },
                Entry::Truncate(table) if self.catalog.table(table).is_none() => continue,
                Entry::Truncate(table) => Event::Truncate { table: table.clone() },
                Entry::Reversed if self.connection.settings.marks_reversed => Event::Reversed,
                Entry::Reversed => continue,
                Entry::Ddl(ddl) => {
                    let Ddl { statement, rewritten, dropped } = ddl.clone();
                    Event::Altered { statement, rewritten, dropped }
                }
            };
            // Neighbouring rows of one table share an event.
            match (&mut run, event) {
                (
                    Some(Event::Rows { shape, changes: LoggedRows::Any(changes) }),
                    Event::Rows { shape: next, changes: more },
                ) if *shape == next => {
                    changes.extend(more.into_vec());
                }
                (_, event) => {
                    if let Some(earlier) = run.replace(event) {
                        self.send(bare(earlier)).await?;
                    }
                }
            }
        }
        for event in run.into_iter().chain([Event::Commit { position }]) {
            self.send(bare(event)).await?;
        }
        Ok(())
    }

    async fn postgres_row(&mut self, change: &Change, image: Image) -> Result<Event, End> {
        let (catalog, logged) = (self.catalog, &change.table);
        let Some(table) = catalog.table(&logged.name) else {
            return Ok(Event::Skipped { rows: 1 });
        };
        if table.columns != logged.columns {
            self.look_at_catalog().await?;
        }
        let key = table.key_columns();
        let is_whole = image == Image::Full || key.is_empty();
        let row = |cells: &Cells, is_whole: bool| {
            let value = |(at, column): (usize, &Column)| {
                let held = logged.position(&column.name).filter(|_| is_whole || key.contains(&at));
                held.map_or(Value::Null, |held| cells[held])
            };
            table.columns.iter().enumerate().map(value).collect::<Cells>()
        };
        let old = change.before.as_ref().map(|cells| row(cells, is_whole));
        let mut new = change.after.as_ref().map(|cells| row(cells, true));
        let has_moved = old.iter().zip(&new).any(|(old, new)| pick(old, &key) != pick(new, &key));
        // Only the last column can be one that the log lacks.
        let last = table.columns.len() - 1;
        let must_fill =
            last == logged.columns.len() && !key.is_empty() && self.connection.is_slot();
        if let Some(cells) = new.as_mut().filter(|_| must_fill) {
            self.send(Event::Inexact).await?;
            let values = [packed(cells, &key)];
            let rows = self.connection.read_where(table, &key, &values).await;
            self.look_at_catalog().await?;
            self.send(Event::Inexact).await?;
            match rows?.first().map(|row| row.view().get(last)) {
                Some(Value::Int(value)) => cells[last] = Value::Int(value),
                Some(_) => {}
                // The row has gone since, and its end is further on in the log.
                None if has_moved => new = None,
                None => return Ok(Event::Skipped { rows: 1 }),
            }
        }
        let all = Vec::from_iter(0..=last);
        let mut logged = logged_row(&old, &new, &all);
        logged.before.take_if(|_| !is_whole && !has_moved);
        Ok(Event::Rows { shape: Arc::new(table.shape()), changes: vec![logged].into() })
    }
}

/// A partial row has a shape of its own, with only the columns that were logged.
fn mysql_row(
    Change { table, before, after, .. }: &Change,
    image: Image,
    widens: bool,
) -> (Event, bool) {
    let Table { columns, key, .. } = &**table;
    let mut known = match image {
        _ if before.is_none() || key.is_empty() => Vec::from_iter(0..columns.len()),
        Image::Full => Vec::from_iter(0..columns.len()),
        Image::NoBlob => Vec::from_iter(0..columns.len() - 1),
        Image::Key => table.key_columns(),
    };
    let (mut before, logged) = (before.clone(), known.len());
    if let Some((old, new)) = before.as_mut().zip(after.as_ref()).filter(|_| widens) {
        for at in
            Vec::from_iter((0..old.len()).filter(|at| old[*at] != new[*at] && !known.contains(at)))
        {
            old[at] = new[at];
            known.push(at);
        }
        known.sort_unstable();
    }
    let mut shape = table.shape();
    if known.len() < columns.len() {
        shape.columns = known.iter().map(|&at| columns[at].name.clone()).collect();
        shape.types = known.iter().map(|&at| columns[at].declared.clone()).collect();
    }
    let changes = vec![logged_row(&before, after, &known)];
    (Event::Rows { shape: Arc::new(shape), changes: changes.into() }, known.len() > logged)
}

/// The real logs give only runs of inserts as bare rows. Here single ones are, too.
fn bare(event: Event) -> Event {
    match event {
        Event::Rows { shape, changes: LoggedRows::Any(changes) }
            if changes.iter().all(|change| change.op == Op::Insert) =>
        {
            let rows = changes.iter().map(|change| change.row.view()).collect();
            Event::Rows { shape, changes: LoggedRows::Inserted(rows) }
        }
        event => event,
    }
}

fn logged_row(before: &Option<Cells>, after: &Option<Cells>, columns: &[usize]) -> Logged {
    let row = |cells: &Option<Cells>| -> Option<Row> { Some(packed(cells.as_ref()?, columns)) };
    match (row(before), row(after)) {
        (before @ Some(_), Some(row)) => Logged { op: Op::Update, row, before },
        (None, Some(row)) => Logged { op: Op::Insert, row, before: None },
        (before, None) => Logged { op: Op::Delete, row: before.unwrap(), before: None },
    }
}
