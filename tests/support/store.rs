//! A store that a test has a hand in.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use spanferry::internal::store::{
    Backend, Condition, Contents, Generation, Object, Store, StoreError,
};

pub type Written = Result<Generation, StoreError>;

#[async_trait]
pub trait Meddler: Send + Sync + 'static {
    fn before_read(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// The write takes place only if `write` is awaited.
    async fn around_write(&self, name: &str, write: BoxFuture<'_, Written>) -> Written;
}

/// The same objects, with each read and write passed through `meddler`.
pub fn meddled(store: &Store, meddler: Arc<impl Meddler>) -> Store {
    Store::over(Arc::new(Meddled(store.backend(), meddler)))
}

struct Meddled(Arc<dyn Backend>, Arc<dyn Meddler>);

#[async_trait]
impl Backend for Meddled {
    fn location(&self, name: &str) -> String {
        self.0.location(name)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Object>, StoreError> {
        self.0.list(prefix).await
    }

    async fn read(
        &self,
        name: &str,
        range: Option<Range<u64>>,
    ) -> Result<Option<Contents>, StoreError> {
        self.1.before_read()?;
        self.0.read(name, range).await
    }

    async fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Written {
        self.1.around_write(name, self.0.write(name, bytes, condition)).await
    }

    async fn delete(&self, name: &str) -> Result<(), StoreError> {
        self.0.delete(name).await
    }
}
