//! Avro's types, codecs and flaws. The bytes are spelt out here, apart from the product's writer.

use std::io::Read;

use serde_json::{Value as Json, json};
use spanferry::internal::model::{Engine, Position, Value, Version};

use super::{cut, decode, decode_cuts, inserts, notes, read, rows, shown};
use crate::support::sample;

const MARKER: &[u8] = b"0123456789abcdef";

fn longs(values: &[i64]) -> Vec<u8> {
    let mut out = Vec::new();
    for value in values {
        let zigzag = ((value << 1) ^ (value >> 63)) as u64;
        let groups = (64 - zigzag.leading_zeros()).div_ceil(7).max(1);
        out.extend(
            (0..groups)
                .map(|at| (zigzag >> (7 * at)) as u8 & 0x7F | u8::from(at + 1 < groups) << 7),
        );
    }
    out
}

fn counted(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&longs(&[bytes.as_ref().len() as i64]), bytes.as_ref()].concat()
}

fn record(name: &str, fields: &[(&str, Json)]) -> Json {
    let fields: Vec<_> =
        fields.iter().map(|(name, kind)| json!({"name": name, "type": kind})).collect();
    json!({"type": "record", "name": name, "fields": fields})
}

fn numbers(name: &str, fields: &[&str]) -> Json {
    record(name, &fields.iter().map(|&field| (field, json!("long"))).collect::<Vec<_>>())
}

fn logical(kind: &str, name: &str) -> Json {
    json!({"type": kind, "logicalType": name})
}

fn container(schema: &Json, codec: &str, blocks: &[(i64, Vec<u8>)]) -> Vec<u8> {
    let entries = ["avro.schema", &schema.to_string(), "avro.codec", codec].map(counted).concat();
    let mut file = [b"Obj\x01", &longs(&[2])[..], &entries, &[0], MARKER].concat();
    for (count, bytes) in blocks {
        file.extend([&longs(&[*count]), &counted(bytes), MARKER].concat());
    }
    file
}

/// Events whose one column `c` has this type.
fn schema(kind: Json) -> Json {
    let metadata = record("source_metadata", &[("table", json!("string"))]);
    let payload = record("payload", &[("c", kind)]);
    record(
        "event",
        &[("source_timestamp", json!("long")), ("source_metadata", metadata), ("payload", payload)],
    )
}

fn event(value: &[u8]) -> Vec<u8> {
    [&longs(&[5_000])[..], &counted("t"), value].concat()
}

fn cases() -> Vec<(Json, Vec<u8>, &'static str)> {
    let decimal = |scale: u32| json!({"type": "bytes", "logicalType": "decimal", "scale": scale});
    let level = record(
        "multidimensionalArray_c",
        &[
            ("nestedArray", json!(["null", {"type": "array", "items": "multidimensionalArray_c"}])),
            ("elementValue", json!(["null", "int"])),
        ],
    );
    let (micros, clock) =
        (logical("long", "timestamp-micros"), logical("long", "time-interval-micros"));
    let interval = numbers("interval", &["months", "hours", "micros"]);
    let nano = numbers(
        "intervalNano",
        &["years", "months", "days", "hours", "minutes", "seconds", "nanos"],
    );
    let geometry = record("geometry", &[("value", json!("string")), ("srid", json!("int"))]);
    vec![
        (json!("boolean"), vec![1], "true"),
        (json!("long"), longs(&[i64::MIN]), "-9223372036854775808"),
        (json!("float"), 45.67_f32.to_le_bytes().into(), "45.67"),
        (json!("double"), f64::NEG_INFINITY.to_le_bytes().into(), "-inf"),
        (json!("bytes"), counted([0, 255]), "0x00ff"),
        (json!(["null", "string"]), longs(&[0]), "NULL"),
        (json!(["null", "string", "long"]), longs(&[2, 7]), "7"),
        (decimal(2), counted([0xFB]), "-0.05"),
        (decimal(0), counted([]), "0"),
        (decimal(3), counted(i128::MIN.to_be_bytes()), "-170141183460469231731687303715884105.728"),
        (
            decimal(1),
            counted([&[1][..], &[0; 16]].concat()),
            "34028236692093846346337460743176821145.6",
        ),
        (
            decimal(0),
            counted([&[0xFF][..], &[0; 16]].concat()),
            "-340282366920938463463374607431768211456",
        ),
        (logical("bytes", "big-decimal"), counted([counted([15]), longs(&[-2])].concat()), "15E2"),
        (logical("string", "number"), counted("18446744073709551615"), "18446744073709551615"),
        (logical("string", "number"), counted("NaN"), "\"NaN\""),
        (logical("string", "json"), counted("{\"a\": 1.10}"), "{\"a\": 1.10}"),
        (logical("string", "varchar"), counted("a"), "\"a\""),
        (logical("int", "date"), longs(&[-1]), "1969-12-31"),
        (numbers("calendarDate", &["day", "month", "year"]), longs(&[29, 2, 2024]), "2024-02-29"),
        (numbers("calendarDate", &["year", "month", "day"]), longs(&[0, 0, 0]), "\"0000-00-00\""),
        (micros.clone(), longs(&[-1]), "1969-12-31T23:59:59.999999Z"),
        (micros.clone(), longs(&[9_223_372_036_825_200_000]), "\"infinity\""),
        (micros, longs(&[-9_223_372_036_832_400_000]), "\"-infinity\""),
        (logical("long", "timestamp-millis"), longs(&[1_500]), "1970-01-01T00:00:01.5Z"),
        (logical("long", "local-timestamp-nanos"), longs(&[1]), "1970-01-01T00:00:00.000000001Z"),
        (logical("long", "time-micros"), longs(&[29_730_000_000]), "\"PT8H15M30S\""),
        (logical("int", "time-millis"), longs(&[86_400_000]), "\"PT24H\""),
        (clock.clone(), longs(&[5]), "\"00:00:00.000005\""),
        (clock, longs(&[-3_020_399_000_000]), "\"-838:59:59\""),
        (
            numbers("timestampTz", &["timestamp", "offset"]),
            longs(&[253_402_300_799_000_000, 3_600_000]),
            "9999-12-31T23:59:59Z",
        ),
        (
            numbers("timeTz", &["time", "offset"]),
            longs(&[86_399_000_000, 36_000_000]),
            "\"23:59:59+10:00\"",
        ),
        (
            numbers("timeTz", &["time", "offset"]),
            longs(&[86_400_000_000, -19_800_000]),
            "\"24:00:00-05:30\"",
        ),
        (
            numbers("datetime", &["date", "time"]),
            longs(&[1, 1_000_001]),
            "1970-01-02T00:00:01.000001Z",
        ),
        (interval.clone(), longs(&[14, 76, 306_789_000]), "\"P1Y2M3DT4H5M6.789S\""),
        (interval.clone(), longs(&[3, -50, -973_210_988]), "\"P3M-2DT-2H-16M-13.210988S\""),
        (interval, longs(&[0, 0, 0]), "\"PT0S\""),
        (nano.clone(), longs(&[1, 0, 3, 4, 0, 6, 7]), "\"P1Y3DT4H6.000000007S\""),
        (nano, longs(&[0; 7]), "\"P0D\""),
        (
            record("varchar", &[("value", json!("string")), ("length", json!("int"))]),
            [counted("a"), longs(&[9])].concat(),
            "\"a\"",
        ),
        (numbers("year", &["year"]), longs(&[2024]), "2024"),
        (numbers("year", &["year", "era"]), longs(&[44, -1]), "{\"year\":44,\"era\":-1}"),
        (
            geometry,
            [counted("POINT(1 2)"), longs(&[4326])].concat(),
            "{\"value\":\"POINT(1 2)\",\"srid\":4326}",
        ),
        (level.clone(), longs(&[1, 1, 1, 2, 0, 1, 7, 0, 0, 0, 0, 0, 0]), "[[7, NULL]]"),
        (level, longs(&[1, 0, 0]), "[]"),
        (json!({"type": "array", "items": "long"}), longs(&[-2, 2, 1, 2, 1, 3, 0]), "[1, 2, 3]"),
        (
            json!({"type": "map", "values": "long"}),
            [longs(&[1]), counted("k"), longs(&[2, 0])].concat(),
            "{\"k\":2}",
        ),
        (json!({"type": "enum", "name": "e", "symbols": ["A", "B"]}), longs(&[1]), "\"B\""),
        (json!({"type": "fixed", "name": "f", "size": 2}), vec![1, 2], "0x0102"),
        (
            json!({"type": "fixed", "name": "f", "size": 16, "logicalType": "uuid"}),
            vec![0xAB; 16],
            "\"abababab-abab-abab-abab-abababababab\"",
        ),
        (
            json!({"type": "fixed", "name": "f", "size": 12, "logicalType": "duration"}),
            [13, 2, 500].map(u32::to_le_bytes).concat(),
            "\"P1Y1M2DT0.5S\"",
        ),
    ]
}

/// A small file of each type.
pub fn files() -> Vec<Vec<u8>> {
    cases()
        .into_iter()
        .map(|(kind, value, _)| container(&schema(kind), "null", &[(1, event(&value))]))
        .collect()
}

#[test]
fn every_type_becomes_its_value() {
    for (file, (kind, _, expected)) in files().iter().zip(cases()) {
        assert_eq!(read(file), [expected], "{kind}");
    }
}

fn compress(codec: &str, bytes: &[u8]) -> Vec<u8> {
    let mut out = bytes.to_vec();
    let mut reader: Box<dyn Read> = match codec {
        "bzip2" => Box::new(bzip2::read::BzEncoder::new(bytes, bzip2::Compression::fast())),
        "xz" => Box::new(liblzma::read::XzEncoder::new(bytes, 1)),
        "zstandard" => return zstd::encode_all(bytes, 1).unwrap(),
        _ => {
            codec.parse::<apache_avro::Codec>().unwrap().compress(&mut out).unwrap();
            return out;
        }
    };
    out.clear();
    reader.read_to_end(&mut out).unwrap();
    out
}

#[test]
fn every_codec_is_read_and_a_corrupt_block_costs_only_itself() {
    for codec in ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"] {
        let block = |id| (1, compress(codec, &event(&longs(&[id]))));
        let mut broken = block(2);
        broken.1.truncate(broken.1.len() / 2);
        let found = read(&container(&schema(json!("long")), codec, &[block(1), broken, block(3)]));
        assert_eq!([&found[0], &found[2]], ["1", "3"], "{codec}");
        assert!(
            found.len() == 3 && found[1].starts_with("! the Avro block of 1 records at byte"),
            "{found:?}"
        );
    }
}

#[test]
fn a_flipped_bit_gives_no_wrong_value_under_a_codec_that_has_a_checksum() {
    for codec in ["snappy", "bzip2", "xz"] {
        let block = compress(codec, &event(&longs(&[100])));
        for at in 0..block.len() {
            let mut flawed = block.clone();
            flawed[at] ^= 4;
            let found = read(&container(&schema(json!("long")), codec, &[(1, flawed)])).concat();
            assert!(found == "100" || found.starts_with('!'), "{codec}, byte {at}: {found}");
        }
    }
}

#[test]
fn reading_goes_on_at_the_next_marker() {
    let blocks = [1, 2, 3].map(|id| (2, [event(&longs(&[id])), event(&longs(&[-id]))].concat()));
    let file = container(&schema(json!("long")), "null", &blocks);
    let size = 2 + blocks[0].1.len() + MARKER.len();
    for at in file.len() - 2 * size..file.len() - size {
        let mut flawed = file.clone();
        flawed[at] ^= 0x80;
        let found = read(&flawed);
        let others: Vec<_> = found.iter().filter(|text| !text.starts_with('!')).cloned().collect();
        assert_eq!(
            (&others[..2], &others[others.len() - 2..]),
            (&["1".to_owned(), "-1".into()][..], &["3".to_owned(), "-3".into()][..])
        );
        assert_eq!(found.len() - others.len(), 1, "byte {at}: {found:?}");
    }
    let cut_off = decode(&file[..file.len() - 20]);
    let end =
        format!("! the Avro block is cut off (bytes {} to {})", file.len() - size, file.len() - 20);
    assert_eq!(shown(&cut_off), ["1", "-1", "2", "-2", &end]);
    assert_eq!(cut_off.undecodable[0].raw, file[file.len() - size..file.len() - 20]);
}

#[test]
fn a_bad_value_costs_only_its_record() {
    let block = [b"a", b"\xE9", b"c"].map(|text| event(&counted(text))).concat();
    let file = container(&schema(json!("string")), "null", &[(3, block)]);
    assert_eq!(read(&file), ["\"a\"", "! column `c`: its text is not UTF-8", "\"c\""]);
}

#[test]
fn what_passes_a_limit_is_refused_with_its_cause() {
    let only = |kind, codec, bytes| read(&container(&schema(kind), codec, &[(1, bytes)])).concat();
    let nulls =
        only(json!({"type": "array", "items": "null"}), "null", event(&longs(&[1 << 60, 0])));
    assert!(nulls.ends_with("it claims far more values than it has bytes"), "{nulls}");
    let endless = only(record("again", &[("again", json!("again"))]), "null", event(&[]));
    assert!(endless.ends_with("it nests more than 128 levels deep"), "{endless}");
    let bomb = zstd::encode_all(std::io::repeat(0).take(129 << 20), 1).unwrap();
    assert!(only(json!("long"), "zstandard", bomb).ends_with("it passes the limit of 128 MiB"));
    assert!(only(json!("long"), "lzo", vec![]).contains("its codec is not deflate"));
    assert!(only(json!("what"), "null", vec![]).contains("the type `what` is not defined"));
    assert!(
        read(&container(&numbers("other", &["a"]), "null", &[]))
            .concat()
            .contains("not Datastream's")
    );
}

#[test]
fn one_large_block_is_shared_among_chunks() {
    let text = |id: i64| format!("{id:0999}");
    let block = (0..2_000).flat_map(|id| event(&counted(text(id)))).collect();
    let cuts = cut(&container(&schema(json!("string")), "null", &[(2_000, block)]), 1 << 20, 1, 1);
    assert_eq!(cuts.len(), 8);
    assert_eq!(
        shown(&decode_cuts(&cuts)),
        (0..2_000).map(|id| format!("{:?}", text(id))).collect::<Vec<_>>()
    );
}

#[test]
fn oracle_takes_what_breaks_ties_from_its_sort_keys() {
    let metadata = record("source_metadata", &[("table", json!("string")), ("scn", json!("long"))]);
    let fields = [
        ("source_timestamp", json!("long")),
        ("source_metadata", metadata),
        ("sort_keys", json!({"type": "array", "items": ["string", "long"]})),
        ("payload", json!(["null", numbers("payload", &["c"])])),
    ];
    let head =
        [event(&longs(&[70, 4, 1, 5_000, 1, 70, 0])), counted("0x01"), longs(&[1, 3, 0])].concat();
    let block = [&head[..], &longs(&[1, 9]), &head, &longs(&[0])].concat();
    let decoded = decode(&container(&record("event", &fields), "null", &[(2, block)]));
    assert_eq!(shown(&decoded), ["9", "! the event has no `payload`"]);
    let position = Position::Oracle { seconds: 5, scn: 70, rs_id: "0x01".into(), ssn: 3 };
    assert_eq!(decoded.batches[0].changes[0].version, Version::at(position));
    assert_eq!(decoded.batches[0].shape.engine, Engine::Oracle);
}

#[test]
fn a_field_that_repeats_takes_nothing_else_from_the_record_before() {
    let metadata =
        [("table", json!("string")), ("scn", json!("long")), ("ssn", json!(["null", "long"]))];
    let fields = [
        ("table", json!("string")),
        ("source_timestamp", json!("long")),
        ("source_metadata", record("source_metadata", &metadata)),
        ("sort_keys", json!({"type": "array", "items": "long"})),
        ("payload", numbers("payload", &["c"])),
    ];
    let one = |outer: &str, inner: &str, sort_keys: &[i64]| {
        [
            counted(outer),
            longs(&[5_000]),
            counted(inner),
            longs(&[70, 0]),
            longs(sort_keys),
            longs(&[9]),
        ]
        .concat()
    };
    let block = [
        one("x", "t", &[4, 0, 0, 0, 3, 0]),
        one("y", "t", &[0]),
        one("y", "u", &[4, 0, 0, 0, 8, 0]),
    ];
    let decoded = decode(&container(&record("event", &fields), "null", &[(3, block.concat())]));
    let told = decoded.batches.iter().flat_map(|batch| {
        batch.changes.iter().map(|change| match change.version.position {
            Position::Oracle { ssn, .. } => (batch.shape.table.as_str(), ssn),
            _ => panic!("{change:?}"),
        })
    });
    assert_eq!(told.collect::<Vec<_>>(), [("t", 3), ("t", 0), ("u", 8)]);
}

#[test]
fn a_record_takes_nothing_from_the_records_before_it() {
    let text = || json!(["null", "string"]);
    let list = || json!({"type": "array", "items": "string"});
    let metadata = [
        ("table", text()),
        ("primary_keys", list()),
        ("log_file", text()),
        ("change_type", text()),
    ];
    let fields = [
        ("uuid", text()),
        ("payload", record("payload", &[("c", text())])),
        ("source_timestamp", json!("long")),
        ("nothing", json!("null")),
        ("stream_name", text()),
        ("source_metadata", json!(["null", record("source_metadata", &metadata)])),
    ];
    let texts = |texts: &[&[u8]]| -> Vec<_> {
        texts
            .iter()
            .map(|text| [longs(&[1]), counted(text)].concat())
            .chain([longs(&[0])])
            .collect()
    };
    let long = "l".repeat(40);
    let pieces = [
        texts(&[b"a", b"b", long.as_bytes()]),
        texts(&[b"1", b"22", b"\xFF", long.as_bytes()]),
        vec![longs(&[5_000]), longs(&[1]), longs(&[1 << 40])],
        texts(&[long.as_bytes(), b"s", format!("{}m", &long[1..]).as_bytes()]),
        vec![longs(&[1])],
        texts(&[b"t", b"u", b"tt"]),
        ["c", "d"].map(|key| [longs(&[1]), counted(key), longs(&[0])].concat()).to_vec(),
        texts(&[b"bin.1", b"bin.2", b"bin.10"]),
        texts(&[b"INSERT", b"DELETE", b"UPDATE-DELETE", b"MERGE"]),
    ];
    for seed in 0..20 {
        let (mut random, mut blocks) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..300 {
            let mut event: Vec<_> = (pieces.iter())
                .map(|choices| {
                    choices[random.usize(..choices.len()) * usize::from(random.u32(..5) == 0)]
                        .clone()
                })
                .collect();
            if random.u32(..30) == 0 {
                event.splice(4.., [longs(&[0])]);
            }
            blocks.push((1, event.concat()));
        }
        let file = container(&record("event", &fields), "null", &blocks);
        let decoded = decode(&file);
        assert!(
            decoded.batches.len() > 2 && (1..150).contains(&decoded.undecodable.len()),
            "seed {seed}"
        );
        super::properties::datastream(&file);
    }
}

#[test]
fn samples_are_avro_to_another_reader_and_the_same_as_their_json() {
    let changes = inserts(0..500);
    let file = sample::avro(&notes(), &changes);
    assert_eq!(apache_avro::Reader::new(&file[..]).unwrap().map(Result::unwrap).count(), 500);
    assert_eq!(read(&file), rows(0..500));
    let [avro, json] =
        [file, sample::json_lines(&notes(), &changes)].map(|file| decode(&file).batches.remove(0));
    assert_eq!((&avro.shape, &avro.changes[7]), (&json.shape, &json.changes[7]));
    assert_eq!(
        (&avro.shape.primary_key, &avro.changes[7].version),
        (&notes().primary_key, &changes[7].version)
    );
    assert!(matches!(avro.changes[7].details.view().get(0), Value::Text(uuid) if uuid.len() == 36));
}
