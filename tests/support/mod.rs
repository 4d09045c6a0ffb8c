//! What the tests share: servers, a project folder, and waiting on a condition.

#![allow(dead_code, unused_imports, reason = "the benchmarks use only a part of it")]

pub mod certificates;
pub mod http;
pub mod partitions;
mod process;
mod project;
pub mod sample;
mod spanner;
pub mod store;

use std::net::TcpListener;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

pub use process::{Process, program};
pub use project::{Finished, Project};
pub use spanner::{Spanner, show, spanner_settings};

/// Long enough for a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until the condition holds, and fails the test if it never does.
#[track_caller]
pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(what, || condition().then_some(()));
}

/// Polls until there is a value, and fails the test if none comes.
#[track_caller]
pub fn wait_for_value<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        let pause = started.elapsed() / 10;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// Runs a future on a runtime that outlives it. Not for use inside another runtime.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// A loopback port that nothing listens on, and that no other test of this run gets. It lies below
/// the range that the system hands to outgoing connections.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}
