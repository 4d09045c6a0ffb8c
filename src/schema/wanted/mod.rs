//! The schema that the target should have, for a live source under the mapping.
//!
//! Types are chosen so that every value arrives unchanged. No rule is stricter than the source's,
//! so none refuses a row. Whatever is looser, or left out, has a note.

mod columns;
mod defaults;
mod indexes;
mod links;
mod placement;
mod rules;
mod samples;
mod types;
mod views;

use std::sync::Arc;

pub use self::samples::Samples;
pub use self::types::{fits_numeric, holds, is_resized, key_type, spanner_type};
use super::baseline::Baseline;
use super::expression::{Relation, Surroundings};
use super::notes::{Notes, Severity};
use super::object::{self, Definition, Name, Object, Part};
use crate::db::driver::{self, Catalog};
use crate::mapping::{Mapping, Projected, Projection};
use crate::model::{Dialect, Fault, Finding, Interleave, Schema};

/// All that decides the wanted schema.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub catalog: &'a Catalog,
    pub mapping: &'a Mapping,
    /// Tables keep the names that they have here, and columns their types.
    pub target: &'a Schema,
    pub baseline: Option<&'a Baseline>,
    pub samples: &'a Samples,
    pub options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Interleaves each new table whose key starts with a foreign key to its parent's key.
    pub interleave: bool,
    /// It is for an empty database, so the target gives only its tables' names.
    pub is_fresh: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// In an order in which they can be made.
    pub objects: Vec<Object>,
    pub notes: Notes,
    /// Why the mapping fails for each table that is left out for that.
    unmapped: Vec<String>,
    bad_names: Vec<placement::BadName>,
    /// The columns that the mapping lets the target lack.
    pub optional: Vec<object::Id>,
    /// The columns that are `NOT NULL` in the source.
    pub required: Vec<object::Id>,
    /// Each free-standing sequence's name in the source, and in the target.
    pub sequences: Vec<(String, String)>,
}

/// A table of the target in the making.
struct Design {
    name: String,
    source: Arc<driver::Table>,
    projection: Arc<Projection>,
    /// Further tables of the source that go into it.
    merged: Vec<(Arc<driver::Table>, Arc<Projection>)>,
    columns: Vec<Placed>,
    key: Vec<Part>,
    interleave: Option<Interleave>,
    /// How many tables it is interleaved under.
    depth: usize,
    /// What its expressions may read.
    relation: Relation,
    /// Its defaults, checks and indexes.
    rules: Vec<Object>,
}

struct Placed {
    name: Name,
    column: object::Column,
    nullable: bool,
    /// The column of the design's source that it holds or stands in for.
    position: Option<usize>,
    projected: Option<Projected>,
}

/// What is at hand while the designs get their rules.
struct Context<'a> {
    inputs: Inputs<'a>,
    dialect: Dialect,
    around: &'a Surroundings,
    notes: &'a mut Notes,
}

impl Wanted {
    pub fn of(inputs: Inputs<'_>) -> Result<Self, Fault> {
        let (mut wanted, dialect) = (Self::default(), inputs.target.dialect);
        let mut designs = placement::designs(inputs, &mut wanted)?;
        columns::design(&mut designs, inputs, &mut wanted.notes);
        placement::note_bad_names(&designs, &mut wanted);
        let mut around = views::surroundings(&designs, inputs, &mut wanted.notes);
        let mut context = Context { inputs, dialect, around: &around, notes: &mut wanted.notes };
        for design in &mut designs {
            defaults::add(design, &mut context);
            rules::add(design, &mut context);
            indexes::add(design, &mut context);
        }
        let links = links::foreign_keys(&mut designs, inputs, &mut wanted.notes);
        let views = views::views(&designs, inputs, &mut around, &mut wanted.notes);
        for driver::Object { kind, name } in &inputs.catalog.objects {
            let message = format!("Not carried over ({kind}); the application must do its work:");
            wanted.notes.add(Severity::Writes, &message, name);
        }

        let sequence = |(_, name): &(_, String)| Object::new("", name, Definition::Sequence);
        wanted.objects.extend(around.sequences.iter().map(sequence));
        wanted.sequences = around.sequences;
        designs.sort_by_key(|design| design.depth);
        designs.into_iter().for_each(|design| wanted.add(design));
        wanted.objects.extend(links.into_iter().chain(views));
        for Finding { place, cause, remedy, .. } in super::limits::of_objects(&wanted.objects) {
            wanted.notes.add(Severity::Rows, &format!("Beyond a limit: {cause}. {remedy}"), place);
        }
        Ok(wanted)
    }

    /// A job makes letters of such a table's rows, and a command refuses.
    pub fn require_every_table(&self) -> Result<(), driver::LiveError> {
        self.unmapped.first().map_or(Ok(()), |it| Err(driver::LiveError::Settings(it.clone())))
    }

    /// Refuses to make these objects if Spanner would refuse a name of theirs.
    pub fn require_good_names<'a>(
        &self,
        made: impl Iterator<Item = &'a object::Id> + Clone,
    ) -> Result<(), driver::LiveError> {
        let mut notes = Notes::default();
        for bad in self.bad_names.iter().filter(|bad| made.clone().any(|id| bad.is_in(id))) {
            notes.add(Severity::Rows, bad.problem, bad);
        }
        let notes = Vec::from_iter(notes.0.iter().map(ToString::to_string)).join("\n");
        if notes.is_empty() { Ok(()) } else { Err(driver::LiveError::Settings(notes)) }
    }

    fn add(&mut self, design: Design) {
        let Design { name, source, merged, columns, key, interleave, rules, .. } = design;
        let sources = [&source].into_iter().chain(merged.iter().map(|(table, _)| table));
        let sources = sources.map(|table| table.name.clone()).collect();
        let table = object::Table { sources, key, interleave };
        self.objects.push(Object::new(&name, &name, Definition::Table(table)));
        let mut not_null = Vec::new();
        for Placed { name: own, column, nullable, position, projected } in columns {
            let object = Object::new(&name, &own, Definition::Column(column));
            if projected.is_some_and(|it| it.rules.has(crate::mapping::Rule::DropUnknownColumns)) {
                self.optional.push(object.id());
            }
            if position.is_some_and(|at| !source.columns[at].nullable) {
                self.required.push(object.id());
            }
            self.objects.push(object);
            not_null.extend((!nullable).then(|| Object::new(&name, &own, Definition::NotNull)));
        }
        self.objects.extend(not_null.into_iter().chain(rules));
    }
}

impl Design {
    fn column_from(&self, position: usize) -> Option<&Placed> {
        self.columns.iter().find(|placed| placed.position == Some(position))
    }

    fn column(&self, name: &Name) -> Option<&Placed> {
        self.columns.iter().find(|placed| placed.name == *name)
    }

    /// These parts, each once, behind the shard's column if there is one.
    fn behind_shard(&self, parts: impl IntoIterator<Item = Part>) -> Vec<Part> {
        let shard = self.columns.iter().filter(|placed| placed.is_shard());
        let mut all = Vec::<Part>::new();
        for part in shard.map(|it| Part { column: it.name.clone(), descending: false }).chain(parts)
        {
            if all.iter().all(|earlier| earlier.column != part.column) {
                all.push(part);
            }
        }
        all
    }

    /// Whether the first table's checks and expressions are true of all that go into it.
    fn is_uniform(&self) -> bool {
        let checks = |table: &driver::Table| {
            Vec::from_iter(table.checks.iter().map(|it| (it.expression.clone(), it.subject)))
        };
        let generated = |table: &driver::Table| {
            let columns = table.columns.iter();
            Vec::from_iter(columns.map(|it| (it.declared.clone(), it.generated.clone())))
        };
        self.merged.iter().all(|(table, _)| {
            checks(table) == checks(&self.source) && generated(table) == generated(&self.source)
        })
    }

    fn add_rule(&mut self, name: &str, definition: Definition) {
        let mut rule = Object::new(&self.name, name, definition);
        while self.rules.iter().any(|other| other.id() == rule.id()) {
            rule.name.0.push('_');
        }
        self.rules.push(rule);
    }
}

impl Placed {
    fn is_shard(&self) -> bool {
        let source = self.projected.as_ref().map(|it| &it.source);
        matches!(source, Some(crate::mapping::ColumnSource::Shard(_)))
    }

    /// The source's column, if it holds that one's values.
    fn copied<'a>(&self, table: &'a driver::Table) -> Option<&'a driver::Column> {
        let is_copied = matches!(self.column.role, object::Role::Copied { .. });
        table.columns.get(self.position.filter(|_| is_copied)?)
    }
}
