//! What `SHOW CREATE TABLE` tells. It is all that MariaDB shows of constraints to a user who may
//! only `SELECT`.

use super::server::Server;
use crate::db::driver::{Action, Check};
use crate::format::sql::{Cursor, Name, quote, tokens};
use crate::model::Fault;

#[derive(Default)]
pub struct Definition {
    pub references: Vec<Reference>,
    pub checks: Vec<Check>,
    /// MariaDB's JSON columns, which are text with a check.
    pub json: Vec<String>,
    /// The tables that a `MERGE` table consists of.
    pub parts: Vec<Name>,
    pub is_versioned: bool,
}

/// A foreign key.
pub struct Reference {
    pub name: String,
    pub columns: Vec<String>,
    pub parent: Name,
    pub parent_columns: Vec<String>,
    pub on_delete: Action,
    pub on_update: Action,
}

pub async fn read(server: &Server, table: &Name) -> Result<Definition, Fault> {
    let rows = server.table(&format!("SHOW CREATE TABLE {table}")).await?;
    Ok(rows.first().and_then(|[_, ddl]| parse(ddl, &table.database)).unwrap_or_default())
}

fn parse(ddl: &str, database: &str) -> Option<Definition> {
    let (tokens, mut definition) = (tokens(ddl), Definition::default());
    let mut rest = Cursor(&tokens).after("TABLE")?;
    rest.table(database)?;
    for mut part in rest.group()?.list() {
        let is_constraint = part.take("CONSTRAINT");
        let name = part.name().unwrap_or_default().to_owned();
        if is_constraint && part.take("FOREIGN KEY") {
            definition.references.extend(reference(name, part, database));
        } else if let Some(check) = part.after("CHECK").and_then(|mut check| check.group()) {
            let expression = check.text(ddl).to_owned();
            if !is_constraint && expression == format!("json_valid({})", quote(&name)) {
                definition.json.push(name);
            } else {
                definition.checks.push(Check { name, expression });
            }
        }
    }
    definition.is_versioned = rest.has("WITH SYSTEM VERSIONING");
    let parts = rest.after("UNION =").and_then(|mut list| list.group()).map(Cursor::list);
    definition.parts.extend(parts.into_iter().flatten().filter_map(|mut it| it.table(database)));
    Some(definition)
}

fn reference(name: String, mut rest: Cursor<'_>, database: &str) -> Option<Reference> {
    fn names(rest: &mut Cursor<'_>) -> Option<Vec<String>> {
        rest.group()?.list().into_iter().map(|mut part| part.name().map(str::to_owned)).collect()
    }
    let columns = names(&mut rest)?;
    rest.take("REFERENCES");
    let (parent, parent_columns) = (rest.table(database)?, names(&mut rest)?);
    let action = |on: &str| {
        let actions = [("CASCADE", Action::Cascade), ("SET NULL", Action::SetNull)];
        let found = actions.into_iter().find(|(words, _)| rest.has(&format!("ON {on} {words}")));
        found.map_or(Action::NoAction, |(_, action)| action)
    };
    let (on_delete, on_update) = (action("DELETE"), action("UPDATE"));
    Some(Reference { name, columns, parent, parent_columns, on_delete, on_update })
}
