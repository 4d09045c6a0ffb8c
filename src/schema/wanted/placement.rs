//! Which table of the target each of the source's goes to.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use super::{Design, Inputs, Wanted};
use crate::db::driver::{LiveError, Table};
use crate::mapping::Projection;
use crate::model::{self, Column, Dialect, Engine, Fault};
use crate::schema::cache::SchemaError;
use crate::schema::notes::Severity;
use crate::schema::object::{Id, Name};
use crate::schema::shadow::{self, NameError};

const INVALID: &str = "Spanner takes only names of letters, digits and `_` that start with a \
    letter; rename these in [mapping]:";
const CLASHING: &str = "Spanner ignores case in names, so these clash; rename them in [mapping]:";

type Projected = (Arc<Table>, Arc<Projection>);

/// One for each table of the target, with no columns yet.
pub fn designs(inputs: Inputs<'_>, wanted: &mut Wanted) -> Result<Vec<Design>, Fault> {
    let Wanted { notes, unmapped, .. } = wanted;
    let mut projected = Vec::new();
    for table in &inputs.catalog.tables {
        match inputs.mapping.project(&Arc::new(table.shape())) {
            Ok(projection) => projected.extend(projection.map(|it| (table.clone(), it))),
            Err(refusal) => unmapped.push(refusal.message),
        }
    }
    let has_schemas = projected.iter().map(|it| &it.0.schema).collect::<HashSet<_>>().len() > 1;
    let mut designs = Vec::<Design>::new();
    for own @ (source, projection) in &projected {
        let name = name_of(own, &projected, has_schemas, inputs);
        refuse_taken(&name, projection, inputs)?;
        if let Some(cause) = &source.unsupported {
            notes.add(Severity::Rows, &format!("Cannot be copied: {cause}:"), &source.name);
        }
        let Some(earlier) = designs.iter_mut().find(|design| design.name == name) else {
            designs.push(Design {
                name,
                source: source.clone(),
                projection: projection.clone(),
                merged: Vec::new(),
                columns: Vec::new(),
                key: Vec::new(),
                interleave: None,
                depth: 0,
                relation: Default::default(),
                rules: Vec::new(),
            });
            continue;
        };
        if has_schemas && (projection.named_table != earlier.projection.named_table) {
            let kept =
                |it: &Table| inputs.baseline.is_some_and(|all| all.table_of(&it.name).is_some());
            if kept(source) != kept(&earlier.source) {
                let (one, other) = (&earlier.source.name, &source.name);
                return Err(LiveError::Settings(format!(
                    "`{one}` and `{other}` would both go to the target's `{name}`; give the new one \
                     a `rename` in [mapping]"
                ))
                .into());
            }
        }
        let place = format_args!("{} into {name}", source.name);
        notes.add(Severity::Remark, "Merged into a table that an earlier one defines:", place);
        earlier.merged.push(own.clone());
    }
    Ok(designs)
}

/// One schema becomes Spanner's default schema; several keep their names. A name once given stays.
fn name_of(own: &Projected, all: &[Projected], has_schemas: bool, inputs: Inputs<'_>) -> String {
    let ((table, projection), target) = (own, inputs.target);
    let bare = &projection.table;
    let Some(named) = &projection.named_table else { return bare.clone() };
    let given = inputs.baseline.and_then(|it| it.table_of(&table.name));
    let is_alone = || all.iter().filter(|(_, other)| other.table == *bare).count() == 1;
    let stays_bare = target.table(bare).is_some()
        && given.map_or_else(is_alone, |given| *given == Name::from(bare.as_str()));
    let is_qualified = table.engine == Engine::Postgres && table.schema != "public";
    let is_named = target.table(named).is_some() || (is_qualified && has_schemas && !stays_bare);
    if is_named { named.clone() } else { bare.clone() }
}

fn refuse_taken(
    name: &str,
    projection: &Projection,
    inputs: Inputs<'_>,
) -> Result<(), SchemaError> {
    let is_wanted = |held: &Column| {
        projection.columns.iter().any(|it| it.name.eq_ignore_ascii_case(&held.name))
    };
    let is_taken =
        |held: &model::Table| shadow::is_shaped(held) && !held.columns.iter().all(is_wanted);
    if [shadow::RECORDS, shadow::POSITIONS].iter().any(|it| name.eq_ignore_ascii_case(it))
        || inputs.target.table(name).is_some_and(is_taken)
    {
        return Err(NameError::Taken(name.into()).into());
    }
    Ok(())
}

/// Tables and columns are never renamed here, since the job finds them by the mapping.
pub fn note_bad_names(designs: &[Design], wanted: &mut Wanted) {
    let mut note = |problem: &'static str, table: &str, column: Option<&Name>| {
        let bad = BadName { problem, table: table.into(), column: column.cloned() };
        wanted.notes.add(Severity::Rows, problem, &bad);
        wanted.bad_names.push(bad);
    };
    let schemas = designs.iter().filter_map(|design| design.name.split_once('.'));
    let mut taken: BTreeSet<_> = schemas.map(|(schema, _)| Name::from(schema)).collect();
    for Design { name, columns, .. } in designs {
        if !name.splitn(2, '.').all(Dialect::is_valid_name) {
            note(INVALID, name, None);
        }
        if !taken.insert(name.as_str().into()) {
            note(CLASHING, name, None);
        }
        let mut seen = BTreeSet::new();
        for column in columns.iter().map(|placed| &placed.name) {
            if !Dialect::is_valid_name(column) {
                note(INVALID, name, Some(column));
            }
            if !seen.insert(column) {
                note(CLASHING, name, Some(column));
            }
        }
    }
}

/// The name of a table, or of its column, that Spanner would refuse.
#[derive(Clone, Debug)]
pub struct BadName {
    pub problem: &'static str,
    table: Name,
    column: Option<Name>,
}

impl BadName {
    /// Whether the statements that make this object have the name.
    pub fn is_in(&self, Id(table, kind, name): &Id) -> bool {
        *table == self.table
            && (kind == "table" || (kind == "column" && self.column.as_ref() == Some(name)))
    }
}

impl fmt::Display for BadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.table)?;
        self.column.iter().try_for_each(|column| write!(f, ".{column}"))
    }
}
