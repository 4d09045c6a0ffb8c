//! What only a source in commit order brings: changes of a key, copied rows and re-reads.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::{BoxFuture, FutureExt, Shared};
use spanferry::internal::model::{Batch, Change, Fault, Feed, Op, Shape, Version};
use spanferry::internal::run::execute;
use spanferry::internal::source::{Feedback, Progress, Resume, Slice, Source, Work};
use spanferry::job::{Ledger, RunOptions};
use tokio_util::sync::CancellationToken;

use super::rig::{Rig, letters, row};
use crate::support::block_on;

const DDL: &str = "CREATE TABLE a (id INT64 NOT NULL, n INT64, CHECK (n >= 0)) PRIMARY KEY (id);
    CREATE TABLE b (id INT64 NOT NULL, n INT64, FOREIGN KEY (n) REFERENCES a (id)) PRIMARY KEY (id);";

/// Gives its changes as one slice.
struct Script(Vec<Work>);

#[async_trait]
impl Source for Script {
    async fn next(&mut self, _: usize) -> Result<Slice, Fault> {
        Ok(Slice {
            caught_up: self.0.is_empty(),
            work: std::mem::take(&mut self.0),
            settled: true,
            ..Slice::default()
        })
    }

    fn feedback(&mut self, _: Feedback) -> Result<(), Fault> {
        Ok(())
    }
}

#[async_trait]
impl Resume for Script {
    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        Ok(serde_json::Value::Null)
    }

    fn progress(&self) -> Progress {
        Progress::default()
    }
}

fn change(table: &str, version: Version, before: Option<&str>, after: &str) -> Work {
    let (columns, primary_key) = (vec!["id".into(), "n".into()], vec!["id".into()]);
    let shape = Arc::new(Shape {
        feed: Feed::Live,
        table: table.into(),
        columns,
        primary_key,
        ..Shape::default()
    });
    let place = format!("{version:?} {after}").into();
    let change =
        Change { before: before.map(row), ..Change::new(Op::Update, version, row(after), 1) };
    Work::Changes(Batch { shape, place, changes: vec![change].into() })
}

fn logged(transaction: u64) -> Version {
    Version::logged(0, transaction, 1)
}

async fn run(rig: &Rig, work: Vec<Work>) -> Ledger {
    run_after(rig, work, std::future::ready(()).boxed().shared()).await.unwrap()
}

/// `pause` comes once the run has taken over, and before it reads.
async fn run_after(
    rig: &Rig,
    work: Vec<Work>,
    pause: Shared<BoxFuture<'static, ()>>,
) -> Result<Ledger, Fault> {
    let mut parts = rig.job_on(rig.target.clone()).open(1).await.unwrap();
    parts.is_ordered = true;
    parts.open_source = Box::new(move |_| {
        let script = Script(work.clone());
        pause.clone().map(|()| Ok(Box::new(script) as _)).boxed()
    });
    execute(parts, &RunOptions::default().workers(3)).await
}

#[test]
fn a_change_of_key_counts_once_as_its_worse_half() {
    block_on(async {
        let rig = Rig::new(DDL, "").await;
        let mut first: Vec<_> =
            ["1|0", "2|0", "3|0"].map(|after| change("a", logged(1), None, after)).into();
        first.push(change("b", logged(2), None, "9|2"));
        run(&rig, first).await;
        let moves = [("1|0", "11|0"), ("2|0", "12|0"), ("3|0", "13|-1")];
        let ledger = run(
            &rig,
            moves.map(|(before, after)| change("a", logged(3), Some(before), after)).into(),
        )
        .await;
        assert_eq!(letters(&ledger), ["1 retry remaining_child a", "1 severe check_violated a"]);
        assert_eq!((ledger.totals.read, ledger.totals.applied), (7, 5));

        let ledger = run(&rig, vec![change("b", logged(4), None, "9|12")]).await;
        assert_eq!((ledger.totals.read, ledger.totals.applied, ledger.totals.retry), (8, 7, 0));
        assert_eq!(rig.rows("a").await, ["11|0", "12|0"]);
    });
}

#[test]
fn a_copied_row_yields_to_the_log_and_a_reread_wins_a_tie() {
    block_on(async {
        let rig = Rig::new(DDL, "").await;
        run(
            &rig,
            vec![
                change("a", logged(5), None, "1|5"),
                change("a", Version::reread(0, 5), None, "3|5"),
            ],
        )
        .await;
        let mut later: Vec<_> =
            ["1|0", "2|0"].map(|after| change("a", Version::copied(0), None, after)).into();
        later.push(change("a", Version::reread(0, 5), None, "3|6"));
        run(&rig, later).await;
        assert_eq!(rig.rows("a").await, ["1|5", "2|0", "3|6"]);
        assert_eq!(rig.rows("shadow_a").await, ["1|0|5|1", "3|0|5|9223372036854775807"]);
    });
}

#[test]
fn a_run_that_was_replaced_commits_no_row_that_it_copied_or_read_again() {
    for version in [Version::copied(0), Version::recopied(1), Version::reread(0, 5)] {
        block_on(async {
            let rig = Rig::new(DDL, "").await;
            let (frozen, thawed) = (CancellationToken::new(), CancellationToken::new());
            let (freeze, thaw) = (frozen.clone(), thawed.clone());
            let pause = async move {
                freeze.cancel();
                thaw.cancelled().await;
            };
            let late = vec![change("a", version, None, "1|0")];
            let successor = async {
                frozen.cancelled().await;
                run(&rig, vec![change("a", logged(6), None, "2|0")]).await;
                thawed.cancel();
            };
            let (ended, ()) =
                tokio::join!(run_after(&rig, late, pause.boxed().shared()), successor);
            assert!(ended.unwrap_err().to_string().contains("has taken over"));
            assert_eq!(rig.rows("a").await, ["2|0"]);
        });
    }
}
