//! A cluster whose processes share the shards of a live source.

use super::hosts;
use crate::support::{Process, Project, Spanner, wait_for};

const NAMES: [&str; 3] = ["east", "north", "west"];

struct Job {
    project: Project,
    target: Spanner,
}

impl Job {
    /// The target has no tables yet.
    fn new(kind: &str, urls: &[String], source: &str, target: &str) -> Self {
        let database = Spanner::create("CREATE TABLE other (id INT64) PRIMARY KEY (id)");
        let project = Project::new()
            .with_spanner(&database)
            .env("SPANFERRY_CLUSTER_TOKEN", "a-token-for-these-tests");
        let shards = NAMES
            .iter()
            .zip(urls)
            .map(|(name, url)| format!("{{ name = '{name}', url = '{url}' }}"));
        let file = format!(
            "name = '{}'\n[source]\nkind = '{kind}'\nshards = [{}]\n{source}\n\
             [target]\nkind = 'spanner'\ndatabase = '{}'\n{target}\n\
             [mapping]\nshard_column = 'shard'\ndrop_tables = ['wide']\n[state]\npath = 'state'",
            database.name(),
            Vec::from_iter(shards).join(", "),
            database.path,
        );
        project.write("pipeline.toml", file);
        Self { project, target: database }
    }

    fn command(&self, hosts: &[String], process: usize) -> std::process::Command {
        let (hosts, process) = (hosts.join(","), process.to_string());
        let place = ["--hosts", &hosts, "--process", &process];
        self.project.command(&[&["run", "pipeline.toml", "--workers", "2"], &place[..]].concat())
    }

    fn follow(&self, hosts: &[String], process: usize) -> Process {
        Process::start(self.command(hosts, process).arg("--follow"))
    }

    /// Runs a batch, and gives each process's log.
    fn run(&self, processes: usize, code: i32) -> Vec<String> {
        let hosts = hosts(processes);
        let running =
            Vec::from_iter((0..processes).map(|it| Process::start(&self.command(&hosts, it))));
        let end = |process: &Process| {
            assert_eq!(process.wait().code(), Some(code), "{}", process.output());
            process.output()
        };
        running.iter().map(end).collect()
    }

    fn status(&self) -> serde_json::Value {
        let status = self.project.run(&["status", "pipeline.toml", "--json"]);
        serde_json::from_str(&status.stdout).unwrap_or_default()
    }

    /// The records that each process has read in the last run.
    #[cfg(feature = "postgres")]
    fn shares(&self) -> Vec<u64> {
        let status = self.status();
        let shares = status["processes"].as_array().unwrap();
        shares.iter().map(|share| share["read"].as_u64().unwrap()).collect()
    }

    /// Whether the target has just the rows that `ask` gets from each shard, by its number.
    fn has(&self, shards: usize, query: &str, ask: impl Fn(usize) -> Vec<String>) -> bool {
        let named = |at: usize| ask(at).into_iter().map(move |row| format!("{}|{row}", NAMES[at]));
        let mut wanted = Vec::from_iter((0..shards).flat_map(named));
        let mut held = self.target.try_rows(&format!("SELECT shard, {query}")).unwrap_or_default();
        wanted.sort();
        held.sort();
        wanted == held
    }
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs MySQL and the Spanner emulator"]
fn mysql_shards_follow_cascades_and_schema_changes_across_kills() {
    let shards = NAMES.map(|_| {
        crate::mysql::server::MYSQL.database(
            "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2), (3), (4);
             CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
             INSERT INTO c SELECT 10 * id, id FROM p;
             CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (5);
             CREATE TABLE k (n INT); INSERT INTO k VALUES (1), (1), (2)",
        )
    });
    let job =
        Job::new("mysql", &shards.each_ref().map(|it| it.url()), "schema_changes = 'add'", "");
    job.project.run(&["schema", "pipeline.toml", "--apply"]).expect(0);
    let has = |query: &str| job.has(3, query, |at| shards[at].sql(&format!("SELECT {query}")));
    let is_level = || ["id FROM p", "id, p FROM c", "id FROM t", "n FROM k"].into_iter().all(has);
    let hosts = hosts(2);
    let mut running = [0, 1].map(|process| job.follow(&hosts, process));
    wait_for("the copy", is_level);
    for (name, process) in NAMES.into_iter().zip([0, 1, 0]) {
        let line = format!("reads the shard `{name}`");
        assert_eq!(
            [0, 1].map(|it| running[it].output().contains(&line)),
            [0, 1].map(|it| it == process)
        );
    }

    for (at, shard) in shards.iter().enumerate() {
        shard.sql(&format!(
            "DELETE FROM p WHERE id = {at} + 1; UPDATE k SET n = 7 + {at} WHERE n = 1 LIMIT 1;
             ALTER TABLE p ADD note INT; UPDATE p SET note = {at}"
        ));
    }
    wait_for("the new column", || is_level() && has("id, note FROM p"));
    for victim in [1, 0] {
        shards[1].sql(&format!("TRUNCATE t; INSERT INTO t VALUES ({victim})"));
        shards.iter().for_each(|shard| _ = shard.sql(&format!("INSERT INTO k VALUES ({victim})")));
        running[victim].signal_group("KILL");
        shards[victim].sql("DELETE FROM p WHERE id = 4; DELETE FROM k WHERE n = 2");
        running[victim] = job.follow(&hosts, victim);
        wait_for("the changes around the kill", is_level);
    }
    running[0].signal("TERM");
    for process in running {
        assert_eq!(process.wait().code(), Some(0), "{}", process.output());
    }

    // The checkpoint suits any number of processes.
    shards[2].sql("DELETE FROM p WHERE id = 1; DELETE FROM k WHERE n = 9");
    assert!(job.run(3, 0)[2].contains("reads the shard `west`"));
    assert!(is_level() && has("id, note FROM p"));
    assert_eq!(job.status()["severe"], 0);
}

#[cfg(feature = "postgres")]
fn postgres(shards: usize, target: &str) -> (Job, Vec<crate::postgres::Database>) {
    let tables = "CREATE TABLE items (id bigint PRIMARY KEY, n bigint);
        INSERT INTO items SELECT id, 0 FROM generate_series(1, 40) id";
    let shards = Vec::from_iter((0..shards).map(|_| crate::postgres::Database::create(tables)));
    let urls = Vec::from_iter(shards.iter().map(|it| it.url("postgres")));
    (Job::new("postgres", &urls, "schema_changes = 'add'\npage_rows = 7", target), shards)
}

#[cfg(feature = "postgres")]
fn has_items(job: &Job, shards: &[crate::postgres::Database]) -> bool {
    job.has(shards.len(), "id, n FROM items", |at| shards[at].execute("SELECT id, n FROM items"))
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn each_process_reads_the_logs_of_its_own_shards_and_reports_their_errors() {
    let (job, shards) = postgres(3, "");
    // Its definition takes several frames of a link.
    let columns = String::from_iter((0..900).map(|number| format!(", c{number:062} bigint")));
    shards[1].execute(&format!("CREATE TABLE wide (id bigint PRIMARY KEY{columns})"));
    // Every shard finds that the target lacks the table.
    job.run(2, 0);
    assert!(has_items(&job, &shards));
    for (processes, shares) in [(2, vec![1 + 30, 5]), (1, vec![36]), (3, vec![1, 5, 30])] {
        for (shard, rows) in shards.iter().zip([1, 5, 30]) {
            shard.execute(&format!("UPDATE items SET n = n + 1 WHERE id <= {rows}"));
        }
        job.run(processes, 0);
        assert!(has_items(&job, &shards));
        assert_eq!(job.shares(), shares);
    }
    assert_eq!(job.status()["read"], 3 * 40 + 3 * 36);

    shards[1].execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()",
    );
    let log = job.run(2, 1).remove(0);
    assert!(log.contains("in process 1, ") && log.contains("recopy PIPELINE --all"), "{log}");
    let failure = std::fs::read_to_string(job.project.path("state/failure.json")).unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&failure).unwrap()["remedy"], "recopy");
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_shard_in_another_process_commits_whole_transactions_and_lapses_by_itself() {
    let (job, shards) = postgres(2, "consistency = 'transaction'");
    let hosts = hosts(2);
    let mut running = [0, 1].map(|process| job.follow(&hosts, process));
    let is_level = || has_items(&job, &shards) && job.status()["consistent"] == true;
    wait_for("the copy", is_level);
    shards.iter().for_each(|shard| _ = shard.execute("UPDATE items SET n = id"));
    running[1].signal_group("KILL");
    running[1] = job.follow(&hosts, 1);
    wait_for("every change to count once", || job.status()["read"] == 4 * 40 && is_level());

    shards[1].execute("TRUNCATE items; INSERT INTO items VALUES (1, 7)");
    wait_for("the return", is_level);
    let lapses = |shard: &str| job.status()["consistency"][shard]["lapses"].take();
    assert_eq!(lapses("east"), serde_json::json!({"start": 1}));
    assert_eq!(lapses("north").as_object().unwrap().len(), 2);
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_process_with_a_state_of_its_own_opens_no_shard() {
    let ((job, _shards), apart, hosts) = (postgres(2, ""), Project::new(), hosts(2));
    apart.write("pipeline.toml", std::fs::read(job.project.path("pipeline.toml")).unwrap());
    // First it has none, then another job's of a later generation.
    for _ in 0..2 {
        let second = Process::start(job.command(&hosts, 1).current_dir(apart.folder()));
        let first = Process::start(&job.command(&hosts, 0));
        assert_eq!(first.wait().code(), Some(2), "{}", first.output());
        assert!(first.output().contains("put `state.path` in GCS"), "{}", first.output());
        second.wait();
        assert!(!second.output().contains("reads the shard"), "{}", second.output());
        let head = std::fs::read(job.project.path("state/checkpoint.json")).unwrap();
        let mut head: serde_json::Value = serde_json::from_slice(&head).unwrap();
        (head["id"], head["generation"]) = ((head["id"].as_u64().unwrap() ^ 1).into(), 9.into());
        apart.write("state/checkpoint.json", head.to_string());
    }
}
