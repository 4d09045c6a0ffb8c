//! A live source with no job around it.

use std::path::Path;
use std::sync::Arc;

use spanferry::internal::db::driver::{Driver, Settings};
use spanferry::internal::model::Timestamp;
use spanferry::internal::source::{Context, HeldRows, Placement, Source, TableEvents, live};
use spanferry::internal::store::Store;

pub async fn open(
    settings: &Settings,
    driver: Arc<dyn Driver>,
    state: &Path,
    position: Option<serde_json::Value>,
    follow: bool,
) -> Box<dyn Source> {
    let context = Context {
        job: "test".into(),
        base: state.into(),
        position,
        state: Store::local(state),
        generation: 1,
        started: Timestamp::now(),
        follow,
        workers: std::thread::available_parallelism().map_or(1, usize::from),
        processes: 1,
        budget: 128 << 20,
        target: Arc::new(Empty),
    };
    live::open(settings, &|_| Ok(driver.clone()), context).await.unwrap()
}

/// A target that holds nothing.
struct Empty;

impl Placement for Empty {}
impl HeldRows for Empty {}
impl TableEvents for Empty {}
