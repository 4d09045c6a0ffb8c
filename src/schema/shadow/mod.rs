//! Shadow tables, which hold the version of each row that was applied, and the table of floors.
//!
//! Names and columns are those of Google's template. Where it has too few, nullable ones are added,
//! which the template ignores.

mod history;
mod names;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use self::history::{KeyHistory, SourceKey};
pub use self::names::{KINDS, NameError, POSITIONS, RECORDS, find, is_own, is_shaped, name, place};
use crate::db::target::Lookup;
use crate::model::{
    Column, Dialect, KeyPart, Position, Row, RowBuilder, RowView, StoredPoint, Table, Type, Value,
    Values, Version, VersionKind, lsn_text,
};

const TEXT: Type = Type::String(None);
/// Starts the names of the columns that hold the version of a row's newest delete.
const DELETED: &str = "deleted_";
/// The column that holds a [`KeyHistory`].
const HISTORY: &str = "key_history";

fn version_columns(kind: VersionKind) -> Vec<(&'static str, Type)> {
    let int = |name| (name, Type::Int64);
    match kind {
        VersionKind::MySql => vec![int("timestamp"), ("log_file", TEXT), int("log_position")],
        VersionKind::Postgres => vec![int("timestamp"), ("lsn", TEXT)],
        VersionKind::Oracle => vec![int("timestamp"), int("scn"), ("rs_id", TEXT), int("ssn")],
        VersionKind::Log => vec![int("log_lineage"), int("log_transaction"), int("log_row")],
    }
}

/// The table whose shadow holds the floors: a version for each table and shard, below which the
/// guard drops every change. It does not exist itself.
pub static FLOORS: LazyLock<Table> =
    LazyLock::new(|| text_table("spanferry_floors", &["table_name", "shard"], 2, true));

/// A table of texts, keyed by the first `key_len` of them.
pub fn text_table(name: &str, columns: &[&str], key_len: usize, nullable: bool) -> Table {
    let columns =
        columns.iter().map(|name| Column { nullable, ..Column::plain(name, TEXT) }).collect();
    let key = (0..key_len).map(|column| KeyPart { column, descending: false }).collect();
    Table { name: name.into(), columns, key, ..Table::default() }
}

/// The key of a floor.
pub fn floor_key(table: &str, shard: Option<&str>) -> Row {
    Row::of([Value::Text(table), Value::Text(shard.unwrap_or_default())])
}

/// What the shadow of one table must have.
#[derive(Debug)]
pub struct Design<'a> {
    /// See [`place`].
    pub name: String,
    pub table: &'a Table,
    pub kind: VersionKind,
    /// Whether it also keeps the newest delete, for children that the source deletes unlogged.
    pub keeps_deletes: bool,
    /// Whether it must have a [`KeyHistory`]. One that has it keeps it anyway.
    pub keeps_history: bool,
}

impl Design<'_> {
    fn key(&self) -> impl Iterator<Item = &Column> {
        self.table.key.iter().map(|part| &self.table.columns[part.column])
    }

    /// A column outside the key, under a name that none in the key has.
    fn column(&self, mut name: String, kind: Type) -> Column {
        while self.table.is_in_key(&name) {
            name.insert_str(0, "shadow_");
        }
        Column::plain(&name, kind)
    }

    /// The columns outside the key.
    fn versions(&self) -> Vec<Column> {
        let mut all = Vec::new();
        for start in [""].into_iter().chain(self.keeps_deletes.then_some(DELETED)) {
            let named = |(name, kind)| self.column(format!("{start}{name}"), kind);
            all.extend(version_columns(self.kind).into_iter().map(named));
        }
        all.extend(self.keeps_history.then(|| self.column(HISTORY.into(), TEXT)));
        all
    }

    /// The statements that make the shadow, or bring an `existing` one up to this design.
    pub fn ddl(&self, dialect: Dialect, existing: Option<&Table>) -> Vec<String> {
        let Some(existing) = existing else { return vec![self.create(dialect)] };
        let alter = format!("ALTER TABLE {}", dialect.quote_table(&existing.name));
        let held =
            |column: &Column| existing.position(&column.name).map(|at| &existing.columns[at]);
        let widened = self.key().filter_map(|column| {
            let narrow = held(column).filter(|held| is_narrower(&held.kind, &column.kind))?;
            let wide = Column { kind: column.kind.clone(), ..narrow.clone() };
            Some(match dialect {
                Dialect::GoogleSql => format!("{alter} ALTER COLUMN {}", dialect.define(&wide)),
                Dialect::PostgreSql => {
                    let (name, kind) = (dialect.quote(&wide.name), dialect.spell(&wide.kind));
                    format!("{alter} ALTER COLUMN {name} {}", dialect.retype(&wide, &kind))
                }
            })
        });
        let added = self.versions().into_iter().filter(|column| held(column).is_none());
        let added = added.map(|column| format!("{alter} ADD COLUMN {}", dialect.define(&column)));
        widened.chain(added).collect()
    }

    fn create(&self, dialect: Dialect) -> String {
        let mut in_column_order = self.table.key_columns();
        in_column_order.sort_unstable();
        let versions = self.versions();
        let columns = in_column_order.iter().map(|&at| &self.table.columns[at]).chain(&versions);
        let columns = columns.map(|column| dialect.define(column)).collect::<Vec<_>>().join(", ");
        let key = dialect.list(&self.table.columns, &self.table.key);
        let name = dialect.quote(&self.name);
        match dialect {
            Dialect::GoogleSql => format!("CREATE TABLE {name} ({columns}) PRIMARY KEY {key}"),
            Dialect::PostgreSql => format!("CREATE TABLE {name} ({columns}, PRIMARY KEY {key})"),
        }
    }

    /// Whether `existing` is keyed as the table is. No statement can mend one that is not.
    pub fn has_key_of(&self, existing: &Table) -> bool {
        let held = existing.key.iter().map(|part| &existing.columns[part.column].kind);
        let wanted = self.key().map(|column| &column.kind);
        held.map(std::mem::discriminant).eq(wanted.map(std::mem::discriminant))
    }

    /// The shadow, if `existing` has all that it needs.
    pub fn resolve(mut self, existing: &Table, restarts: &[i64]) -> Option<Shadow> {
        self.keeps_history |= existing.position(&self.column(HISTORY.into(), TEXT).name).is_some();
        if !self.has_key_of(existing) || !self.ddl(Dialect::GoogleSql, Some(existing)).is_empty() {
            return None;
        }
        let key = existing.key_columns();
        let versions = self.versions();
        let versions = versions.iter().map(|column| existing.position(&column.name));
        let columns: Vec<usize> =
            key.iter().copied().map(Some).chain(versions).collect::<Option<_>>()?;
        Some(Shadow {
            names: columns.iter().map(|&at| existing.columns[at].name.clone()).collect(),
            table: existing.clone(),
            kind: self.kind,
            keeps_deletes: self.keeps_deletes,
            keeps_history: self.keeps_history,
            restarts: restarts.to_vec(),
            key,
            columns,
        })
    }
}

/// The statements that drop one of the job's own tables, with any index that a user gave it.
pub fn drop_ddl(dialect: Dialect, table: &Table) -> Vec<String> {
    let indexes = table.indexes.iter().map(|it| format!("DROP INDEX {}", dialect.quote(&it.name)));
    indexes.chain([format!("DROP TABLE {}", dialect.quote_table(&table.name))]).collect()
}

fn is_narrower(held: &Type, wanted: &Type) -> bool {
    match (held, wanted) {
        (Type::String(Some(held)), Type::String(wanted)) => {
            *held < wanted.unwrap_or(Type::MAX_CHARACTERS)
        }
        (Type::Bytes(Some(held)), Type::Bytes(wanted)) => *held < wanted.unwrap_or(Type::MAX_BYTES),
        _ => false,
    }
}

/// What a shadow row says of its key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// The newest change that was applied, a delete too.
    pub version: Option<Version>,
    /// The newest delete, even a superseded one, if the shadow keeps it.
    pub deleted: Option<Version>,
    pub history: Option<Box<KeyHistory>>,
}

/// A shadow table that is ready for use.
#[derive(Debug)]
pub struct Shadow {
    pub table: Table,
    /// The columns of [`Shadow::row`].
    pub names: Vec<String>,
    pub keeps_deletes: bool,
    pub keeps_history: bool,
    kind: VersionKind,
    restarts: Vec<i64>,
    key: Vec<usize>,
    columns: Vec<usize>,
}

impl Shadow {
    /// The read whose rows [`Shadow::parse`] takes.
    pub fn lookup<'a>(&'a self, keys: &'a [RowView<'a>]) -> Lookup<'a> {
        let Self { table, key, columns, .. } = self;
        Lookup { table, by: key, values: keys, columns, limit: None }
    }

    /// What the rows of a [`Shadow::lookup`] say, by key.
    pub fn parse<'a>(
        &self,
        rows: &'a [Row],
    ) -> HashMap<RowView<'a>, Held, foldhash::fast::RandomState> {
        let parse = |row: &'a Row| {
            let (key, versions) = row.view().split_at(self.key.len());
            let mut values = versions.iter();
            let version = self.version(&mut values);
            let deleted = if self.keeps_deletes { self.version(&mut values) } else { None };
            let history = match values.next() {
                Some(Value::Text(text)) => KeyHistory::parse(text, &self.restarts).map(Box::new),
                _ => None,
            };
            (key, Held { version, deleted, history })
        };
        rows.iter().map(parse).collect()
    }

    /// The shadow row that says `version` and `deleted` of `key`.
    pub fn row(
        &self,
        key: RowView<'_>,
        version: Option<&Version>,
        deleted: Option<&Version>,
    ) -> Row {
        let mut builder = RowBuilder::default();
        self.push_row(&mut builder, key, version, deleted, None);
        builder.finish()
    }

    /// Appends the values of [`Shadow::row`].
    #[inline]
    pub fn push_row(
        &self,
        builder: &mut RowBuilder,
        key: RowView<'_>,
        version: Option<&Version>,
        deleted: Option<&Version>,
        history: Option<&KeyHistory>,
    ) {
        builder.extend(key);
        self.push(builder, version);
        if self.keeps_deletes {
            self.push(builder, deleted);
        }
        if self.keeps_history {
            let text = history.and_then(|history| serde_json::to_string(history).ok());
            builder.push(text.as_deref().map_or(Value::Null, Value::Text));
        }
    }

    #[inline]
    fn push(&self, builder: &mut RowBuilder, version: Option<&Version>) {
        use Value::{Int, Text};
        let Some(version) = version else {
            return version_columns(self.kind).iter().for_each(|_| builder.push(Value::Null));
        };
        let mut push = |values: &[Value<'_>]| values.iter().for_each(|&value| builder.push(value));
        match &version.position {
            Position::MySql { seconds, file, offset } => {
                push(&[Int(*seconds), Text(file), Int(*offset)])
            }
            Position::Postgres { seconds, lsn: 0 } => push(&[Int(*seconds), Text("")]),
            Position::Postgres { seconds, lsn } => push(&[Int(*seconds), Text(&lsn_text(*lsn))]),
            Position::Oracle { seconds, scn, rs_id, ssn } => {
                push(&[Int(*seconds), Int(*scn), Text(rs_id), Int(*ssn)]);
            }
            Position::Log(point) => {
                let StoredPoint { transaction, row } = (*point).into();
                let numbers = [version.lineage.into(), transaction as i64, row as i64];
                numbers.into_iter().for_each(|number| builder.push(Int(number)));
            }
        }
    }

    fn version(&self, values: &mut Values<'_>) -> Option<Version> {
        fn int(values: &mut Values<'_>) -> Option<i64> {
            if let Value::Int(value) = values.next()? { Some(value) } else { None }
        }
        fn text<'a>(values: &mut Values<'a>) -> &'a str {
            if let Some(Value::Text(text)) = values.next() { text } else { "" }
        }
        let first = int(values);
        let seconds = first.unwrap_or_default();
        let mut version = match self.kind {
            VersionKind::MySql => {
                let (file, offset) = (text(values).into(), int(values).unwrap_or(-1));
                Version::at(Position::MySql { seconds, file, offset })
            }
            VersionKind::Postgres => {
                let (high, low) = text(values).split_once('/').unwrap_or_default();
                let part = |hex| u64::from_str_radix(hex, 16).unwrap_or(0);
                Version::at(Position::Postgres { seconds, lsn: part(high) << 32 | part(low) })
            }
            VersionKind::Oracle => {
                let (scn, rs_id) = (int(values).unwrap_or(-1), text(values).into());
                Version::at(Position::Oracle { seconds, scn, rs_id, ssn: int(values).unwrap_or(0) })
            }
            VersionKind::Log => {
                let mut next = || int(values).unwrap_or(0) as u64;
                Version::logged(seconds as u32, next(), next())
            }
        };
        version.count_restarts(&self.restarts);
        first.map(|_| version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Table {
        let required = |column| Column { nullable: false, ..column };
        let columns = vec![
            required(Column::plain("Timestamp", Type::Int64)),
            Column::plain("code", Type::String(Some(8))),
        ];
        let key =
            vec![KeyPart { column: 1, descending: true }, KeyPart { column: 0, descending: false }];
        Table { name: "sales.orders".into(), columns, key, ..Table::default() }
    }

    fn design(table: &Table, kind: VersionKind, keeps_deletes: bool) -> Design<'_> {
        Design {
            name: name("shadow_", &table.name),
            table,
            kind,
            keeps_deletes,
            keeps_history: false,
        }
    }

    fn built(design: &Design<'_>) -> Table {
        let columns = design.table.columns.iter().cloned().chain(design.versions()).collect();
        Table { name: "shadow_sales__orders".into(), columns, ..design.table.clone() }
    }

    /// Shadow tables outlive a release, so these texts are their golden form.
    #[test]
    fn the_columns_are_the_templates() {
        let table = table();
        let start =
            "CREATE TABLE `shadow_sales__orders` (`Timestamp` INT64 NOT NULL, `code` STRING(8), ";
        for (kind, versions) in [
            (
                VersionKind::MySql,
                "`shadow_timestamp` INT64, `log_file` STRING(MAX), `log_position` INT64",
            ),
            (VersionKind::Postgres, "`shadow_timestamp` INT64, `lsn` STRING(MAX)"),
            (
                VersionKind::Oracle,
                "`shadow_timestamp` INT64, `scn` INT64, `rs_id` STRING(MAX), `ssn` INT64",
            ),
            (VersionKind::Log, "`log_lineage` INT64, `log_transaction` INT64, `log_row` INT64"),
        ] {
            let expected = format!("{start}{versions}) PRIMARY KEY (`code` DESC, `Timestamp`)");
            assert_eq!(design(&table, kind, false).ddl(Dialect::GoogleSql, None), [expected]);
        }
    }

    #[test]
    fn an_existing_shadow_gains_what_it_lacks() {
        let mut table = table();
        let existing = built(&design(&table, VersionKind::Postgres, false));
        table.columns[1].kind = TEXT;
        let design = design(&table, VersionKind::Postgres, true);
        assert_eq!(
            design.ddl(Dialect::GoogleSql, Some(&existing)),
            [
                "ALTER TABLE `shadow_sales__orders` ALTER COLUMN `code` STRING(MAX)",
                "ALTER TABLE `shadow_sales__orders` ADD COLUMN `deleted_timestamp` INT64",
                "ALTER TABLE `shadow_sales__orders` ADD COLUMN `deleted_lsn` STRING(MAX)",
            ]
        );
        assert!(design.resolve(&existing, &[]).is_none());
    }

    #[test]
    fn versions_are_stored_in_their_golden_form_and_come_back() {
        let (table, key) = (table(), Row::of([Value::Text("a"), Value::Int(1)]));
        for (version, stored) in [
            (
                Version::at(Position::MySql { seconds: 9, file: "b.01".into(), offset: 4 }),
                "9, \"b.01\", 4",
            ),
            (
                Version::at(Position::Postgres { seconds: 9, lsn: 0x16_CB00_2DB0 }),
                "9, \"16/CB002DB0\"",
            ),
            (Version::at(Position::Postgres { seconds: 9, lsn: 0 }), "9, \"\""),
            (
                Version::at(Position::Oracle { seconds: 9, scn: 7, rs_id: "0x1".into(), ssn: 2 }),
                "9, 7, \"0x1\", 2",
            ),
            (Version::reread(3, 8), "3, 8, 9223372036854775807"),
        ] {
            let design = design(&table, version.kind(), true);
            let existing = built(&design);
            let shadow = design.resolve(&existing, &[]).unwrap();
            let rows = [shadow.row(key.view(), None, Some(&version))];
            assert!(rows[0].view().to_string().ends_with(&format!("NULL, {stored}")), "{rows:?}");
            assert_eq!(
                shadow.parse(&rows)[&key.view()],
                Held { deleted: Some(version), ..Held::default() }
            );
        }
    }
}
