//! Turns a panic of the client library during a login into an error.
//!
//! It unwraps what a server's plugin sends: for PARSEC without a password, say, or for a second
//! change of plugin. Which plugin a server will ask for cannot be known beforehand.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use futures::FutureExt;

tokio::task_local!(static LOGGING_IN: ());

/// `None` if the login panicked. Other panics are reported as ever.
pub async fn guarded<T>(login: impl Future<Output = T>) -> Option<T> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if LOGGING_IN.try_with(|()| ()).is_err() {
                report(panic);
            }
        }));
    });
    LOGGING_IN.scope((), AssertUnwindSafe(login).catch_unwind()).await.ok()
}
