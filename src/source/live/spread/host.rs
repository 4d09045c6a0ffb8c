//! Answers the requests that come to one process. Each of its shards has a task, which takes that
//! shard's calls in order.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Host;
use super::messages::{
    Call, Failure, Json, Method, Opening, Part, Request, State, Tables, Told, answer,
};
use crate::beam::{Reply, Switchboard, lock};
use crate::db::driver::{Catalog, LiveError};
use crate::model::{Fault, Row, Shape};
use crate::source::live::codec::decode;
use crate::source::live::database::Database;
use crate::source::live::handle::{Fact, Handle};
use crate::source::live::shard::Shard;
use crate::source::{Context, Slice};

/// The job shows its progress no more often than this.
const BETWEEN_PROGRESS: Duration = Duration::from_millis(100);

impl Host {
    /// It never ends. To drop it closes the shards.
    pub async fn serve(self: Arc<Self>, switchboard: Switchboard) {
        let (sender, mut requests) = unbounded_channel();
        let (mut tasks, mut shards) = (JoinSet::new(), HashMap::new());
        let mut carrying = std::pin::pin!(switchboard.run(sender));
        loop {
            let (request, reply) = tokio::select! {
                () = &mut carrying => return,
                Some(next) = requests.recv() => next,
                Some(_) = tasks.join_next() => continue,
            };
            match decode(&request) {
                Err(error) => answer::<()>(reply, Err(error.into())),
                Ok(Request::Refresh(run)) => {
                    let refreshing = (self.site.refresh)(run);
                    tasks.spawn(async move { answer(reply, refreshing.await) });
                }
                Ok(Request::Waiting(table)) => {
                    let host = self.clone();
                    tasks.spawn(async move { answer(reply, host.waiting(&table).await) });
                }
                Ok(Request::Open(index, opening)) => {
                    let (mailbox, calls) = unbounded_channel();
                    let task = tasks.spawn(self.clone().keep(index, *opening, reply, calls));
                    // After an outage of one shard, all are opened anew.
                    if let Some((_, earlier)) = shards.insert(index, (mailbox, task)) {
                        earlier.abort();
                    }
                }
                Ok(Request::Call(index, call)) => {
                    if let Some((mailbox, _)) = shards.get(&index) {
                        _ = mailbox.send((call, reply));
                    }
                }
            }
        }
    }

    async fn waiting(&self, table: &Arc<Shape>) -> Result<Vec<(Arc<Shape>, Vec<Row>)>, Fault> {
        let lead = lock(&self.lead).clone();
        let lead = lead.ok_or_else(|| LiveError::Failed("the source is not open".into()))?;
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (shape, row) in lead.waiting(table).await? {
            groups.entry(shape).or_default().push(row);
        }
        Ok(groups.into_iter().collect())
    }

    /// A shard's task.
    async fn keep(
        self: Arc<Self>,
        index: usize,
        opening: Opening,
        reply: Reply,
        mut calls: UnboundedReceiver<(Call, Reply)>,
    ) {
        let mut guest = match self.open(index, opening).await {
            Ok(shard) => {
                Guest { shard, index, host: self, catalog: None, shown_at: Instant::now() }
            }
            Err(fault) => return answer::<()>(reply, Err(fault)),
        };
        answer(reply, Ok(guest.state(true)));
        let mut watcher = None;
        loop {
            let call = tokio::select! {
                biased;
                call = calls.recv() => call,
                () = guest.shard.arrival(), if watcher.is_some() => {
                    watcher.take().into_iter().for_each(|reply| answer(reply, Ok(())));
                    continue;
                }
            };
            watcher = None;
            match call {
                Some((Call::Arrival, reply)) => watcher = Some(reply),
                Some((Call::Method(told, method), reply)) => guest.call(told, method, reply).await,
                None => return,
            }
        }
    }

    async fn open(&self, index: usize, opening: Opening) -> Result<Shard, Fault> {
        let Opening { job, generation, started, follow, budget, saved: Json(saved), was_killed } =
            opening;
        let site = &self.site;
        let settings = site.shards.get(index).cloned().ok_or_else(|| {
            LiveError::Settings("the processes' pipeline files name different shards".into())
        })?;
        let context = Context {
            job,
            base: site.base.clone(),
            position: None,
            state: site.state.clone(),
            generation,
            started,
            follow,
            workers: site.workers * site.processes,
            processes: site.processes,
            budget,
            target: site.target.clone(),
        };
        let db = Database::connect(settings, &*site.connect, context)?;
        let shard = Shard::open(db, &*site.connect, saved, was_killed).await?;
        if let Some(name) = shard.name() {
            tracing::info!("process {} reads the shard `{name}`", site.process);
        }
        Ok(shard)
    }
}

/// A shard in its host.
struct Guest {
    shard: Shard,
    index: usize,
    host: Arc<Host>,
    /// The one whose tables process 0 knows. The accepted ones change only along with it.
    catalog: Option<Arc<Catalog>>,
    /// When process 0 last got the progress.
    shown_at: Instant,
}

impl Guest {
    async fn call(&mut self, told: Vec<Told>, method: Method, reply: Reply) {
        let shard: &mut dyn Handle = &mut self.shard;
        for told in told {
            match told {
                Told::Notice(notice) => shard.tell(notice),
                Told::Finished(notes) => {
                    if let Err(fault) = shard.finished(notes) {
                        return answer::<()>(reply, Err(fault));
                    }
                }
            }
        }
        match method {
            Method::Sync => self.end(reply, false, Ok(())),
            Method::Next(turn) => {
                let (slice, result) = shard.next(turn).await;
                let Slice { work, weight, reload_schema, .. } = slice;
                let failure = result.err().map(Failure::of);
                match self.host.stash.keep(self.index, work) {
                    Ok(work) => {
                        self.end(reply, false, Ok(Part { work, weight, reload_schema, failure }));
                    }
                    Err(fault) => answer::<()>(reply, Err(fault)),
                }
            }
            Method::Command(Json(command)) => {
                let result = shard.command(&command).await;
                self.end(reply, false, result);
            }
            Method::LookAtSchema => {
                let result = shard.look_at_schema().await;
                self.end(reply, false, result);
            }
            // A checkpoint keeps the progress beside the position.
            Method::Position => {
                let result = shard.position().await;
                self.end(reply, true, result.map(Json));
            }
            Method::Saved => {
                let result = shard.saved().await;
                self.end(reply, false, result);
            }
            Method::Tidy => {
                let result = shard.tidy().await;
                self.end(reply, false, result);
            }
            Method::Close => {
                let result = shard.close().await;
                self.end(reply, false, result);
            }
        }
    }

    fn end<T: Serialize>(&mut self, reply: Reply, with_progress: bool, result: Result<T, Fault>) {
        let with_progress = with_progress || self.shown_at.elapsed() >= BETWEEN_PROGRESS;
        answer(reply, Ok((self.state(with_progress), result.map_err(Failure::of))));
    }

    fn state(&mut self, with_progress: bool) -> State {
        let (shard, catalog): (&dyn Handle, _) = (&self.shard, &self.shard.db.catalog);
        let known = self.catalog.replace(catalog.clone());
        let tables = known.is_none_or(|known| !Arc::ptr_eq(&known, catalog)).then(|| {
            let names = catalog.tables.iter().map(|table| &table.name);
            let unlogged = names.filter(|name| shard.changes_unlogged(name)).cloned().collect();
            Tables { shapes: shard.tables(), unlogged }
        });
        if with_progress {
            self.shown_at = Instant::now();
        }
        State {
            facts: Fact::ALL.into_iter().filter(|&fact| shard.is(fact)).collect(),
            boundaries: self.shard.boundaries().collect(),
            reading: shard.reading(),
            deploys: shard.deploys(),
            schemas_in_use: shard.schemas_in_use(),
            progress: with_progress.then(|| Json(shard.progress())),
            tables,
        }
    }
}
