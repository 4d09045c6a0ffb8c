//! Events as JSON, one a line.

use super::Collector;
use super::assembler::Assembler;
use super::json_line::Line;
use crate::format::json;

pub(super) fn decode(bytes: &[u8], assembler: &mut Assembler, out: &mut Collector<'_>) {
    let (mut last, mut start) = (Line::default(), 0);
    let ends = memchr::memchr_iter(b'\n', bytes).chain([bytes.len()]);
    for (record, end) in (out.chunk.first_record..).zip(ends) {
        // Files that were joined keep their byte order marks.
        let line = &bytes[start..end];
        let line = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii();
        start = end + 1;
        if !line.is_empty()
            && let Err(message) = decode_line((line, record), &mut last, assembler, out)
        {
            out.refuse(record, message, line);
        }
    }
}

fn decode_line<'a>(
    event @ (bytes, _): (&'a [u8], u64),
    last: &mut Line<'a>,
    assembler: &mut Assembler,
    out: &mut Collector<'_>,
) -> Result<(), String> {
    let text = str::from_utf8(bytes).map_err(|error| {
        format!("the line is not UTF-8 at byte {}; save the file as UTF-8", error.valid_up_to() + 1)
    })?;
    let Err(error) = last.parse(text) else { return assemble(event, last, assembler, out) };
    let describe = |error| format!("the line is no JSON event: {}", json::describe(&error));
    let mended = json::quote_non_numbers(text).ok_or_else(|| describe(error))?;
    let mut line = Line::default();
    line.parse(&mended).map_err(describe)?;
    assemble(event, &mut line, assembler, out)
}

fn assemble(
    event: (&[u8], u64),
    line: &mut Line<'_>,
    assembler: &mut Assembler,
    out: &mut Collector<'_>,
) -> Result<(), String> {
    assembler.row.clear();
    for (name, value) in line.lists.payload.as_ref().ok_or("the event has no `payload`")? {
        json::push(value, &mut assembler.row)
            .map_err(|cause| format!("column `{name}`: {cause}"))?;
    }
    assembler.finish(&mut line.envelope, &line.lists, event, out)
}
