//! The `spanferry` command.

fn main() -> std::process::ExitCode {
    spanferry::cli::main()
}
