//! A driver's call that runs beside the source.

use tokio::task::JoinHandle;

use crate::db::driver::LiveError;
use crate::model::Fault;

/// It ends when dropped.
pub struct Task(JoinHandle<Result<(), Fault>>);

impl Task {
    pub fn spawn(call: impl Future<Output = Result<(), Fault>> + Send + 'static) -> Self {
        Self(tokio::spawn(call))
    }

    /// To be asked once.
    pub async fn result(&mut self) -> Result<(), Fault> {
        let ended = (&mut self.0).await;
        ended.map_err(|error| LiveError::Failed(format!("reading the source failed: {error}")))?
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
