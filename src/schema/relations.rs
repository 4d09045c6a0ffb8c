//! How the target's tables depend on each other, and the order of writes that follows from it.

use crate::model::{OnDelete, Row, Schema, WriteKind};

/// Upserts go in the first waves, parents first. Deeper tables share the last of them.
const UPSERT_WAVES: usize = 6;
/// Deletes of parents go in the waves after those, children first.
const DELETE_WAVES: usize = 3;
/// Fixed, since every process must build the same dataflow. What a shared wave refuses is repaired.
pub const WAVES: usize = UPSERT_WAVES + DELETE_WAVES;

/// A foreign key or an interleave. Tables are positions in the schema.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub child: usize,
    pub columns: Vec<usize>,
    pub parent: usize,
    pub parent_columns: Vec<usize>,
    /// `NULL` matches `NULL` in an interleave; in a foreign key it refers to nothing.
    pub interleaved: bool,
    /// Deleting the parent deletes its children in the target.
    pub cascades: bool,
    /// The source deletes the children with their parent, and logs nothing.
    pub unlogged: bool,
    /// The source is known not to delete the children with their parent.
    pub only_target_cascades: bool,
    /// `parent_columns` is the parent's key, in key order.
    pub to_key: bool,
    /// `columns` are part of the child's key, so a child never moves to another parent.
    pub from_key: bool,
}

impl Link {
    /// Whether the children go when their parent is deleted.
    pub fn removes_children(&self) -> bool {
        self.cascades || self.unlogged
    }

    /// Whether a child with these values in `columns` refers to a parent.
    pub fn refers_by(&self, values: &Row) -> bool {
        self.interleaved || !values.has_null()
    }
}

/// One table's place among the others.
#[derive(Clone, Debug, Default)]
pub struct Relations {
    pub key: Vec<usize>,
    pub parents: Vec<Link>,
    pub children: Vec<Link>,
    /// Whether it is interleaved in a table, or has one interleaved in it.
    pub is_interleaved: bool,
    /// How many of the key's columns are the key of its interleave root.
    pub root_key_columns: usize,
    /// The longest chain of parents above it.
    pub depth: usize,
    /// The longest chain of children below it.
    pub height: usize,
}

impl Relations {
    /// Of each table in the schema. `unlogged` names the tables whose cascades are not logged.
    pub fn of(schema: &Schema, unlogged: &[String]) -> Vec<Self> {
        let mut all = vec![Self::default(); schema.tables().len()];
        for child in 0..all.len() {
            let mut links = links(schema, child);
            if unlogged.iter().any(|name| schema.position(name) == Some(child)) {
                let any_cascades = links.iter().any(|link| link.cascades);
                links.iter_mut().for_each(|link| link.unlogged = link.cascades || !any_cascades);
            }
            links.iter().for_each(|link| all[link.parent].children.push(link.clone()));
            all[child].parents = links;
            all[child].key = schema.tables()[child].key_columns();
            all[child].root_key_columns = root_key_columns(schema, child);
            let interleave = schema.tables()[child].interleave.as_ref();
            if let Some(parent) = interleave.and_then(|within| schema.position(&within.parent)) {
                all[parent].is_interleaved = true;
                all[child].is_interleaved = true;
            }
        }
        let depths =
            chains(all.len(), |table| all[table].parents.iter().map(|link| link.parent).collect());
        let heights =
            chains(all.len(), |table| all[table].children.iter().map(|link| link.child).collect());
        for (table, relations) in all.iter_mut().enumerate() {
            (relations.depth, relations.height) = (depths[table], heights[table]);
        }
        all
    }

    /// When a write of this table goes within its epoch.
    pub fn wave(&self, kind: WriteKind) -> usize {
        match kind {
            WriteKind::Delete if self.height > 0 => {
                UPSERT_WAVES + self.height.min(DELETE_WAVES) - 1
            }
            _ => self.depth.min(UPSERT_WAVES - 1),
        }
    }

    /// Whether its shadow must keep each row's newest delete.
    pub fn keeps_deletes(&self) -> bool {
        self.children.iter().any(|link| link.unlogged)
    }

    /// Whether children refer to its key, and so may follow a change of it.
    pub fn is_referred_to_by_key(&self) -> bool {
        self.children.iter().any(|link| link.to_key)
    }

    /// Whether a row can move away from a parent whose delete would take it along unlogged.
    pub fn can_leave_a_cascade(&self) -> bool {
        self.parents.iter().any(|link| link.unlogged && !link.from_key)
    }
}

fn links(schema: &Schema, child: usize) -> Vec<Link> {
    let table = &schema.tables()[child];
    let key = table.key_columns();
    let link = |parent: usize, mut pairs: Vec<(usize, usize)>, on_delete, interleaved| {
        let parent_key = schema.tables()[parent].key_columns();
        pairs.sort_by_key(|(_, column)| parent_key.iter().position(|part| part == column));
        let (columns, parent_columns): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        Link {
            to_key: parent_columns == parent_key,
            from_key: columns.iter().all(|column| key.contains(column)),
            cascades: on_delete == OnDelete::Cascade,
            unlogged: false,
            only_target_cascades: false,
            child,
            columns,
            parent,
            parent_columns,
            interleaved,
        }
    };
    let interleave = table.interleave.iter().filter_map(|interleave| {
        let parent = schema.position(&interleave.parent)?;
        let pairs = key.iter().copied().zip(schema.tables()[parent].key_columns());
        Some(link(parent, pairs.collect(), interleave.on_delete?, true))
    });
    let foreign_keys = table.foreign_keys.iter().filter_map(|foreign| {
        let pairs = foreign.columns.iter().copied().zip(foreign.parent_columns.iter().copied());
        Some(link(schema.position(&foreign.parent)?, pairs.collect(), foreign.on_delete, false))
    });
    interleave.chain(foreign_keys).collect()
}

fn root_key_columns(schema: &Schema, table: usize) -> usize {
    let ancestors = std::iter::successors(schema.tables().get(table), |table| {
        schema.table(&table.interleave.as_ref()?.parent)
    });
    ancestors.take(schema.tables().len()).last().map_or(0, |root| root.key.len())
}

/// The longest chain of `next` from each table. A cycle is cut where the walk meets it.
fn chains(tables: usize, next: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
    let mut lengths: Vec<Option<usize>> = vec![None; tables];
    let mut seen = vec![false; tables];
    let mut path: Vec<(usize, bool)> = (0..tables).rev().map(|table| (table, false)).collect();
    while let Some((table, is_leaving)) = path.pop() {
        if is_leaving {
            let beyond = next(table).into_iter().filter_map(|other| lengths[other]).max();
            lengths[table] = Some(beyond.map_or(0, |length| length + 1));
        } else if !std::mem::replace(&mut seen[table], true) {
            path.push((table, true));
            path.extend(next(table).into_iter().map(|other| (other, false)));
        }
    }
    lengths.into_iter().map(Option::unwrap_or_default).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Dialect, ForeignKey, KeyPart, Table};

    fn table(name: &str, parents: &[&str]) -> Table {
        let foreign_key = |parent: &&str| ForeignKey {
            name: String::new(),
            columns: vec![1],
            parent: (*parent).into(),
            parent_columns: vec![0],
            on_delete: OnDelete::NoAction,
        };
        let key = vec![KeyPart { column: 0, descending: false }];
        let foreign_keys = parents.iter().map(foreign_key).collect();
        Table { name: name.into(), key, foreign_keys, ..Table::default() }
    }

    #[test]
    fn parents_are_written_first_and_deleted_last_even_beside_a_cycle() {
        let tables = vec![
            table("items", &["orders"]),
            table("orders", &["customers"]),
            table("customers", &["customers"]),
            table("stores", &["staff"]),
            table("staff", &["stores"]),
        ];
        let relations = Relations::of(&Schema::new(Dialect::GoogleSql, tables), &[]);
        let waves = |kind| relations.iter().map(|table| table.wave(kind)).collect::<Vec<_>>();
        assert_eq!(waves(WriteKind::Upsert), [2, 1, 0, 1, 0]);
        assert_eq!(waves(WriteKind::Delete), [2, 6, 7, 6, 0]);
    }
}
