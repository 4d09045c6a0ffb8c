//! `run --hosts`, with real processes and the Spanner emulator.

use std::net::TcpStream;

use serde_json::json;
use spanferry::internal::format::ticdc::{Ddl, Edit, Encoding, SchemaFile, layout};

use super::{event, hosts};
use crate::support::{Process, Project, Spanner, wait_for};
use crate::ticdc::{cells, table};

const TABLE: &str = "CREATE TABLE items (id INT64 NOT NULL, round INT64) PRIMARY KEY (id)";
const ROWS: u64 = 200;
/// Keys that are nearer than this may share a worker.
const KEY_STEP: u64 = 256;
#[cfg(any(feature = "mysql", feature = "postgres"))]
const NEXT_ROUND: &str = "UPDATE items SET round = round + 1";

struct Cluster {
    project: Project,
    database: Spanner,
    hosts: Vec<String>,
    rounds: u64,
}

impl Cluster {
    fn new(processes: usize) -> Self {
        Self::reading("kind = 'datastream'\npath = 'input'", processes)
    }

    fn reading(source: &str, processes: usize) -> Self {
        let database = Spanner::create(TABLE);
        let project = Project::new()
            .with_spanner(&database)
            .env("SPANFERRY_CLUSTER_TOKEN", "a-token-for-these-tests");
        let target = format!("kind = 'spanner'\ndatabase = '{}'", database.path);
        project.write(
            "pipeline.toml",
            format!("name = 'items'\n[source]\n{source}\n[target]\n{target}"),
        );
        std::fs::create_dir(project.path("input")).unwrap();
        Self { project, database, hosts: hosts(processes), rounds: 0 }
    }

    fn command(&self, process: usize, more: &[&str]) -> std::process::Command {
        let (hosts, process) = (self.hosts.join(","), process.to_string());
        let arguments =
            ["run", "pipeline.toml", "--workers", "1", "--hosts", &hosts, "--process", &process];
        let mut command = self.project.command(&[&arguments, more].concat());
        command.env("SPANFERRY_PEER_TIMEOUT", "3");
        command
    }

    fn follow(&self, process: usize) -> Process {
        Process::start(&self.command(process, &["--follow"]))
    }

    /// Writes every row anew, in several files.
    fn deliver(&mut self) {
        self.rounds += 1;
        for file in 0..4 {
            let ids = (file..ROWS).step_by(4).map(|row| row * KEY_STEP);
            let events =
                ids.map(|id| event("items", self.rounds, json!({"id": id, "round": self.rounds})));
            self.project
                .write(&format!("input/{}-{file}.jsonl", self.rounds), events.collect::<String>());
        }
    }

    /// The same as a changefeed does, with a transaction for each row.
    fn deliver_from_ticdc(&mut self) {
        self.rounds += 1;
        let (table, mut rows) = (table("items", &["id bigint", "round bigint"]), Vec::new());
        for id in 0..ROWS {
            let edit = Edit {
                after: Some(cells(&format!("{}|{}", id * KEY_STEP, self.rounds))),
                ..Edit::default()
            };
            Encoding::default().write(&table, &edit, self.rounds * ROWS + id, &mut rows);
            // A batch holds rows of one file, so several files give each process some.
            if id % 50 == 49 {
                let name = format!("CDC{:06}.json", (self.rounds - 1) * 4 + id / 50 + 1);
                self.project
                    .write(&format!("input/shop/items/1/{name}"), std::mem::take(&mut rows));
                self.project.write("input/shop/items/1/meta/CDC.index", name);
            }
        }
        let schema = SchemaFile { table, version: 1, query: String::new(), ddl: Ddl::NONE };
        self.project.write(&format!("input/{}", schema.name().path()), schema.render());
        self.project.write("input/metadata", layout::metadata((self.rounds + 1) * ROWS));
    }

    /// Follows the first round, and one more across the death of each process.
    fn follow_across_kills(&mut self, change: impl Fn(&mut Self), arrive: impl Fn(&Self)) {
        let (mut running, mut read) = ([0, 1].map(|process| self.follow(process)), ROWS);
        self.count(read);
        arrive(self);
        self.assert_each_did_its_part();
        for victim in [1, 0] {
            change(self);
            running[victim].signal_group("KILL");
            running[victim] = self.follow(victim);
            read += ROWS;
            self.count(read);
            arrive(self);
        }
    }

    /// Empty until there is a checkpoint.
    fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.project.run(&["status", "pipeline.toml", "--json"]).stdout)
            .unwrap_or_default()
    }

    fn converge(&self) {
        self.count(self.rounds * ROWS);
        self.assert_rows();
    }

    fn count(&self, read: u64) {
        wait_for("every event to be counted", || self.status()["read"].as_u64() >= Some(read));
        let status = self.status();
        let count = |outcome: &str| status[outcome].as_u64().unwrap();
        assert_eq!((count("read"), count("applied") + count("superseded")), (read, read));
    }

    fn expected_rows(&self) -> Vec<String> {
        (0..ROWS).map(|row| format!("{}|{}", row * KEY_STEP, self.rounds)).collect()
    }

    fn rows(&self) -> Vec<String> {
        self.database.rows("SELECT id, round FROM items ORDER BY id")
    }

    fn assert_rows(&self) {
        assert_eq!(self.rows(), self.expected_rows());
    }

    fn assert_each_did_its_part(&self) {
        let status = self.status();
        let shares =
            status["processes"].as_array().unwrap_or_else(|| panic!("no shares in {status}"));
        assert_eq!(shares.len(), self.hosts.len());
        assert!(
            shares.iter().all(
                |share| share["read"].as_u64() > Some(0) && share["written"].as_u64() > Some(0)
            ),
            "{shares:?}"
        );
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_batch_is_shared_and_resumes_with_any_number_of_processes() {
    let mut cluster = Cluster::new(0);
    for processes in [2, 3, 1] {
        cluster.hosts = hosts(processes);
        cluster.deliver();
        let running = Vec::from_iter(
            (0..processes).map(|process| Process::start(&cluster.command(process, &[]))),
        );
        for process in running {
            assert_eq!(process.wait().code(), Some(0), "{}", process.output());
        }
        cluster.converge();
        cluster.assert_each_did_its_part();
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn tied_tables_share_a_holder_of_waiting_changes_even_if_tied_later() {
    let cluster = Cluster::new(2);
    let create =
        |name| format!("CREATE TABLE {name} (id INT64 NOT NULL, other INT64) PRIMARY KEY (id)");
    let tie = |one, other| {
        let add = |child, parent| {
            format!("ALTER TABLE {child} ADD FOREIGN KEY (other) REFERENCES {parent} (id)")
        };
        cluster.database.alter(&format!("{}; {}", add(one, other), add(other, one)));
    };
    // Process 1 gets `staff` with `stores`, and `hens`. Process 0 gets `eggs` and `items`.
    cluster.database.alter(&["staff", "stores", "eggs", "hens"].map(create).join("; "));
    cluster.database.alter("CREATE UNIQUE INDEX by_round ON items (round)");
    tie("staff", "stores");
    let mut read = 0;
    let mut deliver = |rows: &[(&str, u64, u64)]| {
        let events = rows.iter().map(|&(table, id, value)| {
            read += 1;
            let column = if table == "items" { "round" } else { "other" };
            event(table, read, json!({"id": id, column: value}))
        });
        let events: String = events.collect();
        cluster.project.write(&format!("input/{read}.jsonl"), events);
    };
    let expect = |read: u64, retry: u64| {
        wait_for(&format!("{retry} of {read} changes to wait"), || {
            let status = cluster.status();
            status["read"] == read && status["retry"] == retry
        });
    };
    let rows = |table| cluster.database.rows(&format!("SELECT * FROM {table} ORDER BY id"));

    deliver(&[("items", 0, 1), ("items", KEY_STEP, 2)]);
    let running = [0, 1].map(|process| cluster.follow(process));
    expect(2, 0);
    deliver(&[("items", 0, 2), ("stores", 1, 1), ("stores", 2, 2)]);
    expect(5, 3);
    for (process, table) in running.iter().zip(["items", "stores"]) {
        let holds = format!("holds waiting changes, first of `{table}`");
        wait_for(&holds, || process.output().contains(&holds));
    }
    deliver(&[("items", KEY_STEP, 1), ("staff", 1, 1)]);
    expect(7, 1);
    assert_eq!(rows("items"), ["0|2", "256|1"]);
    assert_eq!([rows("stores"), rows("staff")], [["1|1"], ["1|1"]]);

    assert!(!running[0].output().contains("waiting changes are moved"));
    tie("eggs", "hens");
    deliver(&[("eggs", 1, 1)]);
    expect(8, 2);
    deliver(&[("hens", 1, 1), ("hens", 2, 2)]);
    expect(10, 2);
    assert!(running[0].output().contains("waiting changes are moved"));
    assert_eq!([rows("eggs"), rows("hens")], [["1|1"], ["1|1"]]);

    // Each process holds one change now, and a request reaches both.
    cluster.project.run(&["dlq", "discard", "pipeline.toml", "--tag", "retry"]).expect(0);
    expect(10, 0);
    deliver(&[("stores", 3, 3), ("hens", 3, 3)]);
    expect(12, 2);
    running[0].signal("TERM");
    running.iter().for_each(|process| _ = process.wait());

    // A batch run ends only once both have committed their cycles.
    deliver(&[("staff", 3, 3), ("eggs", 3, 3)]);
    for process in [0, 1].map(|process| Process::start(&cluster.command(process, &[]))) {
        assert_eq!(process.wait().code(), Some(0), "{}", process.output());
    }
    let status = cluster.status();
    assert_eq!(["read", "applied", "skipped"].map(|it| status[it].clone()), [14, 12, 2]);
    assert_eq!(["stores", "staff", "eggs", "hens"].map(rows), [["1|1", "3|3"]; 4]);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn the_others_wait_for_a_killed_peer_and_resume() {
    let mut cluster = Cluster::new(3);
    let mut running = [0, 1, 2].map(|process| cluster.follow(process));
    for victim in [1, 0] {
        cluster.deliver();
        cluster.converge();
        cluster.deliver();
        // Only the supervisor is killed, and its child must free the port.
        running[victim].signal("KILL");
        wait_for("the child to die", || TcpStream::connect(&cluster.hosts[victim]).is_err());
        let waiting = format!("waiting for process {victim}");
        wait_for("the others to wait", || {
            running[2].output().rsplit("joined").next().unwrap().contains(&waiting)
        });
        running[victim] = cluster.follow(victim);
    }
    cluster.converge();

    // Stopping process 0 stops the job.
    running[0].signal("TERM");
    for process in running {
        assert_eq!(process.wait().code(), Some(0), "{}", process.output());
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_frozen_peer_is_noticed_and_rejoins_when_it_thaws() {
    let mut cluster = Cluster::new(2);
    let running = [0, 1].map(|process| cluster.follow(process));
    for victim in [1, 0] {
        cluster.deliver();
        cluster.converge();
        running[victim].signal_group("STOP");
        cluster.deliver();
        let lost =
            format!("lost process {victim} at {}: it was silent for 3 s", cluster.hosts[victim]);
        wait_for("the loss to be noticed", || running[1 - victim].output().contains(&lost));
        running[victim].signal_group("CONT");
    }
    cluster.converge();

    // Another process leaves alone, and process 0 can be stopped while it waits.
    for process in running.iter().rev() {
        assert_eq!(process.exited(), None, "{}", process.output());
        process.signal("TERM");
        assert_eq!(process.wait().code(), Some(0), "{}", process.output());
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_wrong_token_is_refused_and_disturbs_nothing() {
    let mut cluster = Cluster::new(2);
    cluster.deliver();
    let start_wrong = |process| {
        Process::start(
            cluster.command(process, &["--follow"]).env("SPANFERRY_CLUSTER_TOKEN", "another"),
        )
    };
    let (first, wrong) = (cluster.follow(0), start_wrong(1));
    assert_eq!(wrong.wait().code(), Some(2));
    assert!(wrong.output().contains("the cluster tokens differ"), "{}", wrong.output());
    assert!(!cluster.project.path("items-state").exists());

    // One that has been a member outlasts a wrong process 0.
    let second = cluster.follow(1);
    cluster.converge();
    drop(first);
    let wrong = start_wrong(0);
    wait_for("both to tell of the refusal", || {
        [&wrong, &second].iter().all(|process| process.output().contains("tokens differ"))
    });
    drop(wrong);
    let first = cluster.follow(0);
    cluster.deliver();
    cluster.converge();
    assert!(!(first.output() + &second.output()).contains("a-token-for"));
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs MySQL and the Spanner emulator"]
fn two_processes_copy_and_follow_mysql_across_a_kill() {
    let rows = Vec::from_iter((0..ROWS).map(|row| format!("({}, 0)", row * KEY_STEP))).join(", ");
    let source = crate::mysql::server::MYSQL.database(&format!(
        "CREATE TABLE items (id BIGINT PRIMARY KEY, round BIGINT); INSERT INTO items VALUES {rows}"
    ));
    let mut cluster =
        Cluster::reading(&format!("kind = 'mysql'\nurl = '{}'\npage_rows = 20", source.url()), 2);
    let change = |cluster: &mut Cluster| {
        source.sql(NEXT_ROUND);
        cluster.rounds += 1;
    };
    cluster.follow_across_kills(change, Cluster::assert_rows);
}

/// A cluster that reads PostgreSQL, and what gives every row a new value there.
#[cfg(feature = "postgres")]
fn from_postgres() -> (Cluster, impl Fn(&mut Cluster)) {
    let source = crate::postgres::Database::create(&format!(
        "CREATE TABLE items (id bigint PRIMARY KEY, round bigint);
         INSERT INTO items SELECT (n - 1) * {KEY_STEP}, 0 FROM generate_series(1, {ROWS}) n"
    ));
    let section = format!("kind = 'postgres'\nurl = '{}'\npage_rows = 5", source.url("postgres"));
    (Cluster::reading(&section, 2), move |cluster: &mut Cluster| {
        source.execute(NEXT_ROUND);
        cluster.rounds += 1;
    })
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn two_processes_copy_and_follow_postgres_across_a_kill() {
    let (mut cluster, change) = from_postgres();
    cluster.follow_across_kills(change, Cluster::assert_rows);
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn two_processes_commit_whole_transactions_across_a_kill() {
    let (mut cluster, change) = from_postgres();
    let file = std::fs::read_to_string(cluster.project.path("pipeline.toml")).unwrap();
    cluster.project.write("pipeline.toml", file + "\nconsistency = 'transaction'");
    cluster.follow_across_kills(change, |cluster| {
        cluster.assert_rows();
        wait_for("the mode", || cluster.status()["consistent"] == true);
    });
    assert_eq!(cluster.status()["consistency"][""]["lapses"], json!({"start": 1}));
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn two_processes_write_to_storage_across_a_kill() {
    let (mut cluster, change) = from_postgres();
    let direct = std::fs::read_to_string(cluster.project.path("pipeline.toml")).unwrap();
    let (source, target) = direct.split_once("[target]").unwrap();
    let feed = "path = 'input'\nprotocol = 'csv'";
    cluster.project.write("pipeline.toml", format!("{source}[target]\nkind = 'storage'\n{feed}"));
    let consumer = format!("name = 'consumer'\n[source]\nkind = 'ticdc'\n{feed}\n[target]{target}");
    cluster.project.write("consumer.toml", consumer);
    cluster.follow_across_kills(change, |cluster| {
        wait_for("`metadata` to cover the rows", || {
            cluster.project.run(&["run", "consumer.toml"]).expect(0);
            cluster.rows() == cluster.expected_rows()
        });
    });
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_process_with_a_folder_of_its_own_writes_no_row_to_storage() {
    let (cluster, _) = from_postgres();
    let direct = std::fs::read_to_string(cluster.project.path("pipeline.toml")).unwrap();
    let (source, _) = direct.split_once("[target]").unwrap();
    let file = format!("{source}[target]\nkind = 'storage'\npath = 'feed'\nprotocol = 'csv'");
    cluster.project.write("pipeline.toml", &file);
    cluster.project.write("elsewhere/pipeline.toml", &file);
    let elsewhere = cluster.project.path("elsewhere");
    let second = Process::start(cluster.command(1, &["--follow"]).current_dir(&elsewhere));
    let first = cluster.follow(0);
    assert_eq!([first.wait().code(), second.wait().code()], [Some(1), Some(2)]);
    assert!(first.output().contains("on a disk that all processes share"), "{}", first.output());
    assert!(!elsewhere.join("feed").exists());
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn letters_on_a_disk_that_is_not_shared_are_never_counted() {
    let (cluster, apart) = (Cluster::new(2), Project::new());
    apart.write("pipeline.toml", std::fs::read(cluster.project.path("pipeline.toml")).unwrap());
    (0..4).for_each(|file| _ = cluster.project.write(&format!("input/{file}.jsonl"), "{}\n"));
    let _second = Process::start(cluster.command(1, &[]).current_dir(apart.folder()));
    let first = Process::start(&cluster.command(0, &[]));
    assert_eq!(first.wait().code(), Some(2), "{}", first.output());
    assert!(first.output().contains("put `dead_letters.path` in GCS"), "{}", first.output());
    assert_eq!(cluster.status()["read"], 0);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_peer_whose_variables_name_another_place_is_refused() {
    let cluster = Cluster::reading("kind = 'datastream'\npath = '${INPUT}'", 2);
    let start = |process, input| Process::start(cluster.command(process, &[]).env("INPUT", input));
    let (_first, second) = (start(0, "input"), start(1, "other"));
    assert_eq!(second.wait().code(), Some(2));
    assert!(second.output().contains("run different pipelines"), "{}", second.output());
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn two_processes_follow_ticdc_across_a_kill() {
    let mut cluster =
        Cluster::reading("kind = 'ticdc'\npath = 'input'\nprotocol = 'canal-json'", 2);
    cluster.deliver_from_ticdc();
    cluster.follow_across_kills(Cluster::deliver_from_ticdc, Cluster::assert_rows);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_fenced_cluster_saves_no_checkpoint_even_after_it_loses_a_peer() {
    let mut cluster = Cluster::new(2);
    for loses_peer in [false, true] {
        cluster.deliver();
        let [first, mut second] = [0, 1].map(|process| cluster.follow(process));
        cluster.converge();
        // Frozen with this lock, it would hold up every other writer of the folder.
        let state = std::fs::File::open(cluster.project.path("items-state")).unwrap();
        state.lock().unwrap();
        first.signal_group("STOP");
        drop(state);
        if loses_peer {
            drop(second);
            second = cluster.follow(1);
        }
        cluster.deliver();
        cluster.project.run(&["run", "pipeline.toml"]).expect(0);
        let checkpoint = cluster.project.path("items-state/checkpoint.json");
        let saved = std::fs::read(&checkpoint).unwrap();

        cluster.deliver();
        first.signal_group("CONT");
        assert_eq!(first.wait().code(), Some(1), "{}", first.output());
        assert!(first.output().contains("a later run of this job has taken over"));
        assert!(std::fs::read(&checkpoint).unwrap() == saved, "the fenced run saved a checkpoint");
        drop(second);
    }
    cluster.project.run(&["run", "pipeline.toml"]).expect(0);
    cluster.converge();
}

#[test]
#[cfg(feature = "server")]
#[ignore = "needs the Spanner emulator"]
fn every_process_can_listen_and_goes_on_answering_while_a_peer_is_lost() {
    let mut cluster = Cluster::new(2);
    cluster.deliver();
    let servers = [0, 1]
        .map(|process| crate::control::Server::listening(cluster.command(process, &["--follow"])));
    for server in &servers {
        server.wait_until("items", "/ledger/read", ROWS);
    }
    let [first, second] = servers;
    drop(second);
    wait_for("the loss to be noticed", || first.process.output().contains("starting again"));
    let (status, metrics) = first.send("GET", "/metrics", &[], String::new());
    let read = format!(r#"spanferry_read_total{{pipeline="items",table="items"}} {ROWS}"#);
    assert!(status == 200 && metrics.contains(&read), "{metrics}");
    let _second = cluster.follow(1);
    cluster.deliver();
    first.wait_until("items", "/ledger/read", 2 * ROWS);
}

#[test]
fn what_no_cluster_can_run_is_refused_at_once() {
    let project = Project::new()
        .env("BUCKET", "bucket")
        .env("DATABASE", "projects/p/instances/i/databases/d");
    project.write("example.toml", include_str!("../../pipelines/cluster/pipeline.toml"));
    project.write("embedded.toml", include_str!("../../pipelines/order_totals/pipeline.toml"));
    let project = project.env("SPANFERRY_CLUSTER_TOKEN", "");
    let refusal = |file| {
        project
            .run(&["run", file, "--hosts", &hosts(2).join(","), "--process", "0"])
            .expect(2)
            .stderr
    };
    assert!(refusal("example.toml").contains("set SPANFERRY_CLUSTER_TOKEN"));
    assert!(refusal("embedded.toml").contains("the embedded target is a file on one machine"));
}
