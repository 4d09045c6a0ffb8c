//! Going on with a migration that the template left half done.

use serde_json::{Value as Json, json};

use crate::mapping::job::{event, outcomes};
use crate::support::{Project, Spanner};

const DATA: &str = "
    CREATE TABLE Users (id INT64 NOT NULL, name STRING(9), photo BYTES(9)) PRIMARY KEY (id);
    CREATE TABLE Posts (id INT64 NOT NULL, author INT64,
        FOREIGN KEY (author) REFERENCES Users (id)) PRIMARY KEY (id)";
/// 2025-01-01, when every event took place.
const SECONDS: i64 = 1_735_689_600;

/// As the template makes them.
fn shadow_ddl(prefix: &str) -> String {
    let table = |name| {
        format!(
            "CREATE TABLE {prefix}{name} (id INT64 NOT NULL, timestamp INT64, log_file STRING(MAX),
                log_position INT64) PRIMARY KEY (id);"
        )
    };
    ["Users", "Posts"].map(table).concat()
}

fn letter(mut message: Json, metadata: Json) -> String {
    for (key, value) in metadata.as_object().unwrap() {
        message[format!("_metadata_{key}")] = value.clone();
    }
    format!("{}\n", json!({"message": message, "error_message": "NOT_FOUND: something"}))
}

fn logged(table: &str, position: u64, row: Json) -> String {
    let metadata = json!({
        "stream": "projects/1/locations/l/streams/shop", "timestamp": SECONDS, "source_type": "mysql",
        "read_method": "mysql-cdc-binlog", "schema": "shop", "table": table, "primary_keys": ["id"],
        "change_type": "INSERT", "deleted": false, "uuid": "random", "retry_count": 3,
        "log_file": "mysql-bin.000001", "log_position": position.to_string(),
    });
    letter(row, metadata)
}

fn bulk_loaded(table: &str, is_mutation: bool, row: Json) -> String {
    let metadata = json!({
        "timestamp": SECONDS * 1_000_000, "source_type": "mysql", "table": table,
        "change_type": "UPDATE-INSERT", "spanner_mutation": is_mutation,
    });
    letter(row, metadata)
}

fn take_over(data: &Spanner, shadows: &Spanner, prefix: &str, parameters: &[String]) {
    // The template applied users 1 and 2, and deleted user 3.
    data.execute("INSERT Users (id, name) VALUES (1, 'newest'), (2, 'old')");
    let versions = [(1, 50), (2, 20), (3, 60)]
        .map(|(id, position)| format!("({id}, {SECONDS}, 'mysql-bin.000001', {position})"));
    shadows.execute(&format!(
        "INSERT {prefix}Users (id, timestamp, log_file, log_position) VALUES {}",
        versions.join(", ")
    ));
    let project = Project::new().with_spanner(data);
    let user = |position, id: u64, nick: &str| {
        event("people", "UPDATE-INSERT", position, json!({"id": id, "nick": nick}))
    };
    let input = [
        user(10, 1, "stale"),
        user(50, 1, "newest"),
        user(30, 3, "deleted"),
        user(70, 2, "new"),
        user(80, 4, "author"),
    ];
    project.write("input/shop_people/2025/01/01/00/00/a.jsonl", input.concat());
    let file = "2025/01/01/00/01/error-pane-0-00003-of-00020.json";
    project.write(&format!("dlq/retry/{file}"), logged("Posts", 90, json!({"id": 1, "author": 4})));
    let severe = [
        logged("people", 5, json!({"id": 1, "nick": "staler"})),
        logged("people", 95, json!({"id": 5, "nick": "far too long"})),
        bulk_loaded("people", false, json!({"id": 6, "nick": "bulk"})),
        bulk_loaded("Users", true, json!({"id": 7, "name": "mutation", "photo": "6869"})),
        bulk_loaded("Users", true, json!({"id": 3, "name": "deleted"})),
    ];
    project.write(&format!("dlq/severe/{file}"), severe.concat());
    project.write("dlq/tmp_retry/.temp-beam/half", "{\"mess");

    let database = data.name();
    let common = format!(
        "projectId=test,instanceId={database},databaseId={database},inputFilePattern=input/,\
         deadLetterQueueDirectory=dlq,tableOverrides=[{{people, Users}}],\
         columnOverrides=[{{people.nick, people.name}}],shouldCreateShadowTables=false"
    );
    let words: Vec<_> = ["from-template", &common]
        .into_iter()
        .chain(parameters.iter().map(String::as_str))
        .collect();
    project.write("p.toml", project.run(&words).expect(0).stdout);
    project.run(&["check", "p.toml"]).expect(0);
    for _ in 0..2 {
        assert_eq!(outcomes(&project, &["run", "p.toml"], 3), [3, 3, 0, 5, 0]);
    }
    assert_eq!(outcomes(&project, &["dlq", "replay", "p.toml"], 3), [5, 5, 0, 1, 0]);
    data.alter("ALTER TABLE Users ALTER COLUMN name STRING(20)");
    assert_eq!(outcomes(&project, &["dlq", "replay", "p.toml"], 0), [6, 5, 0, 0, 0]);

    assert_eq!(
        data.rows("SELECT * FROM Users ORDER BY id"),
        [
            "1|newest|NULL",
            "2|new|NULL",
            "4|author|NULL",
            "5|far too long|NULL",
            "6|bulk|NULL",
            "7|mutation|aGk=",
        ]
    );
    assert_eq!(data.rows("SELECT * FROM Posts"), ["1|4"]);
    assert_eq!(
        shadows.rows(&format!("SELECT * FROM {prefix}Users WHERE id = 2")),
        [format!("2|{SECONDS}|mysql-bin.000001|70")]
    );
    assert!(!project.path(&format!("dlq/retry/{file}")).exists());
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn with_shadow_tables_of_any_prefix() {
    let data = Spanner::create(&format!("{DATA}; {}", shadow_ddl("ghost_")));
    take_over(&data, &data, "ghost_", &["shadowTablePrefix=ghost".into()]);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn with_shadow_tables_in_another_database() {
    let (data, shadows) = (Spanner::create(DATA), Spanner::create(&shadow_ddl("shadow_")));
    let place = ["Instance", "Database"]
        .map(|part| format!("shadowTableSpanner{part}Id={}", shadows.name()));
    take_over(&data, &shadows, "shadow_", &place);
}
