//! What the source, the operator and the job have logged during one history.

use std::io;
use std::sync::{Arc, Mutex};

use spanferry::internal::model::Timestamp;
use tracing::Level;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;

#[derive(Default)]
pub struct Trace(Mutex<Vec<u8>>);

impl Trace {
    /// Takes down this thread's log until the guard is dropped. Detail adds each read and commit.
    pub fn record(self: &Arc<Self>, is_detailed: bool) -> DefaultGuard {
        let clock: fn(&mut Writer<'_>) -> std::fmt::Result = |out| {
            let now = Timestamp::now();
            write!(out, "{:4}.{:03}", now.seconds() % 3_600, now.nanos() / 1_000_000)
        };
        let subscriber = tracing_subscriber::fmt()
            .with_writer(self.clone())
            .with_max_level(if is_detailed { Level::DEBUG } else { Level::INFO })
            .with_timer(clock)
            .with_target(false)
            .with_ansi(false);
        tracing::subscriber::set_default(subscriber.finish())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }
}

impl io::Write for &Trace {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
