//! What an event says about its row, whichever encoding it came in.

use std::{borrow::Cow, collections::HashSet};

use crate::format::json;
use crate::model::{
    Change, Engine, Op, Position, RowBuilder, Timestamp, Value, Version, parse_lsn,
};

/// A field of the envelope.
#[derive(Clone, Debug, Default)]
pub enum Scalar<'a> {
    #[default]
    Absent,
    Int(i64),
    Text(Cow<'a, str>),
}

macro_rules! slots {
    ($($slot:ident $name:literal,)*) => {
        /// The fields of an event and of its `source_metadata` that matter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Slot { $($slot,)* }

        impl Slot {
            const COUNT: usize = [$($name),*].len();

            pub fn named(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$slot),)* _ => None }
            }

            fn name(self) -> &'static str {
                match self { $(Self::$slot => $name,)* }
            }
        }
    };
}

slots! {
    Uuid "uuid",
    ReadTimestamp "read_timestamp",
    SourceTimestamp "source_timestamp",
    ReadMethod "read_method",
    Stream "stream_name",
    Schema "schema",
    Database "database",
    Table "table",
    ChangeType "change_type",
    LogFile "log_file",
    LogPosition "log_position",
    Lsn "lsn",
    Scn "scn",
    RsId "rs_id",
    Ssn "ssn",
    TxId "tx_id",
    RowId "row_id",
}

/// What a field of an event or of its `source_metadata` is kept as.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Skip,
    Keep(Slot),
    PrimaryKeys,
    SortKeys,
}

impl Role {
    pub fn named(name: &str) -> Self {
        match name {
            "primary_keys" => Self::PrimaryKeys,
            "sort_keys" => Self::SortKeys,
            _ => Slot::named(name).map_or(Self::Skip, Self::Keep),
        }
    }

    /// Of two fields with one name the later counts, also when only the earlier changes.
    pub fn skip_overruled<'a>(roles: impl DoubleEndedIterator<Item = &'a mut Self>) {
        let mut later = Vec::with_capacity(Slot::COUNT);
        for role in roles.rev() {
            if later.contains(role) { *role = Self::Skip } else { later.push(*role) }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Envelope<'a> {
    slots: [Scalar<'a>; Slot::COUNT],
    /// Nothing that goes into a shape has changed since the last event got one.
    pub has_last_shape: bool,
}

impl<'a> Scalar<'a> {
    /// Anything but a string, an integer or null is kept as its JSON text.
    pub fn from_json(value: &'a str) -> Self {
        match (json::unquote(value), value) {
            (Some(text), _) => Self::Text(text),
            (_, "null") => Self::Absent,
            (_, other) => {
                let whole = other.strip_suffix(".0").unwrap_or(other).parse();
                whole.map_or(Self::Text(other.into()), Self::Int)
            }
        }
    }
}

impl<'a> Envelope<'a> {
    #[inline]
    pub fn set(&mut self, slot: Slot, value: Scalar<'a>) {
        use Slot::{Database, ReadMethod, Schema, Stream, Table};
        self.has_last_shape &= !matches!(slot, ReadMethod | Stream | Schema | Database | Table);
        self.slots[slot as usize] = value;
    }

    pub fn has(&self, slot: Slot) -> bool {
        !matches!(self.slots[slot as usize], Scalar::Absent)
    }

    /// Oracle's sort keys are the time, `scn`, `rs_id` and `ssn`. Some events tell the last two
    /// nowhere else.
    pub fn lacks_sort_keys(&self) -> bool {
        self.has(Slot::Scn) && !(self.has(Slot::RsId) && self.has(Slot::Ssn))
    }

    pub fn take_sort_keys(&mut self, keys: impl IntoIterator<Item = Scalar<'a>>) {
        for (slot, key) in [Slot::RsId, Slot::Ssn].into_iter().zip(keys.into_iter().skip(2)) {
            self.set(slot, key);
        }
    }

    #[inline]
    pub fn text(&self, slot: Slot) -> &str {
        match &self.slots[slot as usize] {
            Scalar::Text(text) => text,
            _ => "",
        }
    }

    #[inline(always)]
    pub fn number(&self, slot: Slot) -> Result<Option<i64>, String> {
        match &self.slots[slot as usize] {
            Scalar::Int(number) => Ok(Some(*number)),
            Scalar::Text(text) if !text.is_empty() => {
                text.parse().map(Some).map_err(|_| self.wrong(slot, "a whole number"))
            }
            _ => Ok(None),
        }
    }

    #[inline(always)]
    pub fn instant(&self, slot: Slot) -> Option<Timestamp> {
        match &self.slots[slot as usize] {
            Scalar::Absent => None,
            Scalar::Int(millis) => Some(Timestamp::from_millis(*millis)),
            Scalar::Text(text) => {
                Timestamp::parse(text).or_else(|| text.parse().ok().map(Timestamp::from_millis))
            }
        }
    }

    fn value(&self, slot: Slot) -> Value<'_> {
        match &self.slots[slot as usize] {
            Scalar::Absent => Value::Null,
            Scalar::Int(number) => Value::Int(*number),
            Scalar::Text(text) => Value::Text(text),
        }
    }

    #[cold]
    pub fn wrong(&self, slot: Slot, wanted: &str) -> String {
        match self.value(slot) {
            Value::Null => format!("the event has no `{}`", slot.name()),
            found => format!("`{}` is {:.60}, not {wanted}", slot.name(), found.to_string()),
        }
    }

    /// `source` is a `read_method`, or the template's name for the kind of source.
    #[inline]
    pub fn engine(&self, source: &str) -> Result<Engine, String> {
        Ok(match source {
            _ if source.starts_with("mysql") => Engine::MySql,
            _ if source.starts_with("postgres") => Engine::Postgres,
            _ if source.starts_with("oracle") => Engine::Oracle,
            "" if self.has(Slot::Scn) || self.has(Slot::RowId) => Engine::Oracle,
            "" if self.has(Slot::Lsn) => Engine::Postgres,
            "" => Engine::MySql,
            _ => {
                return Err(format!(
                    "the event was read by `{source:.60}`, but only MySQL, PostgreSQL and Oracle \
                     are supported"
                ));
            }
        })
    }

    #[inline]
    pub fn op(&self) -> Result<Op, String> {
        match self.text(Slot::ChangeType) {
            "INSERT" => Ok(Op::Insert),
            _ => self.any_op(),
        }
    }

    fn any_op(&self) -> Result<Op, String> {
        const OPS: [(&str, Op); 6] = [
            ("INSERT", Op::Insert),
            ("UPDATE-INSERT", Op::Update),
            ("UPDATE", Op::Update),
            ("DELETE", Op::Delete),
            ("UPDATE-DELETE", Op::Delete),
            ("", Op::Insert),
        ];
        let text = self.text(Slot::ChangeType);
        match OPS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some(&(_, op)) if !matches!(self.value(Slot::ChangeType), Value::Int(_)) => Ok(op),
            _ => Err(self.wrong(Slot::ChangeType, "INSERT, UPDATE or DELETE")),
        }
    }

    /// Whether the event is the old half of a change of key.
    #[inline]
    pub fn moves_key(&self) -> bool {
        self.text(Slot::ChangeType).eq_ignore_ascii_case("UPDATE-DELETE")
    }

    /// The numbers of its version. They are checked apart, so that the version is built in place.
    #[inline(always)]
    pub fn log_numbers(&self, engine: Engine) -> Result<[i64; 2], String> {
        Ok(match engine {
            Engine::MySql | Engine::TiDb => [self.number(Slot::LogPosition)?.unwrap_or(-1), 0],
            Engine::Postgres => {
                let lsn = self.lsn().ok_or_else(|| self.wrong(Slot::Lsn, "like 16/CB002DB0"))?;
                [lsn.cast_signed(), 0]
            }
            Engine::Oracle => {
                [self.number(Slot::Scn)?.unwrap_or(-1), self.number(Slot::Ssn)?.unwrap_or(0)]
            }
        })
    }

    #[inline(always)]
    pub fn version(&self, engine: Engine, seconds: i64, [first, ssn]: [i64; 2]) -> Version {
        Version::at(match engine {
            Engine::MySql | Engine::TiDb => {
                Position::MySql { seconds, file: self.text(Slot::LogFile).into(), offset: first }
            }
            Engine::Postgres => Position::Postgres { seconds, lsn: first.cast_unsigned() },
            Engine::Oracle => {
                let rs_id = self.text(Slot::RsId).trim().into();
                Position::Oracle { seconds, scn: first, rs_id, ssn }
            }
        })
    }

    fn lsn(&self) -> Option<u64> {
        match self.value(Slot::Lsn) {
            Value::Null | Value::Text("") => Some(0),
            _ => parse_lsn(self.text(Slot::Lsn)),
        }
    }

    /// MySQL's database, or the schema elsewhere.
    pub fn schema(&self) -> &str {
        self.text(if self.has(Slot::Schema) { Slot::Schema } else { Slot::Database })
    }

    pub fn table(&self) -> Result<&str, String> {
        match self.text(Slot::Table) {
            "" => Err(self.wrong(Slot::Table, "a name")),
            table => Ok(table),
        }
    }

    /// The names of what [`Envelope::push_details`] appends.
    pub fn detail_names(engine: Engine) -> Vec<String> {
        let slots = [Slot::Uuid, Slot::ReadTimestamp].iter().chain(extra_details(engine));
        slots.map(|slot| slot.name().to_owned()).collect()
    }

    /// An event without a `uuid` gets one from its bytes, which is the same on every read.
    #[inline]
    pub fn push_details(&self, engine: Engine, event: &[u8], row: &mut RowBuilder) {
        match self.text(Slot::Uuid) {
            "" => row.push(Value::Text(&format!("{:032x}", xxhash_rust::xxh3::xxh3_128(event)))),
            uuid => row.push(Value::Text(uuid)),
        }
        row.push(self.instant(Slot::ReadTimestamp).map_or(Value::Null, Value::Timestamp));
        extra_details(engine).iter().for_each(|&slot| row.push(self.value(slot)));
    }
}

/// Whether a change's `uuid` is a hash that stands in for one, as the event had none.
pub fn is_made_up(uuid: &str) -> bool {
    uuid.len() == 32 && uuid.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn extra_details(engine: Engine) -> &'static [Slot] {
    match engine {
        Engine::MySql | Engine::TiDb => &[],
        Engine::Postgres => &[Slot::TxId],
        Engine::Oracle => &[Slot::TxId, Slot::RowId, Slot::Database],
    }
}

/// Refuses a row that has two values for one column.
pub fn distinct(columns: &[String]) -> Result<(), String> {
    let mut seen = HashSet::new();
    match columns.iter().find(|column| !seen.insert(*column)) {
        Some(column) => Err(format!("the column `{column}` appears twice")),
        None => Ok(()),
    }
}

/// Datastream's name for what happened to a row.
pub fn change_type(engine: Engine, change: &Change) -> &'static str {
    match change.op {
        Op::Insert => "INSERT",
        Op::Update if engine == Engine::MySql => "UPDATE-INSERT",
        Op::Update => "UPDATE",
        Op::Delete if change.moves_key => "UPDATE-DELETE",
        Op::Delete => "DELETE",
    }
}
