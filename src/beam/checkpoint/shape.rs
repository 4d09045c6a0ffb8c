//! The shape of a type as serde sees it: its fields, its variants and their primitives.
//!
//! Bincode stores none of that, and would read one type's bytes as another's. Each probe here follows
//! one path into the type and fails with what it finds there, so it needs no valid value. That is why
//! this is not `serde-reflection`, which stops at a date and sees one variant of a nested enum.

use std::any::type_name;

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};

/// It ends a recursion that passes through no struct or enum.
const DEEPEST: usize = 32;

pub const SELF_DESCRIBING: &str = "cannot be read back from bincode, as it holds something like \
    `serde_json::Value`, or uses serde's `untagged`, `tag` or `flatten`; keep that part as text";

/// A hash of the shape of `T`. None if only a self-describing format can read it.
pub fn shape_of<T: DeserializeOwned>() -> Option<u64> {
    let mut text = String::new();
    describe(|probe| T::deserialize(probe).err(), &mut Vec::new(), &mut Vec::new(), &mut text)?;
    Some(xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}

fn describe(
    look: fn(Probe<'_>) -> Option<Found>,
    path: &mut Vec<usize>,
    seen: &mut Vec<&'static str>,
    text: &mut String,
) -> Option<()> {
    let Part { label, parts, visitor } = match look(Probe(path)) {
        Some(Found::SelfDescribing) => return None,
        Some(Found::Part(part)) if path.len() < DEEPEST => part,
        _ => Part { label: "?".into(), parts: 0, visitor: None },
    };
    if let Some(number) = seen.iter().position(|&it| Some(it) == visitor) {
        text.push_str(&format!("({number})"));
        return Some(());
    }
    seen.extend(visitor);
    text.push_str(&format!("({label}"));
    for index in 0..parts {
        path.push(index);
        describe(look, path, seen, text)?;
        path.pop();
    }
    text.push(')');
    Some(())
}

#[derive(Debug, thiserror::Error)]
#[error("a probe has ended")]
enum Found {
    Part(Part),
    SelfDescribing,
    /// The type's own code refused the probe.
    Hidden,
}

#[derive(Debug)]
struct Part {
    label: String,
    parts: usize,
    /// Tells a struct or an enum from the others, so that it is described once.
    visitor: Option<&'static str>,
}

impl de::Error for Found {
    fn custom<T>(_: T) -> Self {
        Self::Hidden
    }
}

fn leaf<T>(label: &str) -> Result<T, Found> {
    Err(Found::Part(Part { label: label.into(), parts: 0, visitor: None }))
}

/// Which part to enter at each level.
#[derive(Clone, Copy)]
struct Probe<'a>(&'a [usize]);

impl<'a> Probe<'a> {
    fn enter(
        self,
        label: &str,
        parts: usize,
        visitor: Option<&'static str>,
    ) -> Result<Nth<'a>, Found> {
        let found = || Found::Part(Part { label: label.into(), parts, visitor });
        self.0.split_first().map(|(&index, rest)| Nth(index, Self(rest))).ok_or_else(found)
    }

    fn enter_named(
        self,
        label: &str,
        names: &'static [&'static str],
        visitor: Option<&'static str>,
    ) -> Result<Named<'a>, Found> {
        let Nth(index, probe) = self.enter(&format!("{label} {names:?}"), names.len(), visitor)?;
        Ok(Named(names[index], probe))
    }
}

macro_rules! leaves {
    ($($label:literal: $($method:ident)+,)+) => {$($(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Found> {
            leaf($label)
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Found;

    leaves! {
        "bool": deserialize_bool, "char": deserialize_char, "unit": deserialize_unit,
        "i8": deserialize_i8, "i16": deserialize_i16, "i32": deserialize_i32,
        "i64": deserialize_i64, "i128": deserialize_i128,
        "u8": deserialize_u8, "u16": deserialize_u16, "u32": deserialize_u32,
        "u64": deserialize_u64, "u128": deserialize_u128,
        "f32": deserialize_f32, "f64": deserialize_f64,
        "text": deserialize_str deserialize_string,
        "bytes": deserialize_bytes deserialize_byte_buf,
    }

    serde::forward_to_deserialize_any! { identifier ignored_any }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Found> {
        Err(Found::SelfDescribing)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Found> {
        visitor.visit_some(self.enter("option", 1, None)?.1)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Found> {
        visitor.visit_seq(self.enter("list", 1, None)?)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Found> {
        visitor.visit_map(self.enter("map", 2, None)?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Found> {
        visitor.visit_seq(self.enter("tuple", len, None)?)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, _: V) -> Result<V::Value, Found> {
        leaf("unit")
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Found> {
        visitor.visit_newtype_struct(self.enter("tuple", 1, Some(type_name::<V>()))?.1)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Found> {
        visitor.visit_seq(self.enter("tuple", len, Some(type_name::<V>()))?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Found> {
        visitor.visit_map(self.enter_named("struct", fields, Some(type_name::<V>()))?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Found> {
        visitor.visit_enum(self.enter_named("enum", variants, Some(type_name::<V>()))?)
    }
}

impl<'de> VariantAccess<'de> for Probe<'_> {
    type Error = Found;

    fn unit_variant(self) -> Result<(), Found> {
        leaf("unit")
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Found> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Found> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Found> {
        visitor.visit_map(self.enter_named("struct", fields, None)?)
    }
}

/// Probes the part that follows this many others, which are made of zeros.
struct Nth<'a>(usize, Probe<'a>);

impl Nth<'_> {
    fn take<'de, S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Found> {
        let Some(left) = self.0.checked_sub(1) else { return seed.deserialize(self.1) };
        self.0 = left;
        let mut zeros = bincode::Deserializer::from_slice(&[0; 128], bincode::options());
        seed.deserialize(&mut zeros).map_err(|_| Found::Hidden)
    }
}

impl<'de> SeqAccess<'de> for Nth<'_> {
    type Error = Found;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Found> {
        self.take(seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for Nth<'_> {
    type Error = Found;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Found> {
        self.take(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Found> {
        self.take(seed)
    }
}

/// Probes the field or the variant of this name.
struct Named<'a>(&'static str, Probe<'a>);

impl<'de> MapAccess<'de> for Named<'_> {
    type Error = Found;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Found> {
        seed.deserialize(self.0.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Found> {
        seed.deserialize(self.1)
    }
}

impl<'de, 'a> EnumAccess<'de> for Named<'a> {
    type Error = Found;
    type Variant = Probe<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Probe<'a>), Found> {
        seed.deserialize(self.0.into_deserializer()).map(|variant| (variant, self.1))
    }
}
