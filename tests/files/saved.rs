//! Files as people save them, and as they arrive: in pieces, packed, cut off.

use spanferry::internal::model::Change;

use super::{cut, decode_cuts, gzip, inserts, notes, read, rows, shown};
use crate::support::sample;

fn lines(count: i64) -> String {
    String::from_utf8(sample::json_lines(&notes(), &inserts(0..count))).unwrap()
}

#[test]
fn every_way_to_save_a_file_gives_the_same_rows() {
    let text = lines(3);
    let marked = format!("\u{FEFF}{text}");
    let (head, tail) = text.as_bytes().split_at(700);
    let files: [Vec<u8>; 10] = [
        marked.clone().into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        format!("\n \n{}", text.replace('\n', " \n\t\n")).into(),
        text.trim_end().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        gzip(marked.as_bytes()),
        [gzip(head), gzip(tail)].concat(),
        gzip(&sample::avro(&notes(), &inserts(0..3))),
    ];
    for (number, file) in files.iter().enumerate() {
        for piece in [1, 7, 1 << 20] {
            assert_eq!(shown(&decode_cuts(&cut(file, piece, 1, 1))), rows(0..3), "file {number}");
        }
    }
}

#[test]
fn utf_16_without_its_mark_gives_only_letters() {
    for spell in [u16::to_le_bytes, u16::to_be_bytes] {
        let found = read(&Vec::from_iter(lines(3).encode_utf16().flat_map(spell)));
        assert!(!found.is_empty() && found.iter().all(|line| line.starts_with('!')), "{found:?}");
    }
}

#[test]
fn what_holds_no_events_is_passed_over_or_named() {
    let schema = br#"{"type": "record", "name": "t", "fields": []}"#;
    for nothing in [&b""[..], b"\r\n\n", b"\xEF\xBB\xBF", &gzip(b""), schema, b"\0\0\0\x01Bud1\0"] {
        assert_eq!(read(nothing), [""; 0]);
    }
    let refused = |cause: &str| [format!("! {cause}; nothing of the file was read")];
    assert_eq!(
        read(b"PK\x03\x04\0\0\n\n"),
        refused("the file is neither Avro nor JSON lines, plain or in gzip")
    );
    for document in ["[\n  {\n  }\n]", "{\n  \"uuid\": 1\n}"] {
        assert_eq!(
            read(document.as_bytes()),
            refused("the file is one JSON document, but events must stand one a line")
        );
    }
    assert_eq!(read(b"Obj\x01\x02"), refused("the Avro header is cut off, or longer than 16 MiB"));
    assert_eq!(
        read(b"{\"a\":\"\xE9\"}"),
        ["! the line is not UTF-8 at byte 7; save the file as UTF-8"]
    );
}

#[test]
fn nothing_is_read_of_a_gzip_file_that_is_cut_or_corrupt() {
    let is_refused = |file: &[u8], cause: &str| {
        let found = super::decode(file);
        matches!(&shown(&found)[..], [only] if only.starts_with(&format!("! the gzip file is {cause}")))
            && found.undecodable[0].raw.is_empty()
    };
    let mut file = gzip(lines(300).as_bytes());
    assert!(is_refused(&file[..file.len() / 2], "cut off"));
    assert!(is_refused(&file[..file.len() - 8], "cut off"));
    let (sound, checksum) = (file.clone(), file.len() - 6);
    file[checksum] ^= 1;
    assert!(is_refused(&file, "corrupt"));
    assert!(is_refused(&[&sound[..], &file].concat(), "corrupt"));

    // A run that had begun the file tells of it too, and only once.
    let [letter] = &cut(&file, 1_000, 1, 50)[..] else { panic!("not one chunk") };
    assert_eq!(letter.chunk.first_record, 50);
    assert!(cut(&file, 1_000, 1, letter.next_record).is_empty());
}

#[test]
fn a_line_past_the_limit_is_one_letter_of_bounded_size() {
    let (text, mut file) = (lines(2), Vec::new());
    let (first, second) = text.split_once('\n').unwrap();
    file.extend_from_slice(format!("{first}\n{}\n{second}", "x".repeat(129 << 20)).as_bytes());
    let decoded = decode_cuts(&cut(&file, 2 << 20, 1, 1));
    let letter = format!(
        "! the line passes the limit of 128 MiB (bytes {} to {}); the letter keeps the first MiB, and the file has the rest",
        first.len() + 1,
        file.len() - second.len()
    );
    assert_eq!(shown(&decoded), ["0, \"é\"", &letter, "1, \"é\""]);
    assert_eq!(decoded.undecodable[0].raw.len(), 1 << 20);
}

#[test]
fn reading_resumes_after_any_chunk_and_weights_are_honest() {
    let avro = sample::avro(&notes(), &inserts(0..1_200));
    for (file, count) in
        [(lines(200).into(), 200), (gzip(lines(200).as_bytes()), 200), (avro, 1_200)]
    {
        let cuts = cut(&file, 5_000, 1, 1);
        assert!(cuts.len() >= 4);
        for (index, first) in cuts.iter().enumerate() {
            let rest = decode_cuts(&cut(&file, 70_000, 100_000, first.next_record));
            assert_eq!(
                [shown(&decode_cuts(&cuts[..=index])), shown(&rest)].concat(),
                rows(0..count)
            );
            let real: usize = decode_cuts(&cuts[index..=index]).batches[0]
                .changes
                .iter()
                .map(Change::weight)
                .sum();
            assert!((real..3 * real).contains(&first.weight), "{} for {real}", first.weight);
        }
    }
}
