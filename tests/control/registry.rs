//! The registry under concurrent edits and a failing store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use futures::future::BoxFuture;
use spanferry::internal::control::{ControlError, Entry, Registry, Role, Wanted};
use spanferry::internal::store::{Store, StoreError};

use crate::stores::rig::GCS;
use crate::support::store::{Meddler, Written, meddled};
use crate::support::{Project, block_on, wait_for};

const LONG: Duration = Duration::from_secs(600);
const SOUND: u8 = 0;
const WRITE_FAILS: u8 = 1;
const REPLY_IS_LOST: u8 = 2;
const REPLY_IS_LOST_AND_READS_FAIL: u8 = 3;

struct Flaky {
    fault: AtomicU8,
}

fn outage<T>() -> Result<T, StoreError> {
    Err(StoreError::Unavailable { location: "the test".into(), cause: "an outage".into() })
}

#[async_trait::async_trait]
impl Meddler for Flaky {
    fn before_read(&self) -> Result<(), StoreError> {
        if self.fault.load(SeqCst) == REPLY_IS_LOST_AND_READS_FAIL { outage() } else { Ok(()) }
    }

    async fn around_write(&self, _: &str, write: BoxFuture<'_, Written>) -> Written {
        match self.fault.load(SeqCst) {
            SOUND => write.await,
            WRITE_FAILS => outage(),
            _ => write.await.and_then(|_| outage()),
        }
    }
}

fn attending(store: &Store, term: Duration) -> Registry {
    let registry = Registry::new(store, "here".into(), term);
    block_on(registry.attend()).unwrap();
    registry
}

/// Appends to the pipeline of one job; with `!`, it then refuses.
fn append(registry: &Registry, text: &str) -> bool {
    let edit = block_on(registry.edit(&|jobs| {
        let new = Entry { pipeline: String::new(), state: Wanted::Paused, error: None };
        jobs.entry("shop".into()).or_insert(new).pipeline += text;
        if text == "!" { Err(ControlError::Usage("refused".into())) } else { Ok(()) }
    }));
    edit.is_ok()
}

fn shown(registry: &Registry) -> String {
    registry.view().jobs["shop"].pipeline.clone()
}

#[test]
fn an_edit_whose_write_fails_changes_nothing() {
    let project = Project::new();
    let store = Store::local(project.folder());
    let flaky = Arc::new(Flaky { fault: SOUND.into() });
    let registry = attending(&meddled(&store, flaky.clone()), LONG);
    for (fault, text, accepted, expected) in [
        (SOUND, "a", true, "a"),
        (WRITE_FAILS, "b", false, "a"),
        (REPLY_IS_LOST, "c", true, "ac"),
        (REPLY_IS_LOST_AND_READS_FAIL, "d", false, "ac"),
        (SOUND, "!", false, "ac"),
    ] {
        flaky.fault.store(fault, SeqCst);
        assert_eq!((append(&registry, text), shown(&registry)), (accepted, expected.to_owned()));
        flaky.fault.store(SOUND, SeqCst);
        block_on(registry.attend()).unwrap();
        assert_eq!(shown(&attending(&store, LONG)), expected, "in storage, after {text}");
    }
}

#[test]
fn readers_never_see_a_refused_edit_and_no_accepted_one_is_lost() {
    let project = Project::new();
    let store = Store::local(project.folder());
    let (registry, done) = (attending(&store, LONG), AtomicBool::new(false));
    assert!(append(&registry, ""));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                assert!(!shown(&registry).contains('!'));
                std::thread::yield_now();
            }
        });
        let writers = ["a", "!", "a", "!"].map(|text| {
            let registry = &registry;
            scope.spawn(move || (0..10).filter(|_| append(registry, text)).count())
        });
        let accepted = writers.map(|writer| writer.join().ok());
        done.store(true, SeqCst);
        assert_eq!(accepted, [10, 0, 10, 0].map(Some));
    });
    assert_eq!(shown(&attending(&store, LONG)), "a".repeat(20));
}

#[test]
fn a_server_that_slept_through_a_takeover_stands_by() {
    sleep_through_takeover(&Store::local(Project::new().folder()));
}

#[test]
#[ignore = "needs the GCS emulator"]
fn a_server_that_slept_through_a_takeover_in_a_bucket_stands_by() {
    sleep_through_takeover(&GCS.store("sleeper"));
}

fn sleep_through_takeover(store: &Store) {
    let (sleeper, standby) = (attending(store, Duration::from_secs(2)), attending(store, LONG));
    assert!(!append(&standby, "early"));
    wait_for("the takeover", || block_on(standby.attend()).is_ok() && standby.view().leads());
    assert!(!sleeper.view().leads() && !append(&sleeper, "stale") && append(&standby, "new"));
    block_on(sleeper.attend()).unwrap();
    assert_eq!((sleeper.view().leads(), shown(&sleeper)), (false, "new".to_owned()));
}

#[test]
fn the_golden_registry_is_read_and_written_unchanged_and_a_later_one_is_refused() {
    let (project, golden) = (Project::new(), include_str!("../golden/registry-1.json"));
    let (path, store) = (project.write("registry.json", golden), Store::local(project.folder()));
    let registry = attending(&store, LONG);
    assert_eq!(registry.view().jobs["books"].state, Wanted::Failed);
    block_on(registry.resign()).unwrap();
    assert_eq!(std::fs::read_to_string(path).unwrap(), golden.trim_end());
    project.write("registry.json", r#"{"format": 2}"#);
    assert!(block_on(registry.attend()).unwrap_err().to_string().contains("has format 2"));
}

#[test]
fn the_golden_lease_is_heeded_and_written_alike() {
    let (project, golden) = (Project::new(), include_str!("../golden/registry-1-leased.json"));
    let (path, store) = (project.path("registry.json"), Store::local(project.folder()));
    let registry = attending(&store, LONG);
    let mut written: serde_json::Value =
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    written["lease"]["holder"] = 7.into();
    assert_eq!(written, serde_json::from_str::<serde_json::Value>(golden).unwrap());
    project.write("registry.json", golden);
    block_on(registry.attend()).unwrap();
    assert_eq!(registry.view().role, Role::Standby { leader: "here".into() });
}
