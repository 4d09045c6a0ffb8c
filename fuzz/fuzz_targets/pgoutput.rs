#![no_main]

use spanferry::internal::db::postgres::parse_pgoutput;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(parse_pgoutput(bytes)));
