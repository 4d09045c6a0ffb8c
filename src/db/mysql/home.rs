//! The migrated database, and how its server compares the names of databases and tables.

use super::server::Server;
use crate::format::sql::{Cursor, Name, tokens};
use crate::model::Fault;

#[derive(Clone, Default)]
pub struct Home {
    pub database: String,
    any_case: bool,
}

impl Home {
    pub async fn of(server: &Server) -> Result<Self, Fault> {
        let any_case = server.value("SELECT @@lower_case_table_names").await? != "0";
        Ok(Self { database: server.database.clone(), any_case })
    }

    /// Whether a name from a statement may be the `known` one. A garbled name matches any name that
    /// is not ASCII.
    pub fn same(&self, spelled: &str, known: &str) -> bool {
        spelled == known
            || (self.any_case && spelled.to_lowercase() == known.to_lowercase())
            || (is_garbled(spelled) && !known.is_ascii())
    }

    pub fn same_table(&self, spelled: &Name, known: &Name) -> bool {
        self.same(&spelled.database, &known.database) && self.same(&spelled.table, &known.table)
    }

    pub fn holds(&self, name: &Name) -> bool {
        self.same(&name.database, &self.database)
    }

    pub fn table(&self, table: &str) -> Name {
        Name { database: self.database.clone(), table: table.to_owned() }
    }

    /// What a foreign key calls its parent, given the names of the migrated tables. For another
    /// table it is none of those, and [`Home::parent`] reads it back.
    pub fn parent_name(&self, parent: &Name, migrated: &[String]) -> String {
        let Name { database, table } = parent;
        let plain = match self.holds(parent) {
            true => match migrated.iter().find(|name| self.same(table, name)) {
                Some(name) => return name.clone(),
                None => table.clone(),
            },
            false => format!("{database}.{table}"),
        };
        let is_clear = !migrated.contains(&plain) && self.same_table(&self.parent(&plain), parent);
        // A trailing space marks the quoted form, since no table's name can end in one.
        if is_clear { plain } else { format!("{parent} ") }
    }

    /// The table that a foreign key names, where that is not migrated.
    pub fn parent(&self, name: &str) -> Name {
        let quoted =
            name.strip_suffix(' ').and_then(|it| Cursor(&tokens(it)).table(&self.database));
        quoted.unwrap_or_else(|| match name.split_once('.') {
            Some((database, table)) => Name { database: database.into(), table: table.into() },
            None => self.table(name),
        })
    }
}

/// Whether a name is from a statement whose character set could not be relied on.
pub fn is_garbled(name: &str) -> bool {
    name.contains(char::REPLACEMENT_CHARACTER)
}
