//! The operator that takes a source's elements from its mailbox into the pipeline.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::checkpoint::{Changes, Coordination, Cursor, Entry, Lane, Permit, decode, encode};
use super::engine::time::{self, Frontier, Time};
use super::engine::{Bundle, Emitter, Operator, Step, WorkerContext};
use super::error::from_panic;
use super::{Resumption, Source, SourceOutput, lock};

/// How often sources take a step, if anything goes by the clock.
const TICK: Duration = Duration::from_millis(100);
/// The key of a position that is one entry.
pub const POSITION: &[u8] = b"";

type Check = fn(&[u8]) -> Step;

pub struct Mailbox<T> {
    pub cursor: Cursor,
    pub bundles: Vec<(Time, Vec<T>)>,
    /// Bytes that have not returned, by rising time, and their sum.
    pub reserved: VecDeque<(Time, usize)>,
    pub used: usize,
    /// Whether the worker was woken and has not looked yet.
    pub woken: bool,
    /// None without checkpoints.
    resumption: Option<Resumption>,
    /// For a source that replays: its elements so far, and how many of them earlier runs took in.
    emitted: u64,
    replayed: u64,
    /// The keys and values that the last run kept.
    pub restored: Vec<(Vec<u8>, Vec<u8>)>,
    /// The shape of the type that the source asked for its position as, and a check for it.
    pub position_type: Option<(u64, Check)>,
    result: Option<Step>,
}

impl<T> Mailbox<T> {
    /// Notes that `count` elements are emitted, and says how many of them to drop as replayed.
    pub fn admit(&mut self, count: usize, bytes: usize) -> usize {
        let dropped = self.replayed.saturating_sub(self.emitted).min(count as u64) as usize;
        self.emitted += count as u64;
        if dropped > 0 && dropped == count {
            return dropped;
        }
        match self.resumption {
            None => {}
            Some(Resumption::Replay) => {
                self.cursor.keep(POSITION.to_vec(), encode(&self.emitted).unwrap_or_default());
            }
            Some(other) => self.cursor.note_element(other == Resumption::Position),
        }
        self.used += bytes;
        match self.reserved.back_mut() {
            Some((time, reserved)) if *time == self.cursor.now => *reserved += bytes,
            _ => self.reserved.push_back((self.cursor.now, bytes)),
        }
        dropped
    }

    pub fn release(&mut self, frontier: Frontier) {
        while let Some((_, bytes)) =
            self.reserved.pop_front_if(|(time, _)| frontier.has_passed(*time))
        {
            self.used -= bytes;
        }
    }

    fn check_end(&self) -> Step {
        if self.emitted < self.replayed {
            return Err(format!(
                "it ended after {} elements, but its checkpoint has {}; it must give the same ones \
                 in every run",
                self.emitted, self.replayed
            )
            .into());
        }
        let unsaved = "it emitted elements after its last `set_position`, so a later run would \
                       read them again";
        if self.cursor.can_cut(time::END) { Ok(()) } else { Err(unsaved.into()) }
    }

    fn end(&mut self, result: Step) {
        let result = result.and_then(|()| self.check_end());
        self.cursor.has_ended = result.is_ok();
        self.result = Some(result);
    }
}

impl<T: Send> Lane for Mailbox<T> {
    fn cursor(&mut self) -> &mut Cursor {
        &mut self.cursor
    }
}

pub struct Reading<S: Source> {
    mailbox: Arc<Mutex<Mailbox<S::Item>>>,
    /// Until it starts.
    source: Option<(S, SourceOutput<S::Item>)>,
    hold: Option<Time>,
    shared: Option<Arc<Coordination>>,
    ticks: bool,
    runtime: Handle,
    /// Aborts the source when the run fails.
    task: JoinSet<()>,
}

impl<S: Source> Reading<S> {
    /// Only worker 0 has the source. With checkpoints, it starts once its state is restored.
    pub fn new(source: Option<S>, worker: &WorkerContext) -> Self {
        let shared = worker.run.checkpoints.clone().filter(|_| source.is_some());
        let mailbox = Arc::new(Mutex::new(Mailbox {
            cursor: Cursor::default(),
            bundles: Vec::new(),
            reserved: VecDeque::new(),
            used: 0,
            woken: false,
            resumption: worker.has_checkpoints().then_some(S::RESUMPTION),
            emitted: 0,
            replayed: 0,
            restored: Vec::new(),
            position_type: None,
            result: None,
        }));
        let mut reading = Self {
            hold: source.as_ref().map(|_| 0),
            source: source.map(|source| (source, SourceOutput::new(mailbox.clone(), worker))),
            mailbox,
            shared,
            ticks: worker.run.ticks,
            runtime: worker.run.runtime.clone(),
            task: JoinSet::new(),
        };
        if let Some(shared) = &reading.shared {
            lock(&reading.mailbox).cursor.permit = Permit::Before(0);
            shared.enlist(worker.node, reading.mailbox.clone(), worker.waker.clone());
        } else {
            reading.start();
        }
        reading
    }

    fn start(&mut self) {
        let Some((source, out)) = self.source.take() else { return };
        let (ending, ticks) = (out.duplicate(), self.ticks);
        let reading = async move {
            let running = AssertUnwindSafe(async { source.run(out).await }).catch_unwind();
            let ticking = async {
                loop {
                    tokio::time::sleep(TICK).await;
                    ending.post(|mailbox| mailbox.cursor.now += time::STEP);
                }
            };
            let result = tokio::select! {
                result = running => result.unwrap_or_else(|panic| Err(from_panic(panic))),
                never = ticking, if ticks => never,
            };
            ending.post(|mailbox| mailbox.end(result));
        };
        self.task.spawn_on(reading.boxed(), &self.runtime);
    }
}

impl<S: Source> Operator for Reading<S> {
    fn receive(&mut self, _: usize, _: Time, _: Bundle, _: &mut Emitter) -> Step {
        unreachable!("a source has no input")
    }

    fn advance(&mut self, _: &[Frontier], out: &mut Emitter) -> Step {
        if self.hold.is_none() {
            return Ok(());
        }
        let mailbox = &mut *lock(&self.mailbox);
        if std::mem::take(&mut mailbox.woken) {
            self.shared.iter().for_each(|shared| shared.wake());
        }
        let (cursor, bundles) = (&mut mailbox.cursor, &mut mailbox.bundles);
        let (permitted, hold) = match cursor.permit {
            Permit::Through(open) => (bundles.partition_point(|it| it.0 <= open), Some(open)),
            Permit::Before(cut) => (bundles.partition_point(|it| it.0 < cut), Some(cut)),
            Permit::All => (bundles.len(), (!cursor.has_ended).then_some(cursor.now)),
        };
        for (time, elements) in bundles.drain(..permitted) {
            cursor.entered = Some(time);
            out.bundle(0, time, Bundle::of(elements));
        }
        mailbox.result.take().transpose()?;
        self.hold = hold;
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.hold
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        lock(&self.mailbox).cursor.save(changes)
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let mut mailbox = lock(&self.mailbox);
        match S::RESUMPTION {
            Resumption::Replay => mailbox.replayed = decode(entry.value)?,
            _ => mailbox.restored.push((entry.key.to_vec(), entry.value.to_vec())),
        }
        Ok(())
    }

    fn resume(&mut self, time: Time) -> Step {
        lock(&self.mailbox).cursor.now = time;
        self.start();
        Ok(())
    }
}
