//! What the service asks of a job and the emulator forgives, on the stand-in.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;
use prost_types::value::Kind;
use spanferry::internal::db::spanner::{self, proto};
use spanferry::internal::db::target::{Target, TargetError};
use tonic::Code;

use super::stand_in::{Behaviour, StandIn, Twist};
use crate::job::rig::{Rig, deliver, letters};
use crate::postgres::Database as Postgres;
use crate::support::{Project, block_on, wait_for};

const DDL: &str = "CREATE TABLE t (id INT64, n INT64) PRIMARY KEY (id)";
const FILES: &str = "kind = 'datastream'\npath = 'input'";

fn project(server: &StandIn, source: &str) -> Project {
    let environment = server.environment().into_iter();
    let project = environment.fold(Project::new(), |it, (name, value)| it.env(name, value));
    let target = server.target_section();
    project.write("pipeline.toml", format!("name = 'shop'\n[source]\n{source}\n{target}"));
    project
}

/// A job that has so many rows of `t` before it.
fn job_of(rows: i64) -> (StandIn, Project) {
    let server = StandIn::start(DDL, Behaviour::default());
    let project = project(&server, FILES);
    deliver(&project, "t(id|n)", (1..=rows).map(|id| (id, format!("{id}|0"))));
    (server, project)
}

fn first_column(write: &proto::mutation::Write) -> Vec<String> {
    let text = |row: &prost_types::ListValue| match &row.values[0].kind {
        Some(Kind::StringValue(text)) => text.clone(),
        other => panic!("{other:?}"),
    };
    write.values.iter().map(text).collect()
}

/// The keys of `t` that a call writes.
fn written(method: &str, request: &[u8]) -> Vec<String> {
    let commit = (method == "Commit").then(|| proto::CommitRequest::decode(request).unwrap());
    let keys = |mutation: proto::Mutation| match mutation.operation {
        Some(proto::mutation::Operation::InsertOrUpdate(it)) if it.table == "t" => {
            first_column(&it)
        }
        _ => Vec::new(),
    };
    commit.into_iter().flat_map(|it| it.mutations).flat_map(keys).collect()
}

fn target_of(server: &StandIn) -> Arc<dyn Target> {
    block_on(spanner::open(&server.settings(), "shop")).unwrap()
}

#[test]
fn a_run_that_cannot_reach_its_target_at_the_start_says_so() {
    let (server, project) = job_of(1);
    server.refuse(|_, _| Some(Code::Unavailable));
    let running = project.start(&["run", "pipeline.toml"]);
    let status = || project.run(&["status", "pipeline.toml", "--json"]).json();
    wait_for("the status to say why", || {
        status()["waiting"].to_string().contains("cannot start yet")
    });
    assert_eq!(status()["activity"], "waiting");
    server.refuse(|_, _| None);
    assert!(running.wait().success(), "{}", running.output());
    assert_eq!(status()["activity"], "stopped");
}

#[test]
fn a_following_job_whose_commit_gets_no_answer_says_so() {
    let (server, project) = job_of(3);
    let _running = project.start(&["run", "pipeline.toml", "--follow"]);
    wait_for("the first rows", || server.counts().rows == 3);
    server.twist("Commit", Twist::Delay(Duration::from_secs(25)));
    deliver(&project, "t(id|n)", [(4, "4|0".to_owned())]);
    let status = || project.run(&["status", "pipeline.toml", "--json"]).json();
    wait_for("the wait", || status()["waiting"].to_string().contains("a reply from its target"));
    assert_eq!(status()["activity"], "waiting");
    wait_for("its end", || server.counts().rows == 4 && status()["activity"] != "waiting");
}

#[test]
fn while_the_database_refuses_everything_the_job_waits_and_says_why() {
    for refuses_reads in [false, true] {
        let (server, project) = job_of(40);
        let refusals = AtomicUsize::new(0);
        // It begins with the first commit of rows.
        server.refuse(move |method, request| {
            let has_begun =
                refusals.load(Ordering::Relaxed) > 0 || !written(method, request).is_empty();
            let is_refused = has_begun && (refuses_reads || method == "Commit");
            refusals.fetch_add(is_refused.into(), Ordering::Relaxed);
            is_refused.then_some(Code::FailedPrecondition)
        });
        let running = project.start(&["run", "pipeline.toml"]);
        wait_for("the status to say why", || {
            project.run(&["status", "pipeline.toml"]).stdout.contains("the job waits, as")
        });
        wait_for("the log to say why", || running.output().contains(StandIn::REFUSAL));
        assert_eq!(running.exited(), None);
        server.refuse(|_, _| None);
        assert!(running.wait().success(), "{}", running.output());
        assert_eq!(server.counts().rows, 40);
    }
}

#[test]
fn an_outage_that_ends_just_after_a_rows_refusal_makes_no_letter() {
    for length in 1..=4 {
        let (server, project) = job_of(1);
        let refusals = AtomicUsize::new(0);
        server.refuse(move |method, request| {
            let so_far = refusals.load(Ordering::Relaxed);
            let has_begun = so_far > 0 || !written(method, request).is_empty();
            let is_refused = method == "Commit" && has_begun && so_far < length;
            refusals.fetch_add(is_refused.into(), Ordering::Relaxed);
            is_refused.then_some(Code::FailedPrecondition)
        });
        assert_eq!(project.run(&["run", "pipeline.toml", "--json"]).expect(0).json()["applied"], 1);
    }
}

#[test]
fn a_row_that_alone_is_refused_or_breaks_its_commits_becomes_a_letter() {
    for code in [Code::FailedPrecondition, Code::Internal] {
        let (server, project) = job_of(40);
        server.refuse(move |method, request| {
            written(method, request).contains(&"1".into()).then_some(code)
        });
        let ledger = project.run(&["run", "pipeline.toml", "--json"]).expect(3).json();
        assert_eq!((&ledger["applied"], &ledger["severe"]), (&39.into(), &1.into()), "{code:?}");
    }
}

#[test]
fn a_commit_that_keeps_timing_out_is_made_smaller_and_so_are_the_next() {
    let (server, project) = job_of(6_000);
    let timeouts = Arc::new(AtomicUsize::new(0));
    let counted = timeouts.clone();
    server.refuse(move |method, request| {
        let is_large = written(method, request).len() > 400;
        counted.fetch_add(is_large.into(), Ordering::Relaxed);
        is_large.then_some(Code::DeadlineExceeded)
    });
    let run = project.run(&["run", "pipeline.toml", "--workers", "1"]).expect(0);
    assert!(run.stderr.contains("keeps failing, so it is halved"), "{}", run.stderr);
    assert_eq!(server.counts().rows, 6_000);
    // Halving each part by itself would take 36.
    assert!(timeouts.load(Ordering::Relaxed) <= 24, "{timeouts:?}");
}

#[test]
fn check_proves_that_the_account_may_write_and_run_ddl() {
    let (server, project) = job_of(1);
    project.run(&["check", "pipeline.toml"]).expect(0);
    for (denied, words) in [("Commit", "takes no write"), ("UpdateDdl", "takes no DDL")] {
        server.refuse(move |method, _| (method == denied).then_some(Code::PermissionDenied));
        let checked = project.run(&["check", "pipeline.toml"]);
        let said = checked.stdout + &checked.stderr;
        assert!(
            checked.code != 0 && said.contains(words) && said.contains("databaseUser"),
            "{said}"
        );
    }
    assert_eq!(server.counts().rows, 0);
}

#[test]
fn ddl_whose_answer_is_lost_runs_once() {
    let server = StandIn::start(DDL, Behaviour::default());
    server.twist("UpdateDdl", Twist::LoseAnswer);
    block_on(target_of(&server).alter(&["CREATE INDEX by_n ON t (n)".into()])).unwrap();
    assert_eq!(server.counts().ddl_batches, 1);
}

#[test]
fn ddl_that_an_interrupted_command_left_running_is_awaited() {
    let behaviour = Behaviour { ddl_time: Duration::from_millis(500), ..Behaviour::default() };
    let server = StandIn::start(DDL, behaviour);
    let target = target_of(&server);
    let indexes = || block_on(target.schema()).unwrap().table("t").unwrap().indexes.len();
    let interrupt = |batch: &[String]| {
        let before = server.counts().ddl_batches;
        block_on(async {
            let is_sent = async {
                while server.counts().ddl_batches == before {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::select! { _ = target.alter(batch) => {}, () = is_sent => {} }
        });
    };
    let [first, second] = ["a", "b"].map(|name| [format!("CREATE INDEX {name} ON t (n)")]);
    interrupt(&first);
    block_on(target.await_ddl()).unwrap();
    assert_eq!(indexes(), 1);
    interrupt(&second);
    assert!(matches!(block_on(target.alter(&second)), Err(TargetError::Aborted { .. })));
    assert_eq!(indexes(), 2);
    let both = ["CREATE INDEX c ON t (n)".to_owned(), second[0].clone()];
    let refused = block_on(target.alter(&both));
    assert!(matches!(refused, Err(TargetError::Invalidated { sql, .. }) if sql == second[0]));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_schema_goes_in_legal_batches_and_no_index_of_a_new_table_is_backfilled() {
    let table = |n: usize| {
        format!(
            "CREATE TABLE s.t{n} (id serial PRIMARY KEY, up int REFERENCES s.t{}, a int CHECK (a > 0), b text);
             CREATE INDEX ON s.t{n} (a); CREATE UNIQUE INDEX ON s.t{n} (lower(b));",
            n.saturating_sub(1)
        )
    };
    let tables = String::from_iter((0..14).map(table));
    let source = Postgres::create(&format!(
        "CREATE SCHEMA s; CREATE TABLE o (id int PRIMARY KEY); {tables}"
    ));
    let server = StandIn::start("", Behaviour::default());
    let project =
        project(&server, &format!("kind = 'postgres'\nurl = '{}'", source.url("postgres")));
    let applied = project.run(&["schema", "pipeline.toml", "--apply"]).expect(0).stdout;
    assert_eq!(applied.matches(" INDEX ").count(), 28, "{applied}");
    assert_eq!((server.counts().ddl_batches, server.counts().slow_statements), (2, 14));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn check_knows_the_limits_of_a_table() {
    let columns = |count: usize| Vec::from_iter((0..count).map(|n| format!("c{n}")));
    let source = Postgres::create(&format!(
        "CREATE TABLE wide ({} int, PRIMARY KEY (c0)); CREATE TABLE keyed ({} int, PRIMARY KEY ({}))",
        columns(1_025).join(" int, "),
        columns(17).join(" int, "),
        columns(17).join(", ")
    ));
    let server = StandIn::start("", Behaviour::default());
    let project =
        project(&server, &format!("kind = 'postgres'\nurl = '{}'", source.url("postgres")));
    let checked = project.run(&["check", "pipeline.toml"]);
    for words in ["1025 columns, and Spanner allows 1024", "17 columns in its key"] {
        assert!(checked.stdout.contains(words), "{checked:#?}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_large_table_is_copied_in_stripes_and_each_commit_holds_one_range() {
    const ROWS: usize = 200_000;
    for (key, kind, index) in
        [("n", "INT64", ""), ("to_char(n, 'FM000000')", "STRING(6)", "; CREATE INDEX i ON t (n)")]
    {
        let source = Postgres::create(&format!(
            "CREATE TABLE t AS SELECT {key} id, n FROM generate_series(0, {ROWS} - 1) n;
             ALTER TABLE t ADD PRIMARY KEY (id); ANALYZE"
        ));
        let commits = Arc::new(Mutex::new(Vec::<Vec<usize>>::new()));
        let seen = commits.clone();
        let observer = move |write: &proto::mutation::Write| {
            let keys = || first_column(write).iter().map(|key| key.parse().unwrap()).collect();
            seen.lock().unwrap().extend((write.table == "t").then(keys));
        };
        let behaviour =
            Behaviour { observer: Some(Box::new(observer)), records: true, ..Default::default() };
        let server = StandIn::start(
            &format!("CREATE TABLE t (id {kind}, n INT64) PRIMARY KEY (id){index}"),
            behaviour,
        );
        let project =
            project(&server, &format!("kind = 'postgres'\nurl = '{}'", source.url("postgres")));
        project.run(&["run", "pipeline.toml"]).expect(0);
        project.run(&["cleanup", "pipeline.toml", "--yes"]);

        let commits = commits.lock().unwrap();
        let most = if index.is_empty() { 6_667 } else { 500 };
        assert!(
            commits.iter().all(|it| it.len() <= most && it.windows(2).all(|it| it[0] + 1 == it[1]))
        );
        let mut keys = commits.concat();
        let tenths = std::collections::BTreeSet::from_iter(
            keys[..ROWS * 3 / 5].iter().map(|key| key * 10 / ROWS),
        );
        assert!(tenths.len() >= 9, "{tenths:?}");
        keys.sort_unstable();
        assert!(keys.into_iter().eq(0..ROWS));

        let reads =
            server.take_requests().into_iter().filter(|(method, _)| method == "StreamingRead");
        let reads = reads.map(|(_, request)| proto::ReadRequest::decode(request).unwrap());
        let by_key: usize = reads
            .filter(|it| it.table == "shadow_t")
            .map(|it| it.key_set.unwrap().keys.len())
            .sum();
        assert!(by_key < 100, "{by_key} shadow rows were read by key");
    }
}

#[test]
fn what_a_cascade_removes_counts_toward_a_commits_limit() {
    let indexes = String::from_iter((0..79).map(|n| format!("CREATE INDEX i{n} ON c (n);")));
    let ddl = format!(
        "CREATE TABLE p (id INT64 NOT NULL) PRIMARY KEY (id);
         CREATE TABLE c (id INT64 NOT NULL, slot INT64 NOT NULL, n INT64) PRIMARY KEY (id, slot),
           INTERLEAVE IN PARENT p ON DELETE CASCADE; {indexes}"
    );
    block_on(async {
        let rig = Rig::new(&ddl, "").await;
        deliver(&rig.project, "p(id)", [(1, "1"), (1, "2")]);
        deliver(
            &rig.project,
            "c(id,slot|n)",
            (0..1_200).map(|n| (2, format!("{}|{n}|0", 1 + n % 2))),
        );
        let commits = rig.run().await.commits;
        deliver(&rig.project, "p(id)", [(-3, "1"), (-3, "2")]);
        let ledger = rig.run().await;
        assert_eq!((letters(&ledger), rig.scan("c").await), (vec![], vec![]));
        assert_eq!(ledger.commits - commits, 2, "each delete removes 47,400 index entries");
    });
}
