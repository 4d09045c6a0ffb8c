//! A changefeed's files into a target.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use spanferry::internal::db::embedded;
use spanferry::internal::db::target::Target;
use spanferry::internal::format::ticdc::{
    Column, Ddl, Edit, Encoding, Protocol, SchemaFile, Table, layout,
};
use spanferry::internal::model::{Engine, ErrorClass, Op, Version};
use spanferry::internal::source::{Context, Feedback, Source, Work, ticdc};

use super::{cells, consume, rows, table};
use crate::files::source::{context, decode, drain, next};
use crate::support::Project;

pub const CANAL: &str = "protocol = 'canal-json'\nwait_seconds = 0\n";
const DDL: &str = "CREATE TABLE parents (id INT64, name STRING(9)) PRIMARY KEY (id);
    CREATE TABLE kids (id INT64, name STRING(9)) PRIMARY KEY (id, name), INTERLEAVE IN PARENT parents ON DELETE CASCADE";

pub struct Feed {
    pub project: Project,
    pub target: Arc<dyn Target>,
}

pub fn definition(name: &str) -> Table {
    table(name, &["id int", "name varchar(9)"])
}

/// Each change is `commit_ts before>after`.
pub fn lines(name: &str, changes: &[impl AsRef<str>]) -> Vec<u8> {
    spelt(&Encoding::default(), &definition(name), changes)
}

pub fn spelt(encoding: &Encoding, table: &Table, changes: &[impl AsRef<str>]) -> Vec<u8> {
    let mut out = encoding.header(table);
    for change in changes {
        let (commit_ts, edit) = change.as_ref().split_once(' ').unwrap();
        let row = |text: &str| (!text.is_empty()).then(|| cells(text));
        let (before, after) = edit.split_once('>').map(|(old, new)| (row(old), row(new))).unwrap();
        let edit = Edit { before, after, is_partial: false };
        encoding.write(table, &edit, commit_ts.parse().unwrap(), &mut out);
    }
    out
}

impl Feed {
    pub fn new() -> Self {
        let feed = Self { project: Project::new(), target: embedded::in_memory(DDL).unwrap() };
        feed.schema("parents", 1, Ddl::NONE);
        feed.schema("kids", 1, Ddl::NONE);
        feed.checkpoint(100);
        feed
    }

    fn schema(&self, name: &str, version: u64, ddl: Ddl) {
        self.define(definition(name), version, ddl);
    }

    fn define(&self, table: Table, version: u64, ddl: Ddl) {
        let query = if ddl == Ddl::NONE { String::new() } else { format!("statement {}", ddl.0) };
        self.state(table, version, ddl, &query);
    }

    pub fn state(&self, table: Table, version: u64, ddl: Ddl, query: &str) {
        let file = SchemaFile { table, version, query: query.into(), ddl };
        self.project.write(&format!("feed/{}", file.name().path()), file.render());
    }

    pub fn checkpoint(&self, commit_ts: u64) {
        self.project.write("feed/metadata", layout::metadata(commit_ts));
    }

    /// `path` is like `parents/1/CDC000001`. The index then names this file.
    pub fn file(&self, path: &str, changes: &[impl AsRef<str>]) {
        self.raw(path, &lines(path.split('/').next().unwrap(), changes));
    }

    pub fn raw(&self, path: &str, bytes: &[u8]) {
        let (folder, name) = path.rsplit_once('/').unwrap();
        let index = name[..name.len() - 6].trim_end_matches('_');
        self.project.write(&format!("feed/shop/{path}.json"), bytes);
        self.project
            .write(&format!("feed/shop/{folder}/meta/{index}.index"), format!("{name}.json\n"));
    }

    /// How many records have been read, applied, superseded and found severe.
    pub async fn run(&self, more: &str) -> [u64; 4] {
        let ledger = consume(&self.project, &format!("{CANAL}{more}"), &self.target).await.unwrap();
        [ledger.totals.read, ledger.totals.applied, ledger.totals.superseded, ledger.totals.severe]
    }

    pub async fn failure(&self) -> String {
        consume(&self.project, CANAL, &self.target).await.unwrap_err().to_string()
    }

    pub async fn rows(&self, table: &str) -> Vec<String> {
        rows(&self.target, table).await
    }

    pub async fn open(&self, context: Context) -> Box<dyn Source> {
        ticdc::open(&toml::from_str("path = 'feed'\nprotocol = 'canal-json'").unwrap(), context)
            .await
            .unwrap()
    }
}

#[tokio::test]
async fn partitions_dates_and_dispatchers_are_merged_in_commit_order() {
    let feed = Feed::new();
    feed.file("parents/1/77/2023-11-14/CDC000001", &["2 >1|a", "6 >5|e"]);
    feed.file("parents/1/77/2023-11-15/CDC000001", &["8 >7|g"]);
    feed.file("parents/1/78/2023/CDC_1_000001", &["3 >2|b"]);
    feed.file("parents/1/78/2023/CDC_1_000002", &["7 >6|f"]);
    feed.file("parents/1/78/2023/CDC_2_000001", &["5 >4|d"]);
    feed.file("kids/1/CDC000001", &["4 >1|c"]);
    feed.project.write("feed/shop/kids/1/CDC000002.json", lines("kids", &["9 >1|unindexed"]));
    let (mut source, mut order) = (feed.open(context(&feed.project, None, 1)).await, Vec::new());
    while let Some(slice) = next(&mut *source, 1).await.unwrap() {
        let [batch] = &decode(slice.work).batches[..] else { panic!("a slice is past its weight") };
        order.push(batch.changes[0].version.position.clone());
    }
    assert_eq!(
        order,
        (2..9).map(|transaction| Version::logged(0, transaction, 2).position).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn workers_of_any_process_parse_lines_as_the_source_itself_does() {
    let feed = Feed::new();
    let rows = lines("parents", &["2 >1|a", "3 1|a>", "3 >1|b", "4 1|b>2|b", "5 >3|c", "6 >4|d"]);
    // Another writer's spelling, which has to be parsed to be ordered.
    let rows = String::from_utf8(rows).unwrap().replace("\"commitTs\":5", "\"commitTs\": 5");
    let cut = "{\"type\":\"INS,\"_tidb\":{\"commitTs\":7}}\n{}\n\n";
    feed.raw("parents/1/CDC000001", (rows + cut).as_bytes());
    feed.file("kids/1/CDC000001", &["3 >1|x", "6 >4|y"]);
    assert_eq!(parsed_either_way(&feed, "canal-json").await, 10);
}

/// A commit timestamp of 2024.
const LATELY: u64 = 450_000_000_000_000_000;

fn csv_file(feed: &Feed, text: &str) {
    feed.project.write("feed/shop/parents/1/CDC000001.csv", text);
    feed.project.write("feed/shop/parents/1/meta/CDC.index", "CDC000001.csv\n");
    feed.checkpoint(LATELY + 100);
}

#[tokio::test]
async fn workers_parse_csv_by_the_header_that_precedes_each_record() {
    let feed = Feed::new();
    let meta = "ticdc-meta$operation,ticdc-meta$table,ticdc-meta$schema,ticdc-meta$commit-ts";
    let record = |op, at, rest| format!("\"{op}\",\"parents\",\"shop\",{},{rest}", LATELY + at);
    let records = [
        record('I', 1, "1,\"a\""),
        format!("{meta},name,id"),
        record('I', 2, "\"b,\"\"\n\",2"),
        record('D', 3, "\"a\",1"),
        record('I', 3, "\"c\",1"),
        // Neither holds back what follows, though the second would not be due.
        record('I', 4, "\"d\",4,4"),
        record('I', 900, "\"d\",4,4"),
        format!("{meta},id"),
        record('I', 5, "5"),
        record('I', 100, "6"),
    ];
    csv_file(&feed, &(records.join("\r\n") + "\r\n"));
    assert_eq!(parsed_either_way(&feed, "csv").await, 7);
}

#[tokio::test]
async fn a_key_that_looks_like_a_commit_timestamp_is_not_waited_for() {
    let feed = Feed::new();
    csv_file(&feed, &format!("\"I\",\"parents\",\"shop\",{},\"a\"\r\n", LATELY + 900));
    let ledger = consume(&feed.project, "protocol = 'csv'", &feed.target).await.unwrap();
    assert_eq!([ledger.totals.read, ledger.totals.severe], [1, 1]);
}

/// How many changes and letters there are. They must be the same with one worker and with several.
async fn parsed_either_way(feed: &Feed, protocol: &str) -> usize {
    let settings = toml::from_str(&format!("path = 'feed'\nprotocol = '{protocol}'")).unwrap();
    let mut found = Vec::new();
    for workers in [1, 3] {
        let context = Context { workers, ..context(&feed.project, None, 1) };
        let mut source = ticdc::open(&settings, context).await.unwrap();
        let mut work = Vec::new();
        while let Some(slice) = next(&mut *source, 1 << 20).await.unwrap() {
            work.extend(slice.work);
            source.feedback(Feedback::Finished(Vec::new())).unwrap();
        }
        let shares = work.iter().filter(|work| matches!(work, Work::Lines(_))).count();
        assert!(if workers == 1 { shares == 0 } else { shares == work.len() && shares > 1 });
        let decoded = decode(bincode::deserialize(&bincode::serialize(&work).unwrap()).unwrap());
        let changes = decoded.batches.iter().flat_map(|batch| {
            batch.changes.iter().map(|change| format!("{:?}", (&batch.shape, &batch.place, change)))
        });
        let letters = decoded.undecodable.iter().map(|letter| format!("{letter:?}"));
        found.push(crate::files::source::sorted(changes.chain(letters).collect()));
    }
    assert_eq!(found[0], found[1]);
    found[0].len()
}

#[tokio::test]
async fn rows_wait_for_the_checkpoint_and_replays_lose_by_version() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a", "5 1|a>1|b", "100 >2|held"]);
    assert_eq!(feed.run("").await, [2, 1, 1, 0]);
    assert_eq!(feed.rows("parents").await, ["1|b"]);
    feed.file("parents/1/CDC000002", &["2 >1|a", "100 >2|held"]);
    feed.file("parents/1/CDC_9_000001", &["3 >3|late"]);
    feed.checkpoint(101);
    assert_eq!(feed.run("").await, [6, 3, 3, 0]);
    assert_eq!(feed.rows("parents").await, ["1|b", "2|held", "3|late"]);
}

#[tokio::test]
async fn the_halves_of_an_update_cost_no_child_even_in_two_files() {
    for mapping in ["", "[mapping]\nunlogged_cascades = ['kids']"] {
        let feed = Feed::new();
        feed.file("kids/1/CDC000001", &["3 >1|kid"]);
        feed.file("parents/1/CDC_1_000001", &["2 >1|old"]);
        feed.run(mapping).await;
        feed.file("parents/1/CDC_1_000002", &["100 >1|new"]);
        feed.file("parents/1/CDC_2_000001", &["100 1|old>"]);
        feed.checkpoint(101);
        assert_eq!(feed.run(mapping).await, [4, 3, 1, 0]);
        assert_eq!([feed.rows("parents").await, feed.rows("kids").await], [["1|new"], ["1|kid"]]);
    }
}

#[tokio::test]
async fn the_halves_of_an_update_cost_no_child_when_a_replay_comes_between_them() {
    let feed = Feed::new();
    feed.file("kids/1/CDC000001", &["3 >1|kid"]);
    feed.file("parents/1/CDC000001", &["2 >1|old", "4 >2|b", "5 1|old>"]);
    feed.file("parents/1/CDC000002", &["4 >2|b", "5 1|old>", "5 >1|new"]);
    let (decoded, _) = drain(&mut *feed.open(context(&feed.project, None, 1)).await).await;
    let changes = decoded.batches.iter().flat_map(|batch| &batch.changes);
    assert_eq!(changes.map(|change| change.op).collect::<Vec<_>>(), [Op::Insert; 7]);

    assert_eq!(feed.run("[mapping]\nunlogged_cascades = ['kids']").await, [7, 3, 4, 0]);
    assert_eq!(feed.rows("parents").await, ["1|new", "2|b"]);
    assert_eq!(feed.rows("kids").await, ["1|kid"]);
}

#[tokio::test]
async fn a_replay_beneath_an_open_transaction_is_no_place_to_settle_or_resume() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["50 1|old>"]);
    let replay = (10..40).map(|at| format!("{at} >{at}|a")).chain(["50 >1|new".into()]);
    feed.file("parents/1/CDC000002", &replay.collect::<Vec<_>>());
    let context = Context { budget: 8_000, ..context(&feed.project, None, 1) };
    let (mut source, mut count) = (feed.open(context).await, 0);
    while let Some(slice) = next(&mut *source, 1_000).await.unwrap() {
        let is_settled = slice.settled;
        count += decode(slice.work).batches.iter().map(|batch| batch.changes.len()).sum::<usize>();
        source.feedback(Feedback::Finished(Vec::new())).unwrap();
        assert_eq!([source.at_boundary(), is_settled], [count == 32; 2], "after {count}");
    }
    assert_eq!(count, 32);
}

#[tokio::test]
async fn tables_and_partitions_are_found_by_id_although_they_share_a_version() {
    for (protocol, name) in [(Protocol::CanalJson, "canal-json"), (Protocol::Csv, "csv")] {
        let feed = Feed { project: Project::new(), target: embedded::in_memory(DDL).unwrap() };
        let mut encoding = Encoding { protocol, ..Encoding::default() };
        encoding.csv.output_field_header = true;
        for (id, table, version, ddl) in [
            (70, "parents", 1, Ddl::NONE),
            (80, "kids", 1, Ddl::NONE),
            (90, "parents", 9, Ddl::TRUNCATE),
        ] {
            let query = if ddl == Ddl::NONE { "" } else { "TRUNCATE parents" }.to_owned();
            let file = SchemaFile { table: definition(table), version, query, ddl };
            let name = layout::SchemaName { folder: id.to_string(), ..file.name() };
            feed.project.write(&format!("feed/{}", name.path()), file.render());
        }
        for (folder, table, change) in [
            ("71/1/2023-11-14", "parents", "2 >1|gone"),
            ("91/9", "parents", "10 >2|b"),
            ("80/1/2023", "kids", "11 >2|own"),
            ("72/1", "kids", "12 >2|part"),
        ] {
            let file = format!("CDC000001.{}", protocol.extension());
            let rows = spelt(&encoding, &definition(table), &[change]);
            feed.project.write(&format!("feed/{folder}/{file}"), rows);
            feed.project.write(&format!("feed/{folder}/meta/CDC.index"), file);
        }
        feed.checkpoint(100);
        consume(&feed.project, &format!("protocol = '{name}'\nwait_seconds = 0"), &feed.target)
            .await
            .unwrap();
        assert_eq!(feed.rows("parents").await, ["2|b"]);
        assert_eq!(feed.rows("kids").await, ["2|own", "2|part"]);
    }
}

#[tokio::test]
async fn a_table_whose_only_unique_key_is_virtual_keeps_no_old_rows() {
    let column = |name: &&str| Column::declared(name, Engine::MySql, "int", false);
    let keyless =
        |names: &[&str]| Table::new("shop", "parents", names.iter().map(column).collect());
    let whole = ["3 1>11", "3 2>1", "4 3>", "4 4>"];
    for changes in [&whole[..], &["3 1>", "3 2>", "3 >11", "3 >1", "4 3>", "4 4>"]] {
        let feed = Feed::new();
        feed.define(keyless(&["id", "virtual"]), 2, Ddl::NONE);
        let rows = (1..8).map(|id| format!("2 >{id}"));
        let all: Vec<_> = rows.chain(changes.iter().map(|change| change.to_string())).collect();
        feed.raw("parents/2/CDC000001", &spelt(&Encoding::default(), &keyless(&["id"]), &all));
        feed.run("").await;
        assert_eq!(feed.rows("parents").await, [1, 5, 6, 7, 11].map(|id| format!("{id}|NULL")));
    }
}

#[tokio::test]
async fn a_chain_of_key_changes_leaves_both_rows_however_it_is_written() {
    let split = ["5 2|b>", "5 >3|b", "5 1|a>", "5 >2|a"];
    for changes in [&split[..], &["5 2|b>3|b", "5 1|a>2|a"], &["5 1|a>2|a", "5 2|b>3|b"]] {
        let feed = Feed::new();
        feed.file("parents/1/CDC000001", &["2 >1|a", "2 >2|b"]);
        feed.file("parents/1/CDC000002", changes);
        // A dispatcher that moved between the halves writes them all again.
        feed.file("parents/1/CDC_2_000001", &changes[..1]);
        feed.run("").await;
        assert_eq!(feed.rows("parents").await, ["2|a", "3|b"], "{changes:?}");
    }
}

#[tokio::test]
async fn a_truncate_follows_the_rows_of_its_timestamp_and_outranks_their_replays() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a", "50 >2|tied"]);
    feed.schema("parents", 50, Ddl::TRUNCATE);
    feed.file("parents/50/CDC000001", &["51 >3|after"]);
    feed.schema("parents", 100, Ddl::TRUNCATE);
    assert_eq!(feed.run("").await, [5, 5, 0, 0]);
    assert_eq!(feed.rows("parents").await, ["3|after"]);
    feed.file("parents/1/CDC000002", &["2 >1|a", "49 >9|replayed"]);
    assert_eq!(feed.run("").await, [7, 5, 2, 0]);
    feed.checkpoint(101);
    feed.run("").await;
    assert_eq!(feed.rows("parents").await, [""; 0]);
}

#[tokio::test]
async fn a_table_that_is_renamed_and_back_is_applied_in_commit_order() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a", "2 >2|b"]);
    feed.state(definition("away"), 10, Ddl::RENAME_TABLE, "RENAME TABLE parents TO away");
    feed.file("away/10/CDC000001", &["11 1|a>", "11 2|b>"]);
    feed.state(definition("parents"), 20, Ddl::RENAME_TABLE, "ALTER TABLE away RENAME parents");
    feed.file("parents/20/CDC000001", &["21 >1|again"]);
    feed.run("[mapping.tables.away]\nrename = 'parents'").await;
    assert_eq!(feed.rows("parents").await, ["1|again"]);
}

#[tokio::test]
async fn a_statement_that_removes_unlisted_rows_stops_the_job_until_it_is_dealt_with() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a", "60 >2|b"]);
    feed.schema("parents", 50, Ddl::DROP_PARTITION);
    assert!(
        feed.failure()
            .await
            .starts_with("`statement 20` at version 50 may have changed rows of shop.parents")
    );
    assert_eq!(feed.rows("parents").await, ["1|a"]);
    assert_eq!(feed.run("skip_ddl = [50]").await, [2, 2, 0, 0]);
}

#[tokio::test]
async fn a_file_that_its_index_names_too_early_is_waited_for_and_then_reported() {
    let (feed, whole) = (Feed::new(), lines("parents", &["2 >1|a", "3 >2|b", "4 >3|c"]));
    feed.raw("parents/1/CDC000002", &lines("parents", &["5 >4|d"]));
    assert!(feed.failure().await.contains("CDC000001.json is missing, though its index names it"));
    feed.project.write("feed/shop/parents/1/CDC000001.json", &whole[..whole.len() - 9]);
    assert!(feed.failure().await.contains("CDC000001.json ends in the middle of a record"));

    let mut patient = feed.open(context(&feed.project, None, 1)).await;
    let mut work = Vec::new();
    while patient.progress().warnings.is_empty() {
        work.extend(patient.next(1 << 20).await.unwrap().work);
    }
    feed.project.write("feed/shop/parents/1/CDC000001.json", &whole);
    let batches = decode(work).batches.into_iter().chain(drain(&mut *patient).await.0.batches);
    assert_eq!(
        batches.flat_map(|batch| batch.changes).map(|change| change.record).collect::<Vec<_>>(),
        [1, 2, 3, 1]
    );
    assert_eq!(feed.run("").await, [4, 4, 0, 0]);
}

#[tokio::test]
async fn what_cannot_be_ordered_or_trusted_is_refused_and_a_bad_line_is_a_letter() {
    let feed = Feed::new();
    let good = String::from_utf8(lines("parents", &["2 >1|a"])).unwrap();
    feed.raw("parents/1/CDC000001", good.replace("_tidb", "other").as_bytes());
    assert!(feed.failure().await.ends_with("`enable-tidb-extension=true` in its sink URI"));
    let wrong = consume(&feed.project, "protocol = 'csv'", &feed.target).await.unwrap_err();
    assert_eq!(
        (wrong.class(), wrong.to_string().contains("`source.protocol`")),
        (ErrorClass::Usage, true)
    );
    feed.raw("parents/1/CDC000001", format!("{{\"cut\r\n{good}").as_bytes());
    assert_eq!(feed.run("").await, [2, 1, 0, 1]);

    feed.file("parents/7/CDC000001", &["8 >2|b"]);
    assert!(feed.failure().await.contains("shop/parents/7 has no schema file"));
    let file = SchemaFile {
        table: definition("parents"),
        version: 7,
        query: String::new(),
        ddl: Ddl::NONE,
    };
    feed.project.write("feed/shop/parents/meta/schema_7_0000000001.json", file.render());
    assert!(feed.failure().await.contains("is damaged: its checksum is"));
}

#[tokio::test]
async fn csv_without_commit_timestamps_names_the_option() {
    let feed = Feed::new();
    feed.project.write("feed/shop/parents/1/meta/CDC.index", "CDC000001.csv\n");
    // The second key is one of `AUTO_RANDOM`, and the third row is of `output-old-value`.
    for fields in ["1", "8070450532247928833", "false,1"] {
        let row = format!("\"I\",\"parents\",\"shop\",{fields},\"a\"\r\n");
        feed.project.write("feed/shop/parents/1/CDC000001.csv", row);
        let error =
            consume(&feed.project, "protocol = 'csv'", &feed.target).await.unwrap_err().to_string();
        assert!(error.ends_with("`include-commit-ts = true` under [sink.csv]"), "{error}");
    }
}

#[tokio::test]
async fn a_row_takes_over_a_key_that_an_earlier_part_of_its_transaction_gave_up() {
    let by_name = "CREATE TABLE parents (id INT64, name STRING(9)) PRIMARY KEY (name)";
    let feed = Feed { target: embedded::in_memory(by_name).unwrap(), ..Feed::new() };
    feed.file("parents/1/CDC000001", &["2 >1|a", "2 >2|b", "2 >3|x", "5 2|b>2|c", "5 3|x>3|y"]);
    feed.run("[mapping.tables.parents]\nsource_key = ['name']").await;
    assert_eq!(feed.rows("parents").await, ["1|a", "2|c", "3|y"]);
    feed.file("parents/1/CDC000002", &["5 1|a>1|b", "5 >4|x", "5 2|b>2|c"]);
    feed.run("[mapping.tables.parents]\nsource_key = ['name']").await;
    assert_eq!(feed.rows("parents").await, ["1|b", "2|c", "4|x", "3|y"]);
}

#[tokio::test]
async fn a_huge_transaction_is_cut_but_never_saved_in_its_middle() {
    let feed = Feed::new();
    let changes: Vec<_> =
        (0..100).map(|id| format!("2 >{id}|a")).chain(["3 >100|a".into()]).collect();
    feed.file("parents/1/CDC000001", &changes);
    let context = Context { budget: 80_000, ..context(&feed.project, None, 1) };
    let (mut source, mut count) = (feed.open(context).await, 0);
    while let Some(slice) = next(&mut *source, 5_000).await.unwrap() {
        assert!(slice.weight < 12_000);
        let is_settled = slice.settled;
        count += decode(slice.work).batches.iter().map(|batch| batch.changes.len()).sum::<usize>();
        source.feedback(Feedback::Finished(Vec::new())).unwrap();
        assert_eq!([source.at_boundary(), is_settled], [count >= 100; 2], "after {count}");
    }
    assert_eq!(count, 101);
}

#[tokio::test]
async fn the_golden_position_is_resumed_from_and_a_later_format_is_refused() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a", "3 >2|b", "100 >3|c"]);
    feed.schema("parents", 2, Ddl::TRUNCATE);
    let mut position: Json = serde_json::from_str(include_str!("golden/position-1.json")).unwrap();
    let resumed = context(&feed.project, Some(position.clone()), 1);
    let (decoded, reached) = drain(&mut *feed.open(resumed).await).await;
    assert_eq!(decoded.batches[0].changes[0].record, 2);
    let cursor = &reached["streams"]["shop/parents/1/meta/CDC.index"];
    assert_eq!((&cursor["file"], &cursor["record"]), (&json!(1), &json!(3)));
    assert_eq!(reached["statements"], position["statements"]);

    position["path"] = "another feed".into();
    let (decoded, _) =
        drain(&mut *feed.open(context(&feed.project, Some(position), 1)).await).await;
    assert_eq!(decoded.batches[0].changes[0].record, 1);

    let settings = toml::from_str("path = 'feed'\nprotocol = 'csv'").unwrap();
    let later = ticdc::open(&settings, context(&feed.project, Some(json!({"format": 3})), 1)).await;
    assert!(later.err().unwrap().to_string().contains("a newer Spanferry wrote it"));
}

#[tokio::test]
async fn a_batch_run_fails_on_data_files_without_their_checkpoint() {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a"]);
    std::fs::remove_file(feed.project.path("feed/metadata")).unwrap();
    assert!(feed.failure().await.contains("metadata is missing, though there are data files"));
}
