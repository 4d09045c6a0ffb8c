//! Reads HOCON, the looser JSON of shard configurations. Every scalar becomes a string.
//!
//! Substitutions stay as they are written, and `include` is refused.

use serde_json::{Map, Value};

const MAX_DEPTH: usize = 32;

pub fn parse(text: &str) -> Result<Value, String> {
    let mut reader = Reader { rest: text };
    reader.document().map_err(|expected| {
        let line = text[..text.len() - reader.rest.len()].matches('\n').count() + 1;
        format!("line {line}: expected {expected}")
    })
}

struct Reader<'a> {
    rest: &'a str,
}

/// The error is what should have come next.
type Parsed<T> = Result<T, &'static str>;

impl Reader<'_> {
    fn document(&mut self) -> Parsed<Value> {
        self.skip_blank();
        let root = if self.rest.starts_with(['{', '[']) { self.value(0)? } else { self.fields(0)? };
        self.skip_blank();
        if self.rest.is_empty() { Ok(root) } else { Err("the end of the file") }
    }

    fn take(&mut self, mark: &str) -> bool {
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn at_comment(&self) -> bool {
        self.rest.starts_with('#') || self.rest.starts_with("//")
    }

    fn skip_blank(&mut self) {
        self.rest = self.rest.trim_start();
        while self.at_comment() {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    /// Moves to the next field or element, and tells whether there is one.
    fn next_item(&mut self) -> bool {
        self.skip_blank();
        self.take(",");
        self.skip_blank();
        !self.rest.is_empty() && !self.rest.starts_with(['}', ']'])
    }

    fn value(&mut self, depth: usize) -> Parsed<Value> {
        self.skip_blank();
        if depth > MAX_DEPTH {
            Err("at most 32 levels of nesting")
        } else if self.take("{") {
            let fields = self.fields(depth)?;
            self.take("}").then_some(fields).ok_or("`}`")
        } else if self.take("[") {
            let mut elements = Vec::new();
            while self.next_item() {
                elements.push(self.value(depth + 1)?);
            }
            self.take("]").then_some(Value::Array(elements)).ok_or("`]`")
        } else {
            self.text(&[',', '}', ']', '\n']).map(Value::String)
        }
    }

    fn fields(&mut self, depth: usize) -> Parsed<Value> {
        let mut fields = Map::new();
        while self.next_item() {
            let key = self.text(&[':', '=', '{', '+', ',', '}', '\n'])?;
            self.skip_blank();
            if self.take("+=") {
                let element = self.value(depth + 1)?;
                let list = fields.entry(key).or_insert_with(|| Value::Array(Vec::new()));
                list.as_array_mut().ok_or("a list before `+=`")?.push(element);
            } else if self.take(":") || self.take("=") || self.rest.starts_with('{') {
                fields.insert(key, self.value(depth + 1)?);
            } else {
                return Err("`:` or `=` after a key");
            }
        }
        Ok(Value::Object(fields))
    }

    /// Quoted and bare pieces, joined.
    fn text(&mut self, ends: &[char]) -> Parsed<String> {
        let (mut text, mut kept) = (String::new(), None);
        while let Some(next) = self.rest.chars().next() {
            if ends.contains(&next) || self.at_comment() {
                break;
            }
            let size = if self.take("\"\"\"") {
                let (raw, _) = self.rest.split_once("\"\"\"").ok_or("closing quotes")?;
                text.push_str(raw);
                raw.len() + 3
            } else if next == '"' {
                let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter();
                let quoted: String =
                    strings.next().and_then(Result::ok).ok_or("a string with its closing quote")?;
                text.push_str(&quoted);
                strings.byte_offset()
            } else {
                let size = match self.rest.starts_with("${") {
                    true => self.rest.find('}').ok_or("`}`")? + 1,
                    false => next.len_utf8(),
                };
                text.push_str(&self.rest[..size]);
                size
            };
            self.rest = &self.rest[size..];
            if !next.is_whitespace() {
                kept = Some(text.len());
            }
        }
        text.truncate(kept.ok_or("a key or a value")?);
        Ok(text)
    }
}
