//! A changefeed that starts its file numbers anew in a folder that the job has read.

use serde_json::json;

use super::source::{Feed, lines};
use crate::files::source::{context, decode, drain};

/// Replaces the folder's files. Each new one inserts one of `ids`.
fn renumber(feed: &Feed, ids: std::ops::Range<u64>) {
    let _ = std::fs::remove_dir_all(feed.project.path("feed/shop/parents/1"));
    for (number, id) in (1..).zip(ids) {
        feed.file(&format!("parents/1/CDC{number:06}"), &[format!("{id} >{id}|a")]);
    }
}

fn rows(ids: impl Iterator<Item = u64>) -> Vec<String> {
    ids.map(|id| format!("{id}|a")).collect()
}

#[tokio::test]
async fn the_new_files_are_read_whether_they_are_fewer_or_more() {
    for count in 1..5 {
        let feed = Feed::new();
        renumber(&feed, 10..13);
        feed.run("").await;
        renumber(&feed, 13..13 + count);
        for _ in 0..2 {
            assert_eq!(feed.run("").await, [3 + count, 3 + count, 0, 0]);
        }
        assert_eq!(feed.rows("parents").await, rows(10..13 + count));
    }
}

#[tokio::test]
async fn a_number_that_expiry_freed_is_read_again() {
    let feed = Feed::new();
    renumber(&feed, 10..13);
    feed.run("").await;
    // TiCDC passes over the names that are still taken.
    feed.file("parents/1/CDC000001", &["13 >13|a"]);
    feed.file("parents/1/CDC000004", &["14 >14|a"]);
    assert_eq!(feed.run("").await, [7, 5, 2, 0]);
    assert_eq!(feed.rows("parents").await, rows(10..15));
}

#[tokio::test]
async fn expiry_alone_costs_nothing_and_a_lost_new_file_stops_the_job() {
    let feed = Feed::new();
    let expire = || std::fs::remove_file(feed.project.path("feed/shop/parents/1/CDC000001.json"));
    renumber(&feed, 10..12);
    feed.run("").await;
    expire().unwrap();
    assert_eq!(feed.run("").await, [2, 2, 0, 0]);
    renumber(&feed, 12..15);
    expire().unwrap();
    assert!(feed.failure().await.contains("CDC000001.json is missing"));
}

#[tokio::test]
async fn a_file_that_was_read_in_part_and_replaced_is_read_whole() {
    for count in 1..4 {
        let feed = Feed::new();
        feed.file("parents/1/CDC000001", &["10 >10|a", "11 >11|a", "100 >99|held"]);
        feed.run("").await;
        let changes: Vec<_> = (12..12 + count).map(|id| format!("{id} >{id}|a")).collect();
        feed.file("parents/1/CDC000001", &changes);
        feed.run("").await;
        assert_eq!(feed.rows("parents").await, rows(10..12 + count));
    }
}

#[tokio::test]
async fn a_bad_line_in_the_place_of_an_earlier_one_has_a_letter_of_its_own() {
    let feed = Feed::new();
    for (bad, severe) in [("old\n", 1), ("new\n", 2)] {
        feed.raw("parents/1/CDC000001", &[bad.as_bytes(), &lines("parents", &["2 >1|a"])].concat());
        assert_eq!(feed.run("").await[3], severe);
    }
}

#[tokio::test]
async fn a_following_source_notices_it_too() {
    for old in [&["10 >10|a"][..], &["10 >10|a", "100 >99|held"]] {
        let feed = Feed::new();
        feed.file("parents/1/CDC000001", old);
        let mut following = context(&feed.project, None, 1);
        following.follow = true;
        let mut source = feed.open(following).await;
        drain(&mut *source).await;
        renumber(&feed, 11..13);
        feed.checkpoint(101);
        let mut ids = Vec::new();
        while ids.last().is_none_or(|id| id != "12") {
            let batches = decode(source.next(1 << 20).await.unwrap().work).batches;
            let changes = batches.iter().flat_map(|batch| &batch.changes);
            ids.extend(changes.map(|change| change.row.view().get(0).to_string()));
            assert!(!ids.iter().any(|id| id == "99"));
        }
        assert_eq!(ids, ["11", "12"]);
    }
}

#[tokio::test]
async fn a_position_of_format_1_learns_what_was_read() {
    let feed = Feed::new();
    renumber(&feed, 10..12);
    let streams = json!({"shop/parents/1/meta/CDC.index": [3, 1]});
    let old = json!({"format": 1, "path": "feed", "streams": streams, "statements": []});
    let (read, position) = drain(&mut *feed.open(context(&feed.project, Some(old), 1)).await).await;
    assert!(read.batches.is_empty());
    renumber(&feed, 12..15);
    let (read, _) = drain(&mut *feed.open(context(&feed.project, Some(position), 2)).await).await;
    assert_eq!(read.batches.iter().map(|batch| batch.changes.len()).sum::<usize>(), 3);
}
