#![no_main]

use spanferry::internal::db::embedded;

libfuzzer_sys::fuzz_target!(|ddl: &str| drop(embedded::in_memory(ddl)));
