//! Reads the source's log beside the job, to learn of every write without trusting the job.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use super::cascades::Children;
use crate::job::verify::sides::{Shard, Sides};
use crate::model::{Fault, Row};
use crate::source::live::{
    Catalog, Driver, Event, EventReceiver, LiveError, LogPosition, event_channel,
};

/// Past this many keys, a table is compared whole instead.
const MOST_KEYS: usize = 1_000_000;

#[derive(Default)]
pub struct Writes {
    /// By shard and the source's table.
    pub tables: HashMap<(Option<String>, String), Written>,
    pub children: Children,
}

pub enum Written {
    Keys(HashSet<Row>),
    /// Rows that the log does not name.
    Unknown,
}

/// Asks for what was written before a position, and since the last such question.
type Question = (LogPosition, oneshot::Sender<Writes>);

pub struct Listener {
    shards: Vec<(Arc<dyn Driver>, mpsc::Sender<Question>)>,
    tasks: JoinSet<Result<(), Fault>>,
}

impl Listener {
    /// Every write from its return on is heard.
    pub async fn start(sides: &Sides) -> Result<Self, Fault> {
        let mut listener = Self { shards: Vec::new(), tasks: JoinSet::new() };
        for Shard { name, driver, catalog } in &sides.shards {
            let (name, driver, catalog) = (name.clone(), driver.clone(), catalog.clone());
            let (from, (asker, questions)) = (driver.head().await?, mpsc::channel(1));
            listener.shards.push((driver.clone(), asker));
            listener.tasks.spawn(async move {
                let (events, receiver) = event_channel();
                let (heard, saved) = watch::channel(from.clone());
                let listening = listen(name, &*driver, &catalog, receiver, questions, heard);
                tokio::try_join!(driver.follow(&from, &catalog, events, saved), listening).map(drop)
            });
        }
        listener.writes().await?;
        Ok(listener)
    }

    /// All that was committed since the last call.
    pub async fn writes(&mut self) -> Result<Writes, Fault> {
        let mut writes = Writes::default();
        for (driver, asker) in &self.shards {
            let (reply, answer) = oneshot::channel();
            let _ = asker.send((driver.head().await?, reply)).await;
            match answer.await {
                Ok(Writes { tables, children }) => {
                    writes.tables.extend(tables);
                    writes.children.merge(children);
                }
                Err(_) => {
                    let ended = self.tasks.join_next().await.and_then(Result::ok);
                    return Err(ended.and_then(Result::err).unwrap_or_else(interrupted));
                }
            }
        }
        Ok(writes)
    }
}

pub fn interrupted() -> Fault {
    LiveError::Failed("the source's schema changed during the cutover; start it again".into())
        .into()
}

async fn listen(
    shard: Option<String>,
    driver: &dyn Driver,
    catalog: &Catalog,
    mut events: EventReceiver,
    mut questions: mpsc::Receiver<Question>,
    heard: watch::Sender<LogPosition>,
) -> Result<(), Fault> {
    let (mut writes, mut question, mut is_open) = (Writes::default(), None, false);
    loop {
        let is_due = |(head, _): &mut Question| is_open && driver.reaches(&heard.borrow(), head);
        if let Some((_, reply)) = question.take_if(is_due) {
            let _ = reply.send(std::mem::take(&mut writes));
        }
        let event = tokio::select! {
            Some(asked) = questions.recv(), if question.is_none() => {
                question = Some(asked);
                continue;
            }
            event = events.next() => event,
        };
        match event {
            Some(Event::Opened { .. }) => is_open = true,
            Some(Event::Commit { position } | Event::Heartbeat { position }) => {
                heard.send_replace(position);
            }
            Some(Event::Rows { shape, changes }) => {
                if driver.hides_cascades() {
                    writes.children.note_changes(catalog, &shape, &changes);
                }
                let table = (shard.clone(), shape.table.clone());
                let written = writes.tables.entry(table).or_insert(Written::Keys(HashSet::new()));
                match (&mut *written, shape.positions(&shape.primary_key)) {
                    (Written::Keys(keys), Some(key)) if keys.len() < MOST_KEYS => {
                        let rows = changes.iter().flat_map(|it| it.before.iter().chain([&it.row]));
                        keys.extend(rows.map(|row| row.view().pick(&key)));
                    }
                    _ => *written = Written::Unknown,
                }
            }
            Some(Event::Truncate { table }) => {
                drop(writes.tables.insert((shard.clone(), table), Written::Unknown))
            }
            Some(Event::Unlogged { tables }) => writes
                .tables
                .extend(tables.into_iter().map(|table| ((shard.clone(), table), Written::Unknown))),
            Some(Event::Begin { .. } | Event::Skipped { .. }) => {}
            Some(Event::Altered { .. } | Event::CatalogChanged) => return Err(interrupted()),
            // The log's own error says why.
            None => return Ok(()),
        }
    }
}
