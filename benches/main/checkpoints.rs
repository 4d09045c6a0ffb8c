//! What a checkpoint every second costs a stateful pipeline that has a million keys, of which a
//! thousand change. The limit is a fifth of its throughput.
//!
//! Each run first gives every key its state. The clock starts once that is saved, and stops when
//! the last element has been processed.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use spanferry::beam::*;
use spanferry::job::io::StatePath;

/// A debug build only shows that it runs.
const KEYS: u64 = if cfg!(debug_assertions) { 20_000 } else { 1_000_000 };
const HOT_KEYS: u64 = 1_000;
const KEYS_A_PIECE: u64 = 5_000;
const PIECES_AHEAD: usize = 32;
const MEASURED: Duration = Duration::from_secs(if cfg!(debug_assertions) { 2 } else { 6 });
const ROUNDS: usize = if cfg!(debug_assertions) { 1 } else { 3 };

pub fn run() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for workers in if cores == 1 { vec![1] } else { vec![1, cores] } {
        let mut best = [0_f64; 2];
        for _ in 0..ROUNDS {
            best = [false, true].map(|saves| best[usize::from(saves)].max(rate(workers, saves)));
        }
        let [without, with] = best.map(|rate| rate / 1e6);
        let cost = 100.0 * (1.0 - with / without);
        println!(
            "{KEYS} keys, {HOT_KEYS} change, {workers} workers: {without:.2} M elements/s, and \
             {with:.2} M with a checkpoint every second: it costs {cost:.1}% (limit 20%)"
        );
    }
}

/// Elements a second.
fn rate(workers: usize, saves: bool) -> f64 {
    let (folder, rate) = (tempfile::tempdir().unwrap(), Arc::new(OnceLock::new()));
    let mut options = RunOptions::default().workers(workers).budget(PIECES_AHEAD);
    if saves {
        options = options.checkpoints(StatePath::new(folder.path().to_str().unwrap()));
    }
    let pipeline = Pipeline::new();
    (pipeline.apply("pieces", Read::from(Pieces(rate.clone()))))
        .apply("deal", Reshuffle)
        .apply("keys", FlatMap::new(keys))
        .apply("count", StatefulParDo::saved(Counting));
    pipeline.run(&options).unwrap();
    if saves {
        let head = std::fs::read(folder.path().join("pipeline.json")).unwrap();
        let head: serde_json::Value = serde_json::from_slice(&head).unwrap();
        let segments = head["head"]["segments"].as_array().unwrap();
        let bytes: u64 = segments.iter().map(|it| it["bytes"].as_u64().unwrap()).sum();
        assert!(bytes > 10 * KEYS, "the checkpoints do not have every key");
    }
    *rate.get().unwrap()
}

fn keys(piece: u64) -> impl Iterator<Item = Timestamped<(u64, ())>> {
    let numbers = piece * KEYS_A_PIECE..(piece + 1) * KEYS_A_PIECE;
    let key = |number| if number < KEYS { number } else { number % HOT_KEYS * (KEYS / HOT_KEYS) };
    numbers.map(move |number| Timestamped::new(piece, (key(number), ())))
}

struct Pieces(Arc<OnceLock<f64>>);

impl Source for Pieces {
    type Item = u64;

    const RESUMPTION: Resumption = Resumption::Replay;

    async fn run(self, mut out: SourceOutput<u64>) -> Result<(), BoxError> {
        let emit = async |out: &mut SourceOutput<u64>| {
            out.room().await;
            let piece = out.time();
            out.emit(piece, 1).await;
            out.advance_to(piece + 1).await;
        };
        let first = KEYS / KEYS_A_PIECE;
        while out.time() < first {
            emit(&mut out).await;
        }
        out.saved(first - 1).await;
        let started = Instant::now();
        while started.elapsed() < MEASURED {
            emit(&mut out).await;
        }
        out.finished(out.time() - 1).await;
        let elements = (out.time() - first) * KEYS_A_PIECE;
        self.0.get_or_init(|| elements as f64 / started.elapsed().as_secs_f64());
        Ok(())
    }
}

#[derive(Clone)]
struct Counting;

impl StatefulDoFn for Counting {
    type Key = u64;
    type Value = ();
    type State = u64;
    type Outputs = Output<u64>;

    fn process(
        &mut self,
        _: Timestamped<()>,
        key: &mut KeyContext<u64, u64>,
        out: &mut Output<u64>,
    ) -> Result<(), BoxError> {
        *key.state() += 1;
        out.emit(*key.state());
        Ok(())
    }
}
