//! Datastream's files, in a local folder or a bucket.
//!
//! Files are found by listing or through notifications, read in pieces ahead of need, and cut into
//! chunks for the workers. Each slice remembers how far it took each file. Only when the slice has
//! finished does that enter the position, so a record is counted once wherever a run is killed.
//! A job with few workers has one reader, here. A larger one has several, in `lanes`.
//! A notification is acknowledged only once a saved position covers its whole file.

mod backlog;
mod error;
mod finder;
mod lanes;
mod leases;
mod listener;
mod listing;
mod position;
mod pubsub;
mod pull;
mod reader;
mod settings;
mod survey;

use std::{collections::VecDeque, time::Duration};

use async_trait::async_trait;
use tokio::time::Instant;

pub use pubsub::{Subscription, Wait};
pub use pull::fetcher;
pub use settings::{Pattern, Settings};
pub use survey::survey;

use super::{Context, Feedback, Progress, Resume, Slice, Source, Work};
use crate::model::{Fault, Timestamp, WaitKind};
use crate::store::{Object, Store};
use backlog::Backlog;
use finder::{File, Finder, Found};
use lanes::Lanes;
use leases::Receipt;
use position::Position;
use reader::{Mark, Queued, Reach, Reader};

/// How long one slice may take to gather.
const GATHERING: Duration = Duration::from_millis(100);

/// Opens the source at its last position.
pub async fn open(settings: &Settings, context: Context) -> Result<Box<dyn Source>, Fault> {
    let mut files = Files {
        finder: Finder::start(settings, &context.base, context.follow).await?,
        position: Position::load(context.position, context.state, context.generation).await?,
        reader: Reader::new(settings.stream_name.as_deref()),
        lanes: Lanes::new(context.workers, context.processes),
        follow: context.follow,
        workers: context.workers.max(1),
        backlog: Backlog::default(),
        unfinished: VecDeque::new(),
        finished_receipts: Vec::new(),
        positioned_receipts: Vec::new(),
        progress: Progress::default(),
        has_listed: false,
    };
    // A partly read file that has been removed is in no listing, but must still get its letter.
    if let Some(folder) = files.finder.folder() {
        files.claim(&folder, files.position.begun())?;
    }
    Ok(Box::new(files))
}

struct Files {
    finder: Finder,
    position: Position,
    reader: Reader,
    /// They take the place of `reader`.
    lanes: Option<Lanes>,
    follow: bool,
    workers: usize,
    backlog: Backlog,
    /// What each unfinished slice will add to the position, unless its notes tell that.
    unfinished: VecDeque<Vec<Mark>>,
    /// Notifications whose files have finished since the position was last asked for.
    finished_receipts: Vec<Receipt>,
    /// Those that the last position covers. They are acknowledged once it is saved.
    positioned_receipts: Vec<Receipt>,
    progress: Progress,
    has_listed: bool,
}

impl Files {
    fn take_in(&mut self, found: Found) -> Result<(), Fault> {
        match found {
            Found::Listing(store, runs) => {
                let is_first = !std::mem::replace(&mut self.has_listed, true);
                for run in runs {
                    let mut objects = run.unpacked()?;
                    objects.retain(|object| {
                        let is_read = self.position.has_read(File::id(&store, object));
                        if is_read && is_first {
                            self.progress.done += object.size;
                            *self.progress.total.get_or_insert(0) += object.size;
                        }
                        !is_read
                    });
                    self.claim(&store, objects)?;
                }
            }
            Found::Notified { file, receipt, is_gone } => {
                let id = file.id;
                if self.position.has_read(id) || (is_gone && self.position.knows_name(id)) {
                    self.finished_receipts.push(receipt);
                } else {
                    self.claim(&file.store, vec![file.object])?;
                    self.backlog.hold(id, receipt);
                }
            }
        }
        Ok(())
    }

    fn claim(&mut self, store: &Store, objects: Vec<Object>) -> Result<(), Fault> {
        if !objects.is_empty() {
            *self.progress.total.get_or_insert(0) += self.backlog.add(store, objects)?;
        }
        Ok(())
    }

    /// The next slice, and what it will add to the position. If the readers are idle after this,
    /// no file waits.
    async fn gather(&mut self, weight: usize) -> Result<(Slice, Vec<Mark>), Fault> {
        let (backlog, position) = (&mut self.backlog, &self.position);
        let more = || {
            Ok(backlog.pop()?.map(|file| Queued {
                next_record: position.next_record(file.id),
                is_rewritten: position.knows_name(file.id),
                file,
            }))
        };
        if let Some(lanes) = &mut self.lanes {
            return Ok((lanes.pull(weight, more)?, Vec::new()));
        }
        let deadline = Instant::now() + GATHERING;
        let gathered = self.reader.gather(weight, self.workers, deadline, more).await?;
        if let Some(last) = gathered.chunks.last() {
            self.progress.position = Some(last.place.to_string());
        }
        let work = gathered.chunks.into_iter().map(Work::Chunk).collect();
        Ok((Slice { work, weight: gathered.weight, ..Slice::default() }, gathered.marks))
    }

    fn list_replaced_files(&mut self, marks: &[Mark]) {
        if marks.iter().any(|mark| matches!(mark.reach, Reach::Nowhere)) {
            self.finder.list_again();
        }
    }

    fn apply(&mut self, marks: Vec<Mark>) {
        for Mark { file, reach, bytes, object, .. } in marks {
            self.progress.done += bytes;
            match reach {
                Reach::Record(next) => {
                    self.position.begin(file, object, next);
                    continue;
                }
                Reach::Unseen => continue,
                Reach::End => self.position.finish(file),
                Reach::Nowhere => self.position.abandon(file),
            }
            self.finished_receipts.extend(self.backlog.release(file));
        }
    }
}

#[async_trait]
impl Source for Files {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        while let Some(found) = self.finder.poll()? {
            self.take_in(found)?;
        }
        let (mut slice, mut marks) = self.gather(weight).await?;
        self.list_replaced_files(&marks);
        if !slice.work.is_empty() {
            self.unfinished.push_back(marks);
            return Ok(slice);
        }
        match self.unfinished.back_mut() {
            Some(last) => last.append(&mut marks),
            None => self.apply(marks),
        }
        if self.lanes.as_ref().map_or(self.reader.is_idle(), Lanes::is_idle) {
            if self.unfinished.is_empty() {
                self.finder.give_up_on_silence()?;
            }
            slice.caught_up = self.finder.is_caught_up();
            let is_quiet = self.follow && self.unfinished.is_empty();
            tokio::time::sleep(Duration::from_millis(if is_quiet { 50 } else { 2 })).await;
        }
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        if let Feedback::Finished(notes) = feedback {
            let mut marks = self.unfinished.pop_front().unwrap_or_default();
            if let Some(lanes) = &mut self.lanes {
                marks = lanes.finished(&notes)?;
                self.list_replaced_files(&marks);
                if let Some(Mark { object, .. }) = marks.last() {
                    let location = self.finder.folder().map(|it| it.location(&object.name));
                    self.progress.position = location.or_else(|| Some(object.name.clone()));
                }
            }
            self.apply(marks);
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<(), Fault> {
        self.finder.close().await;
        Ok(())
    }
}

#[async_trait]
impl Resume for Files {
    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        let head = self.position.head().await?;
        self.positioned_receipts.append(&mut self.finished_receipts);
        Ok(head)
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        self.positioned_receipts.drain(..).for_each(Receipt::ack);
        self.position.tidy().await
    }

    fn progress(&self) -> Progress {
        let oldest = self.unfinished.iter().flatten().next().map(|mark| mark.object.modified);
        let waiting = oldest.or(self.lanes.as_ref().map_or(self.reader.oldest(), Lanes::oldest));
        let lag = waiting.map_or(0, |since| Timestamp::now().seconds() - since.seconds());
        Progress {
            lag_seconds: (!self.finder.is_cut_off()).then_some(lag.max(0) as f64),
            warnings: self.finder.warning().into_iter().collect(),
            waits: Vec::from_iter(self.finder.warning().map(|it| WaitKind::Source.because(it))),
            ..self.progress.clone()
        }
    }
}
