//! Damaged input never panics, and decodes alike however it arrives.

use super::{avro, gzip, inserts, notes, properties};
use crate::support::sample;

pub fn mutate(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        // The end is where the values are.
        let from_end = random.usize(..=bytes.len()) >> random.u32(..5);
        let (at, byte) =
            (bytes.len() - from_end, *random.choice(b"\0\x01\x7F\x80\xFF\"\\\n,:[{}9-").unwrap());
        let end = bytes.len().min(at + random.usize(..12));
        match random.u32(..5) {
            0 => drop(bytes.splice(at..bytes.len().min(at + 1), [random.u8(..)])),
            1 => drop(bytes.splice(at..end, vec![byte; end - at])),
            2 => bytes.insert(at, byte),
            3 => drop(bytes.drain(at..end)),
            _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        }
    }
    bytes
}

/// Holds mutations of the samples against a property. A failure prints its seed.
pub fn hold(samples: &[Vec<u8>], seeds: u64, property: fn(&[u8])) {
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes = mutate(&samples[random.usize(..samples.len())], &mut random);
        assert!(std::panic::catch_unwind(|| property(&bytes)).is_ok(), "seed {seed}");
    }
}

#[test]
fn damaged_files_decode_alike_in_any_pieces_and_their_changes_fit_in_letters() {
    let json = sample::json_lines(&notes(), &inserts(0..3));
    let mut files = avro::files();
    files.extend(std::iter::repeat_n([gzip(&json), json], 10).flatten());
    hold(&files, 4_000, properties::datastream);
}

#[test]
fn a_damaged_flat_event_is_refused_or_comes_back() {
    hold(&[include_bytes!("golden/flat-1.json").into()], 2_000, properties::flat_event);
}
