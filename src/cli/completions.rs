//! `spanferry completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Command, Exit, terminal};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell to print a script for
    shell: Shell,
}

pub fn run(args: Args) -> Exit {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "spanferry", &mut script);
    terminal::print(String::from_utf8_lossy(&script).trim_end());
    Exit::Done
}
