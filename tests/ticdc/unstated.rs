//! Options that the files do not tell, and the pipeline file does not state.

use spanferry::internal::db::embedded;
use spanferry::internal::format::ticdc::{CsvOptions, Ddl, Manifest};

use super::source::Feed;
use super::{consume, table};
use crate::support::Project;

const HEAD: &str = r#""I","things","shop",5,"#;

/// A table with one column of these types beside its key, and one line.
fn feed(declared: &str, held: &str, line: &str) -> Feed {
    let ddl = format!("CREATE TABLE things (id INT64, it {held}) PRIMARY KEY (id)");
    let feed = Feed { project: Project::new(), target: embedded::in_memory(&ddl).unwrap() };
    feed.state(table("things", &["id int", &format!("it {declared}")]), 1, Ddl::NONE, "");
    feed.checkpoint(100);
    feed.project.write("feed/shop/things/1/CDC000001.csv", format!("{line}\r\n"));
    feed.project.write("feed/shop/things/1/meta/CDC.index", "CDC000001.csv\n");
    feed
}

async fn read(feed: &Feed, stated: &str) -> Result<Vec<String>, String> {
    let ran = consume(&feed.project, &format!("protocol = 'csv'\n{stated}"), &feed.target).await;
    ran.map_err(|fault| fault.to_string())?;
    Ok(feed.rows("things").await)
}

#[tokio::test]
async fn a_record_that_depends_on_one_stops_the_job_until_it_is_stated() {
    let (text, time) = ("STRING(MAX)", r#"1,"2025-01-01 09:00:00""#);
    let hex = "csv.binary_encoding_method = 'hex'";
    for (declared, held, line, stated, row) in [
        ("timestamp", "TIMESTAMP", time, "time_zone = 'Asia/Tokyo'", "1|2025-01-01T00:00:00Z"),
        ("text", text, "1,", "csv.null = ''", "1|NULL"),
        ("text", text, "1,(nil)", "csv.null = '(nil)'", "1|NULL"),
        ("double", "FLOAT64", "1,NaN", "csv.null = 'NaN'", "1|NULL"),
        ("blob", text, r#"1,"6869""#, &*format!("{hex}\n[mapping]\nrules = ['utf8']"), "1|hi"),
        ("text", text, r"I,things,shop,5,1,a\,b", "csv.quote = ''", "1|a,b"),
        ("text", text, "'I','things','shop',5,1,'a'", "csv.quote = \"'\"", "1|a"),
        ("text", text, r#""I";"things";"shop";5;1;"a""#, "csv.delimiter = ';'", "1|a"),
    ] {
        let head = if line.contains("things") { "" } else { HEAD };
        let feed = feed(declared, held, &format!("{head}{line}"));
        let (key, error) = (stated.split(' ').next().unwrap(), read(&feed, "").await.unwrap_err());
        assert!(error.contains(&format!("set `source.{key}`")), "{error}");
        assert_eq!(read(&feed, stated).await.unwrap(), [row]);
    }
}

#[tokio::test]
async fn a_record_that_has_one_meaning_needs_none() {
    for (declared, fields, row) in [
        ("timestamp", r"1,\N", "1|NULL"),
        ("text", r#"1,"""#, "1|"),
        ("text", r#"1,"NULL""#, "1|NULL"),
        ("text", r#"false,1,"a""#, "1|a"),
    ] {
        let feed = feed(declared, "STRING(MAX)", &format!("{HEAD}{fields}"));
        assert_eq!(read(&feed, "").await.unwrap(), [row]);
    }
}

#[tokio::test]
async fn a_file_that_was_saved_again_is_read_unless_a_value_may_be_cut() {
    const NAMES: &str =
        "ticdc-meta$operation,ticdc-meta$table,ticdc-meta$schema,ticdc-meta$commit-ts,id,it";
    let row = format!(r#"{HEAD}1,"a""#);
    let quoted = format!("\"{}\"", NAMES.replace(',', "\",\""));
    let semicolons = format!("{NAMES}\r\n{row}\r\n").replace(',', ";");
    for (declared, text, stated, wanted) in [
        ("text", row.clone(), "", Ok("1|a")),
        ("text", format!(r"{HEAD}1,\N"), "", Ok("1|NULL")),
        ("text", format!("\u{feff}{quoted}\n{row}\n "), "", Ok("1|a")),
        ("text", format!(r#"{HEAD}1,"a"#), "wait_seconds = 0", Err("in the middle of a record")),
        ("int", format!("{HEAD}1,12"), "", Ok("1|12")),
        ("text", format!("{row}\r{row}\r"), "wait_seconds = 0", Err("CR alone")),
        ("text", semicolons, "csv.delimiter = ','", Err("its header has another delimiter")),
    ] {
        let feed = feed(declared, "STRING(MAX)", "");
        feed.project.write("feed/shop/things/1/CDC000001.csv", &text);
        match (read(&feed, stated).await, wanted) {
            (Ok(rows), Ok(row)) => assert_eq!(rows, [row]),
            (Err(error), Err(words)) => assert!(error.contains(words), "{error}"),
            (found, _) => panic!("{text}: {found:?}"),
        }
    }
}

#[tokio::test]
async fn a_last_number_without_a_line_end_is_read_once_nothing_can_complete_it() {
    let (file, index) = ("feed/shop/things/1/CDC000001.csv", "feed/shop/things/1/meta/CDC.index");
    let feed = feed("int", "INT64", "");
    feed.project.write(file, format!("{HEAD}1,12"));
    feed.checkpoint(5);
    assert_eq!(read(&feed, "").await.unwrap(), [""; 0]);

    // After a crash, the row is written again: in the next file, or in the next day's folder.
    feed.checkpoint(100);
    let refused = async || {
        let error = read(&feed, "wait_seconds = 0").await.unwrap_err();
        assert!(error.contains("may repeat that row"), "{error}");
    };
    let tomorrow = "feed/shop/things/1/2025-01-02";
    feed.project.write(&format!("{tomorrow}/CDC000001.csv"), format!("{HEAD}1,123\r\n"));
    feed.project.write(&format!("{tomorrow}/meta/CDC.index"), "CDC000001.csv\n");
    refused().await;
    std::fs::remove_dir_all(feed.project.path(tomorrow)).unwrap();
    let second = file.replace("01.csv", "02.csv");
    feed.project.write(&second, format!("{HEAD}1,123\r\n"));
    feed.project.write(index, "CDC000002.csv\n");
    refused().await;

    feed.project.write(&second, format!("{}2,34", HEAD.replace('5', "6")));
    assert_eq!(read(&feed, "").await.unwrap(), ["1|12", "2|34"]);
}

#[tokio::test]
async fn an_archive_of_our_own_states_them_itself() {
    let golden = include_bytes!("golden/manifest-1.json");
    assert_eq!(Manifest::new(CsvOptions::default()).render(), golden);
    assert!(Manifest::parse(br#"{"format":2}"#).unwrap_err().contains("newer"));
    let feed = feed("timestamp", "TIMESTAMP", &format!(r#"{HEAD}1,"2025-01-01 09:00:00""#));
    feed.project.write("feed/spanferry.json", golden);
    assert_eq!(read(&feed, "").await.unwrap(), ["1|2025-01-01T09:00:00Z"]);
}
