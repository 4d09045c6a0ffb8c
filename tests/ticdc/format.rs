//! Names, schema files and rows, held against TiCDC's published format.

use std::sync::Arc;

use spanferry::internal::format::ticdc::layout::{self, SchemaName, Sequence};
use spanferry::internal::format::ticdc::{
    BinaryEncoding, CsvOptions, Ddl, Edit, Encoding, Protocol, RecordError, RecordReader,
    SchemaFile, Table, Zone,
};
use spanferry::internal::model::{Date, Row, RowBuilder, Timestamp, Value};

use super::{cells, table};
use crate::files::mutations::{hold, mutate};
use crate::files::properties;

const TS: u64 = 445_644_800_000_000_007;

#[test]
fn the_three_checksum_vectors_match() {
    assert_eq!(Table::new("schema1", "", Vec::new()).checksum(), 3_233_644_819);
    let two = r#"{"ColumnName":"col1","ColumnType":"INT","ColumnPrecision":"11"},
        {"ColumnName":"col2","ColumnType":"VARCHAR","ColumnPrecision":"5"}"#;
    let four = r#"{"ColumnName":"Id","ColumnType":"INT","ColumnDefault":10,"ColumnPrecision":"11","ColumnNullable":"false","ColumnIsPk":"true"},
        {"ColumnName":"LastName","ColumnType":"VARCHAR","ColumnDefault":"Default LastName","ColumnPrecision":"128","ColumnNullable":"false"},
        {"ColumnName":"FirstName","ColumnType":"VARCHAR","ColumnDefault":"Default FirstName","ColumnPrecision":"64"},
        {"ColumnName":"Birthday","ColumnType":"DATETIME","ColumnDefault":12345678}"#;
    for (database, columns, checksum) in
        [("test", two, 4_192_708_364), ("schema1", four, 3_752_767_265)]
    {
        let text = format!(
            r#"{{"Table":"table1","Schema":"{database}","TableVersion":5,"TableColumns":[{columns}]}}"#
        );
        let name = |version, checksum| SchemaName { folder: String::new(), version, checksum };
        assert_eq!(
            SchemaFile::parse(&name(5, checksum), text.as_bytes()).unwrap().table.database,
            database
        );
        let wrong = SchemaFile::parse(&name(5, 1), text.as_bytes()).unwrap_err();
        assert_eq!(wrong, format!("its checksum is {checksum}, which is not the one in its name"));
        assert!(SchemaFile::parse(&name(6, checksum), text.as_bytes()).is_err());
    }
}

#[test]
fn a_binary_default_keeps_its_escapes_in_the_checksum() {
    let text = r#"{"Table":"t","Schema":"shop","TableVersion":5,"TableColumns":[
        {"ColumnName":"a","ColumnType":"BIT","ColumnDefault":"\b\ufffd"}]}"#;
    let name = SchemaName { folder: String::new(), version: 5, checksum: 1_439_283_521 };
    assert_eq!(SchemaFile::parse(&name, text.as_bytes()).unwrap().table.columns[0].name, "a");
}

#[test]
fn a_quote_in_a_header_opens_no_field() {
    let (table, encoding) = (table("t", &["a\"b int"]), csv(|csv| csv.output_field_header = true));
    let file = written(&encoding, &table, None, Some(cells("7")));
    assert_eq!(read(&encoding, &table, file.as_bytes()).unwrap(), ["Insert [Int(7)] None"]);
}

#[test]
fn a_schema_file_is_spelt_as_ticdc_spells_it() {
    let table = table(
        "item",
        &["id int unsigned", "price decimal(8,2)", "seen datetime(3)", "size enum('<s>','it''s')"],
    );
    let file = SchemaFile {
        table,
        version: TS,
        query: "TRUNCATE TABLE `item`".into(),
        ddl: Ddl::TRUNCATE,
    };
    assert_eq!(String::from_utf8(file.render()).unwrap(), include_str!("golden/schema-1.json"));
    let name = SchemaName::parse(&file.name().path()).unwrap();
    assert_eq!(SchemaFile::parse(&name, &file.render()), Ok(file));
}

#[test]
fn names_follow_the_layout_and_stay_in_their_folder() {
    let (sequence, newest) =
        Sequence::from_index("d/t/5/77/2023/meta/CDC_12.index", b"CDC_12_000003.csv\n").unwrap();
    assert_eq!(
        (sequence.path(newest + 1), sequence.protocol),
        ("d/t/5/77/2023/CDC_12_000004.csv".into(), Protocol::Csv)
    );
    assert_eq!(Sequence::from_index("d/t/5/meta/CDC.index", b"../CDC000001.json"), None);
    assert_eq!(SchemaName::parse("d/meta/meta/schema_9_5_0000000007.json").unwrap().version, 5);
    assert_eq!(layout::table_folder("..", "a/../b"), "%2E2E/a%2F..%2Fb");
    assert_eq!(layout::parse_metadata(layout::metadata(TS).as_bytes()), Some(TS));
}

fn csv(change: impl FnOnce(&mut CsvOptions)) -> Encoding {
    let mut encoding = Encoding { protocol: Protocol::Csv, ..Encoding::default() };
    change(&mut encoding.csv);
    encoding.csv.validate().unwrap();
    encoding
}

fn written(encoding: &Encoding, table: &Table, before: Option<Row>, after: Option<Row>) -> String {
    let mut out = encoding.header(table);
    encoding.write(table, &Edit { before, after, is_partial: false }, TS, &mut out);
    String::from_utf8(out).unwrap()
}

/// Each record as its operation, its row and its old row.
fn read(encoding: &Encoding, table: &Table, mut file: &[u8]) -> Result<Vec<String>, RecordError> {
    let (mut reader, mut all) =
        (RecordReader::new(Arc::new(encoding.clone()), Arc::new(table.clone())), Vec::new());
    while let Some(size) = encoding.record_size(file) {
        let record = reader.read(file.split_off(..size).unwrap())?;
        all.extend(record.map(|it| format!("{:?} {:?} {:?}", it.op, it.row, it.before)));
    }
    Ok(all)
}

#[test]
fn rows_are_spelt_as_ticdc_spells_them() {
    let item = table("item", &["id int", "tag varchar(9)"]);
    let line = written(
        &Encoding::default(),
        &item,
        Some(cells("7|NULL")),
        Some(cells("7|<\u{1}\u{2028}é\t")),
    );
    let (head, tail) = line.split_once(r#","ts":"#).unwrap();
    assert_eq!(
        head,
        r#"{"id":0,"database":"shop","table":"item","pkNames":["id"],"isDdl":false,"type":"UPDATE","es":1700000000000"#
    );
    let expected = r#""sql":"","sqlType":{"id":4,"tag":12},"mysqlType":{"id":"int","tag":"varchar"},"old":[{"id":"7","tag":null}],"data":[{"id":"7","tag":"\u003c\u0001\u2028é\t"}],"_tidb":{"commitTs":445644800000000007}}"#;
    assert_eq!(tail.split_once(',').unwrap().1, format!("{expected}\r\n"));

    let update =
        |encoding| written(&encoding, &item, Some(cells("7|NULL")), Some(cells("7|say \"hi\",\n")));
    assert_eq!(
        update(csv(|_| ())),
        format!("\"U\",\"item\",\"shop\",{TS},7,\"say \"\"hi\"\",\n\"\r\n")
    );
    let plain = csv(|csv| {
        (csv.quote, csv.output_old_value, csv.output_field_header) = (String::new(), true, true)
    });
    let header = "ticdc-meta$operation,ticdc-meta$table,ticdc-meta$schema,ticdc-meta$commit-ts,ticdc-meta$is-update,id,tag";
    assert_eq!(
        update(plain),
        format!(
            "{header}\r\nD,item,shop,{TS},true,7,\\N\r\nI,item,shop,{TS},true,7,say \"hi\"\\,\\n\r\n"
        )
    );
}

fn encodings() -> [Encoding; 4] {
    [
        Encoding::default(),
        csv(|_| ()),
        csv(|csv| {
            (csv.delimiter, csv.quote, csv.null, csv.output_field_header) =
                ("|@|".into(), "'".into(), String::new(), true)
        }),
        csv(|csv| {
            (csv.delimiter, csv.quote, csv.binary_encoding_method) =
                ("\t;".into(), String::new(), BinaryEncoding::Hex)
        }),
    ]
}

fn every_type(encoding: &Encoding) -> (Table, Row, String) {
    let cases = [
        ("bigint", Value::Int(i64::MIN)),
        ("bigint unsigned", Value::Decimal("18446744073709551615")),
        ("bit(1)", Value::Bool(true)),
        ("bit(9)", Value::Int(1)),
        ("float", Value::Float32(1.234_567_9)),
        ("double", Value::Float(1e-300)),
        ("decimal(9,2)", Value::Decimal("-0.50")),
        ("text", Value::Text("null")),
        ("text", Value::Text("\\N")),
        ("text", Value::Text("")),
        ("text", Value::Text("'\"|@|\t;,\r\n\\🙂\r")),
        ("text", Value::Null),
        ("blob", Value::Bytes(b"\0\xFF\"")),
        ("enum('a','b')", Value::Text("b")),
        ("set('a','b','c')", Value::Text("a,c")),
        ("date", Value::Date(Date::from_days(-1))),
        ("date", Value::Text("0000-00-00")),
        ("time(1)", Value::Text("-838:59:59.5")),
        ("datetime(6)", Value::Timestamp(Timestamp::new(0, 0))),
        ("timestamp(3)", Value::Timestamp(Timestamp::new(9, 500_000_000))),
        ("json", Value::Json("{\"a\": 1.0}")),
    ];
    let columns: Vec<_> =
        cases.iter().zip(0..).map(|((declared, _), at)| format!("c{at} {declared}")).collect();
    let (table, mut row) = (
        table("all", &columns.iter().map(String::as_str).collect::<Vec<_>>()),
        RowBuilder::default(),
    );
    for (index, (_, value)) in cases.iter().enumerate() {
        encoding.push_text(&table, index, *value, &mut row).unwrap();
    }
    let file = written(encoding, &table, None, Some(row.finish()));
    (table, Row::of(cases.map(|(_, value)| value)), file)
}

#[test]
fn every_type_comes_back_under_every_option() {
    for encoding in encodings() {
        let (table, row, file) = every_type(&encoding);
        assert_eq!(
            read(&encoding, &table, file.as_bytes()),
            Ok(vec![format!("Insert {row:?} None")]),
            "{file}"
        );
    }
    let (_, _, file) = every_type(&Encoding::default());
    let expected = r#""c12":"\u0000ÿ\"","c13":"2","c14":"5","c15":"1969-12-31","c16":"0000-00-00","c17":"-838:59:59.5","c18":"1970-01-01 00:00:00.000000","c19":"1970-01-01 00:00:09.500""#;
    assert!(
        file.contains(expected)
            && file.contains(r#""c7":"null""#)
            && file.contains(r#""c0":-5,"c1":3"#),
        "{file}"
    );
}

#[test]
fn damaged_rows_and_schema_files_never_panic() {
    let samples = encodings().map(|encoding| (every_type(&encoding), encoding));
    let mut refused = 0;
    for seed in 0..1_500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let ((table, _, file), encoding) = &samples[random.usize(..samples.len())];
        refused += u32::from(read(encoding, table, &mutate(file.as_bytes(), &mut random)).is_err());
        if seed % 10 == 0 {
            let schema = SchemaFile {
                table: table.clone(),
                version: 1,
                query: String::new(),
                ddl: Ddl::NONE,
            };
            let parsed = SchemaFile::parse(&schema.name(), &mutate(&schema.render(), &mut random));
            assert!(parsed.is_err() || parsed.unwrap().table == *table, "seed {seed}");
        }
    }
    assert!(refused > 300);
    let row = format!("I,t,d,{TS},1,AA==,a,a,2024-01-01 00:00:00,2024-01-01,1\n");
    hold(&[row.into()], 1_000, properties::ticdc);
}

#[test]
fn columns_are_found_by_name_past_a_virtual_one_and_old_may_be_partial() {
    let table = table("t", &["id int", "virtual int", "a text", "b text"]);
    let line = format!(
        r#"{{"type":"UPDATE","data":[{{"b":"new","a":"same","id":"1"}}],"old":[{{"b":null}}],"_tidb":{{"commitTs":{TS}}}}}"#
    );
    let expected =
        r#"Update [Int(1), Text("same"), Text("new")] Some([Int(1), Text("same"), Null])"#;
    assert_eq!(
        read(&Encoding::default(), &table, format!("{line}\n").as_bytes()).unwrap(),
        [expected]
    );

    let row = format!("\"I\",\"t\",\"shop\",{TS},1,\"a\",\"b\"\n");
    assert!(
        matches!(read(&csv(|_| ()), &table, row.as_bytes()), Err(RecordError::Invalid(cause)) if cause.contains("output-field-header"))
    );
    let file = format!(
        "ticdc-meta$operation,ticdc-meta$table,ticdc-meta$schema,ticdc-meta$commit-ts,id,a,b\n{row}"
    );
    assert_eq!(
        read(&csv(|_| ()), &table, file.as_bytes()).unwrap(),
        [r#"Insert [Int(1), Text("a"), Text("b")] None"#]
    );
}

#[test]
fn a_timestamp_is_read_in_the_servers_zone_unless_that_has_it_twice() {
    let table = table("t", &["at timestamp", "local datetime"]);
    let encoding = Encoding {
        time_zone: Zone::try_from("America/New_York".to_owned()).unwrap(),
        ..csv(|_| ())
    };
    let first = |time: &str| {
        let mut reader = RecordReader::new(Arc::new(encoding.clone()), Arc::new(table.clone()));
        reader
            .read(format!("\"I\",\"t\",\"shop\",{TS},\"{time}\",\"{time}\"\n").as_bytes())
            .unwrap()
            .unwrap()
            .row
            .view()
            .to_string()
    };
    assert_eq!(first("2024-07-01 12:00:00"), "2024-07-01T16:00:00Z, 2024-07-01T12:00:00Z");
    assert_eq!(
        first("2024-11-03 01:30:00"),
        "\"2024-11-03 01:30:00 (not one instant in America/New_York)\", 2024-11-03T01:30:00Z"
    );
}

#[test]
fn what_could_be_read_in_two_ways_is_refused() {
    let encoding = csv(|csv| (csv.quote, csv.null) = (String::new(), "NULL".into()));
    let pushed = encoding.push_text(
        &table("t", &["a text"]),
        0,
        Value::Text("NULL"),
        &mut RowBuilder::default(),
    );
    assert_eq!(pushed, Err("it would be read as NULL; choose another `csv.null`"));
    let (table, elements) = (table("t", &["a json"]), Row::of([Value::Json("null")]));
    let array = Value::Array(elements.view());
    let pushed = encoding.push_text(&table, 0, array, &mut RowBuilder::default());
    assert_eq!(pushed, Err("in a JSON array, its element `null` would be read as NULL"));
    for (delimiter, quote) in [("", "\""), ("\n", "\""), ("1", "\""), ("\"", "\""), (",", "''")] {
        let options = CsvOptions {
            delimiter: delimiter.into(),
            quote: quote.into(),
            ..CsvOptions::default()
        };
        assert!(options.validate().is_err(), "{options:?}");
    }
}
