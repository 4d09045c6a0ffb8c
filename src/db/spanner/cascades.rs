//! Finds the emulator's cascading foreign keys in its DDL.
//!
//! Its `INFORMATION_SCHEMA` calls every foreign key `NO ACTION`, although it carries out cascades.

use prost::Message;

use super::client::Session;
use crate::db::target::TargetError;
use crate::model::{ForeignKey, OnDelete, Table};

/// The request of `GetDatabaseDdl`, with one database, and its reply, with the statements.
#[derive(Message)]
struct Texts {
    #[prost(string, repeated, tag = "1")]
    texts: Vec<String>,
}

pub async fn mark(session: &Session, tables: &mut [Table]) -> Result<(), TargetError> {
    let method = "/google.spanner.admin.database.v1.DatabaseAdmin/GetDatabaseDdl";
    let request = Texts { texts: vec![session.client.database.clone()] };
    let ddl: Texts = session.unary(method, false, request.encode_to_vec()).await?;
    // Without spaces and quotes, both dialects print a foreign key alike.
    let bare: Vec<String> = ddl.texts.iter().map(|sql| sql.replace([' ', '`', '"'], "")).collect();
    for child in 0..tables.len() {
        let start = format!("CREATETABLE{}(", tables[child].name);
        let Some(statement) = bare.iter().find(|sql| sql.starts_with(&start)) else { continue };
        for place in 0..tables[child].foreign_keys.len() {
            let clause = cascading(tables, &tables[child], &tables[child].foreign_keys[place]);
            if clause.is_some_and(|clause| statement.contains(&clause)) {
                tables[child].foreign_keys[place].on_delete = OnDelete::Cascade;
            }
        }
    }
    Ok(())
}

/// How the key would be printed if it cascaded.
fn cascading(tables: &[Table], child: &Table, key: &ForeignKey) -> Option<String> {
    let names = |table: &Table, columns: &[usize]| {
        columns.iter().map(|&at| table.columns[at].name.as_str()).collect::<Vec<_>>().join(",")
    };
    let parent = tables.iter().find(|table| table.name == key.parent)?;
    let (own, referenced) = (names(child, &key.columns), names(parent, &key.parent_columns));
    Some(format!("FOREIGNKEY({own})REFERENCES{}({referenced})ONDELETECASCADE", parent.name))
}
