//! The stand-in's stream, whose transactions span partitions and whose queries end early.

use std::sync::Arc;
use std::time::Duration;

use spanferry::internal::db::driver::Logged;
use spanferry::internal::model::{Op, Row, Shape, Timestamp, Value};

use super::{says, section};
use crate::schema::rig::{Engine, Source};
use crate::support::{Project, wait_for};
use crate::targets::stand_in::{Behaviour, StandIn};

const ACCOUNTS: i64 = 20;

#[test]
#[ignore = "needs PostgreSQL"]
fn transactions_stay_whole_through_kills_and_the_retention_is_never_skipped() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint, note text)",
    );
    let ddl = "CREATE TABLE accounts (id INT64 NOT NULL, balance INT64, note STRING(MAX)) PRIMARY KEY (id)";
    let target = StandIn::start(ddl, Behaviour { early_ends: Some(10), ..Behaviour::default() });
    let project = target
        .environment()
        .into_iter()
        .fold(Project::new(), |it, (name, value)| it.env(name, value));
    let sections = [source.section(), section(&source), target.target_section()];
    project.write("pipeline.toml", format!("name = 'bank'\n{}", sections.join("\n")));
    let call = |command| project.run(&[command, "pipeline.toml", "--json"]);
    call("run").expect(0);
    call("cutover").expect(0);

    let columns = ["id", "balance", "note"].map(str::to_owned).to_vec();
    let (table, primary_key) = ("accounts".into(), vec!["id".into()]);
    let shape = Arc::new(Shape { table, columns, primary_key, ..Shape::default() });
    let (mut balances, mut random, mut changes) =
        ([0; ACCOUNTS as usize], fastrand::Rng::with_seed(1), 0);
    let mut transfer = |note: &str| {
        let (payer, amount) = (random.i64(0..ACCOUNTS), random.i64(1..50));
        let payee = (payer + random.i64(1..ACCOUNTS)) % ACCOUNTS;
        let halves = [(payer, -amount), (payee, amount)].map(|(id, amount)| {
            balances[id as usize] += amount;
            let row =
                Row::of([Value::Int(id), Value::Int(balances[id as usize]), Value::Text(note)]);
            (shape.clone(), Logged { op: Op::Update, row, before: None })
        });
        target.stream().commit(vec![halves.into()]);
        changes += 2;
        if random.u8(..10) == 0 {
            target.stream().churn();
        }
    };
    let books = || {
        source.sql("SELECT SUM(balance), MAX(commits) FROM accounts, spanferry_rollback").concat()
    };
    transfer(&"long ".repeat(30_000));
    for _ in 0..3 {
        let (_killed, mut seen) =
            (project.start(&["reverse", "pipeline.toml", "--follow"]), vec![books()]);
        wait_for("some commits", || {
            (0..5).for_each(|_| transfer(""));
            seen.push(books());
            seen.dedup();
            seen.len() > 4
        });
        assert!(
            seen[1..].iter().all(|it| it.starts_with("0|")),
            "half a transaction shows: {seen:?}"
        );
    }
    let Source::Postgres(database) = &source else { unreachable!() };
    let (following, mut holder) =
        (project.start(&["reverse", "pipeline.toml", "--follow"]), database.session());
    holder.send("BEGIN; LOCK TABLE accounts");
    wait_for("the wait", || {
        transfer("");
        call("status").stdout.contains("waits for the old database")
    });
    drop(following);
    holder.end().unwrap();
    assert_eq!(call("reverse").expect(0).json()["read"], changes);
    let held = source.sql("SELECT balance FROM accounts WHERE balance <> 0 ORDER BY id");
    assert_eq!(held, Vec::from_iter(balances.iter().filter(|it| **it != 0).map(i64::to_string)));

    let last: i64 = source.sql("SELECT commit_nanos FROM spanferry_rollback")[0].parse().unwrap();
    let last = Timestamp::new(last / 1_000_000_000, 0);
    // A later run has no change to bring, and so moves nothing.
    wait_for("another second", || Timestamp::now().seconds() > last.seconds());
    call("reverse").expect(0);
    let stopped = says(call("status").expect(3), &format!("nothing has flowed back since {last}"));
    assert_eq!(stopped.json()["consistent"], false);
    let following = project.start(&["reverse", "pipeline.toml", "--follow"]);
    target.stream().freeze(true);
    wait_for("the silence to show", || call("status").stdout.contains("stream sends nothing"));
    target.stream().freeze(false);
    wait_for("it to pass", || call("status").code == 0);
    drop(following);

    target.stream().age(Duration::from_secs(8 * 86_400));
    says(call("reverse").expect(1), "past its retention");
    says(call("status").expect(3), "spanferry cleanup");
}
