//! `from-template`.

use std::path::Path;

use spanferry::job::PipelineFile;

use crate::support::{Finished, Project};

const REQUIRED: [&str; 3] = ["projectId=p", "instanceId=i", "databaseId=shop_db"];

fn translate(words: &[&str]) -> Finished {
    Project::new().run(&[&["from-template"], words].concat())
}

/// The settings, without comments or the rules that every file has.
fn settings(text: &str) -> toml::Table {
    let mut table: toml::Table = text.parse().unwrap();
    table["mapping"].as_table_mut().unwrap().remove("rules");
    table
}

#[test]
fn each_of_the_35_parameters_becomes_a_setting_or_a_note() {
    let translated = [
        "inputFilePattern=gs://in/stream/",
        "gcsPubSubSubscription=projects/p/subscriptions/s",
        "streamName=projects/p/locations/l/streams/s",
        "spannerHost=https://batch-spanner.googleapis.com",
        "spannerPriority=LOW",
        "shadowTablePrefix=ghost",
        "shouldCreateShadowTables=False",
        "shadowTableSpannerInstanceId=j",
        "shadowTableSpannerDatabaseId=shadows",
        "deadLetterQueueDirectory=gs://out/dlq/",
        "roundJsonDecimals=true",
        "sessionFilePath=gs://out/it's \"${here}\".json",
        "transformationContextFilePath=context.json",
        "sourceConfigURL=shards.conf",
        "schemaOverridesFilePath=",
        "tableOverrides=[{a, b},{c,d}]",
        "columnOverrides=[{a.x, a.y}]",
    ];
    let noted = [
        "rfcStartDateTime=1970-01-01T00:00:00.00Z",
        "runMode=retryDLQ",
        "inputFileFormat=avro",
        "datastreamSourceType=mysql",
        "dataStreamRootUrl=https://datastream.googleapis.com/",
        "directoryWatchDurationInMinutes=10",
        "fileReadConcurrency=30",
        "dlqGcsPubSubSubscription=projects/p/subscriptions/d",
        "dlqRetryMinutes=1",
        "dlqMaxRetryCount=5",
        "filteredEventsDirectory=gs://out/filtered",
        "transformationJarPath=gs://out/a.jar",
        "transformationClassName=com.example.A",
        "transformationCustomParameters=a=1,b=2",
        "failureInjectionParameter={\"a\":1,\"b\":2}",
    ];
    let words = [&REQUIRED[..], &translated, &noted].concat();
    assert_eq!(words.len(), 35);
    let done = translate(&words).expect(0);
    let expected = toml::toml! {
        name = "shop-db"
        [source]
        kind = "datastream"
        path = "gs://in/stream/"
        subscription = "projects/p/subscriptions/s"
        stream_name = "projects/p/locations/l/streams/s"
        [target]
        kind = "spanner"
        database = "projects/p/instances/i/databases/shop_db"
        shadow_database = "projects/p/instances/j/databases/shadows"
        shadow_prefix = "ghost_"
        create_shadow_tables = false
        priority = "low"
        endpoint = "https://batch-spanner.googleapis.com"
        exclude_from_change_streams = true
        [mapping]
        session_file = "gs://out/it's \"$${here}\".json"
        table_overrides = "[{a, b},{c,d}]"
        column_overrides = "[{a.x, a.y}]"
        shards_file = "shards.conf"
        transformation_context_file = "context.json"
        requires_step = true
        merge_schemas = true
        [dead_letters]
        path = "gs://out/dlq"
        [state]
        path = "gs://out/dlq/state"
    };
    assert_eq!(settings(&done.stdout), expected);
    assert!(done.stdout.contains("\"round_json\""));
    PipelineFile::parse(&done.stdout, Path::new("."), &|_| None).unwrap();
    for (name, _) in noted.map(|word| word.split_once('=').unwrap()) {
        assert!(done.stderr.contains(name) && done.stdout.contains(name), "{name}");
    }

    for joined in [words.join(","), words.join(",\n  ") + ",", format!("^~^{}", words.join("~"))] {
        assert_eq!(translate(&["--parameters", &joined]).expect(0).stdout, done.stdout);
    }
}

#[test]
fn what_the_template_took_from_its_surroundings_is_asked_for() {
    let done = translate(&["instanceId=i", "databaseId=d", "runMode=retryDLQ"]).expect(0);
    let error =
        PipelineFile::parse(&done.stdout, Path::new("."), &|_| None).unwrap_err().to_string();
    for variable in ["GOOGLE_CLOUD_PROJECT", "DATASTREAM_PATH"] {
        assert!(done.stderr.contains(variable) && error.contains(variable), "{error}");
    }
    let words = [
        &REQUIRED[..],
        &["inputFilePattern=gs://in/a/**/*.avro", "--temp-location=gs://t/", "--project=other"],
    ]
    .concat();
    let file = settings(&translate(&words).expect(0).stdout);
    assert_eq!(file["source"]["path"].as_str(), Some("gs://in/a"));
    assert_eq!(file["source"]["pattern"].as_str(), Some("**/*.avro"));
    assert_eq!(file["dead_letters"]["path"].as_str(), Some("gs://t/dlq"));
}

#[test]
fn a_wrong_parameter_is_named() {
    for (word, expected) in [
        ("inputFilePatern=x", "did you mean `inputFilePattern`?"),
        ("spannerPriority=URGENT", "`spannerPriority` must be one of high, medium, low"),
        ("shadowTableSpannerDatabaseId=s", "goes with"),
        ("instanceId=other", "given twice"),
        ("inputFilePattern=gs://in-*/a", "name one bucket"),
        ("inputFilePattern=gs://in/shop_**", "`**` within a name"),
        ("inputFilePattern=gs://in/[a", "check its brackets"),
        ("runMode", "is not KEY=VALUE"),
    ] {
        let done = translate(&[&REQUIRED[..], &[word]].concat()).expect(2);
        assert!(done.stdout.is_empty() && done.stderr.contains(expected), "{done:?}");
    }
    assert!(translate(&["databaseId=d"]).expect(2).stderr.contains("`instanceId` is required"));
}
