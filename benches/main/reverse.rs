//! The way back against one transaction for each row, into the same MySQL server.
//!
//! The server syncs each commit, as it does by default. The stand-in gives a backlog of transactions
//! of four rows, spread over three partitions: half insert rows, and half update those.

use std::sync::Arc;
use std::time::Instant;

use mysql_async::prelude::Queryable;
use spanferry::internal::db::driver::Logged;
use spanferry::internal::model::{Op, Row, Shape, Value};

use crate::measure::cost;
use crate::mysql::server::{Flavor, Server};
use crate::spanner::stand_in::{Behaviour, StandIn};
use crate::support::{Project, block_on};

/// A debug build only shows that the benchmark works.
const ROWS: i64 = if cfg!(debug_assertions) { 1_000 } else { 50_000 };
const ROWS_ONE_BY_ONE: i64 = ROWS / 25;
const SOURCE: &str =
    "CREATE TABLE events (id BIGINT PRIMARY KEY, account BIGINT, note VARCHAR(200))";
const TARGET: &str =
    "CREATE TABLE events (id INT64 NOT NULL, account INT64, note STRING(200)) PRIMARY KEY (id)";

pub fn run() {
    let durable = ["--innodb-flush-log-at-trx-commit=1", "--sync-binlog=1"];
    let server = Server::start(Flavor::MySql, &durable);
    server.sql("GRANT ALL ON *.* TO ferry@'127.0.0.1'");
    let baseline = block_on(one_transaction_per_row(server.database(SOURCE).url()));
    println!("one transaction for each row: {baseline:.0} rows/s");
    for rows in [4 * ROWS, 20 * ROWS] {
        let (database, target) =
            (server.database(SOURCE), StandIn::start(TARGET, Behaviour::default()));
        let project = target
            .environment()
            .into_iter()
            .fold(Project::new(), |it, (name, value)| it.env(name, value));
        let (url, section) = (database.url(), target.target_section());
        let file = format!(
            "name = 'bench'\nsource = {{ kind = 'mysql', url = '{url}' }}\nrollback.url = '{url}'\n{section}"
        );
        project.write("pipeline.toml", file);
        for command in ["run", "cutover"] {
            project.run(&[command, "pipeline.toml"]).expect(0);
        }
        write_backlog(&target, rows / 2);
        let cost = cost(&mut project.command(&["reverse", "pipeline.toml"]));
        let updated = database.sql("SELECT COUNT(*) FROM events WHERE account = 1");
        assert_eq!(updated, [(rows / 2).to_string()]);
        let rate = rows as f64 / cost.seconds;
        println!(
            "spanferry reverse, {rows} changes: {rate:.0} rows/s ({:.1}x), {:.0} MiB",
            rate / baseline,
            cost.peak_mib
        );
    }
}

/// What Google's template does in the old database.
async fn one_transaction_per_row(url: String) -> f64 {
    let mut conn = mysql_async::Conn::from_url(url).await.unwrap();
    let upsert = "INSERT INTO events VALUES (?, ?, ?) \
        ON DUPLICATE KEY UPDATE account = VALUES(account), note = VALUES(note)";
    let began = Instant::now();
    for account in [0, 1] {
        for id in 0..ROWS_ONE_BY_ONE {
            conn.exec_drop(upsert, (id, account, format!("{id:080}"))).await.unwrap();
        }
    }
    2.0 * ROWS_ONE_BY_ONE as f64 / began.elapsed().as_secs_f64()
}

/// No commit of the way back can hold a row's insert and its update, which lie far apart.
fn write_backlog(target: &StandIn, rows: i64) {
    let columns = ["id", "account", "note"].map(str::to_owned).to_vec();
    let (table, primary_key) = ("events".into(), vec!["id".into()]);
    let shape = Arc::new(Shape { table, columns, primary_key, ..Shape::default() });
    for (op, account) in [(Op::Insert, 0), (Op::Update, 1)] {
        let change = |id| {
            let row =
                Row::of([Value::Int(id), Value::Int(account), Value::Text(&format!("{id:080}"))]);
            (shape.clone(), Logged { op, row, before: None })
        };
        for first in (0..rows).step_by(4) {
            target.stream().commit(vec![(first..first + 4).map(change).collect()]);
        }
    }
}
