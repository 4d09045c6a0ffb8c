//! What a schema file means for the rows that the target holds.
//!
//! TiCDC lists no row that a statement changes, and its source cannot be asked. So a table keeps
//! its values only where that is known to be right: by the statement's kind or by each of its
//! clauses, and also by the definitions before and after it. Anything else stops the job.

use std::sync::Arc;

use super::listing::{Definition, Listing, first_versions, table_key};
use super::statement::{Clause, Statement};
use crate::format::sql::Name;
use crate::format::ticdc::{Column, Ddl, SchemaFile, Table, is_same_name};
use crate::source::Placement;

pub enum Effect {
    None,
    Empties,
    /// It may have changed rows. The text is the remedy for [`super::error::unlisted_rows`].
    Unlisted(String),
}

const SAME_CHANGE: &str = "make the same change in the target";

/// The schema files that came before one, and a view of the target.
pub struct History<'a> {
    file: &'a SchemaFile,
    /// Of all tables, oldest first.
    earlier: Vec<&'a SchemaFile>,
    listing: &'a Listing,
    /// The indexes that have been read from. Their files may have expired since.
    streams: Vec<&'a String>,
    target: &'a dyn Placement,
}

impl<'a> History<'a> {
    pub fn before(
        definition: &'a Definition,
        listing: &'a Listing,
        read: impl Iterator<Item = &'a String>,
        target: &'a dyn Placement,
    ) -> Self {
        let file = &definition.file;
        let all = listing.schemas.values().map(|other| &other.file);
        let mut earlier: Vec<_> = all.filter(|other| other.version < file.version).collect();
        earlier.sort_by_key(|other| other.version);
        let streams = read.chain(listing.indexes.keys()).collect();
        Self { file, earlier, listing, streams, target }
    }

    pub fn effect(&self) -> Effect {
        let SchemaFile { table, ddl, .. } = self.file;
        let unlisted = || Effect::Unlisted(SAME_CHANGE.into());
        match *ddl {
            Ddl::DROP_DATABASE if self.takes_rows_of(&table.database) => unlisted(),
            Ddl::DROP_DATABASE => Effect::None,
            // The other table of an exchange changes too.
            Ddl::EXCHANGE_PARTITION => unlisted(),
            _ if table.name.is_empty() && (ddl.keeps_rows() || self.file.query.is_empty()) => {
                Effect::None
            }
            _ if table.name.is_empty() => unlisted(),
            Ddl::RENAME_TABLE | Ddl::RENAME_TABLES => self.of_rename(),
            _ if self.destination(table).is_none() => Effect::None,
            Ddl::CREATE_TABLE | Ddl::CREATE_TABLES if !self.was_used(table) => Effect::None,
            _ if ddl.empties() => self.of_emptying(),
            // These bring rows, even to a table that had none.
            Ddl::RECOVER_TABLE | Ddl::FLASHBACK_CLUSTER => unlisted(),
            _ if self.has_no_rows(table) => Effect::None,
            _ => self.of_alteration(),
        }
    }

    fn of_alteration(&self) -> Effect {
        let is_archive = self.listing.is_archive;
        match self.returning_column() {
            Some(_) if is_archive && self.is_emptied_later() => Effect::None,
            Some(name) => Effect::Unlisted(format!(
                "the target still has the old values of `{name}`, so drop that column there and add \
                 it again"
            )),
            None if is_archive || self.keeps_values() => Effect::None,
            None => Effect::Unlisted(SAME_CHANGE.into()),
        }
    }

    fn destination(&self, table: &Table) -> Option<String> {
        destination(self.target, table)
    }

    fn of_table(&self, table: &Table) -> impl Iterator<Item = &'a SchemaFile> {
        self.earlier.iter().copied().filter(move |other| other.table.is_named_as(table))
    }

    /// Whether the target may hold rows of this database.
    fn takes_rows_of(&self, database: &str) -> bool {
        let mut tables = self.earlier.iter().map(|file| &file.table);
        tables.any(|table| {
            is_same_name(&table.database, database)
                && !table.name.is_empty()
                && self.destination(table).is_some()
        })
    }

    /// The table's earlier schema files, newest first, under its former names too.
    fn ancestors(&self) -> Vec<&'a SchemaFile> {
        let mut names = Vec::from_iter(renamed_from(self.file));
        names.push(self.file.table.clone());
        let mut found = Vec::new();
        for &file in self.earlier.iter().rev() {
            if names.iter().any(|name| name.is_named_as(&file.table)) {
                names.extend(renamed_from(file));
                found.push(file);
            }
        }
        found
    }

    /// Whether it has a data folder of an earlier version, even one whose schema file is lost.
    fn has_older_data(&self, table: &Table) -> bool {
        let first = first_versions(self.streams.iter().copied()).remove(&table_key(table));
        first.is_some_and(|version| version < self.file.version)
    }

    fn is_emptied_later(&self) -> bool {
        let mut all = self.listing.definitions(&self.file.table).iter();
        all.any(|other| other.file.version > self.file.version && other.file.ddl.empties())
    }

    /// Whether the target may hold rows under this name.
    fn was_used(&self, table: &Table) -> bool {
        self.has_older_data(table)
            || self.earlier.iter().any(|other| match other.ddl {
                Ddl::DROP_DATABASE => is_same_name(&other.table.database, &table.database),
                _ => {
                    other.table.is_named_as(table)
                        || renamed_from(other).is_some_and(|old| old.is_named_as(table))
                }
            })
    }

    /// Whether it was made within the changefeed's time, and no row of it has been written since.
    fn has_no_rows(&self, table: &Table) -> bool {
        let has_data = |file: &SchemaFile| {
            let folder = format!("/{}/", file.version);
            self.streams.iter().any(|index| index.contains(&folder))
        };
        let is_made =
            |file: &SchemaFile| matches!(file.ddl, Ddl::CREATE_TABLE | Ddl::CREATE_TABLES);
        let brings_rows = |file: &SchemaFile| {
            let kinds = [Ddl::RENAME_TABLE, Ddl::RENAME_TABLES, Ddl::EXCHANGE_PARTITION];
            kinds.contains(&file.ddl) || [Ddl::RECOVER_TABLE, Ddl::NONE].contains(&file.ddl)
        };
        self.of_table(table).next().is_some_and(is_made)
            && !self.of_table(table).any(|file| has_data(file) || brings_rows(file))
    }

    fn of_emptying(&self) -> Effect {
        let table = &self.file.table;
        let destination = self.destination(table);
        // A table's former name does not count as another table.
        let is_left = |name: &Table| {
            let newest = self.of_table(name).last().map_or(0, |file| file.version);
            let later = self.earlier.iter().filter(|file| file.version > newest);
            later.filter_map(|file| renamed_from(file)).any(|old| old.is_named_as(name))
        };
        // A table that only later has a schema file may have been loaded beforehand.
        let others = self.listing.schemas.values().map(|other| &other.file).filter(|other| {
            let is_new = other.ddl != Ddl::NONE && other.version > self.file.version;
            !other.table.name.is_empty() && !other.table.is_named_as(table) && !is_new
        });
        let mut sharing = others.filter(|other| self.destination(&other.table) == destination);
        match sharing.find(|other| !is_left(&other.table)) {
            Some(SchemaFile { table: other, .. }) => Effect::Unlisted(format!(
                "its table in the target holds the rows of {}.{} too, so delete its own there",
                other.database, other.name
            )),
            None if table.key().is_empty() && self.has_no_rows(table) => Effect::None,
            None if table.key().is_empty() => Effect::Unlisted(SAME_CHANGE.into()),
            None => Effect::Empties,
        }
    }

    fn of_rename(&self) -> Effect {
        let new = &self.file.table;
        let Some(old) = renamed_from(self.file) else {
            return Effect::Unlisted(SAME_CHANGE.into());
        };
        let (from, to) = (self.destination(&old), self.destination(new));
        // The rows under a name that a table returns to are its own.
        let returns = self.of_table(&old).filter_map(renamed_from).last();
        let is_free = !self.was_used(new) || returns.is_some_and(|first| first.is_named_as(new));
        match (&from, &to) {
            (None, None) => Effect::None,
            (Some(_), None) if self.has_no_rows(&old) => Effect::None,
            (Some(_), None) => {
                Effect::Unlisted(format!("delete the rows of {} in the target", old.name))
            }
            _ if is_free && self.has_no_rows(&old) => Effect::None,
            _ if is_free && from == to => self.of_alteration(),
            _ if is_free => Effect::Unlisted(format!(
                "map both names to one table with `rename` under [mapping.tables]; or else move the \
                 rows of {} to {} in the target",
                old.name, new.name
            )),
            _ => Effect::Unlisted(format!(
                "in the target, replace the rows of {} with those of {}",
                new.name, old.name
            )),
        }
    }

    fn keeps_values(&self) -> bool {
        let SchemaFile { table, ddl, query, .. } = self.file;
        let before = self.ancestors().first().map(|file| &file.table);
        let is_plain = |clause: Clause| match clause {
            Clause::Harmless => true,
            Clause::AddsEmpty(name) => table.column(&name).is_some_and(Column::starts_as_null),
            Clause::Modifies => before.is_some(),
            Clause::Unknown => false,
        };
        let is_known = match *ddl {
            _ if query.is_empty() => before.is_some() || !self.has_older_data(table),
            Ddl::RENAME_TABLE | Ddl::RENAME_TABLES => true,
            _ if ddl.keeps_rows() => true,
            _ => !ddl.moves_rows() && Statement::new(query).clauses().into_iter().all(is_plain),
        };
        // A changefeed's filter may have left a statement out, so the definitions are compared too.
        is_known
            && before.is_none_or(|before| {
                table.columns.iter().all(|column| match before.column(&column.name) {
                    Some(old) => column.holds_all_of(old),
                    None => column.starts_as_null(),
                })
            })
    }

    /// A column that is added under the name of an earlier one. Dropping that did not change the
    /// target, which so has values where the source now has none.
    fn returning_column(&self) -> Option<&'a str> {
        let ancestors = self.ancestors();
        // An archive copies a table again if one statement drops a column and adds it.
        let statement = Statement::new(if self.listing.is_archive { "" } else { &self.file.query });
        let clauses = statement.clauses();
        let is_added = |name: &str| {
            let adds_it = |clause: &Clause| matches!(clause, Clause::AddsEmpty(new) if is_same_name(new, name));
            ancestors.first().is_some_and(|before| before.table.column(name).is_none())
                || clauses.iter().any(adds_it)
        };
        let existed = |name: &str| {
            statement.removes(name)
                || ancestors.iter().any(|file| {
                    file.table.column(name).is_some() || Statement::new(&file.query).removes(name)
                })
        };
        let mut names = self.file.table.columns.iter().map(|column| &*column.name);
        names.find(|name| is_added(name) && existed(name))
    }
}

/// The table under its name before this file's statement, if that renames it. One statement may
/// pass a table through several names.
fn renamed_from(file: &SchemaFile) -> Option<Table> {
    matches!(file.ddl, Ddl::RENAME_TABLE | Ddl::RENAME_TABLES).then_some(())?;
    let named = |name: Name| Table::new(&name.database, &name.table, file.table.columns.clone());
    let mut first = None;
    for (old, new) in Statement::new(&file.query).renames(&file.table.database).into_iter().rev() {
        if named(new).is_named_as(first.as_ref().unwrap_or(&file.table)) {
            first = Some(named(old));
        }
    }
    first
}

/// The target's table that takes its rows, unless the mapping drops it.
pub fn destination(target: &dyn Placement, table: &Table) -> Option<String> {
    target.destination(&Arc::new(table.shape(&Vec::from_iter(0..table.columns.len()))))
}
