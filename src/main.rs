//! The `spanferry` command.

#[cfg(feature = "jemalloc")]
mod allocator;

fn main() -> std::process::ExitCode {
    spanferry::cli::main()
}
