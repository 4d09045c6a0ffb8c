//! Text in a database's own encoding.
//!
//! If the server converted it, one value that is not valid would fail its whole query, or end the
//! log at that row for good. So text travels as it is stored, and is converted here. What each
//! character means is learned from the server, so the result is the one that it would give.

use std::borrow::Cow;
use std::collections::HashMap;

/// The most bytes that a character has, in any encoding that a server can store.
const LONGEST: usize = 4;
/// Ends bytes that are not valid in their encoding, if they could pass for UTF-8 without it.
const INVALID: &[u8] = b"\xFF\xFE\xFF";

/// Gives `stored:utf8` in hex for each character beyond ASCII that converts.
pub const CHARACTERS: &str = "DO $$
DECLARE
    own name := getdatabaseencoding();
    longest int := pg_encoding_max_length(pg_char_to_encoding(own));
    pairs text[] := '{}';
    code text;
BEGIN
    FOR code IN
        SELECT to_hex(n) FROM generate_series(128, 255) n WHERE longest = 1
        UNION ALL SELECT '8e' || to_hex(n) FROM generate_series(161, 254) n WHERE longest = 3
        UNION ALL SELECT plane || to_hex(n) || to_hex(m)
        FROM (VALUES ('', longest > 1), ('8f', longest = 3) UNION ALL
              SELECT '8e' || to_hex(p), longest = 4 FROM generate_series(161, 167) p) p(plane, used),
            generate_series(161, 254) n, generate_series(161, 254) m
        WHERE used
    LOOP
        BEGIN
            pairs := pairs || (code || ':' || encode(convert(decode(code, 'hex'), own, 'UTF8'), 'hex'));
        EXCEPTION WHEN data_exception OR undefined_function THEN NULL;
        END;
    END LOOP;
    PERFORM set_config('spanferry.characters', array_to_string(pairs, ' '), true);
END $$; SELECT current_setting('spanferry.characters')";

#[derive(Debug, Default)]
pub enum Encoding {
    /// Also `SQL_ASCII`, which stores whatever bytes it is given.
    #[default]
    Utf8,
    Other {
        to_text: HashMap<Vec<u8>, String>,
        to_stored: HashMap<String, Vec<u8>>,
    },
}

impl Encoding {
    pub fn is_utf8(name: &str) -> bool {
        matches!(name, "UTF8" | "SQL_ASCII")
    }

    /// From the result of [`CHARACTERS`].
    pub fn of(characters: &str) -> Self {
        let pair = |pair: &str| {
            let (stored, text) = pair.split_once(':')?;
            Some((hex::decode(stored).ok()?, String::from_utf8(hex::decode(text).ok()?).ok()?))
        };
        let pairs: Vec<_> = characters.split(' ').filter_map(pair).collect();
        // Of two codes for one character, the first is the standard one.
        let reversed = pairs.iter().rev().map(|(stored, text)| (text.clone(), stored.clone()));
        Self::Other { to_stored: reversed.collect(), to_text: pairs.into_iter().collect() }
    }

    /// `None` if the bytes are not valid, or have no equal in Unicode.
    #[inline]
    pub fn decode<'a>(&self, mut stored: &'a [u8]) -> Option<Cow<'a, str>> {
        let to_text = match self {
            Self::Other { to_text, .. } if !stored.is_ascii() => to_text,
            _ => return std::str::from_utf8(stored).ok().map(Cow::Borrowed),
        };
        let mut text = String::with_capacity(stored.len());
        while let [first, rest @ ..] = stored {
            if first.is_ascii() {
                text.push(char::from(*first));
                stored = rest;
                continue;
            }
            let known = |size| Some((size, to_text.get(stored.get(..size)?)?));
            let (size, character) = (1..=LONGEST).find_map(known)?;
            text.push_str(character);
            stored = &stored[size..];
        }
        Some(Cow::Owned(text))
    }

    /// For names and messages.
    pub fn decode_lossy(&self, stored: &[u8]) -> String {
        self.decode(stored).unwrap_or_else(|| String::from_utf8_lossy(stored)).into_owned()
    }

    /// `None` if the database cannot hold a character of it.
    pub fn encode<'a>(&self, mut text: &'a str) -> Option<Cow<'a, [u8]>> {
        let to_stored = match self {
            Self::Other { to_stored, .. } if !text.is_ascii() => to_stored,
            _ => return Some(Cow::Borrowed(text.as_bytes())),
        };
        let mut stored = Vec::with_capacity(text.len());
        while let Some(first) = text.chars().next() {
            let mut size = first.len_utf8();
            if first.is_ascii() {
                stored.push(first as u8);
            } else {
                // A few codes stand for a letter with its accent.
                let both = size + text[size..].chars().next().map_or(0, char::len_utf8);
                let known = |size| Some((size, to_stored.get(&text[..size])?));
                let code;
                (size, code) = [both, size].into_iter().find_map(known)?;
                stored.extend_from_slice(code);
            }
            text = &text[size..];
        }
        Some(Cow::Owned(stored))
    }
}

/// Bytes that did not decode, in a form that no `STRING` takes.
pub fn mark_invalid(stored: &[u8]) -> Vec<u8> {
    let mark = if std::str::from_utf8(stored).is_ok() { INVALID } else { &[] };
    [stored, mark].concat()
}

/// Undoes [`mark_invalid`].
pub fn unmark(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(INVALID).unwrap_or(bytes)
}
