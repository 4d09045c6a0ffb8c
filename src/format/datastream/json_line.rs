//! One line of JSON, taken apart into an event's envelope and its columns.
//!
//! Lines of one file differ in little but some values. Valid JSON stays valid, and keeps its
//! structure, when one value replaces another. So a line is first compared with the one before it,
//! and only the values that differ are parsed.

use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::assembler::{Lists, add_to_key};
use super::envelope::{Envelope, Role, Scalar};
use crate::format::json::{Members, Text};

#[derive(Default)]
pub struct Line<'a> {
    pub envelope: Envelope<'a>,
    pub lists: RawLists<'a>,
    /// The text before the first value. `None` unless the last line was valid.
    head: Option<&'a str>,
    fields: Vec<Field<'a>>,
}

#[derive(Default)]
pub struct RawLists<'a> {
    pub payload: Option<Members<'a>>,
    primary_keys: Option<&'a RawValue>,
    sort_keys: Option<&'a RawValue>,
}

/// A value of the last line.
struct Field<'a> {
    role: Role,
    /// Its index in the payload, if it is part of that.
    column: Option<usize>,
    value: &'a RawValue,
    /// The value and all that follows it, up to the next one.
    text: &'a str,
}

impl<'a> Field<'a> {
    fn store(&self, envelope: &mut Envelope<'a>, lists: &mut RawLists<'a>) {
        let value = self.value;
        match (self.role, self.column.zip(lists.payload.as_mut())) {
            (_, Some((index, payload))) => payload.0[index].1 = value,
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
        (self.envelope, self.lists, self.head) = Default::default();
        self.fields.clear();
        let mut parser = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut parser)?;
        parser.end()?;

        Role::skip_overruled(self.fields.iter_mut().map(|field| &mut field.role));
        // Only the last `payload` counts.
        let mut columns = self.lists.payload.as_ref().map_or(0, |payload| payload.0.len());
        let mut head = text;
        for field in self.fields.iter_mut().rev() {
            field.column.take_if(|_| columns == 0);
            columns -= usize::from(field.column.is_some());
            field.store(&mut self.envelope, &mut self.lists);
            (head, field.text) =
                head.split_at(field.value.get().as_ptr().addr() - text.as_ptr().addr());
        }
        self.head = Some(head);
        Ok(())
    }

    /// Takes a line that differs from the last only in its values.
    fn follow(&mut self, text: &'a str) -> Option<()> {
        let mut rest = text.strip_prefix(self.head?)?;
        for field in &mut self.fields {
            if !rest.starts_with(field.text) {
                let mut parser = serde_json::Deserializer::from_str(rest);
                let value = <&RawValue>::deserialize(&mut parser).ok()?;
                let gap = &field.text[field.value.get().len()..];
                // Blanks before the value would shift it.
                let is_first = value.get().as_ptr() == rest.as_ptr();
                let after =
                    rest.get(value.get().len()..).filter(|_| is_first)?.strip_prefix(gap)?;
                (field.value, field.text) = (value, &rest[..rest.len() - after.len()]);
                field.store(&mut self.envelope, &mut self.lists);
            }
            rest = &rest[field.text.len()..];
        }
        rest.is_empty().then_some(())
    }
}

impl Lists for RawLists<'_> {
    fn identify(&self, key: &mut Vec<u8>) {
        add_to_key(self.primary_keys.map_or("null", RawValue::get), key);
        self.columns().for_each(|name| add_to_key(name, key));
    }

    fn names(&self) -> Result<(Vec<String>, Vec<String>), String> {
        let keys: Option<Vec<String>> =
            serde_json::from_str(self.primary_keys.map_or("null", RawValue::get))
                .map_err(|_| "`primary_keys` is no list of names")?;
        Ok((self.columns().map(str::to_owned).collect(), keys.unwrap_or_default()))
    }

    fn sort_keys(&self) -> Vec<Scalar<'_>> {
        let keys = self.sort_keys.and_then(|keys| serde_json::from_str::<Vec<_>>(keys.get()).ok());
        keys.into_iter().flatten().map(Scalar::from_json).collect()
    }
}

impl RawLists<'_> {
    fn columns(&self) -> impl Iterator<Item = &str> {
        self.payload.iter().flat_map(|payload| &payload.0).map(|(name, _)| &**name)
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
                    self.lists.payload = map.next_value()?;
                    let columns = self.lists.payload.iter().flat_map(|payload| &payload.0);
                    self.fields.extend(columns.enumerate().map(|(index, &(_, value))| Field {
                        role: Role::Skip,
                        column: Some(index),
                        value,
                        text: "",
                    }));
                }
                name => {
                    let (role, value) = (Role::named(name), map.next_value()?);
                    self.fields.push(Field { role, column: None, value, text: "" });
                }
            }
        }
        Ok(())
    }
}
