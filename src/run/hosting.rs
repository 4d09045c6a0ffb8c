//! Gives each process of a cluster its share of a live source's shards.

use std::sync::Arc;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::checkpoint::Head;
use super::error::JobError;
use super::job::RunOptions;
use super::parts::Parts;
use crate::beam::Calls;
use crate::connect;
use crate::dead_letter::Owner;
use crate::model::Fault;
use crate::retry::patiently;
use crate::schema::cache::SchemaCache;
use crate::sink::WaitingRows;
use crate::source::live::open_spread;
use crate::source::live::spread::{Host, Site, waiting_rows};
use crate::store::Store;

/// This process's shards are open for as long as it lives.
pub struct Hosting {
    pub calls: Arc<Calls>,
    _serving: AbortOnDropHandle<()>,
}

/// Changes the parts' source to one that is spread, if it has several shards and processes.
pub fn spread(parts: &mut Parts, options: &RunOptions) -> Result<Option<Hosting>, Fault> {
    let (file, RunOptions { process, processes, workers, .. }) = (&parts.file, options);
    let (Some(settings), Some(catalog), Some(pages)) =
        (file.source.live(), parts.sink.catalog(), parts.fetcher.clone())
    else {
        return Ok(None);
    };
    let is_wanted = (*processes > 1 && settings.shards.len() > 1) || file.stand_ins.hosts_shards;
    if !is_wanted || file.is_reversed {
        return Ok(None);
    }
    let (calls, switchboard) = Calls::new(*process, *processes);
    let asking = calls.clone();
    let waiting = WaitingRows::elsewhere(move |table| waiting_rows(asking.clone(), table).boxed());
    let target = parts.sink.view(waiting);
    let foreign_state = (*process > 0).then(|| parts.state.clone());
    let host = Host::new(Site {
        calls: calls.clone(),
        process: *process,
        processes: *processes,
        workers: *workers,
        // The ordered sink takes or returns an epoch as a whole.
        shares_slices: !file.target.is_ordered(),
        shards: settings.by_shard(&file.name)?,
        connect: connect::live::connector(file, target.clone()),
        base: file.base.clone(),
        state: parts.source_state(),
        target,
        refresh: Box::new(move |run| {
            refresh(foreign_state.clone().zip(run), catalog.clone()).boxed()
        }),
    });
    parts.fetcher = Some(host.fetcher(pages));
    let serving = AbortOnDropHandle::new(tokio::spawn(host.clone().serve(switchboard)));
    let state = parts.state.clone();
    parts.open_source = Box::new(move |context| {
        let (host, state) = (host.clone(), state.clone());
        async move {
            let head = Head::read(&state).await?.ok_or(JobError::Fenced)?;
            let run = Owner { generation: context.generation, ..head.owner() };
            open_spread(host, run, context).await
        }
        .boxed()
    });
    Ok(Some(Hosting { calls, _serving: serving }))
}

/// A checkpoint names objects that shards write, so their process must see process 0's `state`.
async fn refresh(state: Option<(Store, Owner)>, catalog: Arc<SchemaCache>) -> Result<(), Fault> {
    if let Some((state, run)) = state
        && let head = patiently(|| Head::read(&state)).await?
        && head.is_none_or(|head| head.id != run.id || head.generation < run.generation)
    {
        return Err(JobError::UnsharedState { location: state.location("") }.into());
    }
    catalog.read_now().await.map(drop)
}
