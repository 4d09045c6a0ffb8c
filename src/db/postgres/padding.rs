//! Which columns arrive without trailing spaces.
//!
//! PostgreSQL pads a `char(n)` with spaces and then ignores them, so that `'NY'` in a `varchar`
//! refers to `'NY '` in a `char(3)`. Spanner compares every character. Where a foreign key joins a
//! `char(n)` to another type or length, both ends therefore lose their padding, and so does whatever
//! is joined to those. Any other `char(n)` arrives as the server prints it.

use std::collections::{BTreeSet, HashMap};

use crate::db::driver::{Column, Kind, Table};

/// A table's name and a column's position.
type Place<'a> = (&'a str, usize);

/// The names of those columns, by table.
pub fn unpadded<'a>(tables: impl Iterator<Item = &'a Table>) -> HashMap<String, BTreeSet<String>> {
    let tables: HashMap<_, _> = tables.map(|table| (table.name.as_str(), table)).collect();
    let mut links: Vec<(Place<'_>, Place<'_>)> = Vec::new();
    for (&child, table) in &tables {
        for key in &table.foreign_keys {
            let Some(parent) = tables.get(key.parent.as_str()) else { continue };
            for (&from, to) in key.columns.iter().zip(&key.parent_columns) {
                links.extend(parent.position(to).map(|to| ((child, from), (&*parent.name, to))));
            }
        }
    }
    let column = |(table, position): Place<'_>| &tables[table].columns[position];
    let mut found = BTreeSet::new();
    loop {
        let known = found.len();
        for &(child, parent) in &links {
            let (from, to) = (column(child), column(parent));
            let are_alike = from.declared == to.declared && from.declared != "bpchar";
            if are_alike && !found.contains(&child) && !found.contains(&parent) {
                continue;
            }
            found.extend([child, parent].into_iter().filter(|&end| is_padded(column(end))));
            // In a key, `'NY'` and `'NY '` are two rows, which must stay two.
            let is_key = tables[child.0].key_columns().contains(&child.1);
            if found.contains(&parent) && !is_key {
                found.insert(child);
            }
        }
        if found.len() == known {
            break;
        }
    }
    let mut names = HashMap::<_, BTreeSet<_>>::new();
    for place in found {
        names.entry(place.0.to_owned()).or_default().insert(column(place).name.clone());
    }
    names
}

/// Whether it is a `char(n)`.
pub fn is_padded(column: &Column) -> bool {
    matches!(column.kind, Kind::Text { .. })
        && (column.declared == "bpchar" || column.declared.starts_with("character("))
}

pub fn trim(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., b' '] = text {
        text = rest;
    }
    text
}
