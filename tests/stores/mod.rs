//! Objects in a local folder and in GCS.

mod private;
mod protocol;
pub mod rig;

use std::ffi::OsStr;
use std::os::unix::{ffi::OsStrExt, fs::symlink};
use std::path::Path;
use std::sync::Arc;

use spanferry::internal::store::fenced::Fenced;
use spanferry::internal::store::{Store, StoreError, read_text};

use crate::support::{Project, block_on, free_port};
use rig::{Fuse, GCS};

async fn names(store: &Store, prefix: &str) -> Vec<String> {
    store.list(prefix).await.unwrap().into_iter().map(|object| object.name).collect()
}

async fn text(store: &Store, name: &str) -> String {
    String::from_utf8(store.read(name).await.unwrap().unwrap().0.into()).unwrap()
}

async fn conforms(store: Store) {
    assert_eq!(names(&store, "").await, [""; 0]);
    assert_eq!(store.read("a/none").await.unwrap(), None);
    for name in ["b", "a/2/déjà vu+%.json", "a/1", "ab"] {
        store.write(name, format!("in {name}").into()).await.unwrap();
    }
    assert_eq!(names(&store, "").await, ["a/1", "a/2/déjà vu+%.json", "ab", "b"]);
    assert_eq!(names(&store, "a").await, ["a/1", "a/2/déjà vu+%.json", "ab"]);
    assert_eq!(names(&store.child("a"), "2/").await, ["2/déjà vu+%.json"]);
    let listed = store.find("a/1").await.unwrap().unwrap();
    assert_eq!(listed.size, 6);
    assert_eq!(
        store.read_range("a/1", 3..99).await.unwrap(),
        Some(("a/1".into(), listed.generation))
    );

    let is_conflict = |result| matches!(result, Err(StoreError::Conflict { .. }));
    let first = store.swap("head", "1".into(), None).await.unwrap();
    assert!(is_conflict(store.swap("head", "1".into(), None).await));
    let second = store.swap("head", "2".into(), Some(first)).await.unwrap();
    assert!(is_conflict(store.swap("head", "3".into(), Some(first)).await));
    assert_eq!(store.read("head").await.unwrap(), Some(("2".into(), second)));

    for _ in 0..2 {
        store.delete("a/2/déjà vu+%.json").await.unwrap();
    }
    assert_eq!(names(&store, "a/").await, ["a/1"]);
}

#[test]
fn a_folder_conforms() {
    let project = Project::new();
    block_on(conforms(Store::local(&project.path("new/store"))));
    assert!(!project.path("new/store/a/2").exists(), "an empty folder is left");
}

#[test]
#[ignore = "needs the GCS emulator"]
fn a_bucket_conforms() {
    block_on(conforms(GCS.store("conforms")));
}

#[tokio::test]
async fn an_impatient_store_reports_an_outage() {
    let closed = Some(format!("http://127.0.0.1:{}", free_port()));
    let store = Store::bucket("test", closed).await.unwrap().impatient();
    assert!(matches!(store.list("").await, Err(StoreError::Unavailable { .. })));
    assert!(matches!(store.read("a").await, Err(StoreError::Unavailable { .. })));
    assert!(matches!(store.write("a", "".into()).await, Err(StoreError::Unavailable { .. })));
}

#[tokio::test]
async fn a_swap_survives_an_outage_and_a_lost_reply() {
    for lands in [false, true] {
        let project = Project::new();
        let fuse = Arc::new(Fuse { writes_left: 0.into(), lands, is_outage: true });
        let store = fuse.guard(&Store::local(project.folder()));
        let generation = store.swap("head", "1".into(), None).await.unwrap();
        assert_eq!(store.read("head").await.unwrap(), Some(("1".into(), generation)));
    }
}

#[tokio::test]
async fn racing_swaps_lose_no_update() {
    let project = Project::new();
    let count = async || {
        let (store, mut done) = (Store::local(project.folder()), 0);
        while done < 10 {
            let (bytes, generation) = store.read("count").await.unwrap().unzip();
            let count = bytes.map_or(0, |bytes| str::from_utf8(&bytes).unwrap().parse().unwrap());
            done += i32::from(
                store.swap("count", (count + 1).to_string().into(), generation).await.is_ok(),
            );
        }
    };
    tokio::join!(count(), count(), count());
    assert_eq!(text(&Store::local(project.folder()), "count").await, "30");
}

#[tokio::test]
async fn a_folder_shows_links_and_any_name_but_no_way_out() {
    let project = Project::new();
    project.write("in/.hidden", "1");
    symlink(project.write("elsewhere/file", "2"), project.path("in/link")).unwrap();
    symlink(project.path("in"), project.path("in/loop")).unwrap();
    symlink(project.path("nowhere"), project.path("in/broken")).unwrap();
    std::fs::write(project.path("in").join(OsStr::from_bytes(b"z\xE9")), "3").unwrap();
    let (store, mut texts) = (Store::local(&project.path("in")), Vec::new());
    for name in names(&store, "").await {
        texts.push(text(&store, &name).await);
    }
    assert_eq!(texts, ["1", "2", "3"]);
    assert!(matches!(store.write("../out", "".into()).await, Err(StoreError::Invalid { .. })));
    assert!(matches!(Store::open("s3://b", Path::new("")).await, Err(StoreError::Invalid { .. })));
}

#[tokio::test]
async fn settings_are_read_as_editors_save_them() {
    let (project, saved) = (Project::new(), "\u{FEFF}a = 'é'\r\nb = 2");
    let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [saved.as_bytes(), &little, &big] {
        project.write("file", bytes);
        assert_eq!(read_text("file", project.folder()).await.unwrap(), "a = 'é'\nb = 2");
    }
    project.write("file", b"a = 1\nb = '\xE9'");
    let error = read_text("file", project.folder()).await.unwrap_err().to_string();
    assert!(
        error.ends_with("line 2 is not UTF-8 or UTF-16 text; save the file as UTF-8"),
        "{error}"
    );
    assert!(matches!(read_text("none", project.folder()).await, Err(StoreError::Missing { .. })));
}

/// A swap that is tried again takes bytes equal to its own for its own.
#[test]
fn two_claims_of_one_generation_differ() {
    #[derive(Default, serde::Serialize, serde::Deserialize)]
    struct Head {
        generation: u64,
    }

    let [one, other] = [Project::new(), Project::new()].map(|project| {
        let (store, admit) = (Store::local(&project.path(".")), |_| Ok(Head::default()));
        block_on(async {
            let claimed = Fenced::claim(&store, "head", admit, |it| &mut it.generation).await;
            assert_eq!(claimed.unwrap().1.generation, 1);
            text(&store, "head").await
        })
    });
    assert_ne!(one, other);
}
