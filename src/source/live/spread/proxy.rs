//! Stands in process 0 for a shard that a host keeps.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::messages::{
    Call, Failure, Json, Method, Opening, Part, Request, State, Tables, Told, call,
};
use super::{Host, stash};
use crate::beam::Calls;
use crate::model::{Fault, Shape};
use crate::source::live::handle::{Fact, Handle, Notice, Turn};
use crate::source::live::{Command, Saved};
use crate::source::{Context, LogReach, Progress, Reading, ShardName, Slice};

pub struct Proxy {
    calls: Arc<Calls>,
    process: usize,
    index: usize,
    name: ShardName,
    /// What goes ahead of the next call.
    told: Vec<Told>,
    /// Why the shard may not know what the job knows. Nothing more is asked of it then.
    broken: Option<Fault>,
    state: State,
    /// Unlike `state`, it follows `told`.
    is_at_boundary: bool,
    progress: Progress,
    tables: Tables,
}

impl Proxy {
    pub async fn open(
        host: &Host,
        index: usize,
        context: &Context,
        saved: Saved,
        was_killed: bool,
    ) -> Result<Self, Fault> {
        let (calls, process) = (host.site.calls.clone(), index % host.site.processes);
        let Context { generation, started, follow, budget, .. } = *context;
        let (job, saved) = (context.job.clone(), Json(saved));
        let opening =
            Box::new(Opening { job, generation, started, follow, budget, saved, was_killed });
        let state = call(&calls, process, &Request::Open(index, opening)).await?;
        let mut proxy = Self {
            calls,
            process,
            index,
            name: host.site.shards[index].shard.clone(),
            told: Vec::new(),
            broken: None,
            state,
            is_at_boundary: true,
            progress: Progress::default(),
            tables: Tables::default(),
        };
        proxy.take_state();
        Ok(proxy)
    }

    async fn call<T: DeserializeOwned>(&mut self, method: Method) -> Result<T, Fault> {
        if let Some(fault) = &self.broken {
            return Err(fault.clone());
        }
        let request =
            Request::Call(self.index, Call::Method(std::mem::take(&mut self.told), method));
        let reply = call::<(State, Result<T, Failure>)>(&self.calls, self.process, &request).await;
        let result;
        (self.state, result) = reply.inspect_err(|fault| self.broken = Some(fault.clone()))?;
        self.take_state();
        result.map_err(|failure| failure.in_process(self.process))
    }

    fn take_state(&mut self) {
        self.is_at_boundary = self.state.facts.contains(&Fact::AtBoundary);
        if let Some(Json(progress)) = self.state.progress.take() {
            self.progress = progress;
        }
        if let Some(tables) = self.state.tables.take() {
            self.tables = tables;
        }
    }
}

#[async_trait]
impl Handle for Proxy {
    fn name(&self) -> &ShardName {
        &self.name
    }

    async fn next(&mut self, turn: Turn) -> (Slice, Result<(), Fault>) {
        match self.call(Method::Next(turn)).await {
            Ok(Part { work, weight, reload_schema, failure }) => (
                Slice { work, weight, reload_schema, ..Slice::default() },
                failure.map_or(Ok(()), |failure| Err(failure.in_process(self.process))),
            ),
            Err(fault) => (Slice::default(), Err(fault)),
        }
    }

    /// A fault shows in the next call.
    async fn arrival(&mut self) {
        _ = call::<()>(&self.calls, self.process, &Request::Call(self.index, Call::Arrival)).await;
    }

    fn finished(&mut self, notes: Vec<Vec<u8>>) -> Result<(), Fault> {
        if let Some(is_at_boundary) = self.state.boundaries.pop_front() {
            self.is_at_boundary = is_at_boundary;
        }
        let tag = stash::tag(self.index);
        let own = notes.iter().filter_map(|note| note.strip_suffix(&tag)).map(<[u8]>::to_vec);
        self.told.push(Told::Finished(own.collect()));
        Ok(())
    }

    fn tell(&mut self, notice: Notice) {
        if matches!(notice, Notice::Returned(_)) {
            self.state.boundaries.pop_front();
        }
        self.told.push(Told::Notice(notice));
    }

    async fn sync(&mut self) -> Result<(), Fault> {
        if self.told.is_empty() && self.broken.is_none() {
            return Ok(());
        }
        self.call(Method::Sync).await
    }

    fn is(&self, fact: Fact) -> bool {
        match fact {
            Fact::AtBoundary => self.is_at_boundary,
            _ => self.broken.is_none() && self.state.facts.contains(&fact),
        }
    }

    fn reading(&self) -> Reading {
        self.state.reading.clone()
    }

    fn progress(&self) -> Progress {
        self.progress.clone()
    }

    fn log_reach(&self) -> Option<LogReach> {
        None
    }

    fn tables(&self) -> Vec<Arc<Shape>> {
        self.tables.shapes.clone()
    }

    fn changes_unlogged(&self, table: &str) -> bool {
        self.tables.unlogged.contains(table)
    }

    fn deploys(&self) -> u64 {
        self.state.deploys
    }

    fn schemas_in_use(&self) -> Vec<String> {
        self.state.schemas_in_use.clone()
    }

    async fn command(&mut self, command: &Command) -> Result<(), Fault> {
        self.call(Method::Command(Json(command.clone()))).await
    }

    async fn look_at_schema(&mut self) -> Result<(), Fault> {
        self.call(Method::LookAtSchema).await
    }

    async fn position(&mut self) -> Result<Saved, Fault> {
        self.call(Method::Position).await.map(|Json(saved)| saved)
    }

    async fn saved(&mut self) -> Result<bool, Fault> {
        self.call(Method::Saved).await
    }

    async fn tidy(&mut self) -> Result<(), Fault> {
        self.call(Method::Tidy).await
    }

    async fn close(&mut self) -> Result<Vec<String>, Fault> {
        self.call(Method::Close).await
    }
}
