//! The binary's allocator, which the benchmarks share.

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Buffers pass from thread to thread, so one arena reuses what several would each fault in anew.
/// That is a third fewer page faults. jemalloc reads this symbol as a C string.
#[allow(unsafe_code, reason = "jemalloc takes its options from no safe call")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static OPTIONS: &[u8; 51] = b"narenas:1,bin_shards:1-1024:4,dirty_decay_ms:30000\0";
