//! The commands, a file each.

mod check;
mod cleanup;
mod completions;
mod cutover;
mod demo;
mod dlq;
mod explain;
mod from_template;
mod init;
#[cfg(feature = "server")]
mod job;
mod progress;
mod recopy;
mod reset;
mod reverse;
mod run;
mod schema;
mod selftest;
#[cfg(feature = "server")]
mod serve;
mod status;
mod summary;
mod terminal;
mod verify;

use std::process::ExitCode;

use clap::Parser;

use crate::model::{Classify, ErrorClass, Fault};

/// Moves a live database into Google Cloud Spanner and accounts for every change.
#[derive(Debug, Parser)]
#[command(name = "spanferry", version, after_help = EXIT_STATUSES)]
enum Command {
    /// Writes a small shop to a folder and migrates it; needs no server
    Demo(demo::Args),
    /// Writes a commented pipeline file for a source and a target
    Init(init::Args),
    /// Prints a pipeline file for the parameters of Google's Dataflow template
    FromTemplate(from_template::Args),
    /// Reports every problem that it can find, and writes nothing
    Check(check::Args),
    /// Prints Spanner DDL for a live source
    Schema(schema::Args),
    /// Applies what the source holds, or follows it without end
    Run(run::Args),
    /// Shows the job's stage, what it waits for, its ledger and the next step
    Status(status::Args),
    /// Lists, shows, replays and discards dead letters
    Dlq(dlq::Args),
    /// Prints the job's dataflow as Mermaid or DOT
    Explain(explain::Args),
    /// Compares a live source with the target, row by row
    Verify(verify::Args),
    /// Proves that the target equals a source whose writers have stopped
    Cutover(cutover::Args),
    /// After a cutover with `[rollback]`, applies Spanner's changes to the old database
    Reverse(run::CommonArgs),
    /// Proves that the old database equals a Spanner whose writers have stopped
    Cutback(cutover::CommonArgs),
    /// Copies tables of a live source again
    Recopy(recopy::Args),
    /// Starts a job over
    Reset(reset::Args),
    /// Removes the slot, publication, shadow tables and change stream that the job made
    Cleanup(cleanup::Args),
    /// Tests Google Cloud in an empty database, and prints a report
    Selftest(selftest::Args),
    /// Prints a script that completes commands and options in a shell
    Completions(completions::Args),
    /// Runs many jobs behind an HTTP API and a status page
    #[cfg(feature = "server")]
    Serve(serve::Args),
    /// Manages the jobs of a server
    #[cfg(feature = "server")]
    Job(job::Args),
}

const EXIT_STATUSES: &str = "Exit status: 0 done; 3 a person is needed, as letters remain, rows \
    differ or the job is held up; 2 wrong usage or configuration; 1 any other failure.";

/// How a command ended, short of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    /// A failure that the command has reported itself.
    Failed = 1,
    /// Wrong configuration that the command has reported itself.
    Usage = 2,
    /// Letters remain, rows differ, or the job is held up.
    Attention = 3,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let command = Command::parse();
    terminal::start_logging();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // A job's workers need cores too, and threads that have little to do mostly wake each other.
    if let (Command::Run(_), Ok(cores)) = (&command, std::thread::available_parallelism()) {
        runtime.worker_threads((cores.get() - 1).max(1));
    }
    let runtime = runtime.enable_all().build();
    let runtime = runtime.map_err(|error| Fault::from(CommandError::Threads(error)));
    let result = runtime.and_then(|runtime| {
        let result = runtime.block_on(command.run());
        runtime.shutdown_background();
        result
    });
    let exit = result.unwrap_or_else(|fault| {
        terminal::tell(format_args!("error: {fault}"));
        if fault.class() == ErrorClass::Usage { Exit::Usage } else { Exit::Failed }
    });
    ExitCode::from(exit as u8)
}

impl Command {
    async fn run(self) -> Result<Exit, Fault> {
        match self {
            Self::Demo(args) => demo::run(args).await,
            Self::Init(args) => init::run(args).await,
            Self::FromTemplate(args) => from_template::run(args).await,
            Self::Check(args) => check::run(args).await,
            Self::Schema(args) => schema::run(args).await,
            Self::Run(args) => run::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Dlq(args) => dlq::run(args).await,
            Self::Explain(args) => explain::run(args).await,
            Self::Verify(args) => verify::run(args).await,
            Self::Cutover(args) => cutover::run(args).await,
            Self::Reverse(args) => reverse::run(args).await,
            Self::Cutback(args) => cutover::cut_back(args).await,
            Self::Recopy(args) => recopy::run(args).await,
            Self::Reset(args) => reset::run(args).await,
            Self::Cleanup(args) => cleanup::run(args).await,
            Self::Selftest(args) => selftest::run(args).await,
            Self::Completions(args) => Ok(completions::run(args)),
            #[cfg(feature = "server")]
            Self::Serve(args) => serve::run(args).await,
            #[cfg(feature = "server")]
            Self::Job(args) => job::run(args).await,
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error("{0}; `--yes` accepts that risk")]
    Unconfirmed(&'static str),
    #[error("{0}")]
    Arguments(&'static str),
    #[error("cannot write {0}: {1}; name another file")]
    Unwritable(String, std::io::Error),
    #[error("cannot start threads: {0}")]
    Threads(std::io::Error),
}

impl Classify for CommandError {
    fn class(&self) -> ErrorClass {
        if matches!(self, Self::Threads(_)) { ErrorClass::Failed } else { ErrorClass::Usage }
    }
}
