//! The views of `INFORMATION_SCHEMA`, as far as the product reads them.

use prost_types::value::Kind;
use spanferry::internal::db::spanner::proto;
use spanferry::internal::model::{OnDelete, Schema, Table};

/// What one table adds to a view, with `|` between cells.
type RowsOf = fn(&Schema, &Table) -> Vec<String>;

/// The whole of the view that a query names.
pub fn view(schema: &Schema, sql: &str) -> proto::PartialResultSet {
    let name = sql.split_once("information_schema.").and_then(|(_, rest)| rest.split(' ').next());
    let (columns, rows_of): (&str, RowsOf) = match name {
        Some("tables") => ("table_name parent_table_name on_delete_action", tables),
        Some("columns") => ("table_name column_name spanner_type is_nullable", columns),
        Some("indexes") => ("table_name index_name index_type is_unique", indexes),
        Some("index_columns") => {
            ("table_name index_name column_name ordinal_position", index_columns)
        }
        _ => ("nothing", |_, _| Vec::new()),
    };
    let rows: Vec<String> =
        schema.tables().iter().flat_map(|table| rows_of(schema, table)).collect();
    let cells = rows.iter().flat_map(|row| row.split('|'));
    proto::PartialResultSet {
        metadata: Some(metadata(columns.split(' '))),
        values: cells.map(|cell| Kind::StringValue(cell.to_owned()).into()).collect(),
        ..Default::default()
    }
}

pub fn metadata<'a>(columns: impl Iterator<Item = &'a str>) -> proto::ResultSetMetadata {
    let field = |name: &str| proto::struct_type::Field { name: name.to_owned(), r#type: None };
    let row_type = Some(proto::StructType { fields: columns.map(field).collect() });
    proto::ResultSetMetadata { row_type, ..Default::default() }
}

fn yes_or_no(flag: bool) -> &'static str {
    if flag { "YES" } else { "NO" }
}

fn tables(_: &Schema, table: &Table) -> Vec<String> {
    let inside = table.interleave.as_ref();
    let cascades = inside.is_some_and(|inside| inside.on_delete == Some(OnDelete::Cascade));
    let parent = inside.map_or("", |inside| &inside.parent);
    vec![format!("{}|{parent}|{}", table.name, if cascades { "CASCADE" } else { "NO ACTION" })]
}

fn columns(schema: &Schema, table: &Table) -> Vec<String> {
    let rows = table.columns.iter().map(|column| {
        let kind = schema.dialect.spell(&column.kind);
        format!("{}|{}|{kind}|{}", table.name, column.name, yes_or_no(column.nullable))
    });
    rows.collect()
}

fn indexes(_: &Schema, table: &Table) -> Vec<String> {
    let others = table.indexes.iter();
    let others = others
        .map(|index| format!("{}|{}|INDEX|{}", table.name, index.name, yes_or_no(index.unique)));
    others.chain([format!("{}|PRIMARY_KEY|PRIMARY_KEY|YES", table.name)]).collect()
}

fn index_columns(_: &Schema, table: &Table) -> Vec<String> {
    let others = table.indexes.iter().map(|index| (index.name.as_str(), index.columns.clone()));
    let rows = others.chain([("PRIMARY_KEY", table.key_columns())]).flat_map(|(index, columns)| {
        let places = columns.into_iter().zip(1..);
        places.map(move |(at, place)| {
            format!("{}|{index}|{}|{place}", table.name, table.columns[at].name)
        })
    });
    rows.collect()
}
