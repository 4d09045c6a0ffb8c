//! Several readers, each driven as its worker drives it.

use std::sync::Arc;

use serde_json::Value as Json;
use spanferry::internal::source::datastream;
use spanferry::internal::source::{Context, Feedback, Fetcher, Source, Work};

use super::source::{context, decode, deliver, next, settings, sorted};
use super::{gzip, inserts, notes, rows, shown};
use crate::support::{Project, sample};

struct Cluster {
    source: Box<dyn Source>,
    /// Of each process, which has one worker.
    fetchers: Vec<Arc<dyn Fetcher>>,
    /// The records that each process has read, and that each was to decode.
    read: Vec<usize>,
    decoded: Vec<usize>,
}

impl Cluster {
    /// A process for each folder. The first is the job's.
    async fn open(folders: &[&Project], position: Option<Json>, generation: u64) -> Self {
        let count = folders.len();
        let context = Context {
            workers: count,
            processes: count,
            ..context(folders[0], position, generation)
        };
        let fetchers = folders.iter().map(|it| datastream::fetcher(&settings(), it.folder()));
        Self {
            source: datastream::open(&settings(), context).await.unwrap(),
            fetchers: fetchers.collect(),
            read: vec![0; count],
            decoded: vec![0; count],
        }
    }

    /// Finishes a slice and gives its records, unless the source has caught up.
    async fn step(&mut self, weight: usize) -> Option<Vec<String>> {
        let (mut records, mut notes) = (Vec::new(), Vec::new());
        for work in next(&mut *self.source, weight).await.unwrap()?.work {
            let Work::FetchOn { worker, task } = work else { panic!("{work:?}") };
            let fetched = self.fetchers[worker].fetch(&task).await.unwrap();
            for (decoder, chunk) in fetched.chunks {
                let found = shown(&decode(vec![Work::Chunk(chunk)]));
                self.read[worker] += found.len();
                self.decoded[decoder] += found.len();
                records.extend(found);
            }
            notes.push(fetched.note);
        }
        self.source.feedback(Feedback::Finished(notes)).unwrap();
        Some(records)
    }

    async fn drain(&mut self, weight: usize) -> Vec<String> {
        let mut all = Vec::new();
        while let Some(records) = self.step(weight).await {
            all.extend(records);
        }
        let progress = self.source.progress();
        assert_eq!(Some(progress.done), progress.total);
        sorted(all)
    }
}

#[tokio::test]
async fn each_record_counts_once_across_kills_and_any_number_of_processes() {
    let (project, elsewhere) = (Project::new(), Project::new());
    project.write("input/large", sample::avro(&notes(), &inserts(0..2_000)));
    project.write("input/packed", gzip(&sample::json_lines(&notes(), &inserts(2_000..2_300))));
    (2_300..2_400).for_each(|id| deliver(&project, &format!("c/{id}"), id..id + 1, 1));
    for seed in 0..4 {
        let (mut random, mut saved, mut counted) = (fastrand::Rng::with_seed(seed), None, vec![]);
        'runs: for generation in 1_000 * seed.. {
            let folders = [&project, &project, &elsewhere, &project];
            let folders = &folders[..random.usize(2..=4)];
            let mut cluster = Cluster::open(folders, saved.clone(), generation).await;
            let (mut records, is_saved) = (Vec::new(), random.u8(..4) > 0);
            for step in 0..random.usize(1..6) {
                match cluster.step(random.usize(1..400_000)).await {
                    Some(more) => records.extend(more),
                    None if step == 0 => break 'runs,
                    None => break,
                }
            }
            if is_saved {
                saved = Some(cluster.source.position().await.unwrap());
                counted.extend(records);
            }
        }
        assert_eq!(sorted(counted), sorted(rows(0..2_400)), "seed {seed}");
    }
}

#[tokio::test]
async fn processes_read_like_shares_and_decode_what_they_read() {
    let project = Project::new();
    (0..30).for_each(|file| deliver(&project, &file.to_string(), 10 * file..10 * file + 10, 1));
    let mut cluster = Cluster::open(&[&project; 3], None, 1).await;
    assert_eq!(cluster.drain(8 << 20).await, sorted(rows(0..300)));
    assert!(cluster.read.iter().all(|read| (90..=110).contains(read)), "{:?}", cluster.read);
    assert_eq!(cluster.decoded, cluster.read);
}

#[tokio::test]
async fn a_lone_file_is_read_by_one_process_and_decoded_by_all() {
    let project = Project::new();
    project.write("input/a", sample::avro(&notes(), &inserts(0..6_000)));
    let mut cluster = Cluster::open(&[&project; 3], None, 1).await;
    assert_eq!(cluster.drain(1 << 20).await, sorted(rows(0..6_000)));
    assert_eq!(cluster.read.iter().max(), Some(&6_000));
    assert!(cluster.decoded.iter().all(|&decoded| decoded > 1_000), "{:?}", cluster.decoded);
}

#[tokio::test]
async fn only_process_0_says_that_a_local_file_is_gone() {
    let (project, elsewhere) = (Project::new(), Project::new());
    (0..20).for_each(|id| deliver(&project, &id.to_string(), id..id + 1, 1 + id as u64));
    // Other contents under the same names.
    (0..10).for_each(|id| deliver(&elsewhere, &id.to_string(), 500..502, 99));
    let mut cluster = Cluster::open(&[&project, &elsewhere], None, 1).await;
    let first = cluster.step(1).await.unwrap();
    std::fs::remove_file(project.path("input/19")).unwrap();
    let letter = "! the file was removed before it was read from record 1 on".to_owned();
    let found = [first, cluster.drain(1 << 20).await].concat();
    assert_eq!(sorted(found), sorted([rows(0..19), vec![letter]].concat()));
    assert_eq!(cluster.read, [20, 0]);
}
