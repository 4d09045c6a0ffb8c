//! A lane's reader, on the worker that has it. See [`lanes`](super::lanes) for the other end.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::error::DatastreamError;
use super::finder::File;
use super::position::FileId;
use super::reader::{Mark, Queued, Reader};
use super::{GATHERING, Settings};
use crate::beam::lock;
use crate::model::Fault;
use crate::source::{Fetched, Fetcher};
use crate::store::{Object, Store};

/// After this a pull gives what it has, so that an outage of the store keeps no epoch open.
const PATIENCE: Duration = Duration::from_secs(1);

/// Asks a lane for its next chunks.
#[derive(Serialize, Deserialize)]
pub struct Pull {
    pub lane: usize,
    /// Counts the lane's pulls from 0.
    pub number: u64,
    /// To be read after those of earlier pulls.
    pub files: Vec<Assigned>,
    pub weight: usize,
    /// The workers that share the chunks.
    pub decoders: Range<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Assigned {
    pub id: FileId,
    /// The address of the folder in GCS that the object's name starts at. Without one it is
    /// `source.path`, which each process finds from its own pipeline file.
    pub bucket: Option<String>,
    pub object: Object,
    pub next_record: u64,
    pub is_rewritten: bool,
}

/// A pull's note: its lane, and how far it took each file.
pub type Pulled = (usize, Vec<Mark>);

/// Carries out the pulls of one run.
pub fn fetcher(settings: &Settings, base: &Path) -> Arc<dyn Fetcher> {
    let (settings, base) = (settings.clone(), base.to_owned());
    Arc::new(Readers { settings, base, lanes: Mutex::default() })
}

struct Readers {
    settings: Settings,
    base: PathBuf,
    lanes: Mutex<HashMap<usize, Arc<Lane>>>,
}

struct Lane {
    /// The number of the pull that may go next.
    turn: watch::Sender<u64>,
    state: tokio::sync::Mutex<State>,
}

struct State {
    reader: Reader,
    stores: HashMap<Option<String>, Store>,
    chunks_dealt: usize,
}

impl Readers {
    fn lane(&self, number: usize) -> Arc<Lane> {
        let open = || {
            let reader = Reader::new(self.settings.stream_name.as_deref());
            let reader = if number == 0 { reader } else { reader.away_from_lister() };
            let state = State { reader, stores: HashMap::new(), chunks_dealt: 0 };
            Arc::new(Lane { turn: watch::Sender::new(0), state: state.into() })
        };
        lock(&self.lanes).entry(number).or_insert_with(open).clone()
    }

    async fn queue(&self, state: &mut State, assigned: Assigned) -> Result<(), Fault> {
        let Assigned { id, bucket, object, next_record, is_rewritten } = assigned;
        let store = match state.stores.get(&bucket) {
            Some(store) => store.clone(),
            None => {
                let location = bucket.as_ref().unwrap_or(&self.settings.path);
                let store = Store::open(location, &self.base).await?;
                state.stores.entry(bucket).or_insert(store).clone()
            }
        };
        state.reader.queue(Queued { file: File { id, store, object }, next_record, is_rewritten });
        Ok(())
    }
}

#[async_trait]
impl Fetcher for Readers {
    async fn fetch(&self, task: &[u8]) -> Result<Fetched, Fault> {
        let asked_at = Instant::now();
        let pull: Pull = bincode::deserialize(task).map_err(DatastreamError::garbled)?;
        let lane = self.lane(pull.lane);
        // The lane holds the sender, so this cannot fail.
        _ = lane.turn.subscribe().wait_for(|turn| *turn == pull.number).await;
        let mut state = lane.state.lock().await;
        for file in pull.files {
            self.queue(&mut state, file).await?;
        }
        let deadline = (asked_at + PATIENCE).max(Instant::now() + GATHERING);
        let (weight, decoders) = (pull.weight, pull.decoders);
        let gathered = state.reader.gather(weight, decoders.len(), deadline, || Ok(None)).await?;
        let note: Pulled = (pull.lane, gathered.marks);
        let note = bincode::serialize(&note).map_err(DatastreamError::garbled)?;
        let decoders = decoders.clone().cycle().skip(state.chunks_dealt % decoders.len().max(1));
        state.chunks_dealt += gathered.chunks.len();
        lane.turn.send_replace(pull.number + 1);
        Ok(Fetched { chunks: decoders.zip(gathered.chunks).collect(), note, ..Fetched::default() })
    }
}
