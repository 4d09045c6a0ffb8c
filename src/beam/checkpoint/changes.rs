//! What changed in a step's state, as bytes, and the segments that store it.
//!
//! A record is its kind, then a key and a value, each after its length. A segment is [`MAGIC`], the
//! bincode of each step's name and records, and a CRC-32 of all that.

use std::collections::BTreeMap;

use bincode::Options;
use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::short_name;
use crate::beam::BoxError;
use crate::beam::engine::Step;

/// It ends in the format's version.
const MAGIC: &[u8] = b"spanferry segment 1\n";
const PUT: u8 = 0;
const DELETE: u8 = 1;
const ADD: u8 = 2;

pub fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, BoxError> {
    Ok(bincode::options().serialize(value)?)
}

/// Bytes that are left over are an error, since they mean that the type has changed.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BoxError> {
    Ok(bincode::options().deserialize(bytes)?)
}

/// Fails unless a later run could read what was just encoded.
pub fn check<T: DeserializeOwned>(bytes: &[u8]) -> Step {
    decode::<T>(bytes).map(drop).map_err(|error| {
        format!(
            "a checkpoint could not give its `{}` back ({error}). Bincode needs every field written \
             as it is read; remove `skip_serializing_if` and the like",
            short_name(std::any::type_name::<T>())
        )
        .into()
    })
}

/// The first field of a tuple.
pub fn decode_first<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BoxError> {
    Ok(bincode::options().allow_trailing_bytes().deserialize(bytes)?)
}

/// Records of one step, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes(#[serde(with = "serde_bytes")] Vec<u8>);

/// One record. Once all are merged, its value is the key's latest, or the sum of what was added.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    kind: u8,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl Changes {
    /// Sets an entry, which must read back as a `K` and a `V`.
    pub fn put<K: DeserializeOwned, V: DeserializeOwned>(
        &mut self,
        key: &impl Serialize,
        value: &impl Serialize,
    ) -> Step {
        self.0.push(PUT);
        check::<K>(self.field(key)?)?;
        check::<V>(self.field(value)?)
    }

    pub fn delete(&mut self, key: &impl Serialize) -> Step {
        self.record(DELETE, key, &())
    }

    /// Adds to a key's number, which takes no space while it is zero.
    pub fn add(&mut self, key: &impl Serialize, amount: i64) -> Step {
        self.record(ADD, key, &amount)
    }

    pub fn put_encoded(&mut self, key: &[u8], value: &[u8]) -> Step {
        self.push(Entry { kind: PUT, key, value })
    }

    pub fn append(&mut self, mut later: Self) {
        if self.0.is_empty() { *self = later } else { self.0.append(&mut later.0) }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        fn field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
            let (length, rest) = bytes.split_first_chunk()?;
            rest.split_at_checked(u32::from_le_bytes(*length) as usize)
        }
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (&kind, fields) = rest.split_first()?;
            let (key, after_key) = field(fields)?;
            let (value, after_value) = field(after_key)?;
            rest = after_value;
            Some(Entry { kind, key, value })
        })
    }

    pub(super) fn push(&mut self, entry: Entry<'_>) -> Step {
        self.0.push(entry.kind);
        for field in [entry.key, entry.value] {
            self.0.extend(length(field.len())?);
            self.0.extend(field);
        }
        Ok(())
    }

    fn record(&mut self, kind: u8, key: &impl Serialize, value: &impl Serialize) -> Step {
        self.0.push(kind);
        self.field(key)?;
        self.field(value).map(drop)
    }

    fn field(&mut self, value: &impl Serialize) -> Result<&[u8], BoxError> {
        self.0.extend([0; 4]);
        let start = self.0.len();
        (bincode::options().serialize_into(&mut self.0, value))
            .map_err(|error| format!("its state cannot be saved with bincode: {error}"))?;
        let length = length(self.0.len() - start)?;
        self.0[start - 4..start].copy_from_slice(&length);
        Ok(&self.0[start..])
    }

    /// One record for each key. Deletions are kept only if `has_older` records lie beneath.
    fn merged(&self, has_older: bool) -> Result<Self, BoxError> {
        let (mut latest, mut sums) = (HashMap::default(), HashMap::<_, i64>::default());
        for entry in self.entries() {
            if entry.kind == ADD {
                let sum = sums.entry(entry.key).or_default();
                *sum = sum.wrapping_add(decode(entry.value)?);
            } else {
                latest.insert(entry.key, entry);
            }
        }
        let mut merged = Self::default();
        for entry in latest.into_values().filter(|entry| has_older || entry.kind == PUT) {
            merged.push(entry)?;
        }
        for (key, sum) in sums.into_iter().filter(|&(_, sum)| sum != 0) {
            merged.push(Entry { kind: ADD, key, value: &encode(&sum)? })?;
        }
        Ok(merged)
    }
}

fn length(bytes: usize) -> Result<[u8; 4], BoxError> {
    Ok(u32::try_from(bytes).map_err(|_| "one key's state passes 4 GiB")?.to_le_bytes())
}

/// The changes of each step, by its name.
#[derive(Debug, Default, PartialEq)]
pub struct Segment(pub BTreeMap<String, Changes>);

impl Segment {
    pub fn to_bytes(&self) -> Result<Vec<u8>, BoxError> {
        let mut bytes = MAGIC.to_vec();
        bincode::options().serialize_into(&mut bytes, &self.0)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    /// None if it is damaged.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (checked, checksum) = bytes.split_last_chunk()?;
        let is_sound = crc32fast::hash(checked) == u32::from_le_bytes(*checksum);
        decode(checked.strip_prefix(MAGIC).filter(|_| is_sound)?).ok().map(Self)
    }

    pub fn append(&mut self, later: Self) {
        later.0.into_iter().for_each(|(step, it)| self.0.entry(step).or_default().append(it));
    }

    pub fn merged(self, has_older: bool) -> Result<Self, BoxError> {
        let steps = self.0.into_iter().map(|(step, it)| Ok((step, it.merged(has_older)?)));
        steps.collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_a_deletion_until_nothing_is_beneath_it() {
        let mut changes = Changes::default();
        [1_u8, 2].iter().for_each(|value| changes.put::<u8, u8>(&b'a', value).unwrap());
        changes.put::<u8, u8>(&b'b', &3_u8).unwrap();
        changes.delete(&b'b').unwrap();
        for (key, amount) in [(b'c', 1), (b'd', 2), (b'c', -1), (b'd', 1)] {
            changes.add(&key, amount).unwrap();
        }
        let merged = |has_older| {
            let merged = changes.merged(has_older).unwrap();
            let mut all = Vec::from_iter(merged.entries().map(|it| (it.key[0], it.value.to_vec())));
            all.sort();
            all
        };
        let (a, d) = ((b'a', vec![2]), (b'd', encode(&3_i64).unwrap()));
        assert_eq!(merged(true), [a.clone(), (b'b', vec![]), d.clone()]);
        assert_eq!(merged(false), [a, d]);
    }
}
