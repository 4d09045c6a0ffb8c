//! A folder that is opened when it is first needed.

use std::path::Path;

use tokio::sync::OnceCell;

use crate::beam::BoxError;
use crate::store::Store;

pub struct Destination {
    pub location: String,
    store: OnceCell<Store>,
}

impl Destination {
    pub fn new(location: String) -> Self {
        Self { location, store: OnceCell::new() }
    }

    pub async fn store(&self) -> Result<&Store, BoxError> {
        Ok(self.store.get_or_try_init(|| Store::open(&self.location, Path::new(""))).await?)
    }
}
