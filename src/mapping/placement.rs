//! What a job needs to know of the mapping, to tell whether the target's rows still fit it.

use std::collections::BTreeSet;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::{ColumnSource, Mapping};
use crate::model::{Schema, Shape, Table};

impl Mapping {
    /// The table's columns that the target's key is made from; `None` if it has no such table.
    pub fn key_sources(&self, target: &Schema, table: &Arc<Shape>) -> Option<Vec<usize>> {
        let projection = self.project(table).ok()??;
        let held = &target.tables()[projection.position_in(target)?];
        let parts: Vec<_> =
            projection.columns.iter().filter(|it| held.is_in_key(&it.name)).collect();
        let is_read = |column: &usize| parts.iter().any(|part| part.source.reads(*column));
        Some((0..table.columns.len()).filter(is_read).collect())
    }

    /// For `table` or `schema.table`, digests of what its settings make the target's key from, and
    /// of its filter. They are stored, so they must not change between releases.
    pub fn key_and_filter(&self, source_table: &str, target: &Table) -> (u64, u64) {
        let bare = source_table.split_once('.').map_or(source_table, |(_, table)| table);
        let own = self.tables.get(source_table).or_else(|| self.tables.get(bare));
        let own = own.map(|own| own.settings.clone()).unwrap_or_default();
        let computed = own.computed.iter().filter(|(column, _)| target.is_in_key(column));
        let renamed = own.rename_columns.iter().filter(|(_, column)| target.is_in_key(column));
        let key: String = computed.chain(renamed).map(|(a, b)| format!("{a}\0{b}\0")).collect();
        (xxh3_64(key.as_bytes()), xxh3_64(own.filter.unwrap_or_default().as_bytes()))
    }

    /// A digest of the table's filter and of each of its columns, with their destination. The digests
    /// are stored, and one that is new has the table copied again, so they must not change between
    /// releases. Rules for values are left out: they decide about letters, which can be replayed.
    pub fn recipe(&self, table: &Arc<Shape>) -> BTreeSet<u64> {
        let projection = match self.project(table) {
            Ok(Some(projection)) => projection,
            Ok(None) => return BTreeSet::new(),
            Err(_) => return BTreeSet::from([0]),
        };
        let digest = |column: &str, kind: &str, source: &str| {
            let (table, column) = (projection.table.to_lowercase(), column.to_lowercase());
            xxh3_64([&table, &column, kind, source].join("\0").as_bytes())
        };
        let columns = projection.columns.iter().map(|column| match &column.source {
            ColumnSource::Column(at) => digest(&column.name, "column", &table.columns[*at]),
            ColumnSource::Shard(id) => digest(&column.name, "shard", id),
            ColumnSource::Synthetic(_) => digest(&column.name, "synthetic", ""),
            ColumnSource::Computed(expression) => {
                digest(&column.name, "computed", expression.text())
            }
        });
        let filter = projection.filter.as_ref().map_or("", |it| it.expression.text());
        columns.chain([digest("", "filter", filter)]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_keeps_its_stored_digests() {
        let table = Shape { table: "Notes".into(), columns: vec!["Id".into()], ..Shape::default() };
        let stored =
            ["notes\0id\0column\0Id", "notes\0\0filter\0"].map(|it| xxh3_64(it.as_bytes()));
        assert_eq!(Mapping::default().recipe(&Arc::new(table)), BTreeSet::from(stored));
    }
}
