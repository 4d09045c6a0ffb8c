//! Finds the other spellings by which children in the target refer to a parent.
//!
//! The source matches a foreign key by its collation, so `'Ops '` is a child of `'ops'`. The target
//! compares bytes. Finding too many spellings only costs reading their rows again.

use std::collections::HashSet;
use std::sync::Arc;

use super::database::Database;
use super::reread::comparable;
use crate::db::driver::{Kind, Table};
use crate::model::{Fault, Row, RowBuilder, Shape, Value};

/// The values of the columns `by` in the target that the source may find equal to one of `wanted`.
pub async fn spellings(
    db: &Database,
    (table, shape): (&Table, &Arc<Shape>),
    by: &[usize],
    wanted: &[Row],
) -> Result<Vec<Row>, Fault> {
    let is_text = |&at: &usize| matches!(table.columns[at].kind, Kind::Text { .. });
    let (mut found, mut after) = (Vec::new(), None);
    if wanted.is_empty() || !by.iter().any(is_text) {
        return Ok(found);
    }
    let folded = wanted.iter().map(|row| fold(table, by, row)).collect::<Option<HashSet<_>>>();
    let mut weighed: Option<HashSet<Row>> = None;
    loop {
        let page = db.context.target.unchecked_references(shape, by, after).await?;
        let mut unsure = Vec::new();
        for row in page.keys {
            match folded.as_ref().zip(fold(table, by, &row)) {
                Some((wanted, own)) => found.extend(wanted.contains(&own).then_some(row)),
                None => unsure.push(row),
            }
        }
        if !unsure.is_empty() {
            let wanted = match &mut weighed {
                Some(known) => known,
                none => none.insert(weigh(db, table, by, wanted).await?.into_iter().collect()),
            };
            let own = weigh(db, table, by, &unsure).await?.into_iter().zip(unsure);
            found.extend(own.filter(|(own, _)| wanted.contains(own)).map(|(_, row)| row));
        }
        after = page.next;
        if after.is_none() {
            return Ok(found);
        }
    }
}

/// For ASCII, a form that is the same wherever any collation finds two texts equal. Some ignore
/// punctuation, and some take `j` or `y` for `i`, and `v` or `w` for `u`.
fn fold(table: &Table, by: &[usize], values: &Row) -> Option<Row> {
    let letter = |letter: char| match letter.to_ascii_lowercase() {
        'j' | 'y' => 'i',
        'v' | 'w' => 'u',
        other => other,
    };
    let mut folded = RowBuilder::default();
    for value in comparable(table, by, values.view()).iter() {
        match value {
            Value::Text(text) if !text.is_ascii() => return None,
            Value::Text(text) => {
                let letters = text.chars().filter(char::is_ascii_alphanumeric).map(letter);
                folded.push(Value::Text(&letters.collect::<String>()));
            }
            other => folded.push(other),
        }
    }
    Some(folded.finish())
}

/// The rows with each text replaced by its weight in the source's collation.
async fn weigh(
    db: &Database,
    table: &Table,
    by: &[usize],
    rows: &[Row],
) -> Result<Vec<Row>, Fault> {
    let rows: Vec<_> = rows.iter().map(|row| comparable(table, by, row.view())).collect();
    let mut weighed = vec![RowBuilder::default(); rows.len()];
    for (at, column) in by.iter().map(|&column| &table.columns[column]).enumerate() {
        let values = rows.iter().map(|row| match row.view().get(at) {
            Value::Text(text) => Value::Text(text.trim_end_matches(' ')),
            other => other,
        });
        if column.collation.is_none() {
            weighed.iter_mut().zip(values).for_each(|(row, value)| row.push(value));
            continue;
        }
        let texts = values.map(|value| if let Value::Text(text) = value { text } else { "" });
        let weights = db.driver.collation_keys(column, &texts.collect::<Vec<_>>()).await?;
        weighed.iter_mut().zip(weights).for_each(|(row, weight)| row.push(Value::Bytes(&weight)));
    }
    Ok(weighed.iter_mut().map(RowBuilder::finish).collect())
}
