//! One line of JSON, taken apart into an event's envelope and its columns.
//!
//! Lines of one file differ in little but some values. Valid JSON stays valid, and keeps its
//! structure, when one value replaces another. So a line is first compared with the one before it,
//! and only the values that differ are parsed.

use std::{borrow::Cow, fmt};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::assembler::{Lists, add_to_key};
use super::envelope::{Envelope, Role, Scalar};
use crate::format::json::{self, Members, Text};

#[derive(Default)]
pub struct Line<'a> {
    pub envelope: Envelope<'a>,
    pub lists: RawLists<'a>,
    /// The last line if it was valid, and the size of what precedes its first value.
    last: Option<(&'a str, usize)>,
    fields: Vec<Field<'a>>,
}

#[derive(Default)]
pub struct RawLists<'a> {
    pub payload: Option<Vec<(Cow<'a, str>, &'a str)>>,
    primary_keys: Option<&'a str>,
    sort_keys: Option<&'a str>,
}

/// A value of the last line.
struct Field<'a> {
    role: Role,
    /// Its index in the payload, if it is part of that.
    column: Option<usize>,
    value: &'a str,
    /// The size of all that follows it, up to the next one.
    gap: usize,
}

impl<'a> Field<'a> {
    fn store(&self, envelope: &mut Envelope<'a>, lists: &mut RawLists<'a>) {
        let value = self.value;
        match (self.role, self.column.zip(lists.payload.as_mut())) {
            (_, Some((index, payload))) => payload[index].1 = value,
            (Role::Keep(slot), _) => envelope.set(slot, Scalar::from_json(value)),
            (Role::PrimaryKeys, _) => {
                (lists.primary_keys, envelope.has_last_shape) = (Some(value), false)
            }
            (Role::SortKeys, _) => lists.sort_keys = Some(value),
            (Role::Skip, _) => {}
        }
    }
}

impl<'a> Line<'a> {
    pub fn parse(&mut self, text: &'a str) -> serde_json::Result<()> {
        if self.follow(text).is_some() {
            return Ok(());
        }
        (self.envelope, self.lists, self.last) = Default::default();
        self.fields.clear();
        let mut parser = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut parser)?;
        parser.end()?;

        Role::skip_overruled(self.fields.iter_mut().map(|field| &mut field.role));
        // Only the last `payload` counts.
        let mut columns = self.lists.payload.as_ref().map_or(0, Vec::len);
        let mut end = text.len();
        for field in self.fields.iter_mut().rev() {
            field.column.take_if(|_| columns == 0);
            columns -= usize::from(field.column.is_some());
            field.store(&mut self.envelope, &mut self.lists);
            let start = field.value.as_ptr().addr() - text.as_ptr().addr();
            (field.gap, end) = (end - start - field.value.len(), start);
        }
        self.last = Some((text, end));
        Ok(())
    }

    /// Takes a line that differs from the last only in its values.
    fn follow(&mut self, text: &'a str) -> Option<()> {
        let (last, head) = self.last?;
        let (mut old, mut new) = (head, head);
        // How many bytes from those two places on are the same.
        let mut same = common_size(last.as_bytes(), text.as_bytes()).checked_sub(head)?;
        for field in &mut self.fields {
            let size = field.value.len() + field.gap;
            if same >= size {
                (old, new, same) = (old + size, new + size, same - size);
                continue;
            }
            old += field.value.len();
            field.value = json::first_value(text.get(new..)?)?;
            new += field.value.len();
            same = common_size(&last.as_bytes()[old..], &text.as_bytes()[new..])
                .checked_sub(field.gap)?;
            (old, new) = (old + field.gap, new + field.gap);
            field.store(&mut self.envelope, &mut self.lists);
        }
        self.last = Some((text, head));
        (new == text.len()).then_some(())
    }
}

/// How many bytes both start with.
#[inline]
fn common_size(one: &[u8], other: &[u8]) -> usize {
    let mut size = 0;
    for (&one, &other) in one.as_chunks().0.iter().zip(other.as_chunks().0) {
        match u128::from_le_bytes(one) ^ u128::from_le_bytes(other) {
            0 => size += 16,
            differing => return size + differing.trailing_zeros() as usize / 8,
        }
    }
    size + one[size..].iter().zip(&other[size..]).take_while(|(one, other)| one == other).count()
}

impl Lists for RawLists<'_> {
    fn identify(&self, key: &mut Vec<u8>) {
        add_to_key(self.primary_keys.unwrap_or("null"), key);
        self.columns().for_each(|name| add_to_key(name, key));
    }

    fn names(&self) -> Result<(Vec<String>, Vec<String>), String> {
        let keys: Option<Vec<String>> = serde_json::from_str(self.primary_keys.unwrap_or("null"))
            .map_err(|_| "`primary_keys` is no list of names")?;
        Ok((self.columns().map(str::to_owned).collect(), keys.unwrap_or_default()))
    }

    fn sort_keys(&self) -> Vec<Scalar<'_>> {
        let keys =
            self.sort_keys.and_then(|keys| serde_json::from_str::<Vec<&RawValue>>(keys).ok());
        keys.into_iter().flatten().map(|key| Scalar::from_json(key.get())).collect()
    }
}

impl RawLists<'_> {
    fn columns(&self) -> impl Iterator<Item = &str> {
        self.payload.iter().flatten().map(|(name, _)| &**name)
    }
}

impl<'a> DeserializeSeed<'a> for &mut Line<'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_map(self)
    }
}

/// Reads the event and its `source_metadata` alike, as their fields have different names.
impl<'a> Visitor<'a> for &mut Line<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Text(name)) = map.next_key()? {
            match &*name {
                "source_metadata" => map.next_value_seed(&mut *self)?,
                "payload" => {
                    let texts = |Members(all): Members<'a>| {
                        all.into_iter().map(|(name, value)| (name, value.get())).collect()
                    };
                    self.lists.payload = map.next_value::<Option<_>>()?.map(texts);
                    let columns = self.lists.payload.iter().flatten();
                    self.fields.extend(columns.enumerate().map(|(index, &(_, value))| Field {
                        role: Role::Skip,
                        column: Some(index),
                        value,
                        gap: 0,
                    }));
                }
                name => {
                    let (role, value) = (Role::named(name), map.next_value::<&RawValue>()?.get());
                    self.fields.push(Field { role, column: None, value, gap: 0 });
                }
            }
        }
        Ok(())
    }
}
