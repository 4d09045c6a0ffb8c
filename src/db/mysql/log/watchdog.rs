//! Notices a server that sends heartbeats but not its transactions, as when its log was reset under
//! the reader. Opening the log anew then finds the cause.

use std::time::Duration;

use tokio::time::Instant;

use crate::db::driver::LiveError;
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::server::{Flavor, Server};
use crate::model::Fault;

const LOOK_EVERY: Duration = Duration::from_secs(5);

pub struct Watchdog<'a> {
    server: &'a Server,
    looked: Instant,
    /// The GTIDs read and the heartbeat's offset, if the last check found the server's position to
    /// differ from the reader's. The same finding twice in a row is an error.
    suspect: Option<(Gtids, u32)>,
}

impl<'a> Watchdog<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self { server, looked: Instant::now(), suspect: None }
    }

    /// Checks the server's position, if that is due. `offset` is the heartbeat's: while it rises,
    /// the server is still skipping transactions that were read before.
    pub async fn heartbeat(&mut self, read: &Gtids, offset: u32) -> Result<(), Fault> {
        if self.looked.elapsed() < LOOK_EVERY {
            return Ok(());
        }
        let (flavor, head) = (self.server.flavor().await?, self.server.head().await?);
        // MySQL may send a transaction before it adds it to `gtid_executed`.
        let agrees = read.includes(&head) && (flavor == Flavor::MySql || head.includes(read));
        let suspect = (!agrees).then(|| (read.clone(), offset));
        if suspect.is_some() && suspect == self.suspect {
            let url = &self.server.url;
            let message = format!("{url} is at `{head}`, but its log ends at `{read}`");
            return Err(LiveError::Unavailable(message).into());
        }
        (self.looked, self.suspect) = (Instant::now(), suspect);
        Ok(())
    }
}
