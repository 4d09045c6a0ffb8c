//! Whether the target's key tells the source's rows apart.
//!
//! What is sure to join two rows is refused here: a key that leaves out part of the source's, and a
//! second spelling of a value. What only may is noted in an [`Identity`], for the guard to watch.

use super::decimal::Decimal;
use super::loss::{Loss, Outcome};
use super::text::{self, Encoding};
use super::{Plan, Planned};
use crate::mapping::{ColumnSource, Projection, Rule, Rules};
use crate::model::{Changes, Feed, Identity, Reason, Refusal, Uniqueness, Value};

/// Which spellings of a value a column takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strictness {
    Any,
    /// The text may be Datastream's way to write the type, so only a number's oddities are refused.
    PlainNumbers,
    /// The source's column is text, so each spelling is a key of its own.
    OneSpelling,
}

/// `key` is the target's, of the table `table`.
pub(super) fn of(
    projection: &Projection,
    table: &str,
    key: &mut [Planned],
) -> Result<Identity, Refusal> {
    let (shape, is_stated) = (&projection.shape, !projection.stated_key.is_empty());
    let source_key = if is_stated { &projection.stated_key } else { &projection.source_key };
    let is_live = shape.feed == Feed::Live;
    let only = |uniqueness| Ok(Identity { uniqueness, stable_columns: Vec::new() });
    if shape.mapped {
        return only(Uniqueness::Distinct);
    }
    if key.iter().any(|part| matches!(part.projected.source, ColumnSource::Synthetic(_))) {
        return only(if is_live { Uniqueness::Distinct } else { Uniqueness::Synthetic });
    }
    if source_key.is_empty() {
        return only(if is_live { Uniqueness::Distinct } else { Uniqueness::Keyless });
    }

    let reads = |part: &Planned, column: usize| part.projected.source.reads(column);
    let keeps = |part: &Planned, column: usize| {
        part.projected.source.position() == Some(column) && !part.projected.key_rules.may_lose()
    };
    let covers = |columns: &[usize], has: &dyn Fn(&Planned, usize) -> bool| {
        columns.iter().all(|&column| key.iter().any(|part| has(part, column)))
    };
    if !covers(source_key, &reads) {
        let mut unique =
            shape.unique_keys.iter().flatten().filter_map(|names| shape.positions(names));
        let Some(unique) = unique.find(|columns| !is_stated && covers(columns, &keeps)) else {
            let names: Vec<_> = source_key.iter().map(|&at| shape.columns[at].as_str()).collect();
            let message = format!(
                "the key of `{table}` lacks part of the source's key ({}), so rows would overwrite each other",
                names.join(", ")
            );
            return Err(Refusal::new(Reason::KeysMeet, message));
        };
        let in_unique =
            key.iter_mut().filter(|part| unique.iter().any(|&column| keeps(part, column)));
        in_unique.for_each(|part| part.cast.refuse_null());
        return only(if is_live { Uniqueness::Distinct } else { Uniqueness::Keyless });
    }

    let stays = |part: &Planned| part.projected.source.reads_only(source_key);
    let uniqueness = match is_stated || covers(source_key, &keeps) {
        true => Uniqueness::Distinct,
        false => Uniqueness::Converted(source_key.to_vec()),
    };
    if is_live || key.iter().all(stays) {
        only(uniqueness)
    } else if covers(source_key, &|part, column| stays(part) && reads(part, column)) {
        Ok(Identity {
            uniqueness,
            stable_columns: (0..key.len()).filter(|&at| stays(&key[at])).collect(),
        })
    } else {
        only(Uniqueness::Keyless)
    }
}

impl Plan {
    /// Its identity for one batch. Files declare no types, so the first change shows them.
    pub(super) fn identity_of(&self, changes: &Changes) -> Identity {
        let (mut identity, projection) = (self.identity.clone(), &self.projection);
        let takes_text = |part: &Planned| {
            let at =
                part.projected.source.position().filter(|at| projection.source_key.contains(at));
            let value = at.filter(|_| !changes.is_empty()).map(|at| changes.row(0).get(at));
            matches!(value, Some(Value::Text(_))) && part.cast.may_join_texts()
        };
        if identity.uniqueness == Uniqueness::Distinct
            && projection.shape.feed == Feed::Datastream
            && projection.stated_key.is_empty()
            && self.key().iter().any(takes_text)
        {
            identity.uniqueness = Uniqueness::Converted(projection.source_key.clone());
        }
        identity
    }
}

/// Refuses a key's value if another, more usual, spelling gives the same.
pub(super) fn refuse_respelling(
    given: Value<'_>,
    converted: Value<'_>,
    strictness: Strictness,
    bytes: Encoding,
    rules: Rules,
) -> Outcome<()> {
    let is_rounded = rules.has(Rule::Round) || rules.has(Rule::CutFraction);
    let is_usual = match (given, converted) {
        // A float also takes longer digits that print from it.
        (Value::Decimal(text) | Value::Text(text), Value::Float(float))
            if !is_rounded && Decimal::parse(text) != Decimal::parse(&format!("{float:e}")) =>
        {
            false
        }
        (Value::Text(text), Value::Int(_) | Value::Decimal(_) | Value::Float(_)) if is_rounded => {
            is_plain_number(text)
        }
        (Value::Text(text) | Value::Json(text), Value::Int(whole)) => {
            text == itoa::Buffer::new().format(whole)
        }
        (Value::Text(_), Value::Null | Value::Date(_) | Value::Timestamp(_))
            if rules.may_lose() =>
        {
            true
        }
        (Value::Text(_), Value::Bytes(_)) if bytes == Encoding::Utf8 || rules.may_lose() => true,
        (Value::Text(text), _) if strictness == Strictness::OneSpelling => {
            text::to_text(converted, bytes, &mut String::new()).is_ok_and(|usual| usual == text)
        }
        (Value::Text(text), Value::Decimal(_) | Value::Float(_)) => is_plain_number(text),
        _ => true,
    };
    if is_usual {
        return Ok(());
    }
    let cause =
        "another spelling of the value would get the same key; the `any_spelling` rule allows that";
    Err(Loss { reason: Reason::KeysMeet, cause: cause.into() })
}

/// It has no plus sign, and no zero before another digit.
fn is_plain_number(text: &str) -> bool {
    !matches!(text.trim_start_matches('-').as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..])
}
