//! The `spanferry` command.

fn main() -> std::process::ExitCode {
    keep_freed_memory();
    spanferry::cli::main()
}

/// glibc keeps free memory up to twice the largest block that was ever freed. Below this size it
/// would give back each epoch's buffers, and the next epoch would fault them in again.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}
