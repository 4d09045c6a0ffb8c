//! The GCS emulator, and a store that fails on cue.

use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use futures::future::BoxFuture;
use spanferry::internal::store::{Store, StoreError};

use crate::support::store::{Meddler, Written, meddled};
use crate::support::{Process, block_on, free_port, program};

/// It has the bucket `test`.
pub static GCS: LazyLock<Gcs> = LazyLock::new(|| {
    let port = free_port();
    let launcher = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/gcs_emulator.py");
    let process =
        Process::start(Command::new(program("python")).arg(launcher).arg(port.to_string()));
    process.wait_for_port(port);
    Gcs { url: format!("http://127.0.0.1:{port}"), _process: process }
});

pub struct Gcs {
    pub url: String,
    _process: Process,
}

impl Gcs {
    pub fn store(&self, prefix: &str) -> Store {
        block_on(Store::bucket("test", Some(self.url.clone()))).unwrap().child(prefix)
    }
}

/// Fails one write. Stores that share it count their writes together.
pub struct Fuse {
    /// How many writes succeed first.
    pub writes_left: AtomicI64,
    /// Whether the write takes place all the same.
    pub lands: bool,
    /// An outage passes. Any other failure is a crash, after which no write takes place.
    pub is_outage: bool,
}

impl Fuse {
    pub fn guard(self: &Arc<Self>, store: &Store) -> Store {
        meddled(store, self.clone())
    }

    pub fn has_blown(&self) -> bool {
        self.writes_left.load(Ordering::SeqCst) < 0
    }
}

#[async_trait]
impl Meddler for Fuse {
    async fn around_write(&self, name: &str, write: BoxFuture<'_, Written>) -> Written {
        let left = self.writes_left.fetch_sub(1, Ordering::SeqCst);
        if left > 0 || (left < 0 && self.is_outage) {
            return write.await;
        }
        if left == 0 && self.lands {
            write.await?;
        }
        let (location, cause) = (name.into(), "injected".into());
        Err(if self.is_outage {
            StoreError::Unavailable { location, cause }
        } else {
            StoreError::Failed { location, cause }
        })
    }
}
