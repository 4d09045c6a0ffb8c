//! Tells when a lock holds the log up. Its reader also scans tables and prints their definitions,
//! and gives no event meanwhile.

use std::time::Duration;

use super::Postgres;
use crate::beam::lock;

const BETWEEN_LOOKS: Duration = Duration::from_secs(2);
const AWAITED: &str = "SELECT l.relation::regclass, array_to_string(pg_blocking_pids(pid), ', ')
    FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE NOT l.granted AND l.relation IS NOT NULL AND a.datname = current_database()
        AND a.usename = session_user AND a.application_name = current_setting('application_name')
    ORDER BY a.query_start DESC LIMIT 1";

impl Postgres {
    /// Awaits work of the log's reader, and notes any lock that it waits for.
    pub(super) async fn noting_locks<T>(&self, work: impl Future<Output = T>) -> T {
        let _forget = Forget(self);
        let looking = async {
            loop {
                tokio::time::sleep(BETWEEN_LOOKS).await;
                // A server that does not answer has its own message.
                let found = self.control.query(AWAITED).await.unwrap_or_default().concat();
                self.note_lock(match &found[..] {
                    [Some(table), Some(holders)] => Some(format!(
                        "the job waits to read `{table}`, which the source's process {holders} \
                         has locked. It follows the log again once that transaction ends"
                    )),
                    _ => None,
                });
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = looking => never,
        }
    }

    fn note_lock(&self, cause: Option<String>) {
        *lock(&self.awaited_lock) = cause;
    }
}

/// The work may be dropped, too.
struct Forget<'a>(&'a Postgres);

impl Drop for Forget<'_> {
    fn drop(&mut self) {
        self.0.note_lock(None);
    }
}
