//! Standard output for results, standard error for people. A closed pipe is no error.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Logs to standard error, as `SPANFERRY_LOG` says. A terminal has the progress bar instead, so
/// there the default is warnings alone.
pub fn start_logging() {
    let on_terminal = std::io::stderr().is_terminal();
    let usual = if on_terminal { "warn" } else { "warn,spanferry=info" };
    let filter = EnvFilter::try_from_env("SPANFERRY_LOG").unwrap_or_else(|_| EnvFilter::new(usual));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(on_terminal)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// Writes a line of the result to standard output.
pub fn print(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Writes the result to standard output as one JSON object.
pub fn print_json(result: &impl serde::Serialize) {
    match serde_json::to_string(result) {
        Ok(json) => print(json),
        Err(error) => tell(format_args!("error: cannot write the result as JSON: {error}")),
    }
}

/// Writes a line to standard error.
pub fn tell(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Asks a person, if there is one at a terminal.
pub fn is_confirmed(question: &str) -> bool {
    let (input, mut answer) = (std::io::stdin(), String::new());
    if input.is_terminal() {
        tell(format_args!("{question} [y/N]"));
        let _ = input.read_line(&mut answer);
    }
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// SIGINT and SIGTERM, from the moment that this is made.
pub struct Signals(Vec<Signal>);

impl Signals {
    pub fn new() -> Self {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
        Self(kinds.into_iter().filter_map(|kind| signal(kind).ok()).collect())
    }

    pub async fn next(&mut self) {
        std::future::poll_fn(|context| {
            let has_come = self.0.iter_mut().any(|stream| stream.poll_recv(context).is_ready());
            if has_come { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
