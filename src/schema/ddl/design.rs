//! The columns and key of each target table.

use std::collections::HashSet;

use super::types::{key_type, spanner_type};
use super::{Notes, Options, Origin, Placed, Placement};
use crate::db::driver;
use crate::db::driver::Kind;
use crate::model::{Dialect, KeyPart, OnDelete, Type};

/// The longest shard name that a key has room for.
const SHARD_LENGTH: u32 = 50;

pub struct Design<'a> {
    pub placement: &'a Placement,
    /// In the order of the placement's.
    pub columns: Vec<Column>,
    pub key: Vec<KeyPart>,
    pub parent: Option<(String, OnDelete)>,
    /// How many tables it is interleaved under.
    pub depth: usize,
}

pub struct Column {
    pub name: String,
    pub kind: Type,
    pub nullable: bool,
    identity: bool,
}

pub fn tables<'a>(
    placements: &'a [Placement],
    options: &Options,
    notes: &mut Notes,
) -> Vec<Design<'a>> {
    let mut seen = HashSet::new();
    let mut designs = Vec::new();
    for placement in placements {
        let source = &placement.source;
        if let Some(cause) = &source.unsupported {
            notes.add(format!("Cannot be copied: {cause}:"), &source.name);
        }
        if seen.insert(&placement.name) {
            designs.push(Design::new(placement, options, notes));
        } else {
            let place = format_args!("{} into {}", source.name, placement.name);
            notes.add("Merged into a table that an earlier one defines:", place);
        }
    }
    designs
}

impl<'a> Design<'a> {
    fn new(placement: &'a Placement, options: &Options, notes: &mut Notes) -> Self {
        let columns = placement.columns.iter();
        let columns = columns.map(|placed| column(placement, placed, options, notes)).collect();
        let mut design = Self { placement, columns, key: Vec::new(), parent: None, depth: 0 };
        design.key = design.primary_key(options.dialect, notes);
        design
    }

    pub fn name(&self) -> &'a str {
        &self.placement.name
    }

    /// The target's columns for these of the source, behind the shard's if there is one. `None` if
    /// the mapping drops one.
    pub fn place(&self, parts: impl IntoIterator<Item = KeyPart>) -> Option<Vec<KeyPart>> {
        let mut placed = Vec::from_iter(self.part_from(&Origin::Shard));
        for part in parts {
            let column = self.position_of(part.column)?;
            if placed.iter().all(|earlier| earlier.column != column) {
                placed.push(KeyPart { column, ..part });
            }
        }
        Some(placed)
    }

    /// Columns for DDL, in brackets.
    pub fn list(&self, parts: &[KeyPart], dialect: Dialect) -> String {
        let spell = |part: &KeyPart| {
            let order = if part.descending { " DESC" } else { "" };
            format!("{}{order}", dialect.quote(&self.columns[part.column].name))
        };
        format!("({})", parts.iter().map(spell).collect::<Vec<_>>().join(", "))
    }

    pub fn create(&self, dialect: Dialect) -> String {
        let mut lines: Vec<_> = self.columns.iter().map(|column| column.define(dialect)).collect();
        let key = format!("PRIMARY KEY {}", self.list(&self.key, dialect));
        let mut clauses = Vec::new();
        match dialect {
            Dialect::GoogleSql => clauses.push(key),
            Dialect::PostgreSql => lines.push(key),
        }
        if let Some((parent, on_delete)) = &self.parent {
            let action = if *on_delete == OnDelete::Cascade { "CASCADE" } else { "NO ACTION" };
            let parent = dialect.quote_table(parent);
            clauses.push(format!("INTERLEAVE IN PARENT {parent} ON DELETE {action}"));
        }
        let (name, lines) = (dialect.quote_table(self.name()), lines.join(",\n  "));
        format!("CREATE TABLE {name} (\n  {lines}\n) {}", clauses.join(",\n  ")).trim_end().into()
    }

    fn position_of(&self, source_column: usize) -> Option<usize> {
        self.placement.columns.iter().position(|placed| match placed.origin {
            Origin::Column(column) | Origin::Computed { replaces: Some(column) } => {
                column == source_column
            }
            _ => false,
        })
    }

    fn part_from(&self, origin: &Origin) -> Option<KeyPart> {
        let column = self.placement.columns.iter().position(|placed| placed.origin == *origin)?;
        Some(KeyPart { column, descending: false })
    }

    fn primary_key(&self, dialect: Dialect, notes: &mut Notes) -> Vec<KeyPart> {
        let source = &self.placement.source;
        let kept = source.key.iter().filter(|part| self.position_of(part.column).is_some());
        if kept.clone().count() < source.key.len() {
            let message = "The mapping drops part of the key, so its changes become dead letters \
                unless the rest is unique in the source, or `source_key` names it:";
            notes.add(message, &source.name);
        }
        let mut key = self.place(kept.copied()).unwrap_or_default();
        key.extend(self.part_from(&Origin::Ordinal));
        if dialect == Dialect::PostgreSql {
            key.iter_mut().for_each(|part| part.descending = false);
        }
        match source.key.first().map(|part| &source.columns[part.column]) {
            None => notes.add(
                "No usable key: rows get a number as their key, and any change copies the table \
                 again. Add a primary key in the source:",
                &source.name,
            ),
            Some(first) if first.auto_increment || first.kind == Kind::Timestamp => notes.add(
                "Keys that rise with time send all new rows to one server (a hot spot) for as \
                 long as the source makes them:",
                format_args!("{}.{}", source.name, first.name),
            ),
            Some(_) => {}
        }
        key
    }
}

impl Column {
    fn define(&self, dialect: Dialect) -> String {
        let mut line = format!("{} {}", dialect.quote(&self.name), dialect.spell(&self.kind));
        if !self.nullable {
            line += " NOT NULL";
        }
        if self.identity {
            line += " GENERATED BY DEFAULT AS IDENTITY (BIT_REVERSED_POSITIVE)";
        }
        line
    }
}

fn column(placement: &Placement, placed: &Placed, options: &Options, notes: &mut Notes) -> Column {
    let table = &placement.source;
    let plain =
        |kind, nullable| Column { name: placed.name.clone(), kind, nullable, identity: false };
    match &placed.origin {
        Origin::Ordinal => plain(Type::Int64, false),
        Origin::Shard => plain(Type::String(Some(SHARD_LENGTH)), false),
        Origin::Synthetic => plain(Type::String(Some(36)), false),
        Origin::Computed { replaces } => {
            let replaced = replaces.map(|position| &table.columns[position].kind);
            let in_key = replaces.is_some_and(|position| table.key_columns().contains(&position));
            let message = "Computed by the mapping, so the type is a guess; check it:";
            notes.add(message, format_args!("{}.{}", placement.name, placed.name));
            let kind = match replaced {
                None | Some(Kind::Text { .. }) => Type::String(None),
                Some(kind) if in_key => key_type(kind, options.dialect),
                Some(kind) => spanner_type(kind, options.dialect),
            };
            plain(kind, !in_key)
        }
        &Origin::Column(position) => {
            let source = &table.columns[position];
            let kind = match spanner_type(&source.kind, options.dialect) {
                Type::Numeric if options.wide.contains(&(table.name.clone(), position)) => {
                    Type::String(None)
                }
                _ if is_keyed(table, position) => key_type(&source.kind, options.dialect),
                usual => usual,
            };
            let identity = source.auto_increment && kind == Type::Int64;
            note_losses(table, source, &kind, notes);
            Column { identity, ..plain(kind, source.nullable) }
        }
    }
}

fn is_keyed(table: &driver::Table, position: usize) -> bool {
    let unique = table.indexes.iter().filter(|index| index.unique && index.unsupported.is_none());
    let mut parts = table.key.iter().chain(unique.flat_map(|index| &index.parts));
    parts.any(|part| part.column == position)
        || table.foreign_keys.iter().any(|key| key.columns.contains(&position))
}

fn note_losses(table: &driver::Table, column: &driver::Column, kind: &Type, notes: &mut Notes) {
    let mut note = |message: &str, detail: &str| {
        notes.add(message, format_args!("{}.{} ({detail})", table.name, column.name));
    };
    let declared = column.declared.to_lowercase();
    let is_text = declared.contains("char") || declared.contains("text");
    match (&column.kind, kind) {
        (Kind::Decimal { precision: None, .. }, Type::Numeric) => note(
            "No declared precision: a value beyond NUMERIC's 29 + 9 digits, or NaN, will be a \
             dead letter. The rows that were sampled fit:",
            &column.declared,
        ),
        (Kind::Text { .. }, _) if is_text => {}
        (_, Type::String(_)) => {
            note("Kept as text, since Spanner has no type for it here:", &column.declared);
        }
        (Kind::Timestamp, _)
            if declared.starts_with("datetime") || declared.contains("without") =>
        {
            note("Has no time zone, and is taken as UTC:", &column.declared);
        }
        _ => {}
    }
    if let Some(collation) = &column.collation {
        note("Collations are not carried over; Spanner compares text by code point:", collation);
    }
    if let Some(expression) = &column.generated {
        note("Generated in the source, and a plain column in Spanner:", expression);
    } else if column.auto_increment && *kind != Type::Int64 {
        note("Spanner can count up only INT64, so the application must:", &column.declared);
    } else if let Some(default) = column.default.as_ref().filter(|_| !column.auto_increment) {
        note("Defaults are not carried over; add those that the application needs:", default);
    }
}
