//! What must hold of the parsers for any bytes. The mutation tests and `fuzz/` share it.

use std::sync::Arc;

use bytes::Bytes;
use spanferry::internal::format::datastream::{Cut, Cutter, Plans, Step};
use spanferry::internal::format::ticdc::layout::SchemaName;
use spanferry::internal::format::ticdc::{
    Column, Encoding, Protocol, RecordReader, SchemaFile, Table,
};
use spanferry::internal::format::{Chunk, Content, Decoded, Decoder, flat};
use spanferry::internal::model::{Change, Engine, Shape};

/// A file decodes alike however it arrives, no event takes anything from another, and each of its changes fits in a letter.
pub fn datastream(file: &[u8]) {
    let cuts = cut(file, 1 << 20, 1 << 20, 1);
    let decoded = decode_cuts(&cuts);
    let alone = cuts.iter().flat_map(|cut| smallest_chunks(&cut.chunk));
    let alone = alone.flat_map(|chunk| in_full(&Decoder::default().decode(&chunk)));
    assert_eq!(in_full(&decoded), alone.collect::<Vec<_>>());
    assert_eq!(shown(&decoded), shown(&decode_cuts(&cut(file, 61, 1, 1))));
    for batch in &decoded.batches {
        batch.changes.iter().for_each(|change| comes_back(&batch.shape, change));
    }
}

/// A chunk for each line or block.
fn smallest_chunks(chunk: &Chunk) -> Vec<Chunk> {
    let mut next = chunk.first_record;
    let mut part = |content, records: u64| {
        next += records;
        Chunk { content, first_record: next - records, ..chunk.clone() }
    };
    match &chunk.content {
        Content::JsonLines(bytes) => (bytes.split_inclusive(|&byte| byte == b'\n'))
            .map(|line| part(Content::JsonLines(bytes.slice_ref(line)), 1))
            .collect(),
        Content::Avro { schema, blocks } => (blocks.iter())
            .map(|block| {
                let blocks = vec![block.clone()];
                part(Content::Avro { schema: schema.clone(), blocks }, block.records)
            })
            .collect(),
        Content::Damaged { .. } => vec![chunk.clone()],
    }
}

/// All that is known of each record, in the file's order.
fn in_full(decoded: &Decoded) -> Vec<(u64, String)> {
    let mut all: Vec<_> =
        decoded.undecodable.iter().map(|bad| (bad.record, format!("{bad:?}"))).collect();
    for batch in &decoded.batches {
        let show = |change: &Change| (change.record, format!("{:?} {change:?}", batch.shape));
        all.extend(batch.changes.iter().map(show));
    }
    all.sort();
    all
}

/// An event that can be read can be written again.
pub fn flat_event(text: &[u8]) {
    if let Ok((shape, change)) = flat::Reader::default().read(&String::from_utf8_lossy(text)) {
        comes_back(&shape, &change);
    }
}

/// No bytes make the readers of schema files and rows panic.
pub fn ticdc(bytes: &[u8]) {
    let _ =
        SchemaFile::parse(&SchemaName { folder: String::new(), version: 1, checksum: 1 }, bytes);
    let types = ["int", "blob", "enum('a')", "set('a')", "timestamp", "date", "bit(1)"];
    let columns = types.iter().zip(0..).map(|(declared, at)| {
        Column::declared(&format!("c{at}"), Engine::MySql, declared, at == 0)
    });
    let table = Arc::new(Table::new("d", "t", columns.collect()));
    for (protocol, quote) in
        [(Protocol::CanalJson, "\""), (Protocol::Csv, "\""), (Protocol::Csv, "")]
    {
        let mut encoding = Encoding { protocol, ..Encoding::default() };
        encoding.csv.quote = quote.into();
        let (mut reader, mut rest) =
            (RecordReader::new(encoding.clone().into(), table.clone()), bytes);
        while let Some(record) = encoding.record_size(rest).and_then(|size| rest.split_off(..size))
        {
            let _ = reader.read(record);
        }
    }
}

fn comes_back(shape: &Shape, change: &Change) {
    let mut text = Vec::new();
    flat::write(shape, change, &mut text);
    let (same_shape, same_change) =
        flat::Reader::default().read(str::from_utf8(&text).unwrap()).unwrap();
    // As text, so that NaN equals NaN.
    assert_eq!((&*same_shape, format!("{same_change:?}")), (shape, format!("{change:?}")));
}

/// Cuts a file that arrives in pieces of `piece` bytes.
pub fn cut(file: &[u8], piece: usize, weight: usize, resume_at: u64) -> Vec<Cut> {
    let (mut cutter, mut plans) = (Cutter::new("file".into(), None, resume_at), Plans::default());
    let (mut rest, mut cuts) = (file, Vec::new());
    loop {
        match cutter.step(&mut plans, weight) {
            Step::Cut(cut) => cuts.push(cut),
            Step::Hungry => {
                let next = rest.split_off(..piece.min(rest.len())).unwrap();
                cutter.feed(Bytes::copy_from_slice(next), rest.is_empty());
            }
            Step::Rewind => rest = file,
            Step::Busy => {}
            Step::Done => return cuts,
        }
    }
}

pub fn decode_cuts(cuts: &[Cut]) -> Decoded {
    let (mut decoder, mut all) = (Decoder::default(), Decoded::default());
    for cut in cuts {
        let decoded = decoder.decode(&cut.chunk);
        all.batches.extend(decoded.batches);
        all.undecodable.extend(decoded.undecodable);
    }
    all
}

/// Each record in the file's order: its row, or `!` and why it is undecodable.
pub fn shown(decoded: &Decoded) -> Vec<String> {
    let changes = decoded.batches.iter().flat_map(|batch| &batch.changes);
    let mut all: Vec<_> =
        changes.map(|change| (change.record, change.row.view().to_string())).collect();
    all.extend(decoded.undecodable.iter().map(|bad| (bad.record, format!("! {}", bad.message))));
    all.sort();
    all.into_iter().map(|(_, text)| text).collect()
}
