//! Which statements leave a table's values alone, and what the others do to a job.

use serde_json::json;
use spanferry::internal::format::ticdc::{Column, Ddl, Encoding, Manifest, Table};
use spanferry::job::PipelineFile;

use super::source::{CANAL, Feed, definition, spelt};
use super::{pipeline, table};

const ADD_COLUMN: Ddl = Ddl(5);
const NAME: &str = "name varchar(9)";

/// `parents` has one row.
fn filled() -> Feed {
    let feed = Feed::new();
    feed.file("parents/1/CDC000001", &["2 >1|a"]);
    feed
}

fn parents(columns: &[&str]) -> Table {
    table("parents", &[&["id int"], columns].concat())
}

#[tokio::test]
async fn only_a_statement_that_is_known_to_keep_values_is_passed() {
    let (wider, widest) = (&[NAME, "n int"][..], &[NAME, "n int", "m decimal(5,2)"][..]);
    for (kind, clauses, columns, is_harmless) in [
        (5, "ADD COLUMN `n` INT", wider, true),
        (5, "add n int default null comment 'not, default'", wider, true),
        (5, "ADD COLUMN IF NOT EXISTS n INT /* NOT NULL */ AFTER id", wider, true),
        (61, "ADD n INT, ADD INDEX i (id, name), ALGORITHM = INSTANT", wider, true),
        (61, "ADD COLUMN (n INT, m DECIMAL(5, 2) DEFAULT NULL)", widest, true),
        (61, "ADD (n INT CHECK (n IS NOT NULL OR 1), m DECIMAL(5,2), KEY (n))", widest, true),
        (7, "ADD INDEX i (name)", &[NAME], true),
        (6, "DROP COLUMN name", &[], true),
        (12, "MODIFY name VARCHAR(20)", &["name varchar(20)"], true),
        (12, "CHANGE name name TEXT", &["name text"], true),
        (5, "ADD n INT DEFAULT 7", wider, false),
        (5, "ADD n INT DEFAULT (7)", wider, false),
        (5, "ADD n INT NOT NULL", wider, false),
        (5, "ADD n INT GENERATED ALWAYS AS (id + 1) VIRTUAL", wider, false),
        (5, "ADD n INT /*!80000 DEFAULT 7 */", wider, false),
        (5, "ADD COLUMN (n INT DEFAULT 7)", wider, false),
        (61, "ADD COLUMN (n INT, m DECIMAL(5, 2) DEFAULT 7)", widest, false),
        (5, "ADD n INT /*T![auto_rand] AUTO_RANDOM(5) */", wider, false),
        (61, "DROP name, ADD name VARCHAR(9)", &[NAME], false),
        (12, "MODIFY name VARCHAR(3)", &["name varchar(3)"], false),
        (12, "MODIFY name CHAR(9)", &["name char(9)"], false),
        (12, "RENAME COLUMN name TO title", &["title varchar(9)"], false),
        (64, "REORGANIZE PARTITION p INTO (PARTITION q VALUES IN (2))", &[NAME], false),
        (200, "DO SOMETHING NEW", &[NAME], false),
    ] {
        let (feed, query) = (filled(), format!("ALTER TABLE `shop`.`parents` {clauses}"));
        feed.state(parents(columns), 5, Ddl(kind), &query);
        if is_harmless {
            feed.run("").await;
        } else {
            assert!(feed.failure().await.starts_with(&format!("`{query}` at version 5")));
            feed.run("skip_ddl = [5]").await;
        }
        assert_eq!(feed.rows("parents").await, ["1|a"], "{query}");
    }
}

#[test]
fn only_a_wider_type_keeps_a_columns_values() {
    let column =
        |declared: &str| table("t", &["id int", &format!("c {declared}")]).columns[1].clone();
    for (old, new, keeps) in [
        ("int", "bigint", true),
        ("int unsigned", "bigint", true),
        ("int", "bigint unsigned", false),
        ("int unsigned", "int", false),
        ("bigint", "int", false),
        ("int", "varchar(20)", false),
        ("decimal(9,2)", "decimal(12,2)", true),
        ("decimal(9,2)", "decimal(12,4)", true),
        ("decimal(9)", "decimal(11,2)", true),
        ("decimal(9,2)", "decimal(10,4)", false),
        ("decimal(9,2)", "decimal(9,1)", false),
        ("decimal(9,2)", "decimal(12,1)", false),
        ("float", "double", false),
        ("binary(4)", "binary(8)", false),
        ("varchar(200)", "tinytext", false),
        ("enum('a')", "enum('a','b')", true),
        ("enum('a','b')", "enum('b')", false),
        ("datetime", "datetime(3)", true),
        ("datetime(3)", "datetime", false),
        ("datetime", "timestamp", false),
    ] {
        assert_eq!(column(new).holds_all_of(&column(old)), keeps, "{old} to {new}");
    }
}

#[tokio::test]
async fn definitions_tell_of_a_change_whose_statement_was_left_out() {
    let feed = filled();
    let required = json!({"ColumnName": "n", "ColumnType": "INT", "ColumnNullable": "false"});
    let required: Column = serde_json::from_value(required).unwrap();
    let columns = [parents(&[NAME]).columns, vec![required]].concat();
    feed.state(Table::new("shop", "parents", columns), 5, Ddl::NONE, "");
    assert!(
        feed.failure().await.starts_with("a new definition without its statement at version 5")
    );
}

fn expire(feed: &Feed) {
    std::fs::remove_dir_all(feed.project.path("feed/shop/parents")).unwrap();
}

#[tokio::test]
async fn a_definition_is_compared_with_one_whose_file_has_expired() {
    for (columns, is_harmless) in
        [(&[NAME][..], true), (&[NAME, "n int"], true), (&["name varchar(3)"], false)]
    {
        let feed = filled();
        feed.run("").await;
        expire(&feed);
        feed.state(parents(columns), 5, Ddl::NONE, "");
        if is_harmless {
            feed.run("").await;
        } else {
            assert!(feed.failure().await.contains("without its statement at version 5"));
        }
    }
}

#[tokio::test]
async fn a_definition_whose_predecessor_is_lost_stops_the_job() {
    let feed = filled();
    feed.run("").await;
    expire(&feed);
    // As in the state of a release that kept no copies.
    let state = PipelineFile::parse(&pipeline(CANAL), feed.project.folder(), &|_| None);
    let copies = feed.project.path(&state.unwrap().state.path).join("source/schemas");
    std::fs::remove_dir_all(copies).unwrap();
    feed.state(parents(&[NAME]), 5, Ddl::NONE, "");
    assert!(feed.failure().await.contains("without its statement at version 5"));
    feed.run("skip_ddl = [5]").await;
}

#[tokio::test]
async fn a_dropped_database_stops_the_job_though_its_tables_files_have_expired() {
    let feed = filled();
    feed.run("").await;
    std::fs::remove_dir_all(feed.project.path("feed/shop")).unwrap();
    feed.state(table("", &[]), 5, Ddl::DROP_DATABASE, "DROP DATABASE shop");
    assert!(feed.failure().await.contains("DROP DATABASE shop"));
}

const OLD_VALUES: &str = "the target still has the old values of `name`";

/// `parents` loses `name` at version 5. Then its row is deleted and inserted again.
fn without_name() -> Feed {
    let feed = filled();
    feed.state(parents(&[]), 5, Ddl(6), "ALTER TABLE parents DROP name");
    feed.raw("parents/5/CDC000001", &spelt(&Encoding::default(), &parents(&[]), &["6 1>", "7 >1"]));
    feed
}

fn add_name(feed: &Feed, table: &str) {
    let query = format!("ALTER TABLE {table} ADD name VARCHAR(9)");
    feed.state(definition(table), 20, ADD_COLUMN, &query);
}

#[tokio::test]
async fn a_column_that_comes_back_does_not_keep_its_old_values() {
    for has_expired in [false, true] {
        let feed = without_name();
        if has_expired {
            feed.run("").await;
            expire(&feed);
        }
        add_name(&feed, "parents");
        feed.file("parents/20/CDC000001", &["21 >2|b"]);
        let error = feed.failure().await;
        assert!(error.contains("at version 20") && error.contains(OLD_VALUES), "{error}");
        let remedy = ["DROP COLUMN name", "ADD COLUMN name STRING(9)"];
        feed.target.alter(&remedy.map(|it| format!("ALTER TABLE parents {it}"))).await.unwrap();
        feed.run("skip_ddl = [20]").await;
        assert_eq!(feed.rows("parents").await, ["1|NULL", "2|b"]);
    }
}

#[tokio::test]
async fn a_column_that_comes_back_is_noticed_after_a_rename() {
    let feed = without_name();
    let query = "RENAME TABLE parents TO elders";
    feed.state(table("elders", &["id int"]), 10, Ddl::RENAME_TABLE, query);
    add_name(&feed, "elders");
    let source = format!("{CANAL}[mapping.tables.elders]\nrename = 'parents'");
    let error = super::consume(&feed.project, &source, &feed.target).await.unwrap_err().to_string();
    assert!(error.contains("at version 20") && error.contains(OLD_VALUES), "{error}");
}

#[tokio::test]
async fn a_column_that_comes_back_is_noticed_in_an_archive_unless_a_copy_follows() {
    let feed = without_name();
    feed.project.write("feed/spanferry.json", Manifest::new(Default::default()).render());
    add_name(&feed, "parents");
    assert!(feed.failure().await.contains(OLD_VALUES));
    feed.state(definition("parents"), 30, Ddl::TRUNCATE, "TRUNCATE parents");
    feed.file("parents/30/CDC000001", &["31 >1|NULL"]);
    feed.run("").await;
    assert_eq!(feed.rows("parents").await, ["1|NULL"]);
}

#[tokio::test]
async fn a_column_that_comes_back_with_no_schema_file_is_noticed_by_its_rows() {
    // Without the statement, TiCDC goes back to the folder that had the same columns.
    let feed = without_name();
    feed.file("parents/1/CDC000002", &["21 >2|b"]);
    assert!(feed.failure().await.starts_with("a return to earlier columns at version 6"));
    assert_eq!(feed.rows("parents").await.len(), 1);
    assert_eq!(feed.run("skip_ddl = [6]").await[0], 4);
    assert_eq!(feed.rows("parents").await[1], "2|b");
}

#[tokio::test]
async fn a_table_that_is_new_or_not_migrated_may_change_in_any_way() {
    let feed = filled();
    let change = |name: &str| {
        let query = format!("ALTER TABLE {name} ADD n INT DEFAULT 7");
        feed.state(table(name, &["id int", NAME, "n int"]), 6, ADD_COLUMN, &query);
    };
    feed.state(definition("fresh"), 5, Ddl::CREATE_TABLE, "CREATE TABLE fresh (id INT)");
    ["fresh", "kids"].into_iter().for_each(change);
    assert!(feed.failure().await.contains("rows of shop.kids"));
    feed.run("[mapping]\ndrop_tables = ['kids']").await;
}

#[tokio::test]
async fn a_renamed_table_keeps_its_rows_only_where_the_mapping_follows_it() {
    let feed = filled();
    feed.state(
        definition("elders"),
        5,
        Ddl::RENAME_TABLE,
        "RENAME TABLE `shop`.`parents` TO elders",
    );
    feed.file("elders/5/CDC000001", &["6 >2|b"]);
    assert!(feed.failure().await.contains("map both names to one table"));
    let mapping = "[mapping.tables.elders]\nrename = 'parents'";
    feed.run(mapping).await;
    assert_eq!(feed.rows("parents").await, ["1|a", "2|b"]);
    feed.state(definition("elders"), 7, Ddl::TRUNCATE, "TRUNCATE elders");
    feed.run(mapping).await;
    assert_eq!(feed.rows("parents").await, [""; 0]);
}

#[tokio::test]
async fn a_table_that_takes_the_name_of_another_stops_the_job() {
    for query in ["RENAME TABLE fresh TO parents", "RENAME TABLE parents TO old, fresh TO parents"]
    {
        let feed = filled();
        feed.state(definition("parents"), 6, Ddl::RENAME_TABLES, query);
        feed.file("parents/6/CDC000001", &["7 >3|c"]);
        assert!(feed.failure().await.contains("replace the rows of parents with those of fresh"));
        assert_eq!(feed.rows("parents").await, ["1|a"]);
    }
}

#[tokio::test]
async fn a_truncate_takes_no_rows_of_a_table_that_shares_its_target() {
    let feed = filled();
    feed.state(definition("others"), 1, Ddl::NONE, "");
    feed.state(definition("others"), 5, Ddl::TRUNCATE, "TRUNCATE others");
    let source = "protocol = 'canal-json'\n[mapping.tables.others]\nrename = 'parents'";
    let error = super::consume(&feed.project, source, &feed.target).await.unwrap_err().to_string();
    assert!(error.contains("holds the rows of shop.parents too"), "{error}");
    assert_eq!(feed.rows("parents").await, ["1|a"]);
}

#[tokio::test]
async fn a_dropped_table_leaves_no_rows_and_a_dropped_database_stops_the_job() {
    let feed = filled();
    feed.run("").await;
    assert_eq!(feed.rows("parents").await, ["1|a"]);
    feed.state(definition("parents"), 5, Ddl::DROP_TABLE, "DROP TABLE parents");
    feed.run("").await;
    assert_eq!(feed.rows("parents").await, [""; 0]);

    let feed = filled();
    feed.state(table("", &[]), 5, Ddl::DROP_DATABASE, "DROP DATABASE shop");
    assert!(feed.failure().await.contains("DROP DATABASE shop"));
}

#[tokio::test]
async fn a_table_that_is_made_again_starts_empty_though_its_old_files_have_expired() {
    let feed = filled();
    feed.run("").await;
    std::fs::remove_dir_all(feed.project.path("feed/shop/parents")).unwrap();
    feed.state(definition("parents"), 5, Ddl::CREATE_TABLE, "CREATE TABLE parents (id INT)");
    feed.file("parents/5/CDC000001", &["6 >2|b"]);
    feed.run("").await;
    assert_eq!(feed.rows("parents").await, ["2|b"]);
}
