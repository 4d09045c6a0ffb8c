//! Drives the real copy, follow, re-read, verify and cutover, from a source in memory into the
//! embedded target.
//!
//! Each history has one thread and a paused clock, so its waits cost nothing. A seed decides the
//! schema, the writes, the settings, the faults and how long each call takes. Only the order of hash
//! maps and of `select!` is left to chance.

mod back;
mod history;
mod operator;
mod oracle;
mod reader;
mod source;
mod tampering;
mod trace;
mod world;

use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use spanferry::beam::simulation;

use super::seeds;
use crate::support::Project;
use oracle::Failure;
use trace::Trace;
use world::Mode;

/// The start of 2027.
const START: Duration = Duration::from_secs(1_798_761_600);
/// In virtual time. It is longer than any rest that the job takes.
const LONGEST_HISTORY: Duration = Duration::from_secs(1_800);
/// In real time, for a loop that never waits.
const LONGEST_SPIN: Duration = Duration::from_secs(300);
/// A run gives up after so many wrong histories.
const MOST_WRONG: usize = 10;

fn play(
    seed: u64,
    mode: Mode,
    folder: &Path,
    trace: &Arc<Trace>,
    is_detailed: bool,
) -> Result<(), Failure> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build_local(Default::default()).unwrap();
    runtime.block_on(async {
        let _recording = trace.record(is_detailed);
        fastrand::seed(seed);
        simulation::begin(UNIX_EPOCH + START + Duration::from_millis(seed % 1_000));
        let history =
            tokio::time::timeout(LONGEST_HISTORY, Box::pin(history::play(seed, mode, folder)));
        history.await.unwrap_or_else(|_| Err(Failure::Wrong("it stalls".into())))
    })
}

/// The same on a thread of its own, which may panic or never end.
fn play_apart(
    seed: u64,
    mode: Mode,
    folder: &Path,
    is_detailed: bool,
) -> (Result<(), Failure>, Arc<Trace>) {
    let (trace, (sender, result)) = (Arc::<Trace>::default(), mpsc::channel());
    let (folder, shared) = (folder.to_owned(), trace.clone());
    let thread = std::thread::Builder::new().name(format!("seed {seed}")).stack_size(16 << 20);
    thread.spawn(move || sender.send(play(seed, mode, &folder, &shared, is_detailed))).unwrap();
    let result = result.recv_timeout(LONGEST_SPIN).unwrap_or_else(|error| match error {
        mpsc::RecvTimeoutError::Timeout => Err(Failure::Wrong("it spins".into())),
        mpsc::RecvTimeoutError::Disconnected => Err(Failure::Wrong("it panics".into())),
    });
    (result, trace)
}

#[test]
fn the_target_equals_the_source_or_the_job_says_that_it_does_not() {
    play_many(Mode::Guarded, 100);
}

#[test]
fn a_target_that_is_marked_consistent_shows_a_state_that_the_source_had() {
    let count = play_many(Mode::Ordered, 40);
    let looks = reader::LOOKS.load(std::sync::atomic::Ordering::Relaxed);
    println!("{looks} commits left a consistent target");
    assert!(count < 10 || looks > 3 * count, "the target is hardly ever consistent");
}

#[test]
fn the_old_database_goes_through_spanners_states_or_the_job_says_that_it_does_not() {
    play_many(Mode::Back, 30);
}

/// Gives the number of histories.
fn play_many(mode: Mode, usually: u64) -> u64 {
    let (project, seeds, began) = (Project::new(), seeds(usually), Instant::now());
    let count = seeds.end - seeds.start;
    let (seeds, wrong, refused) = (Mutex::new(seeds), Mutex::new(vec![]), Mutex::new(vec![]));
    let next = || seeds.lock().unwrap().next().filter(|_| wrong.lock().unwrap().len() < MOST_WRONG);
    let work = || {
        while let Some(seed) = next() {
            let (result, trace) = play_apart(seed, mode, project.folder(), count == 1);
            if count == 1 {
                println!("{}", trace.text());
            }
            let Err(failure) = result else { continue };
            println!("seed {seed}: {failure}");
            match failure {
                Failure::Wrong(_) => wrong.lock().unwrap().push((seed, failure, trace)),
                Failure::Refused(_) => refused.lock().unwrap().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| _ = scope.spawn(work));
    });
    if let Some((seed, failure, trace)) = wrong.lock().unwrap().iter().min_by_key(|it| it.0) {
        let trace = if count == 1 { String::new() } else { trace.text() };
        panic!("{trace}\nseed {seed}: {failure}");
    }
    let refused = refused.into_inner().unwrap();
    println!("{count} histories in {:.1?}, {} refused", began.elapsed(), refused.len());
    // A job that always refuses is never wrong.
    assert!(
        refused.len() as u64 <= 3 + count / 25,
        "too many were refused for no cause: {refused:?}"
    );
    count
}

/// A change to the generator may give these seeds other histories.
#[test]
fn rare_histories_are_not_wrong() {
    let project = Project::new();
    for (seed, what) in [
        (5_870, "a replaced run commits a row that it read before a cascade"),
        (20_661, "the same"),
        (19_362, "a cascade passes through a foreign key that is then dropped"),
        (27_529, "a table is rewritten while a new copy is paused"),
        (31_040, "every event of the log comes while the job rests"),
        (32_446, "a row that a cascade moved gets a child, and a second cascade takes it"),
        (33_938, "the source is restored under a batch run that has read enough"),
        (38_195, "the log is read ahead for a rename, over a connection that keeps breaking"),
        (48_595, "the source is written while a batch run opens after a deploy"),
        (53_581, "an empty table is made after `schema`, before the job has a position"),
    ] {
        for _ in 0..3 {
            if let (Err(Failure::Wrong(wrong)), trace) =
                play_apart(seed, Mode::Guarded, project.folder(), false)
            {
                panic!("{}\nseed {seed}, where {what}: {wrong}", trace.text());
            }
        }
    }
}
