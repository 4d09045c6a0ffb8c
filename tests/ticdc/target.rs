//! A scripted log into the storage target, and back through the TiCDC source.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value as Json, json};
use spanferry::internal::db::embedded;
use spanferry::internal::format::ticdc::{Ddl, Edit, SchemaFile, layout};
use spanferry::internal::mapping::Mapping;
use spanferry::internal::model::{
    Batch, Change, Engine, ErrorClass, Fault, Feed, Op, Shape, Version,
};
use spanferry::internal::run::{Parts, StorageSink, execute};
use spanferry::internal::sink::Sink;
use spanferry::internal::sink::storage::{Archive, Rows, Settings, Writer, clock};
use spanferry::internal::source::{
    Context, Feedback, LogReach, Occasion, Progress, Resume, SchemaChange, Slice, Source,
    TableProgress, Work,
};
use spanferry::internal::store::Store;
use spanferry::job::{Ledger, PipelineFile, RunOptions};

use super::{cells, consume, rows, table};
use crate::stores::rig::Fuse;
use crate::support::Project;

const LINEAGE: u32 = 9;
/// Like a live source, the script gives only so many unfinished slices.
const MOST_FLIGHTS: usize = 2;
const START: &str = "a-state/lineages/0000000009.json";
const DDL: &str = "CREATE TABLE items (id INT64, name STRING(MAX)) PRIMARY KEY (id)";

/// One step of a log. Transaction 0 is the copy.
#[derive(Clone)]
enum Entry {
    Change(Change),
    Truncate(Version),
}

/// Transactions of edits like `1|a>1|b`, or `truncate`.
fn log(transactions: &[&[&str]]) -> Vec<Entry> {
    let entry = |number: u64, at: u64, text: &str| {
        let version = if number == 0 {
            Version::copied(LINEAGE)
        } else {
            Version::logged(LINEAGE, number, at)
        };
        Entry::Change(match text.split_once('>') {
            None => return Entry::Truncate(version),
            Some(("", new)) => Change::new(Op::Insert, version, cells(new), at),
            Some((old, "")) => Change::new(Op::Delete, version, cells(old), at),
            Some((old, new)) => Change {
                before: (old != "?").then(|| cells(old)),
                ..Change::new(Op::Update, version, cells(new), at)
            },
        })
    };
    (0..)
        .zip(transactions)
        .flat_map(|(number, edits)| {
            (1..).zip(*edits).map(move |(at, text)| entry(number, at, text))
        })
        .collect()
}

impl Entry {
    fn transaction(&self) -> u64 {
        let (Self::Change(Change { version, .. }) | Self::Truncate(version)) = self;
        version.transaction().unwrap_or(0)
    }

    /// Its transaction, if it is a row that was read again.
    fn reread(&self) -> Option<u64> {
        let reread = Version::reread(LINEAGE, self.transaction());
        matches!(self, Self::Change(change) if change.version == reread).then(|| self.transaction())
    }
}

/// Gives `step` entries a slice, and asks for a checkpoint whenever one has finished.
struct Script {
    entries: Vec<Entry>,
    step: usize,
    context: Context,
    given: usize,
    flights: VecDeque<usize>,
    finished: usize,
    saved: usize,
}

fn shape() -> Arc<Shape> {
    let unique_keys = Some(vec![vec!["name".into()]]);
    Arc::new(Shape {
        engine: Engine::MySql,
        feed: Feed::Live,
        unique_keys,
        ..table("items", &["id int", "name longtext"]).shape(&[0, 1])
    })
}

impl Script {
    fn is_inside(&self, at: usize) -> bool {
        let number = |at: usize| self.entries.get(at).map(Entry::transaction);
        at > 0 && number(at - 1) > Some(0) && number(at - 1) == number(at)
    }
}

#[async_trait]
impl Source for Script {
    async fn next(&mut self, _: usize) -> Result<Slice, Fault> {
        let (target, mut slice) = (&self.context.target, Slice::default());
        let introduction = SchemaChange {
            shape: shape(),
            before: None,
            version: Version::copied(LINEAGE),
            occasion: Occasion::FirstRun,
        };
        if self.context.position.replace(Json::Null).is_none() {
            target.announce(&introduction).await?;
        } else if let Some(Entry::Truncate(floor)) =
            self.entries.get(self.given).filter(|_| self.flights.is_empty())
        {
            target.raise_floor(&shape(), floor).await?;
            self.given += 1;
            self.finished = self.given;
        } else if self.flights.len() < MOST_FLIGHTS {
            let change = |entry: &Entry| {
                if let Entry::Change(change) = entry { Some(change.clone()) } else { None }
            };
            let changes: Vec<_> =
                self.entries[self.given..].iter().take(self.step).map_while(change).collect();
            self.given += changes.len();
            if !changes.is_empty() {
                self.flights.push_back(self.given);
                slice.work.push(Work::Changes(Batch {
                    shape: shape(),
                    place: "log".into(),
                    changes: changes.into(),
                }));
            }
        }
        let transaction =
            self.entries[..self.given].iter().map(Entry::transaction).max().unwrap_or(0);
        let rereading = self.entries[self.given..].iter().find_map(Entry::reread);
        let rereading = rereading.filter(|&late| late <= transaction);
        let continues =
            self.is_inside(self.given) && matches!(self.entries[self.given], Entry::Change(_));
        slice.log = Some(LogReach { lineage: LINEAGE, transaction, continues, rereading });
        slice.settled = transaction > 0 && !self.is_inside(self.given);
        slice.caught_up = slice.work.is_empty() && self.given == self.entries.len();
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        if let Feedback::Finished(_) = feedback {
            self.finished = self.flights.pop_front().unwrap();
        }
        Ok(())
    }
}

#[async_trait]
impl Resume for Script {
    fn at_boundary(&self) -> bool {
        !self.is_inside(self.finished)
    }

    async fn position(&mut self) -> Result<Json, Fault> {
        Ok(json!(self.finished))
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        self.saved = self.finished;
        Ok(())
    }

    fn awaits_save(&self) -> bool {
        self.saved != self.finished
    }

    fn progress(&self) -> Progress {
        let is_copying =
            self.entries.get(self.finished).is_some_and(|entry| entry.transaction() == 0);
        Progress {
            copying: Vec::from_iter(is_copying.then(TableProgress::default)),
            ..Progress::default()
        }
    }
}

fn settings(more: &str) -> Settings {
    toml::from_str(&format!(
        "path = 'feed'\nprotocol = 'csv'\nflush_ms = 0\ndate_separator = 'none'\n{more}"
    ))
    .unwrap()
}

/// Runs the log into the project's folder `feed`, through the fuse if there is one.
async fn archive(
    project: &Project,
    entries: &[Entry],
    step: usize,
    fuse: Option<&Arc<Fuse>>,
) -> Result<Ledger, Fault> {
    let text = "name = 'a'\nsource = { kind = 'ticdc', path = 'none', protocol = 'csv' }\ntarget = { kind = 'embedded', path = 'x', schema = 'x' }";
    let file = PipelineFile::parse(text, project.folder(), &|_| None).unwrap();
    let [feed, state] = ["feed", "a-state"].map(|name| {
        let store = Store::local(&project.path(name));
        fuse.map_or(store.clone(), |fuse| fuse.guard(&store))
    });
    let sink =
        StorageSink::over(Archive::over(feed, &settings(""))?, &state, Arc::default()).await?;
    let (mut parts, entries) =
        (Parts::around(Arc::new(sink), &file, &Mapping::default()).await?, entries.to_vec());
    parts.state = state;
    parts.open_source = Box::new(move |context| {
        let at = context.position.as_ref().map_or(0, |at| at.as_u64().unwrap() as usize);
        let script = Script {
            entries: entries.clone(),
            step,
            context,
            given: at,
            flights: VecDeque::new(),
            finished: at,
            saved: at,
        };
        Box::pin(async { Ok(Box::new(script) as Box<dyn Source>) })
    });
    execute(parts, &RunOptions::default().workers(2)).await
}

/// Every line of the data files, as its operation, transaction, tick and row; by timestamp.
async fn lines(project: &Project) -> Vec<String> {
    let (store, mut all) = (Store::local(&project.path("feed")), Vec::new());
    for object in
        store.list("").await.unwrap().iter().filter(|object| object.name.ends_with(".csv"))
    {
        for line in
            std::fs::read_to_string(store.location(&object.name)).unwrap().replace('"', "").lines()
        {
            let fields: Vec<_> = line.split(',').collect();
            let since =
                fields[3].parse::<u64>().unwrap() - clock::commit_ts(LINEAGE, 0, 0).unwrap();
            all.push((
                since,
                format!(
                    "{} {}.{} {}|{:.9}",
                    fields[0],
                    since >> 12,
                    since & 4_095,
                    fields[4],
                    fields[5]
                ),
            ));
        }
    }
    all.sort_by_key(|&(since, _)| since);
    all.into_iter().map(|(_, line)| line).collect()
}

async fn consumed(project: &Project) -> Vec<String> {
    let target = embedded::in_memory(DDL).unwrap();
    let ledger = consume(project, "protocol = 'csv'\nwait_seconds = 0", &target).await.unwrap();
    assert_eq!(ledger.totals.severe + ledger.totals.retry, 0);
    std::fs::remove_dir_all(project.path("consumer-state")).unwrap();
    rows(&target, "items").await
}

const HISTORY: &[&[&str]] = &[
    &[">1|a", ">2|b"],
    &["2|b>3|b", "1|a>2|a", ">8|brief", "8|brief>"],
    &[">4|d", "truncate", ">5|e", ">6|f"],
    &["5|e>5|t", "6|f>6|e", "5|t>5|f"],
];

#[tokio::test]
async fn a_transaction_gives_its_net_change_wherever_its_slices_end() {
    for step in [1, 2, 100] {
        let project = Project::new();
        let ledger = archive(&project, &log(HISTORY), step, None).await.unwrap();
        assert_eq!(
            (ledger.totals.read, ledger.totals.applied, ledger.totals.superseded),
            (12, 9, 3)
        );
        let mut found = lines(&project).await;
        found[..2].sort();
        let expected = [
            "I 0.1 1|a",
            "I 0.1 2|b",
            "D 1.3 2|b",
            "D 1.3 1|a",
            "I 1.3 2|a",
            "I 1.3 3|b",
            "I 2.3 4|d",
            "I 2.5 5|e",
            "I 2.5 6|f",
            "D 3.3 5|e",
            "D 3.3 6|f",
            "I 3.3 5|f",
            "I 3.3 6|e",
        ];
        assert_eq!(found, expected, "{step} a slice");
        assert_eq!(consumed(&project).await, ["5|f", "6|e"]);
    }
}

#[tokio::test]
async fn the_golden_lineage_is_written_and_a_log_behind_it_or_a_later_format_is_refused() {
    let (project, golden) = (Project::new(), include_str!("golden/lineage-1.json").trim_end());
    archive(&project, &log(&[&[">1|a"]]), 1, None).await.unwrap();
    assert_eq!(std::fs::read_to_string(project.path(START)).unwrap(), golden);
    for (old, new, cause) in [(":0", ":7", "log is behind"), (":1", ":2", "has format 2")] {
        project.write(START, golden.replace(old, new));
        let error = archive(&project, &log(&[&[">1|a"], &[">2|b"]]), 1, None).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(lines(&project).await, ["I 0.1 1|a"]);
    }
}

#[tokio::test]
async fn a_failure_at_any_write_loses_no_row_and_shows_no_part_of_a_transaction() {
    let states: [&[&str]; 5] =
        [&[], &["1|a", "2|b"], &["2|a", "3|b"], &["5|e", "6|f"], &["5|f", "6|e"]];
    for writes in 0.. {
        let (project, entries) = (Project::new(), log(HISTORY));
        std::fs::create_dir(project.path("feed")).unwrap();
        let fuse = Arc::new(Fuse { writes_left: writes.into(), lands: false, is_outage: false });
        let _ = archive(&project, &entries, 3, Some(&fuse)).await;
        let seen = consumed(&project).await;
        assert!(states.iter().any(|state| seen == *state), "write {writes}: {seen:?}");
        let ledger = archive(&project, &entries, 2, None).await.unwrap();
        assert_eq!(
            (ledger.totals.read, consumed(&project).await),
            (12, vec!["5|f".into(), "6|e".into()]),
            "write {writes}"
        );
        if !fuse.has_blown() {
            return assert!(writes > 10);
        }
    }
}

#[tokio::test]
async fn metadata_waits_for_a_row_that_is_being_read_again() {
    let mut entries = log(&[&[], &[">1|a"], &[">2|b"], &[">3|c"], &[">4|d"], &[">5|e"]]);
    let reread = Change::new(Op::Insert, Version::reread(LINEAGE, 1), cells("9|late"), 1);
    entries.push(Entry::Change(reread));
    for writes in 0.. {
        let project = Project::new();
        let fuse = Arc::new(Fuse { writes_left: writes.into(), lands: false, is_outage: false });
        let _ = archive(&project, &entries, 1, Some(&fuse)).await;
        if lines(&project).await.contains(&"I 1.4095 9|late".into()) {
            return;
        }
        let metadata = std::fs::read(project.path("feed/metadata")).unwrap_or_default();
        let its_own = clock::commit_ts(LINEAGE, 1, clock::tick::REREAD).ok();
        assert!(fuse.has_blown() && layout::parse_metadata(&metadata) <= its_own, "write {writes}");
    }
}

#[tokio::test]
async fn a_huge_transaction_is_cut_at_the_same_rows_on_every_replay() {
    let wide = "w".repeat(6 << 20);
    let edits = [
        format!(">1|{wide}1"),
        format!(">2|{wide}2"),
        format!(">3|{wide}3"),
        format!("1|{wide}1>"),
    ];
    for step in [1, 4] {
        let project = Project::new();
        archive(&project, &log(&[&[], &edits.each_ref().map(String::as_str)]), step, None)
            .await
            .unwrap();
        let expected =
            ["I 1.3 1", "I 1.3 2", "I 1.3 3", "D 1.5 1"].map(|line| format!("{line}|wwwwwwwww"));
        assert_eq!(lines(&project).await, expected);
    }
}

#[tokio::test]
async fn an_update_whose_keys_cannot_be_compared_is_severe() {
    let project = Project::new();
    let ledger = archive(&project, &log(&[&[], &["?>1|b", ">2|c"]]), 9, None).await.unwrap();
    assert_eq!((ledger.totals.severe, lines(&project).await), (1, vec!["I 1.3 2|c".into()]));
}

#[tokio::test]
async fn another_jobs_archive_is_refused() {
    let project = Project::new();
    project.write("feed/metadata", r#"{"checkpoint-ts":5}"#);
    let error = archive(&project, &[], 1, None).await.unwrap_err().to_string();
    assert!(error.contains("holds files of another job"), "{error}");
}

fn insert(commit_ts: u64) -> Vec<Rows> {
    let edit = Edit { after: Some(cells(&format!("{commit_ts}|a"))), ..Edit::default() };
    vec![Rows {
        table: table("items", &["id int", "name text"]).into(),
        are_copied: false,
        edits: vec![(commit_ts, edit)],
    }]
}

async fn versions(archive: &Archive) -> Vec<u64> {
    archive.schemas(&insert(1)[0].table).await.unwrap().iter().map(|name| name.version).collect()
}

#[tokio::test]
async fn a_writer_that_starts_at_an_equal_older_or_newer_version_loses_no_row() {
    for (second, expected) in
        [(200, vec!["200|a"]), (100, vec!["100|a", "200|a"]), (300, vec!["200|a", "300|a"])]
    {
        let project = Project::new();
        let archive = Archive::open(&settings(""), project.folder()).await.unwrap();
        for start in [200, second] {
            Writer::new(archive.clone()).write(insert(start)).await.unwrap();
        }
        archive.set_checkpoint(1_000).await.unwrap();
        assert_eq!(
            (versions(&archive).await, consumed(&project).await),
            (vec![200], expected.into_iter().map(String::from).collect())
        );
    }
}

#[tokio::test]
async fn a_replayed_row_never_lands_after_a_later_truncate() {
    let project = Project::new();
    let archive = Archive::open(&settings(""), project.folder()).await.unwrap();
    let table = Arc::unwrap_or_clone(insert(1).remove(0).table);
    archive
        .add(&SchemaFile {
            table,
            version: 200,
            query: "TRUNCATE TABLE items".into(),
            ddl: Ddl::TRUNCATE,
        })
        .await
        .unwrap();
    let mut rows = insert(100);
    rows[0].edits.extend(insert(300).remove(0).edits);
    Writer::new(archive.clone()).write(rows).await.unwrap();
    archive.set_checkpoint(1_000).await.unwrap();
    for (folder, row) in [("100", ",100,100,"), ("200", ",300,300,")] {
        let file = &archive.store.list(&format!("shop/items/{folder}/CDC")).await.unwrap()[0];
        assert!(std::fs::read_to_string(archive.store.location(&file.name)).unwrap().contains(row));
    }
    assert_eq!(consumed(&project).await, ["300|a"]);
}

#[tokio::test]
async fn files_roll_by_size_and_each_has_its_header() {
    let project = Project::new();
    let settings =
        settings("file_bytes = 150\nfile_index_digits = 6\ncsv.output_field_header = true");
    let archive = Archive::open(&settings, project.folder()).await.unwrap();
    let mut rows = insert(100);
    rows[0].edits.extend((101..105).flat_map(|at| insert(at).remove(0).edits));
    Writer::new(archive.clone()).write(rows).await.unwrap();
    let files = archive.store.list("shop/items/100/").await.unwrap();
    let texts: Vec<_> = files
        .iter()
        .map(|file| std::fs::read_to_string(archive.store.location(&file.name)).unwrap())
        .collect();
    let headed = |text: &String| (text.starts_with("ticdc-meta"), text.lines().count());
    assert_eq!(
        texts.iter().map(headed).collect::<Vec<_>>(),
        [(true, 3), (true, 3), (true, 2), (false, 1)]
    );
    assert!(texts[3].ends_with("_000003.csv\n"));
}

#[tokio::test]
async fn no_slice_and_no_checkpoint_follows_a_slice_that_was_given_up() {
    let project = Project::new();
    let [feed, state] = ["feed", "a-state"].map(|name| Store::local(&project.path(name)));
    let archive = Archive::over(feed, &settings("")).unwrap();
    let mut batching = StorageSink::unchecked(archive, &state, Arc::default()).batching().unwrap();
    let slice = |transaction| Slice {
        log: Some(LogReach { lineage: 0, transaction, continues: false, rereading: None }),
        ..Slice::default()
    };
    batching.regroup(slice(1), 1).await.unwrap();
    // This transaction has no commit timestamp.
    batching.regroup(slice(u64::MAX), 1).await.unwrap_err();
    assert_eq!(batching.regroup(slice(2), 1).await.unwrap_err().class(), ErrorClass::Failed);
    assert!(!batching.at_boundary());
}
