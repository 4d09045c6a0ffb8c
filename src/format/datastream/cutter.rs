//! Recognises a file by its content and cuts it into chunks, as its bytes arrive.
//!
//! A gzip file's checksum comes last, and nothing of it is used before that has matched. A small
//! one is held until then. A large one is read twice, first only for its checksum.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::Plans;
use super::blocks::Blocks;
use super::lines::Lines;
use super::unit::Unit;
use super::unpack::{Pending, Unpacker};
use crate::format::avro::AvroError;
use crate::format::avro::container::{Header, MAGIC};
use crate::format::{Block, Chunk, Content};
use crate::model::Change;

/// How much of a file is looked at to tell what it is.
const LOOKAHEAD: usize = 256 << 10;
/// A gzip file with less content than this is read only once.
const HELD_GZIP: usize = 32 << 20;
/// Where to resume after the letter for a whole gzip file: past every record.
const PAST_THE_END: u64 = 1 << 62;
const LARGEST_HEADER: usize = 16 << 20;
/// How many bytes one step may unpack, so that it returns soon.
const TURN: usize = 4 << 20;
/// Finder's notes on a folder and on a file.
const FINDER_MAGICS: [&[u8]; 2] = [b"\0\0\0\x01Bud1", b"\0\x05\x16\x07"];

/// A chunk, and what its source needs to know of it.
#[derive(Debug)]
pub struct Cut {
    pub chunk: Chunk,
    /// Where to resume after it.
    pub next_record: u64,
    /// About how much memory it and its changes take.
    pub weight: usize,
}

#[derive(Debug)]
pub enum Step {
    Cut(Cut),
    /// It needs the file's next piece.
    Hungry,
    /// It has worked a while, and has no chunk yet.
    Busy,
    /// It needs the same file again, from its first piece.
    Rewind,
    Done,
}

/// Cuts one file.
pub struct Cutter {
    place: Arc<str>,
    stream: Option<Arc<str>>,
    input: Unpacker,
    form: Form,
    proof: Proof,
    /// Records before this one were read by an earlier run.
    resume_at: u64,
    /// The number of the next unit's first record.
    record: u64,
    draft: Draft,
    /// Damaged input that is reported once the draft has been given out.
    damage: Option<Content>,
}

/// How far a gzip file is known to be sound.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    Due,
    /// It is too large to hold, and is being passed over.
    Passing,
    Done,
}

enum Form {
    Unknown,
    Lines(Lines),
    Avro(Blocks),
    Over,
}

/// The chunk that is being gathered.
#[derive(Default)]
struct Draft {
    lines: BytesMut,
    blocks: Vec<Block>,
    numbers: u64,
    weight: usize,
}

impl Cutter {
    /// It passes over the records before `resume_at`, which is 1 or some [`Cut::next_record`].
    pub fn new(place: Arc<str>, stream: Option<Arc<str>>, resume_at: u64) -> Self {
        let (input, draft, damage) = Default::default();
        let (form, proof) = (Form::Unknown, Proof::Due);
        Self { place, stream, input, form, proof, resume_at, record: 1, draft, damage }
    }

    /// For a sample that is never applied, which is not worth reading a large file to its end.
    pub fn unproven(self) -> Self {
        Self { proof: Proof::Done, ..self }
    }

    pub fn feed(&mut self, piece: Bytes, is_last: bool) {
        self.input.feed(piece, is_last);
    }

    /// Works towards a chunk of about `weight`.
    pub fn step(&mut self, plans: &mut Plans, weight: usize) -> Step {
        self.input.allowance = TURN;
        match self.prove() {
            Ok(None) => {}
            Ok(Some(step)) => return step,
            Err(Pending) => return self.pending(),
        }
        while self.damage.is_none() && self.draft.weight < weight.max(1) {
            match self.next_unit(plans) {
                Ok(Some(unit)) => self.add(unit),
                Ok(None) => break,
                Err(Pending) => return self.pending(),
            }
        }
        let Draft { lines, blocks, numbers, weight } = std::mem::take(&mut self.draft);
        match &self.form {
            Form::Avro(avro) if numbers > 0 => {
                let schema = Arc::clone(&avro.plan.text);
                self.cut(Content::Avro { schema, blocks }, numbers, weight)
            }
            _ if numbers > 0 => self.cut(Content::JsonLines(lines.freeze()), numbers, weight),
            _ => match self.damage.take() {
                Some(damage) => {
                    self.record += 1;
                    let size =
                        if let Content::Damaged { raw, .. } = &damage { raw.len() } else { 0 };
                    self.cut(damage, 1, Change::OVERHEAD + 4 * size)
                }
                None => Step::Done,
            },
        }
    }

    fn pending(&mut self) -> Step {
        if self.input.allowance > 0 && self.input.is_hungry() { Step::Hungry } else { Step::Busy }
    }

    /// Gives `None` once the content may be used.
    fn prove(&mut self) -> Result<Option<Step>, Pending> {
        if self.resume_at == PAST_THE_END {
            return Ok(Some(Step::Done));
        }
        if self.proof == Proof::Due && open_gzip(&mut self.input)? && self.input.fill(HELD_GZIP)? {
            self.proof = Proof::Passing;
        }
        if self.proof == Proof::Passing {
            self.input.pass_over_rest()?;
        }
        let proof = std::mem::replace(&mut self.proof, Proof::Done);
        // A cut file has no checksum, and a flipped bit can look like a cut.
        if let Some(flaw) = self.input.flaw.take_if(|_| proof != Proof::Done) {
            let first_record = std::mem::replace(&mut self.resume_at, PAST_THE_END);
            let message = match first_record {
                1 => format!("{flaw}; nothing of the file was read"),
                _ => format!(
                    "{flaw}; an earlier release applied its records before {first_record} unchecked, \
                     so compare those rows with the source"
                ),
            };
            // The letter keeps no content, since a replay would apply it.
            let (place, content) = (Arc::clone(&self.place), Content::damaged(message, &[]));
            let chunk = Chunk { place, first_record, stream: None, content };
            let cut = Cut { chunk, next_record: PAST_THE_END, weight: Change::OVERHEAD };
            return Ok(Some(Step::Cut(cut)));
        }
        if proof == Proof::Passing {
            self.input = Unpacker::default();
            return Ok(Some(Step::Rewind));
        }
        Ok(None)
    }

    fn cut(&self, content: Content, numbers: u64, weight: usize) -> Step {
        let (place, stream) = (Arc::clone(&self.place), self.stream.clone());
        let chunk = Chunk { place, first_record: self.record - numbers, stream, content };
        Step::Cut(Cut { chunk, next_record: self.record, weight })
    }

    fn add(&mut self, unit: Unit) {
        let numbers = match &unit {
            Unit::Lines(text) => {
                memchr::memchr_iter(b'\n', text).count() as u64 + u64::from(!text.ends_with(b"\n"))
            }
            Unit::Block(block) => block.records,
            Unit::Damaged(_) => 1,
        };
        if self.record + numbers <= self.resume_at {
            self.record += numbers;
            return;
        }
        match (unit, &self.form) {
            (Unit::Damaged(damage), _) => return self.damage = Some(damage),
            (Unit::Lines(text), _) => {
                // Blank lines take no memory, and no event is shorter than this.
                let events = (numbers as usize).min(text.trim_ascii().len().div_ceil(32));
                self.draft.weight += estimate(events, text.len(), 400, 0);
                self.draft.lines.unsplit(text);
            }
            (Unit::Block(block), form) => {
                let columns = if let Form::Avro(avro) = form { avro.plan.columns.len() } else { 0 };
                self.draft.weight += estimate(numbers as usize, block.bytes.len(), 200, columns);
                self.draft.blocks.push(block);
            }
        }
        self.record += numbers;
        self.draft.numbers += numbers;
    }

    fn next_unit(&mut self, plans: &mut Plans) -> Result<Option<Unit>, Pending> {
        if let Form::Unknown = self.form {
            match recognise(&mut self.input, plans)? {
                Ok(form) => self.form = form,
                Err(cause) => {
                    self.form = Form::Over;
                    let message = format!("{cause}; nothing of the file was read");
                    let start = &self.input.buffer[..self.input.buffer.len().min(LOOKAHEAD)];
                    return Ok(Some(Unit::Damaged(Content::damaged(message, start))));
                }
            }
        }
        match &mut self.form {
            Form::Lines(lines) => lines.next(&mut self.input),
            Form::Avro(blocks) => blocks.next(&mut self.input),
            Form::Unknown | Form::Over => Ok(None),
        }
    }
}

/// The chunk itself, and [`Change::weight`] for what is not envelope. A packed number is wider
/// than Avro's, which `columns` allows for.
fn estimate(events: usize, bytes: usize, envelope: usize, columns: usize) -> usize {
    let values = bytes.saturating_sub(events * envelope);
    bytes + 3 * values + events * (Change::OVERHEAD + 16 * columns)
}

/// Says whether the file is gzip, and if so starts to unpack it.
fn open_gzip(input: &mut Unpacker) -> Result<bool, Pending> {
    input.fill(LOOKAHEAD)?;
    if input.buffer.starts_with(b"\x1F\x8B") && !input.is_gzip() {
        input.start_gzip();
    }
    Ok(input.is_gzip())
}

/// The inner error is why the whole file is refused. After `Pending` it is called again.
fn recognise(input: &mut Unpacker, plans: &mut Plans) -> Result<Result<Form, String>, Pending> {
    if open_gzip(input)? {
        input.fill(LOOKAHEAD)?;
    }
    if input.buffer.starts_with(MAGIC) {
        while matches!(Header::parse(&input.buffer), Err(AvroError::Cut))
            && input.buffer.len() < LARGEST_HEADER
            && input.fill(input.buffer.len() + 1)?
        {}
        return Ok(match Header::parse(&input.buffer) {
            Ok(Header { schema, codec, marker, size }) => plans.get(schema).map(|plan| {
                input.take(size);
                Form::Avro(Blocks::new(plan, codec, marker))
            }),
            Err(AvroError::Cut) => Err("the Avro header is cut off, or longer than 16 MiB".into()),
            Err(cause) => Err(format!("the Avro header is invalid: {cause}")),
        });
    }
    if FINDER_MAGICS.iter().any(|magic| input.buffer.starts_with(magic)) {
        return Ok(Ok(Form::Over));
    }
    input.start_text();
    let start = &input.buffer[..input.buffer.len().min(LOOKAHEAD)];
    if memchr::memchr(b'\n', start).is_none() && memchr::memmem::find(start, b"}\r").is_some() {
        input.start_classic_mac();
    }
    Ok(recognise_text(&input.buffer))
}

fn recognise_text(text: &[u8]) -> Result<Form, String> {
    let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text).trim_ascii_start();
    let start = &text[..text.len().min(LOOKAHEAD)];
    if is_avro_schema(text) {
        return Ok(Form::Over);
    }
    let is_event = |line: &[u8]| line.starts_with(b"{") && line.trim_ascii_end().ends_with(b"}");
    let first = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if start.split(|&byte| byte == b'\n').any(is_event) {
        Ok(Form::Lines(Lines::default()))
    } else if first.starts_with(b"[") || (first.trim_ascii() == b"{" && start.len() > 3) {
        Err("the file is one JSON document, but events must stand one a line".into())
    } else if !first.starts_with(b"{") && start.contains(&0) {
        Err("the file is neither Avro nor JSON lines, plain or in gzip".into())
    } else {
        Ok(Form::Lines(Lines::default()))
    }
}

/// Datastream can write a table's schema beside its JSON files.
fn is_avro_schema(text: &[u8]) -> bool {
    memchr::memmem::find(&text[..text.len().min(512)], b"\"fields\"").is_some()
        && serde_json::from_slice::<serde_json::Value>(text)
            .is_ok_and(|schema| schema["type"] == "record" && schema["fields"].is_array())
}
