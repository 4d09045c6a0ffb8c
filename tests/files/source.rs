//! The source, driven as the job drives it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value as Json;
use spanferry::internal::format::{Decoded, Decoder};
use spanferry::internal::model::{ErrorClass, Fault, Timestamp};
use spanferry::internal::source::datastream::{self, Settings};
use spanferry::internal::source::{
    Context, Feedback, HeldRows, Placement, Slice, Source, TableEvents, Work,
};
use spanferry::internal::store::Store;

use super::{gzip, inserts, notes, rows, shown};
use crate::support::{Project, sample};

struct EmptyTarget;

impl Placement for EmptyTarget {}
impl HeldRows for EmptyTarget {}
impl TableEvents for EmptyTarget {}

/// For a batch run of a source in the project's folder.
pub fn context(project: &Project, position: Option<Json>, generation: u64) -> Context {
    Context {
        job: "test".into(),
        base: project.folder().into(),
        position,
        state: Store::local(&project.path("state")),
        generation,
        started: Timestamp::now(),
        follow: false,
        workers: 2,
        processes: 1,
        budget: 128 << 20,
        target: Arc::new(EmptyTarget),
    }
}

pub fn decode(work: Vec<Work>) -> Decoded {
    let mut all = Decoded::default();
    let parse = |work| match work {
        Work::Lines(lines) => lines.parse().unwrap(),
        other => vec![other],
    };
    for work in work.into_iter().flat_map(parse) {
        match work {
            Work::Changes(batch) => all.batches.push(batch),
            Work::Chunk(chunk) => {
                let decoded = Decoder::default().decode(&chunk);
                all.batches.extend(decoded.batches);
                all.undecodable.extend(decoded.undecodable);
            }
            other => panic!("{other:?}"),
        }
    }
    all
}

/// The next slice with work, unless the source catches up first.
pub async fn next(source: &mut dyn Source, weight: usize) -> Result<Option<Slice>, Fault> {
    let wait = async {
        loop {
            match source.next(weight).await? {
                slice if !slice.work.is_empty() => return Ok(Some(slice)),
                slice if slice.caught_up => return Ok(None),
                _ => {}
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.expect("the source is stuck")
}

/// Finishes all that there is, and gives it with the position after it.
pub async fn drain(source: &mut dyn Source) -> (Decoded, Json) {
    let mut work = Vec::new();
    while let Some(slice) = next(source, 1 << 20).await.unwrap() {
        work.extend(slice.work);
        source.feedback(Feedback::Finished(Vec::new())).unwrap();
    }
    let position = source.position().await.unwrap();
    source.saved().await.unwrap();
    (decode(work), position)
}

pub fn settings() -> Settings {
    Settings { path: "input".into(), ..Settings::default() }
}

async fn open(project: &Project, position: Option<Json>, generation: u64) -> Box<dyn Source> {
    datastream::open(&settings(), context(project, position, generation)).await.unwrap()
}

pub fn deliver(project: &Project, name: &str, ids: std::ops::Range<i64>, seconds: u64) {
    write_at(project, name, sample::json_lines(&notes(), &inserts(ids)), seconds);
}

fn write_at(project: &Project, name: &str, contents: Vec<u8>, seconds: u64) {
    let path = project.write(&format!("input/{name}"), contents);
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    std::fs::File::open(path).unwrap().set_modified(time).unwrap();
}

pub fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

#[tokio::test]
async fn each_record_counts_once_wherever_a_run_is_killed() {
    let project = Project::new();
    project.write("input/a/Large FILE.AVRO", sample::avro(&notes(), &inserts(0..2_000)));
    project.write("input/b/déjà.gz", gzip(&sample::json_lines(&notes(), &inserts(2_000..2_300))));
    project.write("input/empty", "");
    (2_300..2_600).for_each(|id| deliver(&project, &format!("c/{id}"), id..id + 1, 1));
    for seed in 0..3 {
        let (mut random, mut saved, mut counted) =
            (fastrand::Rng::with_seed(seed), None, Vec::new());
        for generation in 1_000 * seed.. {
            let mut source = open(&project, saved.clone(), generation).await;
            let mut slices = Vec::new();
            for _ in 0..random.usize(1..5) {
                slices.extend(next(&mut *source, random.usize(1..200_000)).await.unwrap());
            }
            if slices.is_empty() {
                break;
            }
            slices.truncate(random.usize(1..=slices.len()));
            slices.iter().for_each(|_| source.feedback(Feedback::Finished(Vec::new())).unwrap());
            let position = source.position().await.unwrap();
            if random.u32(..4) > 0 {
                saved = Some(position);
                counted.extend(slices.into_iter().flat_map(|slice| shown(&decode(slice.work))));
                if random.bool() {
                    source.saved().await.unwrap();
                }
            }
        }
        assert_eq!(sorted(counted), sorted(rows(0..2_600)), "seed {seed}");
    }
}

#[tokio::test]
async fn a_large_file_gives_each_worker_a_share_of_each_slice() {
    let project = Project::new();
    project.write("input/a", sample::avro(&notes(), &inserts(0..12_000)));
    let mut source = open(&project, None, 1).await;
    let (mut most, mut work) = (0, Vec::new());
    while let Some(slice) = next(&mut *source, 2 << 20).await.unwrap() {
        assert!(slice.weight < 3 << 20);
        most = most.max(slice.work.len());
        work.extend(slice.work);
    }
    assert!(most >= 2);
    assert_eq!(shown(&decode(work)), rows(0..12_000));
}

#[tokio::test]
async fn the_position_stays_small_and_its_segments_few() {
    let (project, mut position) = (Project::new(), None);
    for wave in 0..8 {
        (70 * wave..70 * wave + 70)
            .for_each(|id| deliver(&project, &id.to_string(), id..id + 1, 1));
        let (decoded, head) = drain(&mut *open(&project, position, wave as u64).await).await;
        assert_eq!(sorted(shown(&decoded)), sorted(rows(70 * wave..70 * wave + 70)));
        assert!(head.to_string().len() < 200, "{head}");
        position = Some(head);
    }
    let segments = Store::local(&project.path("state")).list("").await.unwrap();
    assert_eq!(segments.iter().map(|segment| (segment.size - 18) / 16).collect::<Vec<_>>(), [560]);
}

#[tokio::test]
async fn format_1_stays_as_it_is() {
    let project = Project::new();
    project.write("state/files-1-1", include_bytes!("golden/files-1.bin"));
    let golden: Json = serde_json::from_str(include_str!("golden/position-1.json")).unwrap();
    let event = |id| {
        format!(
            r#"{{"source_timestamp":1,"source_metadata":{{"table":"t"}},"payload":{{"id":{id}}}}}"#
        )
    };
    for name in ["in-segment", "recent", "begun"] {
        write_at(&project, name, format!("{:19999}\n{:19999}\n", event(1), event(2)).into(), 1);
    }
    let mut source = open(&project, Some(golden.clone()), 2).await;
    assert_eq!(source.position().await.unwrap(), golden);
    assert_eq!(shown(&drain(&mut *source).await.0), ["2"]);

    std::fs::remove_file(project.path("input/begun")).unwrap();
    let (decoded, position) = drain(&mut *open(&project, Some(golden.clone()), 2).await).await;
    assert_eq!(shown(&decoded), ["! the file was removed before it was read from record 2 on"]);
    assert_eq!(position["begun"], serde_json::json!({}));

    std::fs::remove_file(project.path("state/files-1-1")).unwrap();
    let error =
        datastream::open(&settings(), context(&project, Some(golden), 3)).await.err().unwrap();
    assert!(error.to_string().contains("files-1-1 is missing or damaged"), "{error}");
}

#[tokio::test]
async fn a_rewritten_file_is_read_again_under_another_name_and_a_removed_one_is_a_letter() {
    let project = Project::new();
    deliver(&project, "a", 0..1, 1);
    let (_, position) = drain(&mut *open(&project, None, 1).await).await;
    deliver(&project, "a", 1..2, 2);
    let (decoded, position) = drain(&mut *open(&project, Some(position), 2).await).await;
    assert_eq!(shown(&decoded), rows(1..2));
    assert!(decoded.batches[0].place.ends_with("input/a@2000000000"));

    // More files than are read ahead, so that the last two change after they were listed.
    (10..110).for_each(|id| deliver(&project, &id.to_string(), id..id + 1, id as u64));
    let mut source = open(&project, Some(position), 3).await;
    let first = next(&mut *source, 1).await.unwrap().unwrap();
    source.feedback(Feedback::Finished(Vec::new())).unwrap();
    deliver(&project, "108", 200..201, 500);
    std::fs::remove_file(project.path("input/109")).unwrap();
    let found = [shown(&decode(first.work)), shown(&drain(&mut *source).await.0)].concat();
    let letter = "! the file was removed before it was read from record 1 on".to_owned();
    assert_eq!(sorted(found), sorted([rows(10..108), rows(200..201), vec![letter]].concat()));
}

#[tokio::test]
async fn later_listings_neither_repeat_nor_drop_the_files_that_wait() {
    let project = Project::new();
    (0..300).for_each(|id| deliver(&project, &id.to_string(), id..id + 1, 1 + id as u64));
    let context = Context { follow: true, ..context(&project, None, 1) };
    let mut source = datastream::open(&settings(), context).await.unwrap();
    let mut work = next(&mut *source, 1).await.unwrap().unwrap().work;
    source.feedback(Feedback::Finished(Vec::new())).unwrap();
    std::fs::remove_file(project.path("input/299")).unwrap();
    let listed = source.progress().total;
    deliver(&project, "new", 300..301, 0);
    while source.progress().total == listed {
        assert!(work.len() < 290, "the new file was never listed");
        tokio::time::sleep(Duration::from_millis(100)).await;
        work.extend(next(&mut *source, 1).await.unwrap().unwrap().work);
        source.feedback(Feedback::Finished(Vec::new())).unwrap();
    }
    let found = [shown(&decode(work)), shown(&drain(&mut *source).await.0)].concat();
    let letter = "! the file was removed before it was read from record 1 on".to_owned();
    assert_eq!(sorted(found), sorted([rows(0..299), rows(300..301), vec![letter]].concat()));
    assert_eq!(Some(source.progress().done), source.progress().total);
}

#[tokio::test]
async fn a_missing_folder_is_an_error_unless_it_is_followed() {
    let project = Project::new();
    let error = datastream::open(&settings(), context(&project, None, 1)).await.err().unwrap();
    assert_eq!(error.class(), ErrorClass::Usage);
    assert!(datastream::survey(&settings(), project.folder()).await.findings[0].is_problem);

    let context = Context { follow: true, ..context(&project, None, 1) };
    let mut source = datastream::open(&settings(), context).await.unwrap();
    assert!(next(&mut *source, 1).await.unwrap().is_none());
    assert!(source.progress().warnings[0].starts_with("waiting for the input folder"));
    project.write("input/a", sample::avro(&notes(), &inserts(0..1)));
    let arrival = async {
        loop {
            if let Some(slice) = next(&mut *source, 1).await.unwrap() {
                return slice.work;
            }
        }
    };
    let work = tokio::time::timeout(Duration::from_secs(120), arrival).await.unwrap();
    assert_eq!(shown(&decode(work)), rows(0..1));
}

#[tokio::test]
async fn settings_choose_the_files_and_name_the_stream() {
    let project = Project::new();
    deliver(&project, "t/1970/01/01/00/00/old", 0..1, 59);
    deliver(&project, "t/1970/01/01/00/00/late", 1..2, 60);
    deliver(&project, "t/1970/01/01/00/01/newest", 2..3, 61);
    let text = "path = 'input'\nstart_time = 1970-01-01T00:01:00Z\nstream_name = 's'\nrestarts = ['1970-01-01T01:00:07+01:00']";
    let settings: Settings = toml::from_str(text).unwrap();
    assert_eq!(settings.restarts, [7]);
    let (decoded, _) =
        drain(&mut *datastream::open(&settings, context(&project, None, 1)).await.unwrap()).await;
    assert_eq!((shown(&decoded), &*decoded.batches[0].shape.stream), (rows(1..3), "s"));
    assert_eq!(
        shown(&decode(datastream::survey(&settings, project.folder()).await.sample)),
        rows(2..3)
    );
}

#[tokio::test]
async fn a_large_gzip_file_is_read_only_once_all_its_checksums_match() {
    let (project, padding) = (Project::new(), gzip(&[&[b' '; 1 << 20][..], b"\n"].concat()));
    let events = |ids| gzip(&sample::json_lines(&notes(), &inserts(ids)));
    let sound = [events(0..3), padding.repeat(34), events(3..5)].concat();
    let mut corrupt = sound.clone();
    corrupt[sound.len() - 6] ^= 1;
    write_at(&project, "corrupt.gz", corrupt, 1);
    write_at(&project, "sound.gz", sound, 2);
    deliver(&project, "after", 5..6, 3);
    let mut found = sorted(shown(&drain(&mut *open(&project, None, 1).await).await.0));
    assert!(found.remove(0).starts_with("! the gzip file is corrupt"));
    assert_eq!(found, rows(0..6));
}

#[tokio::test]
async fn a_pattern_selects_files_and_one_that_matches_only_their_folder_is_refused() {
    let project = Project::new();
    deliver(&project, "shop_a/1.jsonl", 0..1, 1);
    deliver(&project, "shop_a/old/2.jsonl", 1..2, 2);
    deliver(&project, "staging_a/3.jsonl", 2..3, 3);
    let open = async |pattern: &str| {
        let settings = toml::from_str(&format!("path = 'input'\npattern = '{pattern}'")).unwrap();
        datastream::open(&settings, context(&project, None, 1)).await.unwrap()
    };
    for (pattern, ids) in [("shop_*/*.jsonl", 0..1), ("shop_*/**", 0..2), ("**/[23].jsonl", 1..3)] {
        assert_eq!(sorted(shown(&drain(&mut *open(pattern).await).await.0)), rows(ids));
    }
    let error = next(&mut *open("shop_*/*").await, 1 << 20).await.unwrap_err().to_string();
    assert!(error.contains("matches the folder shop_a/old"), "{error}");
}
