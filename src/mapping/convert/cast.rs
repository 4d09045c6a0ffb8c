//! One value into one column: exactly, by a rule, or not at all.

use super::identity::{Strictness, refuse_respelling};
use super::loss::{Loss, Outcome};
use super::respell::Respelling;
use super::text::{self, Encoding};
use super::{json, number, time};
use crate::format::avro::spelling;
use crate::mapping::{Projected, Rule, Rules};
use crate::model::{
    Cell, Column, Dialect, Engine, Feed, Reason, Refusal, RowBuilder, RowView, Shape, Type, Value,
};

/// Buffers that conversions reuse, so that they do not allocate.
#[derive(Clone, Debug, Default)]
pub struct Scratch {
    text: String,
    bytes: Vec<u8>,
    json: json::Inspector,
    respelled: RowBuilder,
}

/// How values go into one column.
#[derive(Clone, Debug)]
pub struct Cast {
    column: Column,
    /// The type whose values may go straight in: the column's, unless they are respelled.
    direct: Type,
    respelling: Option<Respelling>,
    dialect: Dialect,
    rules: Rules,
    is_key: bool,
    /// How to read text that goes into `BYTES`.
    reads: Encoding,
    /// `reads` is only what Google's template expects: neither a rule nor the format says so.
    is_assumed: bool,
    /// How to spell bytes that go into `STRING`.
    spells: Encoding,
    /// The source's column is a `BIT`, so its bytes are a number.
    from_bits: bool,
    /// The source's column holds documents, so bytes are one that could not be read as text.
    from_json: bool,
    /// The source's column refers to large objects, so a number is one whose bytes are missing.
    from_objects: bool,
    /// Which spellings of a value it takes.
    strictness: Strictness,
}

impl Cast {
    /// For a column of the mapping, with its rules and its spelling.
    pub fn of(
        column: &Column,
        dialect: Dialect,
        is_key: bool,
        projected: &Projected,
        shape: &Shape,
    ) -> Self {
        let rules = if is_key { projected.key_rules } else { projected.rules };
        let position = projected.source.position();
        let mut cast = Self::new(column, dialect, is_key, rules, shape, position);
        if let Some(spelling) = projected.spelling {
            let declared = position.and_then(|at| shape.types.get(at)).map_or("", String::as_str);
            let is_strict = cast.strictness == Strictness::OneSpelling;
            cast.respelling = Some(Respelling::new(spelling, shape, declared, is_strict));
            cast.direct = Type::Other(String::new());
        }
        cast
    }

    /// `position` is that of the shape's column that the values come from, if they come from one.
    pub fn new(
        column: &Column,
        dialect: Dialect,
        is_key: bool,
        mut rules: Rules,
        shape: &Shape,
        position: Option<usize>,
    ) -> Self {
        let declared = position.and_then(|position| shape.types.get(position));
        let declared_as = |prefix| declared.is_some_and(|name| name.starts_with(prefix));
        if declared_as("set(") {
            rules = rules.with(&[Rule::SplitCommas]);
        }
        let mut is_assumed = false;
        let (reads, spells) = match shape.engine {
            _ if rules.has(Rule::Hex) => (Encoding::Hex, Encoding::Hex),
            _ if rules.has(Rule::Base64) => (Encoding::Base64, Encoding::Base64),
            // TiDB has no arrays, so they come as JSON, which holds bytes in base64.
            Engine::TiDb if matches!(column.kind, Type::Array(_)) && !rules.has(Rule::Utf8) => {
                (Encoding::Base64, Encoding::Base64)
            }
            _ if rules.has(Rule::Utf8) || shape.feed != Feed::Datastream || position.is_none() => {
                (Encoding::Utf8, Encoding::Utf8)
            }
            _ if shape.mapped => (Encoding::Hex, Encoding::Base64),
            Engine::MySql | Engine::TiDb => (Encoding::Hex, Encoding::Base64),
            // This rule asks for what Google's template expects.
            engine if rules.has(Rule::ElseUtf8) => {
                is_assumed = true;
                (
                    if engine == Engine::Postgres { Encoding::Base64 } else { Encoding::Hex },
                    Encoding::Base64,
                )
            }
            _ => (Encoding::Unknown, Encoding::Base64),
        };
        let is_text = |name: &String| {
            let name = name.to_lowercase();
            ["char", "text", "enum"].iter().any(|word| name.contains(word))
        };
        let strictness = match position {
            Some(_) if !is_key || rules.has(Rule::AnySpelling) => Strictness::Any,
            Some(_) if declared.is_some_and(is_text) => Strictness::OneSpelling,
            Some(_) => Strictness::PlainNumbers,
            None => Strictness::Any,
        };
        Self {
            column: column.clone(),
            direct: column.kind.clone(),
            respelling: None,
            dialect,
            rules,
            is_key,
            reads,
            is_assumed,
            spells,
            from_bits: declared_as("bit"),
            from_json: shape.feed == Feed::Live && declared_as("json"),
            from_objects: declared_as("oid") || declared_as("large object"),
            strictness,
        }
    }

    /// Makes it refuse `NULL`, which a unique key lets many rows have.
    pub(super) fn refuse_null(&mut self) {
        self.column.nullable = false;
    }

    /// Whether it may give two texts one value, although no rule says so.
    pub(super) fn may_join_texts(&self) -> bool {
        if let Some(respelling) = self.respelling {
            return respelling.may_join_texts();
        }
        self.strictness != Strictness::OneSpelling
            && match self.column.kind {
                Type::String(_) | Type::Int64 => false,
                Type::Bytes(_) => self.reads != Encoding::Utf8,
                _ => true,
            }
    }

    /// Whether it has a spelling, and [`Cast::unspell`] undoes that for all that it writes.
    pub fn can_unspell(&self) -> bool {
        self.is_respelled_reversibly() && !matches!(self.column.kind, Type::Array(_))
    }

    /// The same for each element of an array too.
    pub fn is_respelled_reversibly(&self) -> bool {
        self.respelling.is_some_and(Respelling::is_reversible)
    }

    /// The column's type.
    pub fn kind(&self) -> &Type {
        &self.column.kind
    }

    /// The source's text for a respelled value of the target, if that tells it.
    pub fn unspell(&self, held: Value<'_>) -> Option<String> {
        self.respelling?.undo(held)
    }

    /// Appends the value in the form that [`Write`](crate::model::Write) describes.
    #[inline]
    pub fn push(
        &self,
        value: Value<'_>,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Result<(), Refusal> {
        let outcome = match self.respelling {
            None => self.convert(&self.column.kind, value, self.column.nullable, out, scratch),
            Some(respelling) => self.respell(respelling, value, out, scratch),
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(loss) => self.refuse(loss, out),
        }
    }

    /// Whether the cell is sure to go into the column as it is.
    #[inline(always)]
    pub(super) fn keeps(&self, cell: Cell<'_>) -> bool {
        use Cell::Other;
        match (cell, &self.direct) {
            (Other(Value::Null), _) => self.column.nullable,
            (Other(Value::Int(_)), Type::Int64) => true,
            (Other(Value::Float(float)), Type::Float64) => {
                !(float.is_nan() || float == 0.0 && self.is_key)
            }
            (Other(Value::Timestamp(instant)), Type::Timestamp) => instant.fits_spanner(),
            (Cell::Text(text), Type::String(length)) => {
                text.len() <= length.unwrap_or(Type::MAX_CHARACTERS) as usize
            }
            (Cell::Decimal(text), Type::Numeric | Type::PgNumeric) => {
                number::plain_numeric(text).is_some_and(|digits| digits.len() == text.len())
            }
            _ => false,
        }
    }

    /// [`Cast::push_cell`] for the first of these cells.
    #[inline(never)]
    pub(super) fn push_first(
        &self,
        cells: RowView<'_>,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Option<()> {
        self.push_cell(cells.cells().next()?, out, scratch)
    }

    /// Like [`Cast::push`], without the cause of a refusal.
    #[inline(never)]
    pub(super) fn push_cell(
        &self,
        cell: Cell<'_>,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Option<()> {
        if let (Cell::Decimal(text), Type::Numeric | Type::PgNumeric) = (cell, &self.direct)
            && let Some(digits) = number::plain_numeric(text)
        {
            out.push_cell(Cell::Decimal(digits));
            return Some(());
        }
        self.push(cell.value(), out, scratch).ok()
    }

    /// Appends nothing unless it succeeds.
    #[inline(never)]
    fn respell(
        &self,
        respelling: Respelling,
        value: Value<'_>,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Outcome<()> {
        let (Column { kind, nullable, .. }, spelling) = (&self.column, respelling.spelling);
        let is_null_text = self.rules.has(Rule::NullText)
            && !matches!(kind, Type::String(_))
            && matches!(value, Value::Text(text) if text.eq_ignore_ascii_case("NULL"));
        if value.is_null() || is_null_text {
            return self.convert(kind, Value::Null, *nullable, out, scratch);
        }
        if !spelling.suits(kind) {
            return Err(Loss::new(format!(
                "the `{}` spelling needs {}; change the column's type, or give it the `text` \
                 spelling",
                spelling.name(),
                self.dialect.spell(&spelling.kind())
            )));
        }
        let mut respelled = std::mem::take(&mut scratch.respelled);
        respelled.clear();
        let value = if matches!(kind, Type::Array(_)) {
            let mut parsed = RowBuilder::default();
            for (number, element) in (1..).zip(self.elements(value, false, &mut parsed)?.iter()) {
                respelling
                    .push(element, &mut respelled)
                    .map_err(|loss| in_element(number, loss))?;
            }
            Value::Array(respelled.view())
        } else {
            respelling.push(value, &mut respelled)?;
            respelled.view().get(0)
        };
        let outcome = self.convert(kind, value, *nullable, out, scratch);
        scratch.respelled = respelled;
        outcome
    }

    #[cold]
    fn refuse(&self, loss: Loss, out: &mut RowBuilder) -> Result<(), Refusal> {
        if self.rules.has(Rule::InvalidToNull) && self.column.nullable {
            out.push(Value::Null);
            return Ok(());
        }
        let (name, kind) = (&self.column.name, self.dialect.spell(&self.column.kind));
        let mut message = format!("column `{name}` ({kind}): {}", loss.cause);
        if self.is_key && loss.reason != Reason::NullNotAllowed {
            message.push_str(" (a key column takes lossy rules only from `column_rules`)");
        }
        Err(Refusal::new(loss.reason, message))
    }

    /// Appends nothing unless it succeeds.
    #[inline]
    fn convert(
        &self,
        kind: &Type,
        value: Value<'_>,
        nullable: bool,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Outcome<()> {
        let (rules, buffer) = (self.rules, &mut scratch.text);
        let converted = match (kind, value) {
            (_, Value::Null) => Value::Null,
            (Type::Int64, Value::Int(_)) => value,
            (Type::Json, Value::Bytes(_)) if self.from_json => {
                return Err(Loss::new("the document is not UTF-8; mend it in the source"));
            }
            (Type::Bytes(_), Value::Int(_)) if self.from_objects => {
                let cause = "the large object is gone; set the column to NULL in the source";
                return Err(Loss::new(cause));
            }
            (Type::String(length), Value::Int(micros)) if rules.has(Rule::TimeMicros) => {
                buffer.clear();
                spelling::clock(micros, buffer);
                Value::Text(text::fit_text(buffer, *length, rules)?)
            }
            (Type::String(length), _) => {
                let text = text::to_text(value, self.spells, buffer)?;
                Value::Text(text::fit_text(text, *length, rules)?)
            }
            (Type::Json, _) => {
                let text = match value {
                    Value::Json(text) | Value::Text(text) => text,
                    other => {
                        buffer.clear();
                        json::write(other, buffer);
                        buffer
                    }
                };
                Value::Json(scratch.json.inspect(
                    text,
                    rules,
                    self.dialect == Dialect::PostgreSql,
                )?)
            }
            (_, Value::Text(text))
                if rules.has(Rule::NullText) && text.eq_ignore_ascii_case("NULL") =>
            {
                Value::Null
            }
            (Type::Bool | Type::Int64 | Type::Numeric | Type::PgNumeric, Value::Bytes(bits))
                if self.from_bits && bits.len() <= 8 =>
            {
                let whole = bits.iter().fold(0, |whole, &byte| whole << 8 | u64::from(byte));
                return self.convert(
                    kind,
                    Value::Decimal(&whole.to_string()),
                    nullable,
                    out,
                    scratch,
                );
            }
            (Type::Bool, _) => Value::Bool(number::to_bool(value, rules, buffer)?),
            (Type::Int64, _) => Value::Int(number::to_int(value, rules, buffer)?),
            (Type::Float32, Value::Float32(_)) => value,
            (Type::Float32, _) => Value::Float32(number::to_float(value, rules, buffer)?),
            (Type::Float64, Value::Float(float)) => self.float(float),
            (Type::Float64, _) => self.float(number::to_float(value, rules, buffer)?),
            (Type::Numeric | Type::PgNumeric, _) => {
                let limits =
                    if *kind == Type::Numeric { number::NUMERIC } else { number::PG_NUMERIC };
                buffer.clear();
                number::write_numeric(value, limits, rules, buffer)?;
                Value::Decimal(buffer)
            }
            (Type::Bytes(_), Value::Text(text))
                if self.is_assumed && text::is_hex_and_base64(text) =>
            {
                return Err(Loss::new(
                    "the text is both hex and base64; give the `hex` or `base64` rule",
                ));
            }
            (Type::Bytes(length), _) => {
                let bytes = text::to_bytes(value, self.reads, rules, &mut scratch.bytes)?;
                Value::Bytes(text::fit_bytes(bytes, *length, rules)?)
            }
            (Type::Date, _) => time::to_date(value, rules, nullable)?,
            (Type::Timestamp, _) => time::to_timestamp(value, rules, nullable)?,
            (Type::Uuid, _) => {
                text::to_uuid(value, buffer)?;
                Value::Text(buffer)
            }
            (Type::Array(element), _) => return self.push_array(element, value, out, scratch),
            (Type::Other(_), _) => return Err(Loss::new("no value is converted to this type")),
        };
        if !nullable && converted.is_null() {
            let cause = "the value is NULL, and the column is NOT NULL".into();
            return Err(Loss { reason: Reason::NullNotAllowed, cause });
        }
        if self.strictness != Strictness::Any && !matches!(kind, Type::String(_)) {
            refuse_respelling(value, converted, self.strictness, self.reads, rules)?;
        }
        out.push(converted);
        Ok(())
    }

    /// Keys that Spanner takes as equal must have equal bytes.
    #[inline(always)]
    fn float(&self, float: f64) -> Value<'static> {
        Value::Float(match float {
            _ if float.is_nan() => f64::NAN,
            _ if float == 0.0 && self.is_key => 0.0,
            _ => float,
        })
    }

    fn push_array(
        &self,
        kind: &Type,
        value: Value<'_>,
        out: &mut RowBuilder,
        scratch: &mut Scratch,
    ) -> Outcome<()> {
        let (mut parsed, mut converted) = (RowBuilder::default(), RowBuilder::default());
        let elements = self.elements(value, *kind == Type::Json, &mut parsed)?;
        for (number, element) in (1..).zip(elements.iter()) {
            if matches!(element, Value::Array(_)) && *kind != Type::Json {
                return Err(Loss::new(
                    "the array has several dimensions; a JSON column holds that",
                ));
            }
            self.convert(kind, element, true, &mut converted, scratch)
                .map_err(|loss| in_element(number, loss))?;
        }
        out.push(Value::Array(converted.view()));
        Ok(())
    }

    /// Those of an array, or of text that stands for one, which are kept in `parsed`.
    fn elements<'a>(
        &self,
        value: Value<'a>,
        are_json: bool,
        parsed: &'a mut RowBuilder,
    ) -> Outcome<RowView<'a>> {
        match value {
            Value::Array(elements) => return Ok(elements),
            Value::Text("") if self.rules.has(Rule::SplitCommas) => {}
            Value::Text(words) if self.rules.has(Rule::SplitCommas) => {
                words.split(',').for_each(|word| parsed.push(Value::Text(word)));
            }
            Value::Text(text) | Value::Json(text) => json::push_elements(text, are_json, parsed)?,
            other => return Err(Loss::wrong_kind(other)),
        }
        Ok(parsed.view())
    }
}

fn in_element(number: usize, loss: Loss) -> Loss {
    Loss { cause: format!("element {number}: {}", loss.cause).into(), ..loss }
}
