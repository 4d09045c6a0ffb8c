//! Reads a database's tables from `information_schema`, and their constraints from their DDL.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::charset::AMBIGUOUS;
use super::definition::{self, Definition, Reference};
use super::home::Home;
use super::influence::Influences;
use super::revision::Revision;
use super::scaffold::{self, Scaffold};
use super::server::{Flavor, Server, first};
use super::types;
use crate::db::driver::{Catalog, Column, ForeignKey, Index, Kind, Object, Settings, Table};
use crate::format::sql::quote;
use crate::model::{Engine, ErrorClass, Fault, KeyPart};

/// The engines that keep their own rows, so that the log has every change of them.
const LOGGED_ENGINES: [&str; 8] =
    ["InnoDB", "MyISAM", "Aria", "MEMORY", "ARCHIVE", "CSV", "RocksDB", "TokuDB"];

/// A table while it is read.
#[derive(Default)]
struct Draft {
    table: Table,
    revision: Revision,
    /// Of each column.
    charsets: Vec<String>,
}

pub async fn read(server: &Server, settings: &Settings) -> Result<Catalog, Fault> {
    let (selection, home) = (settings.selection()?, Home::of(server).await?);
    let (mut drafts, mut objects) = (BTreeMap::new(), Vec::new());
    let listing = "SELECT table_schema, table_name, table_type, table_rows, data_length, engine \
        FROM information_schema.tables WHERE table_schema = DATABASE()";
    let listed = server.table::<6>(listing).await?;
    let names: Vec<_> = listed.iter().map(|[_, name, ..]| name.clone()).collect();
    let scaffolds = scaffold::find(server, settings, &names).await?;
    for [schema, name, kind, rows, bytes, engine] in listed {
        if !selection.has(&name) {
            continue;
        }
        let other = match (scaffolds.get(&name), kind.as_str()) {
            (None, "BASE TABLE" | "SYSTEM VERSIONED") => None,
            (None, _) => Some(kind.to_lowercase()),
            (Some(Scaffold::Proven), _) => Some("table of an online schema change".to_owned()),
            (Some(Scaffold::Undecided(_)), _) => Some(
                "named like a table of gh-ost or pt-online-schema-change; `tables` can list it"
                    .to_owned(),
            ),
        };
        if let Some(kind) = other {
            objects.push(Object { kind, name });
            continue;
        }
        let table = Table {
            engine: Engine::MySql,
            sql_name: quote(&name),
            schema,
            name: name.clone(),
            shard: settings.shard.clone(),
            estimated_rows: rows.parse().ok(),
            estimated_bytes: bytes.parse().ok(),
            unsupported: obstacle(&name, &kind, &engine),
            ..Table::default()
        };
        drafts.insert(name, Draft { table, ..Draft::default() });
    }
    read_columns(server, &mut drafts).await?;
    read_indexes(server, &mut drafts).await?;
    drafts.retain(|_, draft| !draft.table.columns.is_empty());
    let names: Vec<_> = drafts.keys().cloned().collect();
    let (mut catalog, mut revisions) = (Catalog::default(), Vec::new());
    for (name, mut draft) in drafts {
        match definition::read(server, &home.table(&name)).await {
            Ok(definition) => add_constraints(&mut draft.table, definition, &home, &names),
            Err(fault) if fault.class() == ErrorClass::Unavailable => return Err(fault),
            Err(fault) => drop(draft.table.unsupported.get_or_insert(fault.to_string())),
        }
        draft.note_oddities();
        catalog.tables.push(Arc::new(draft.table));
        revisions.push(draft.revision);
    }
    let mut influences = Influences::read(server, &home, &catalog).await?;
    for (table, mut revision) in catalog.tables.iter_mut().map(Arc::make_mut).zip(revisions) {
        let merges = influences.tables.iter().filter(|it| it.parts.contains(&table.name));
        revision.merged_into.extend(merges.map(|merge| merge.name.to_string()));
        table.revision = revision.text();
        table.unsupported = table.unsupported.take().or(influences.unseen.remove(&table.name));
    }
    objects.extend(read_objects(server).await?);
    Ok(Catalog { objects, ..catalog })
}

/// Why a table of that kind and engine cannot be followed.
fn obstacle(name: &str, kind: &str, engine: &str) -> Option<String> {
    let name = quote(name);
    if kind == "SYSTEM VERSIONED" {
        return Some(format!(
            "its log holds history rows too. Run `ALTER TABLE {name} DROP SYSTEM VERSIONING`, or \
             list it in `exclude_tables`"
        ));
    }
    if engine.eq_ignore_ascii_case("MRG_MyISAM") {
        return Some(
            "it is a MERGE table, whose rows belong to other tables and change with them. Migrate \
             those, and list it in `exclude_tables`"
                .to_owned(),
        );
    }
    (!LOGGED_ENGINES.iter().any(|known| known.eq_ignore_ascii_case(engine))).then(|| {
        format!(
            "its engine is `{engine}`, whose rows need not be those that the log gives. Run `ALTER \
             TABLE {name} ENGINE = InnoDB`, or list it in `exclude_tables`"
        )
    })
}

impl Draft {
    /// Notes the columns that rows are looked up by, where a plain comparison would not do.
    fn note_oddities(&mut self) {
        let key = self.table.key_columns();
        let referring = self.table.foreign_keys.iter().flat_map(|key| &key.columns);
        for &at in key.iter().chain(referring) {
            let (Column { name, declared, .. }, charset) =
                (&self.table.columns[at], &self.charsets[at]);
            if matches!(types::family(declared), "enum" | "set") {
                let is_binary = matches!(charset.as_str(), "" | "binary");
                if is_binary || !types::has_clear_labels(declared) {
                    self.revision.unnumbered.insert(name.clone(), is_binary);
                }
            } else if AMBIGUOUS.contains(&charset.as_str()) {
                self.revision.ambiguous.insert(name.clone(), charset.clone());
            }
        }
    }
}

async fn read_columns(server: &Server, drafts: &mut BTreeMap<String, Draft>) -> Result<(), Fault> {
    let is_mariadb = server.flavor().await? == Flavor::MariaDb;
    let sql = "SELECT column_default, table_name, column_name, column_type, is_nullable, extra, \
        generation_expression, collation_name, character_maximum_length, character_set_name \
        FROM information_schema.columns WHERE table_schema = DATABASE() ORDER BY ordinal_position";
    for row in server.query(sql).await? {
        let default = row.first().cloned().flatten();
        let [_, table, name, declared, nullable, extra, generated, collation, length, charset] =
            first(row);
        let Some(Draft { table, charsets, .. }) = drafts.get_mut(&table) else { continue };
        charsets.push(charset);
        if declared.ends_with("*/") {
            table.unsupported = Some(format!(
                "column `{name}` is `{declared}`, which the log holds in a form of its own. Change \
                 it to the plain type, or list the table in `exclude_tables`"
            ));
        }
        let kind = types::kind(&declared, length.parse().ok());
        // MySQL gives a constant bare, and MariaDB as SQL.
        let is_sql = is_mariadb
            || extra.contains("DEFAULT_GENERATED")
            || !matches!(kind, Kind::Text { .. } | Kind::Date | Kind::Timestamp);
        let default = default.filter(|default| !(is_mariadb && default == "NULL"));
        table.columns.push(Column {
            default: default
                .map(|text| if is_sql { text } else { format!("'{}'", text.replace('\'', "''")) }),
            nullable: nullable == "YES",
            generated: Some(generated).filter(|expression| !expression.is_empty()),
            auto_increment: extra.contains("auto_increment"),
            collation: Some(collation).filter(|name| !name.is_empty() && !name.ends_with("_bin")),
            name,
            declared,
            kind,
        });
    }
    Ok(())
}

async fn read_indexes(server: &Server, drafts: &mut BTreeMap<String, Draft>) -> Result<(), Fault> {
    let sql = "SELECT table_name, index_name, non_unique, column_name, collation, sub_part, index_type \
        FROM information_schema.statistics WHERE table_schema = DATABASE() \
        ORDER BY seq_in_index, index_name";
    let is_mariadb = server.flavor().await? == Flavor::MariaDb;
    for [table, name, non_unique, column, order, prefix, method] in server.table(sql).await? {
        let Some(Draft { table, revision, .. }) = drafts.get_mut(&table) else { continue };
        if let ("PRIMARY", Ok(length)) = (name.as_str(), prefix.parse()) {
            revision.prefixes.insert(column.clone(), length);
        }
        let column = table.position(&column);
        let at = table.indexes.iter().position(|index| index.name == name).unwrap_or_else(|| {
            table.indexes.push(Index { name, unique: non_unique == "0", ..Index::default() });
            table.indexes.len() - 1
        });
        let index = &mut table.indexes[at];
        index.is_partial |= column.is_none();
        index.parts.extend(column.map(|column| KeyPart { column, descending: order == "D" }));
        let oddity = match method.as_str() {
            "FULLTEXT" | "SPATIAL" | "VECTOR" => Some(method.as_str()),
            _ if column.is_none() => Some("an expression"),
            _ if !prefix.is_empty() => Some("a prefix of a column"),
            "HASH" if is_mariadb && index.unique => Some("a hash of its columns"),
            _ => None,
        };
        index.unsupported = index.unsupported.take().or(oddity.map(str::to_owned));
    }
    for Draft { table, .. } in drafts.values_mut() {
        let identifies = |index: &Index| {
            index.unique
                && index.unsupported.is_none()
                && index.parts.iter().all(|part| !table.columns[part.column].nullable)
        };
        let primary = table.indexes.iter().position(|index| index.name == "PRIMARY");
        if let Some(at) = primary.or_else(|| table.indexes.iter().position(identifies)) {
            table.key = table.indexes.remove(at).parts;
            table.is_keyed_by_index = primary.is_none();
        }
    }
    Ok(())
}

fn add_constraints(table: &mut Table, definition: Definition, home: &Home, migrated: &[String]) {
    table.checks = definition.checks;
    for column in table.columns.iter_mut().filter(|it| definition.json.contains(&it.name)) {
        column.kind = Kind::Json;
    }
    let position = |name: &String| {
        table.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
    };
    let foreign_key = |reference: Reference| {
        let Reference { name, columns, parent, parent_columns, on_delete, on_update } = reference;
        let columns = columns.iter().map(position).collect::<Option<_>>()?;
        let parent = home.parent_name(&parent, migrated);
        Some(ForeignKey { name, columns, parent, parent_columns, on_delete, on_update })
    };
    table.foreign_keys = definition.references.into_iter().filter_map(foreign_key).collect();
}

async fn read_objects(server: &Server) -> Result<Vec<Object>, Fault> {
    let mut objects = Vec::new();
    for kind in ["trigger", "routine", "event"] {
        let sql = format!(
            "SELECT {kind}_name FROM information_schema.{kind}s WHERE {kind}_schema = DATABASE() ORDER BY 1"
        );
        let names = server.table(&sql).await?.into_iter();
        objects.extend(names.map(|[name]| Object { kind: kind.to_owned(), name }));
    }
    let grants = server.table("SHOW GRANTS").await?;
    if !grants.iter().any(|[grant]| grant.contains("TRIGGER") || grant.contains("ALL PRIVILEGES")) {
        let name =
            "(any that the server hides from a user without the TRIGGER privilege)".to_owned();
        objects.push(Object { kind: "trigger".to_owned(), name });
    }
    Ok(objects)
}
