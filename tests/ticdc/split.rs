//! A transaction's net change.

use std::collections::BTreeMap;

use spanferry::internal::format::ticdc::Edit;
use spanferry::internal::model::Row;
use spanferry::internal::sink::storage::split::{Keys, Raw, net};

use super::cells;
use crate::support::show;

/// Rows are `key|unique|plain`, and an edit is `before>after`.
fn netted(edits: &[&str], raw: Raw) -> (Vec<String>, u64) {
    let edit = |text: &&str| {
        let row = |text: &str| (!text.is_empty()).then(|| cells(text));
        let (before, after) = text.split_once('>').unwrap();
        Edit { before: row(before), after: row(after), is_partial: false }
    };
    let net = net(
        edits.iter().map(edit).collect(),
        &Keys { primary: vec![0], unique: vec![vec![1]] },
        raw,
    );
    let side = |row: &Option<Row>| show(row.as_slice()).concat();
    (
        net.edits
            .iter()
            .map(|edit| format!("{}>{}", side(&edit.before), side(&edit.after)))
            .collect(),
        net.superseded,
    )
}

#[track_caller]
fn assert_nets(edits: &[&str], raw: Raw, expected: &[&str], superseded: u64) {
    assert_eq!(
        netted(edits, raw),
        (expected.iter().map(|text| text.to_string()).collect(), superseded)
    );
}

#[test]
fn a_swap_of_unique_values_deletes_both_rows_first() {
    let swap = ["1|a|x>1|t|x", "2|b|x>2|a|x", "1|t|x>1|b|x"];
    assert_nets(&swap, Raw::None, &["1|a|x>", "2|b|x>", ">1|b|x", ">2|a|x"], 1);
    assert_nets(&swap, Raw::All, &["1|a|x>1|b|x", "2|b|x>2|a|x"], 1);
}

#[test]
fn null_counts_as_a_value_of_a_unique_key() {
    let edits = ["1|NULL|x>1|NULL|y", "2|NULL|x>2|a|x", "3|b|x>3|NULL|x"];
    assert_nets(
        &edits,
        Raw::None,
        &["2|NULL|x>", "3|b|x>", "1|NULL|x>1|NULL|y", ">2|a|x", ">3|NULL|x"],
        0,
    );
}

#[test]
fn a_chain_of_key_changes_leaves_both_rows() {
    assert_nets(
        &["2|b|x>3|b|x", "1|a|x>2|a|x"],
        Raw::None,
        &["2|b|x>", "1|a|x>", ">2|a|x", ">3|b|x"],
        0,
    );
    assert_nets(&["2|b|x>3|b|x"], Raw::All, &["2|b|x>3|b|x"], 0);
    assert_nets(&["2|b|x>3|b|x"], Raw::OfUniqueKeys, &["2|b|x>", ">3|b|x"], 0);
}

#[test]
fn a_row_that_comes_and_goes_leaves_nothing() {
    assert_nets(&[">1|a|x", "1|a|x>1|a|y", "1|a|y>"], Raw::None, &[], 3);
    assert_nets(&["1|a|x>", ">1|a|y"], Raw::None, &["1|a|x>1|a|y"], 1);
}

#[test]
fn any_transaction_applies_row_by_row_without_a_duplicate() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let start: BTreeMap<u8, u8> = (0..3).map(|key| (key, key)).collect();
        let (mut source, mut edits) = (start.clone(), Vec::new());
        for _ in 0..8 {
            let old = source.remove_entry(&random.u8(..5));
            let is_free =
                |(key, unique): &(u8, u8)| source.iter().all(|row| row.0 != key && row.1 != unique);
            let new = Some((random.u8(..5), random.u8(..5))).filter(is_free);
            source.extend(new);
            let text = |row: Option<(u8, u8)>| {
                row.map_or(String::new(), |(key, unique)| format!("{key}|{unique}"))
            };
            edits.extend(old.or(new).map(|_| format!("{}>{}", text(old), text(new))));
        }
        let mut copy = start;
        for edit in netted(&edits.iter().map(String::as_str).collect::<Vec<_>>(), Raw::None).0 {
            let row = |text: &str| {
                text.split_once('|')
                    .map(|(key, unique)| (key.parse().unwrap(), unique.parse().unwrap()))
            };
            let (old, new) = edit.split_once('>').map(|(old, new)| (row(old), row(new))).unwrap();
            assert_eq!(old.and_then(|(key, _)| copy.remove_entry(&key)), old, "seed {seed}");
            assert!(
                new.is_none_or(|new| copy.iter().all(|row| *row.0 != new.0 && *row.1 != new.1)),
                "seed {seed}"
            );
            copy.extend(new);
        }
        assert_eq!(copy, source, "seed {seed}");
    }
}
