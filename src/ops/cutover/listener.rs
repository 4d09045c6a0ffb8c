//! Reads the source's log beside the job, to learn of every write without trusting the job.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use super::links::{Links, Reached};
use crate::db::driver::{
    Driver, Event, EventReceiver, LiveError, LogPosition, Logged, event_channel,
};
use crate::model::{Fault, Row, Shape};
use crate::ops::verify::sides::{Shard, Sides};

/// Past this many bytes of keys, a table is compared whole instead.
const MOST_BYTES: usize = 64 << 20;
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Writes {
    /// By shard and the source's table.
    pub tables: HashMap<(Option<String>, String), Written>,
    pub reached: Reached,
}

pub enum Written {
    /// Their keys, old and new; or all their columns, where more than the key places a row.
    Rows { rows: HashSet<Row>, bytes: usize },
    /// Rows that the log does not name.
    Unknown,
}

/// What one shard's log is searched for.
struct Ear {
    shard: Option<String>,
    links: Arc<Links>,
    /// The columns to keep of each table whose rows the log can name.
    kept: HashMap<String, Vec<String>>,
}

/// Asks for what was written before a position, and since the last such question. The answer says
/// how far the log was read.
type Question = (LogPosition, oneshot::Sender<(Writes, LogPosition)>);

pub struct Listener {
    shards: Vec<(Arc<dyn Driver>, mpsc::Sender<Question>)>,
    tasks: JoinSet<Result<(), Fault>>,
}

impl Listener {
    /// Every write is heard that a read from its return on does not show.
    pub async fn start(sides: &Sides, links: &Arc<Links>) -> Result<Self, Fault> {
        let mut listener = Self { shards: Vec::new(), tasks: JoinSet::new() };
        for Shard { name, driver, catalog } in &sides.shards {
            let (ear, driver, catalog) =
                (Ear::new(sides, name, links), driver.clone(), catalog.clone());
            let (from, (asker, questions)) = (driver.head().await?, mpsc::channel(1));
            listener.shards.push((driver.clone(), asker));
            listener.tasks.spawn(async move {
                let (events, receiver) = event_channel();
                let (heard, saved) = watch::channel(from.clone());
                let listening = listen(&ear, &*driver, receiver, questions, heard);
                tokio::try_join!(driver.follow(&from, &catalog, events, saved), listening).map(drop)
            });
        }
        listener.writes().await?;
        Ok(listener)
    }

    /// All that was committed since the last call. Reads show it by then.
    pub async fn writes(&mut self) -> Result<Writes, Fault> {
        let mut writes = Writes::default();
        for (driver, asker) in &self.shards {
            let (reply, answer) = oneshot::channel();
            let _ = asker.send((driver.head().await?, reply)).await;
            match answer.await {
                Ok((Writes { tables, reached }, heard)) => {
                    writes.tables.extend(tables);
                    writes.reached.merge(reached);
                    // A commit is logged a moment before it is visible.
                    while !driver.shows(&heard).await? {
                        tokio::time::sleep(POLL).await;
                    }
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

impl Ear {
    fn new(sides: &Sides, shard: &Option<String>, links: &Arc<Links>) -> Self {
        let pairs = sides.pairs.values().flatten().filter(|pair| !pair.is_numbered());
        let members = pairs.flat_map(|pair| &pair.members);
        let members = members.filter(|it| it.table.shard == *shard && !it.may_strand_rows());
        let kept = members.map(|member| {
            let Shape { table, primary_key, columns, .. } = &**member.shape();
            (table.clone(), if member.is_placed_by_key() { primary_key } else { columns }.clone())
        });
        Self { shard: shard.clone(), links: links.clone(), kept: kept.collect() }
    }

    fn rows(&self, writes: &mut Writes, shape: &Shape, changes: &[Logged]) {
        writes.reached.hear(&self.links, &self.shard, shape, changes);
        let table = (self.shard.clone(), shape.table.clone());
        let written =
            writes.tables.entry(table).or_insert(Written::Rows { rows: HashSet::new(), bytes: 0 });
        match (&mut *written, self.kept.get(&shape.table).and_then(|kept| shape.positions(kept))) {
            (Written::Rows { rows, bytes }, Some(kept)) if *bytes < MOST_BYTES => {
                for row in changes.iter().flat_map(|it| it.before.iter().chain([&it.row])) {
                    let row = row.view().pick(&kept);
                    let size = row.size() + size_of::<Row>();
                    *bytes += if rows.insert(row) { size } else { 0 };
                }
            }
            _ => *written = Written::Unknown,
        }
    }

    fn unknown(&self, writes: &mut Writes, tables: Vec<String>) {
        for table in tables {
            writes.reached.lost.extend(self.links.from(&self.shard, &table).map(|(link, _)| link));
            writes.tables.insert((self.shard.clone(), table), Written::Unknown);
        }
    }
}

async fn listen(
    ear: &Ear,
    driver: &dyn Driver,
    mut events: EventReceiver,
    mut questions: mpsc::Receiver<Question>,
    heard: watch::Sender<LogPosition>,
) -> Result<(), Fault> {
    let (mut writes, mut question, mut is_between) = (Writes::default(), None, false);
    loop {
        // Rows of a transaction that has yet to be heard out may not be visible.
        let is_due = |(head, _): &mut Question| is_between && driver.reaches(&heard.borrow(), head);
        if let Some((_, reply)) = question.take_if(is_due) {
            let _ = reply.send((std::mem::take(&mut writes), heard.borrow().clone()));
        }
        let event = tokio::select! {
            Some(asked) = questions.recv(), if question.is_none() => {
                question = Some(asked);
                continue;
            }
            event = events.next() => event,
        };
        match event {
            Some(Event::Opened { .. }) => is_between = true,
            Some(Event::Commit { position } | Event::Heartbeat { position }) => {
                heard.send_replace(position);
                is_between = true;
            }
            Some(Event::Rows { shape, changes }) => ear.rows(&mut writes, &shape, &changes),
            Some(Event::Truncate { table }) => ear.unknown(&mut writes, vec![table]),
            Some(Event::Unlogged { tables }) => ear.unknown(&mut writes, tables),
            Some(Event::Altered { statement, rewritten, .. }) if statement.is_empty() => {
                ear.unknown(&mut writes, rewritten);
            }
            Some(Event::Begin { .. }) => is_between = false,
            Some(Event::Skipped { .. }) => {}
            Some(Event::Altered { .. } | Event::CatalogChanged) => return Err(interrupted()),
            // The log's own error says why.
            None => return Ok(()),
        }
    }
}
