//! A checkpoint is saved beside the epochs that follow it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use spanferry::internal::run::execute;
use spanferry::internal::store::Store;
use spanferry::job::RunOptions;
use tokio::sync::{Notify, RwLock};

use super::rig::{Rig, deliver, letters};
use crate::support::block_on;
use crate::support::store::{Meddler, Written, meddled};

const DDL: &str = "CREATE TABLE parents (id INT64 NOT NULL) PRIMARY KEY (id);
    CREATE TABLE children (id INT64 NOT NULL) PRIMARY KEY (id), INTERLEAVE IN PARENT parents;";

/// Holds up each write of a retry file while its gate is shut.
#[derive(Default)]
struct Gated {
    gate: RwLock<()>,
    reached: Notify,
}

#[async_trait]
impl Meddler for Gated {
    async fn around_write(&self, name: &str, write: BoxFuture<'_, Written>) -> Written {
        if name.starts_with("retry/") {
            self.reached.notify_one();
            drop(self.gate.read().await);
        }
        write.await
    }
}

#[test]
fn rows_flow_during_a_save_and_a_letter_resolved_meanwhile_leaves_its_file() {
    block_on(async {
        let rig = Rig::new(DDL, "").await;
        let store = Arc::new(Gated::default());
        let mut parts = rig.job_on(rig.target.clone()).open(1).await.unwrap();
        parts.letters.0 = meddled(&Store::local(&rig.project.path("letters")), store.clone());
        let (folder, options) = (parts.letters.clone(), RunOptions::default().workers(1).follow());

        let shut = store.gate.write().await;
        deliver(&rig.project, "children(id)", [(1, "1"), (2, "2")]);
        let meanwhile = async {
            store.reached.notified().await;
            deliver(&rig.project, "parents(id)", [(3, "1")]);
            while rig.rows("children").await.is_empty() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            drop(shut);
            options.stop();
        };
        let both = futures::future::join(execute(parts, &options), meanwhile);
        let (ledger, ()) = tokio::time::timeout(Duration::from_secs(120), both).await.unwrap();

        assert_eq!(letters(&ledger.unwrap()), ["1 retry missing_parent children"]);
        let files = folder.list(spanferry::internal::model::Tag::Retry).await.unwrap();
        let [file] = &files[..] else { panic!("{files:?}") };
        assert_eq!(folder.read(file).await.unwrap().len(), 1);
    });
}
