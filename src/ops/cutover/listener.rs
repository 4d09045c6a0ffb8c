//! Reads the source's log beside the job, to learn of every write without trusting the job.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::links::{Links, Reached};
use crate::db::driver::{
    Event, EventReceiver, Following, LiveError, LogPosition, Logged, event_channel,
};
use crate::model::{Fault, Row, Shape};
use crate::ops::verify::sides::{Shard, Sides};

/// Past this many bytes of keys, a table is compared whole instead.
const MOST_BYTES: usize = 64 << 20;
const POLL: Duration = Duration::from_millis(20);

/// By the source's table.
pub type Writes = HashMap<String, Written>;

pub enum Written {
    /// Their keys, old and new; or all their columns, where more than the key places a row.
    Rows { rows: HashSet<Row>, bytes: usize },
    /// Rows that the log does not name.
    Unknown,
}

/// Of one shard.
pub struct Listener<'a> {
    pub shard: &'a Shard,
    links: &'a Links,
    /// The columns to keep of each table whose rows the log can name.
    kept: HashMap<String, Vec<String>>,
    following: AbortOnDropHandle<Result<(), Fault>>,
    events: EventReceiver,
    /// After the last whole transaction.
    position: watch::Sender<LogPosition>,
    /// The log is open, and no transaction has been read in part.
    is_between: bool,
}

pub fn schema_changed() -> Fault {
    LiveError::Failed("the source's schema changed during the cutover; start it again".into())
        .into()
}

impl<'a> Listener<'a> {
    pub async fn open(sides: &Sides, links: &'a Links, shard: &'a Shard) -> Result<Self, Fault> {
        let pairs = sides.pairs.values().flatten().filter(|pair| !pair.is_numbered());
        let members = pairs.flat_map(|pair| &pair.members);
        let members = members.filter(|it| it.table.shard == shard.name && !it.may_strand_rows());
        let kept = members.map(|member| {
            let Shape { table, primary_key, columns, .. } = &**member.shape();
            (table.clone(), if member.is_placed_by_key() { primary_key } else { columns }.clone())
        });
        let kept = kept.collect();
        let (driver, catalog) = (shard.driver.clone(), shard.catalog.clone());
        let from = driver.head().await?;
        let ((sender, events), (position, saved)) = (event_channel(), watch::channel(from.clone()));
        let following = async move {
            driver
                .follow(Following {
                    from: &from,
                    catalog: &catalog,
                    events: sender,
                    saved,
                    is_exact: false,
                })
                .await
        };
        let following = AbortOnDropHandle::new(tokio::spawn(following));
        Ok(Self { shard, links, kept, following, events, position, is_between: false })
    }

    /// All that was committed since the last call, which reads show by then. The children that it
    /// can reach go to `reached`.
    pub async fn writes(&mut self, reached: &mut Reached) -> Result<Writes, Fault> {
        let mut writes = Writes::new();
        let Shard { name, driver, .. } = self.shard;
        let (head, mut position) = (driver.head().await?, self.position.borrow().clone());
        // A log that has ended is read out, since its head may no longer mean what it did.
        while !(self.is_between && driver.reaches(&position, &head)) || self.following.is_finished()
        {
            let Some(event) = self.events.next().await else {
                let ended = (&mut self.following).await.ok().and_then(Result::err);
                return Err(ended.unwrap_or_else(schema_changed));
            };
            let mut unknown = Vec::new();
            match event {
                Event::Opened { .. } => self.is_between = true,
                Event::Begin { .. } => self.is_between = false,
                Event::Commit { position: end } | Event::Heartbeat { position: end } => {
                    (position, self.is_between) = (end, true);
                }
                Event::Rows { shape, changes } => {
                    let changes = changes.into_vec();
                    reached.add_logged(self.links, name, &shape, &changes);
                    self.keep(&mut writes, &shape, &changes);
                }
                Event::Skipped { .. }
                | Event::Inexact
                | Event::Unchecked
                | Event::Widened
                | Event::Reversed => {}
                Event::Truncate { table } => unknown.push(table),
                Event::Unlogged { tables } => unknown = tables,
                Event::Altered { statement, rewritten, .. } if statement.is_empty() => {
                    unknown = rewritten;
                }
                Event::Altered { .. } | Event::CatalogChanged => return Err(schema_changed()),
            }
            for table in unknown {
                reached.lost.extend(self.links.from(name, &table).map(|(link, _)| link));
                writes.insert(table, Written::Unknown);
            }
        }
        // A commit is logged a moment before it is visible.
        while !driver.shows(&position).await? {
            tokio::time::sleep(POLL).await;
        }
        self.position.send_replace(position);
        Ok(writes)
    }

    fn keep(&self, writes: &mut Writes, shape: &Shape, changes: &[Logged]) {
        let empty = Written::Rows { rows: HashSet::new(), bytes: 0 };
        let written = writes.entry(shape.table.clone()).or_insert(empty);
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
}
