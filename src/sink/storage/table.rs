//! A source's table as the storage target has it, and its changes as edits of that table.

use std::sync::Arc;

use super::split::{Keys, Raw};
use crate::format::ticdc::{Column, Edit, Encoding, Table};
use crate::mapping::Projection;
use crate::model::{Change, Engine, Op, Reason, Refusal, Row, RowBuilder, Value};

pub struct Plan {
    pub table: Arc<Table>,
    pub keys: Keys,
    projection: Arc<Projection>,
}

impl Plan {
    pub fn new(projection: Arc<Projection>) -> Result<Self, Refusal> {
        let shape = &projection.shape;
        let kept = |names: &[String]| -> Option<Vec<usize>> {
            let place =
                |at| projection.columns.iter().position(|own| own.source.position() == Some(at));
            shape.positions(names)?.into_iter().map(place).collect()
        };
        let primary = kept(&shape.primary_key).filter(|key| !key.is_empty()).ok_or_else(|| {
            let message = format!("table `{}` has no primary key after the mapping", shape.table);
            Refusal::new(Reason::MissingKey, message)
        })?;
        // A key that loses a column to the mapping is no key in the archive.
        let unique = shape.unique_keys.iter().flatten().filter_map(|key| kept(key)).collect();
        let columns = projection.columns.iter().enumerate().map(|(index, column)| {
            let at = column.source.position();
            let name = at.map_or(&*column.name, |at| own_name(&column.name, &shape.columns[at]));
            let declared = at.and_then(|at| shape.types.get(at)).map_or("", String::as_str);
            Column::declared(name, shape.engine, declared, primary.contains(&index))
        });
        let table =
            Table::new(&shape.schema, own_name(&projection.table, &shape.table), columns.collect());
        Ok(Self { table: table.into(), keys: Keys { primary, unique }, projection })
    }

    /// With `removes`, the change deletes its row, which has left the filter.
    pub fn edit(
        &self,
        change: &Change,
        removes: bool,
        place: &str,
        encoding: &Encoding,
        raw: Raw,
    ) -> Result<Edit, Refusal> {
        let is_update = change.op == Op::Update;
        let new: Vec<_> = change.row.iter().collect();
        let old: Option<Vec<_>> = change.before.as_ref().map(|before| before.iter().collect());
        // PostgreSQL may tell only the old key, and leaves even that out if it did not change.
        let is_partial = match (&old, change.op) {
            (Some(old), _) => self.projection.tells_only_key(old),
            (None, Op::Delete) => self.projection.tells_only_key(&new),
            (None, _) => is_update,
        };
        let shape = &self.projection.shape;
        let obstacle = match () {
            _ if !is_update => None,
            _ if old.is_none() && shape.engine != Engine::Postgres => Some("it lacks its old row"),
            _ if raw != Raw::None || removes => None,
            _ if shape.unique_keys.is_none() => Some("the table's unique keys are unknown"),
            _ if old.is_none() && !self.keys.unique.is_empty() => {
                Some("it lacks its old row; set the table's REPLICA IDENTITY to FULL")
            }
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            let message =
                format!("the update cannot be split, as its keys cannot be compared: {obstacle}");
            return Err(Refusal::new(Reason::MissingKey, message));
        }
        let spell = |cells, only_key| self.spell(cells, only_key, change, place, encoding);
        let (has_before, has_after) =
            (change.op != Op::Insert || removes, change.op != Op::Delete && !removes);
        Ok(Edit {
            before: has_before
                .then(|| spell(old.as_ref().unwrap_or(&new), is_partial))
                .transpose()?,
            after: has_after.then(|| spell(&new, false)).transpose()?,
            is_partial: is_partial && old.is_none() && is_update,
        })
    }

    fn spell(
        &self,
        cells: &[Value<'_>],
        only_key: bool,
        change: &Change,
        place: &str,
        encoding: &Encoding,
    ) -> Result<Row, Refusal> {
        let (mut row, mut scratch) = (RowBuilder::default(), RowBuilder::default());
        for (index, column) in self.projection.columns.iter().enumerate() {
            let value = match only_key && !self.keys.primary.contains(&index) {
                true => Value::Null,
                false => column.read(cells, change, place, &mut scratch)?,
            };
            encoding.push_text(&self.table, index, value, &mut row).map_err(|cause| {
                Refusal::new(Reason::Unconvertible, format!("column `{}`: {cause}", column.name))
            })?;
        }
        Ok(row.finish())
    }
}

/// The mapping puts an `x` before a leading underscore, which only Spanner needs.
fn own_name<'a>(mapped: &'a str, source: &'a str) -> &'a str {
    let is_prefixed = source.starts_with('_') && mapped.strip_prefix('x') == Some(source);
    if is_prefixed { source } else { mapped }
}
