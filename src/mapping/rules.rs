//! What the user allows to happen to a value that its column cannot hold exactly.

use serde::{Deserialize, Serialize};

/// One such permission, or a way to read a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// Cancels the rules of wider scope.
    Exact,
    /// A number takes the nearest value of its column; a half goes away from zero.
    Round,
    /// A number loses its fraction in an `INT64`.
    CutFraction,
    /// Text and bytes are cut to their column's length.
    Truncate,
    /// A number in a JSON document becomes the nearest 64-bit float.
    RoundJson,
    /// Such a number becomes a JSON string instead, with all its digits.
    QuoteJsonNumbers,
    /// A JSON object may repeat a key; Spanner keeps one of the values.
    DuplicateJsonKeys,
    /// A date with a zero year, month or day becomes `NULL`.
    ZeroDatesToNull,
    /// A date outside the years 1 to 9999 becomes the first or last that Spanner has.
    ClampDates,
    /// An instant loses its time of day in a `DATE`.
    DropTime,
    /// Any number but zero is true.
    NonzeroIsTrue,
    /// The text `NULL` is `NULL` in a column that holds no text.
    NullText,
    /// A value that cannot be converted becomes `NULL`.
    InvalidToNull,
    /// A column that the target lacks is left out.
    DropUnknownColumns,
    /// Bytes are spelled as hex.
    Hex,
    /// Bytes are spelled as base64.
    Base64,
    /// Bytes are the UTF-8 of the text.
    Utf8,
    /// Text that is not the expected hex or base64 goes into `BYTES` as UTF-8.
    ElseUtf8,
    /// Text goes into an array as the parts between its commas, as for MySQL's `SET`.
    SplitCommas,
    /// Text goes into a key of another type however it is spelled, as `007` for 7.
    AnySpelling,
    /// A whole number goes into `STRING` as the time of so many microseconds.
    TimeMicros,
}

/// A set of rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules(u32);

impl Rules {
    const SPELLINGS: Self = Self::of(&[Rule::Hex, Rule::Base64, Rule::Utf8]);
    /// Those that lose nothing, and so cannot make two keys one.
    const LOSSLESS: Self = {
        use Rule::{Base64, DropUnknownColumns, ElseUtf8, Hex, SplitCommas, TimeMicros, Utf8};
        Self::of(&[Hex, Base64, Utf8, ElseUtf8, SplitCommas, DropUnknownColumns, TimeMicros])
    };

    pub const fn of(rules: &[Rule]) -> Self {
        match rules {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    pub fn has(self, rule: Rule) -> bool {
        self.0 & 1 << rule as u32 != 0
    }

    /// These rules, with those of a narrower scope laid over them.
    pub fn with(self, narrower: &[Rule]) -> Self {
        let narrower = Self::of(narrower);
        if narrower.has(Rule::Exact) {
            narrower
        } else if narrower.0 & Self::SPELLINGS.0 != 0 {
            Self(self.0 & !Self::SPELLINGS.0 | narrower.0)
        } else {
            Self(self.0 | narrower.0)
        }
    }

    /// For a column that is known to be text: it stands for its UTF-8, unless a rule says otherwise.
    pub(super) fn for_text(self) -> Self {
        if self.0 & Self::SPELLINGS.0 == 0 { self.with(&[Rule::Utf8]) } else { self }
    }

    /// Whether they may convert two different values to the same one.
    pub fn may_lose(self) -> bool {
        self.0 & !Self::LOSSLESS.0 & !Self::of(&[Rule::Exact]).0 != 0
    }

    pub(super) fn lossless(self) -> Self {
        Self(self.0 & Self::LOSSLESS.0)
    }

    pub(super) fn spells_bytes_twice(self) -> bool {
        (self.0 & Self::SPELLINGS.0).count_ones() > 1
    }
}
