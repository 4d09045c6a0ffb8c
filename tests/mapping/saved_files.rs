//! Pipeline, DDL and mapping files as editors save them.

use serde_json::json;

use super::job::{EMBEDDED, event, outcomes, pipeline, project, rows};

const DDL: &str = "-- Café\nCREATE TABLE people (\n  id INT64,\n  given STRING(9),\n  shard STRING(9)\n) PRIMARY KEY (id, shard);\n";
const SESSION: &str = r#"{
    "SrcSchema": {"t": {"Name": "usagers", "ColDefs": {"a": {"Name": "id"}, "b": {"Name": "prénom"}}}},
    "SpSchema": {"t": {"Name": "people", "ColDefs": {"a": {"Name": "id"}, "b": {"Name": "name"}}}}
}
"#;

const OVERRIDES: &str = r#"{
    "renamedColumns": {"people": {"name": "given"}, "élèves": {}}
}
"#;
const SHARDS: &str = r#"# In HOCON
shardConfigs = [
    { streamId = "shop", dbName = "shop", logicalShardId = "été" }
]
"#;
const CONTEXT: &str = r#"{
    "SchemaToShardId": {"other": "Noël"}
}
"#;
const MAPPING: &str = "# Café
session_file = 'ma sëssion.JSON'
overrides_file = 'overrides.json'
shards_file = 'shards.conf'
transformation_context_file = 'context.json'
shard_column = 'shard'";

fn files() -> [(&'static str, String); 6] {
    [
        ("p.toml", pipeline(EMBEDDED, MAPPING)),
        ("schema.sql", DDL.into()),
        ("ma sëssion.JSON", SESSION.into()),
        ("overrides.json", OVERRIDES.into()),
        ("shards.conf", SHARDS.into()),
        ("context.json", CONTEXT.into()),
    ]
}

#[test]
fn marks_encodings_and_line_ends_make_no_difference() {
    let ways: [fn(&str) -> Vec<u8>; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\n\n{}", text.replace('\n', " \t\n\n").trim_end()).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.replace('\n', "\r").into(),
    ];
    for save in ways {
        let insert = |table| event(table, "INSERT", 1, json!({"id": 1, "prénom": "Zoë"}));
        let project = project("", "", &["usagers", "other.usagers"].map(insert));
        files().iter().for_each(|(name, text)| _ = project.write(name, save(text)));
        assert_eq!(outcomes(&project, &["run", "p.toml"], 0), [2, 0, 0, 0, 0]);
        assert_eq!(rows(&project, "target.db", "people"), ["1|Zoë|Noël", "1|Zoë|été"]);
    }
}

#[test]
fn a_file_that_is_cut_or_in_another_encoding_is_named() {
    let latin1 = |text: &str| text.chars().map(|letter| letter as u8).collect::<Vec<_>>();
    for (name, text) in files() {
        let last_mark = text.rfind(['\'', '"', ')']).unwrap();
        for damaged in [latin1(&text), text.as_bytes()[..last_mark].to_vec()] {
            let project = project("", "", &[]);
            files().iter().for_each(|(name, text)| _ = project.write(name, text));
            project.write(name, damaged);
            let done = project.run(&["run", "p.toml"]).expect(2);
            assert!(done.stderr.contains(name) && done.stderr.contains("line "), "{done:?}");
        }
    }
}

#[test]
fn a_folder_in_place_of_a_file_is_wrong_usage() {
    let error = project("", "", &[]).run(&["run", "input"]).expect(2).stderr;
    assert!(error.contains("input cannot be used: it is a folder"), "{error}");
}
