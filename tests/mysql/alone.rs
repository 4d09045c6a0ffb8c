//! A live source with no job around it.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use spanferry::internal::db::driver::{Driver, Settings};
use spanferry::internal::model::{Fault, Row, Shape, Timestamp, Version};
use spanferry::internal::source::{Context, KeyPage, Mirror, SchemaChange, Source, live};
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
        mirror: Arc::new(Empty),
    };
    live::open(settings, &|_| Ok(driver.clone()), context).await.unwrap()
}

/// A target that holds nothing.
struct Empty;

#[async_trait]
impl Mirror for Empty {
    async fn rows_where(
        &self,
        _: &Arc<Shape>,
        _: &[usize],
        _: &[Row],
        _: &[usize],
    ) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }

    async fn raise_floor(&self, _: &Arc<Shape>, _: &Version) -> Result<(), Fault> {
        Ok(())
    }

    async fn keys_below(
        &self,
        _: &Arc<Shape>,
        _: &Version,
        _: Option<Row>,
    ) -> Result<KeyPage, Fault> {
        Ok(KeyPage::default())
    }

    async fn announce(&self, _: &SchemaChange) -> Result<(), Fault> {
        Ok(())
    }
}
