#![no_main]

use spanferry::internal::db::mysql::fuzz;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = fuzz::events(bytes);
    let _ = str::from_utf8(bytes).map(fuzz::text);
});
