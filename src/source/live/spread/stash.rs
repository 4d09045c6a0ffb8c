//! Keeps a slice's rows in the process that read them, until its workers fetch them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::beam::lock;
use crate::db::driver::LiveError;
use crate::model::Fault;
use crate::source::live::codec::{decode, encode};
use crate::source::{Fetched, Fetcher, Work};

/// What a fetch holds, unless it is empty.
#[derive(Serialize, Deserialize)]
enum Task {
    /// One of a shard's own fetches. Its note gets that shard's [`tag`].
    Page(usize, #[serde(with = "serde_bytes")] Vec<u8>),
    Rows(usize),
}

pub struct Stash {
    first_worker: usize,
    workers: usize,
    /// Numbers the shares, and so gives the workers turns.
    shares: AtomicUsize,
    rows: Mutex<HashMap<usize, Fetched>>,
}

impl Stash {
    pub fn new(process: usize, workers: usize) -> Self {
        let (shares, rows) = Default::default();
        Self { first_worker: process * workers, workers, shares, rows }
    }

    /// Takes the rows out of a shard's work, and gives what is to be sent in its place.
    pub fn keep(&self, shard: usize, work: Vec<Work>) -> Result<Vec<Work>, Fault> {
        let (mut sent, mut shares) = (Vec::new(), Vec::new());
        shares.resize_with(self.workers, Fetched::default);
        for (work, at) in work.into_iter().zip((0..self.workers).cycle()) {
            match work {
                Work::Changes(batch) => shares[at].batches.push(batch),
                Work::Whole(batch) => shares[at].whole.push(batch),
                Work::Fetch(page) => sent.push(Work::Fetch(encode(&Task::Page(shard, page))?)),
                other => sent.push(other),
            }
        }
        for share in shares.into_iter().filter(|it| it.batches.len() + it.whole.len() > 0) {
            let number = self.shares.fetch_add(1, Ordering::Relaxed);
            lock(&self.rows).insert(number, share);
            let worker = self.first_worker + number % self.workers;
            sent.push(Work::FetchOn { worker, task: encode(&Task::Rows(number))? });
        }
        Ok(sent)
    }
}

pub fn nothing_for(worker: usize) -> Work {
    Work::FetchOn { worker, task: Vec::new() }
}

/// Ends each note that is for this shard, since a slice may have the pages of several.
pub fn tag(shard: usize) -> [u8; 8] {
    (shard as u64).to_le_bytes()
}

pub fn fetcher(stash: Arc<Stash>, pages: Arc<dyn Fetcher>) -> Arc<dyn Fetcher> {
    Arc::new(Tasks { stash, pages })
}

struct Tasks {
    stash: Arc<Stash>,
    pages: Arc<dyn Fetcher>,
}

#[async_trait]
impl Fetcher for Tasks {
    async fn fetch(&self, task: &[u8]) -> Result<Fetched, Fault> {
        if task.is_empty() {
            return Ok(Fetched::default());
        }
        match decode(task)? {
            Task::Page(shard, page) => {
                let mut fetched = self.pages.fetch(&page).await?;
                fetched.note.extend(tag(shard));
                Ok(fetched)
            }
            Task::Rows(number) => lock(&self.stash.rows).remove(&number).ok_or_else(|| {
                let cause = "a shard's rows are not in the process that read them; this is a bug";
                LiveError::Failed(cause.into()).into()
            }),
        }
    }
}
