//! A command that finds the job stopped runs it for its request. It must not stop a run that starts
//! meanwhile.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use spanferry::internal::db::target::{Lookup, Scan, Target, TargetError, Transaction};
use spanferry::internal::model::{Row, Schema, Tag, Type};

use super::rig::{PIPELINE, Rig, deliver};
use super::running::{NOTE, NOTES, follow, status};
use crate::support::Process;

/// Starts the job while the command opens its target.
struct Overtaken(Arc<Rig>, Mutex<Option<Process>>);

#[async_trait]
impl Target for Overtaken {
    async fn schema(&self) -> Result<Schema, TargetError> {
        self.1.lock().unwrap().get_or_insert_with(|| follow(&self.0.project, 1));
        self.0.target.schema().await
    }

    async fn alter(&self, _: &[String]) -> Result<(), TargetError> {
        panic!("the command has taken the job over")
    }

    fn begin(&self) -> Box<dyn Transaction> {
        panic!("the command has taken the job over")
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.0.target.read(lookup).await
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError> {
        self.0.target.scan(scan).await
    }

    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError> {
        self.0.target.query(sql, columns).await
    }

    fn most_transactions(&self) -> usize {
        1
    }
}

#[tokio::test]
async fn a_command_leaves_its_request_to_a_run_that_has_just_started() {
    let rig = Arc::new(Rig::new(NOTES, "").await);
    rig.project.write("pipeline.toml", PIPELINE);
    rig.project.write("schema.sql", NOTES);
    deliver(&rig.project, NOTE, [(1, "1|long")]);
    let target = Arc::new(Overtaken(rig.clone(), Mutex::default()));
    let ledger = rig.job_on(target.clone()).replay(&[Tag::Severe]).await.unwrap();
    assert_eq!(ledger.totals.severe, 1);
    assert_eq!(status(&rig.project)["running"], true);
    assert_eq!(target.1.lock().unwrap().as_ref().unwrap().exited(), None);
}
