//! From the source's names to the target's: renames, drops, filters and added columns.
//!
//! A table's own settings win over the overrides, which apply after the session file.

pub mod canonical;
mod choices;
pub mod convert;
mod expression;
mod hocon;
mod load;
mod mapper;
mod overrides;
mod patterns;
mod placement;
mod projection;
mod rules;
mod session;
mod settings;
mod shards;
pub mod step;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use choices::{Spelling, names_type};
pub use expression::Expression;
pub use load::{Affected, MappingError, MappingProblem};
pub(crate) use mapper::MAX_PLANS;
pub use mapper::{Mapped, Mapper};
pub use projection::{ColumnSource, Filtered, Projected, Projection, spell_row};
pub use rules::{Rule, Rules};
pub use settings::{Settings, TableSettings};

use self::choices::Choices;
use self::overrides::Overrides;
use self::patterns::Patterns;
use self::projection::Filter;
use self::session::{Session, SessionTable};
use self::shards::Shards;
use crate::model::{Engine, Reason, Refusal, Schema, Shape, Table};

/// The `[mapping]` section with the files that it names. By default every name is kept.
#[derive(Debug, Default)]
pub struct Mapping {
    included: Patterns,
    dropped: Patterns,
    tables: HashMap<String, TableMapping>,
    rules: Rules,
    /// By the source's type.
    choices: Choices,
    session: Option<Session>,
    overrides: Overrides,
    shards: Shards,
    shard_column: Option<String>,
    merges_schemas: bool,
    fingerprint: u64,
}

#[derive(Debug, Default)]
struct TableMapping {
    settings: TableSettings,
    /// By column.
    choices: Choices,
    filter: Option<Arc<cel::Program>>,
    computed: Vec<(String, Arc<cel::Program>)>,
}

/// What the settings and the session file say of a table that is kept.
struct Route<'a> {
    own: Option<&'a TableMapping>,
    session: Option<&'a SessionTable>,
    table: String,
    named_table: Option<String>,
}

/// What a table of the source asks of its table in the target.
#[derive(Clone, Debug)]
pub struct Stake {
    pub target: String,
    /// Tables of different scopes may share the target: their keys differ, or the mapping merges
    /// them.
    pub scope: Option<String>,
    /// The mapping says that its namesakes in other schemas, streams and shards share the table.
    pub merges: bool,
    /// The mapping names its table in the target, so a table with a similar name may share it.
    pub is_renamed: bool,
    /// Its key is synthetic, and no row may go in twice.
    pub minds_repeats: bool,
}

impl<'a> Route<'a> {
    fn synthetic_key(&self) -> Option<&'a str> {
        (self.own.and_then(|own| own.settings.synthetic_key.as_deref()))
            .or_else(|| self.session?.synthetic_key.as_deref())
    }
}

impl Mapping {
    /// Differs between mappings whose settings or files differ.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The column of every table that takes the shard's id, unless a session file names another.
    pub fn column_of_shards(&self) -> Option<&str> {
        self.shard_column.as_deref()
    }

    /// The target's table for `table` or `schema.table`, unless it is dropped or missing.
    pub fn find_table<'a>(&self, source_table: &str, target: &'a Schema) -> Option<&'a Table> {
        let (schema, table) = source_table.split_once('.').unwrap_or(("", source_table));
        let route = self.route(schema, table).ok()??;
        let named = route.named_table.and_then(|name| target.table(&name));
        named.or_else(|| target.table(&route.table))
    }

    /// Pairs of a child and its parent in the target, where the session file says that the source
    /// does not delete the one with the other.
    pub fn uncascaded(&self, target: &Schema) -> Vec<(String, String)> {
        let sources = self.session.iter().flat_map(Session::tables);
        let placed: Vec<_> =
            sources.filter_map(|(name, it)| Some((self.find_table(&name, target)?, it))).collect();
        let mut pairs = Vec::new();
        for (table, child) in &placed {
            let interleave = table.interleave.iter().map(|it| &it.parent);
            for name in interleave.chain(table.foreign_keys.iter().map(|it| &it.parent)) {
                let mut parents =
                    placed.iter().filter(|(it, _)| it.name.eq_ignore_ascii_case(name));
                if parents.any(|(_, parent)| child.outlives(parent)) {
                    pairs.push((table.name.clone(), name.clone()));
                }
            }
        }
        pairs
    }

    /// `None` if the table is dropped, or its changes do not say where they come from.
    pub fn stake(&self, shape: &Shape, target: &Schema) -> Option<Stake> {
        let (schema, table) = (&shape.schema, shape.bare_table());
        if shape.mapped || schema.is_empty() {
            return None;
        }
        let route = self.route(schema, table).ok()??;
        let named = route.named_table.as_ref().filter(|name| target.table(name).is_some());
        let name = named.unwrap_or(&route.table);
        let is_in_key = |column: &&str| target.table(name).is_some_and(|it| it.is_in_key(column));
        let is_renamed =
            |own: Option<&TableMapping>| own.is_some_and(|own| own.settings.rename.is_some());
        let is_given =
            |column: &str| shape.columns.iter().any(|it| it.eq_ignore_ascii_case(column));
        let (scope, merges) =
            match (self.shard_column(&route).filter(is_in_key), self.shards.id(shape)) {
                (Some(_), Some(id)) => (Some(id.to_owned()), true),
                (Some(column), None) if is_given(column) || !self.shards.is_empty() => (None, true),
                (Some(_), None) => (Some(schema.clone()), false),
                (None, _) => {
                    let own = self.tables.get(&format!("{schema}.{table}"));
                    (is_renamed(own).then(|| schema.clone()), false)
                }
            };
        Some(Stake {
            target: name.clone(),
            scope,
            merges: merges || self.merges_schemas,
            is_renamed: is_renamed(route.own) || self.overrides.table(table).is_some(),
            minds_repeats: route.synthetic_key().is_some()
                && !route.own.is_some_and(|own| own.settings.allow_duplicates),
        })
    }

    fn shard_column<'a>(&'a self, route: &Route<'a>) -> Option<&'a str> {
        let in_session = route.session.and_then(|session| session.shard_column.as_deref());
        in_session.or(self.shard_column.as_deref())
    }

    /// `None` if the table is dropped.
    pub fn project(&self, shape: &Arc<Shape>) -> Result<Option<Arc<Projection>>, Refusal> {
        let route = if shape.mapped {
            Route { own: None, session: None, table: shape.table.clone(), named_table: None }
        } else {
            let route = self.route(&shape.schema, shape.bare_table())?;
            let Some(route) = route else { return Ok(None) };
            route
        };
        // Rules and spellings concern values, so they hold for records that bypass the rest.
        let own = route.own.or_else(|| self.tables.get(&shape.table));
        let (own, own_choices) = (own.map(|own| &own.settings), own.map(|own| &own.choices));
        let rules = own.map_or(self.rules, |own| self.rules.with(&own.rules));
        let column = |name: &str, known_as: &str, source: ColumnSource| {
            let given = own.and_then(|own| own.column_rules.get(known_as));
            let given = given.map_or(&[][..], Vec::as_slice);
            let lists_it = |names: &[String]| names.iter().any(|name| name == known_as);
            let is_time = shape.engine == Engine::MySql
                && route.session.is_some_and(|it| lists_it(&it.times));
            let rules = if is_time { rules.with(&[Rule::TimeMicros]) } else { rules };
            let is_text = route.session.is_some_and(|it| lists_it(&it.texts));
            let [rules, key_rules] = [rules.with(given), rules.lossless().with(given)]
                .map(|rules| if is_text { rules.for_text() } else { rules });
            let declared = source.position().and_then(|at| shape.types.get(at));
            let declared = declared.map_or("", String::as_str);
            let (kind, spelling) = match source {
                // Rows are told to be a shard's by its id as it is.
                ColumnSource::Shard(_) => (None, None),
                _ => self.choices.of_column(own_choices, known_as, declared),
            };
            let is_plain = own.is_some_and(|own| lists_it(&own.plain_columns));
            let name = spanner_name(name);
            Projected { name, source, rules, key_rules, kind, spelling, is_plain }
        };

        let mut columns = Vec::with_capacity(shape.columns.len());
        for (position, old) in shape.columns.iter().enumerate() {
            if let Some(new) = self.column_name(&route, shape, old) {
                columns.push(column(new, old, ColumnSource::Column(position)));
            }
        }
        refuse_namesakes(shape, &columns)?;
        for (name, source) in self.added_columns(&route, shape, &columns)? {
            columns.retain(|column| !column.name.eq_ignore_ascii_case(name));
            columns.push(column(name, name, source));
        }

        let source_key = shape.positions(&shape.primary_key).unwrap_or_default();
        let stated = route.own.map_or(&[][..], |own| &own.settings.source_key);
        let stated_key = shape.positions(stated).ok_or_else(|| {
            let message = format!("table `{}` lacks a column of its `source_key`", shape.table);
            Refusal::new(Reason::MappingFailed, message)
        })?;
        let filter = route.own.and_then(|own| {
            let expression = Expression::bind(own.filter.as_ref()?, shape, self.shards.id(shape));
            let reads_only_key = expression.reads_only(&source_key);
            Some(Filter { expression, reads_only_key, is_stable: own.settings.filter_is_stable })
        });
        Ok(Some(Arc::new(Projection {
            shape: shape.clone(),
            table: route.table,
            named_table: route.named_table,
            columns,
            rules,
            filter,
            source_key,
            stated_key,
        })))
    }

    fn route(&self, schema: &str, table: &str) -> Result<Option<Route<'_>>, Refusal> {
        let qualified = format!("{schema}.{table}");
        let is_included = self.included.is_empty()
            || self.included.has(table, &qualified)
            // A bare name, as in `unlogged_cascades`, cannot be held against `schema.*`.
            || (schema.is_empty() && self.included.name_schemas());
        if !is_included || self.dropped.has(table, &qualified) {
            return Ok(None);
        }
        let own = self.tables.get(&qualified).or_else(|| self.tables.get(table));
        let session = self.session.as_ref().and_then(|session| session.table(schema, table));
        let name = match session {
            Some(SessionTable { target: Some(name), .. }) => name,
            Some(_) => return Ok(None),
            None if self.session.is_some() && own.is_none() => {
                let message = format!(
                    "the session file has no table `{table}`; add it there, or give it a \
                     [mapping.tables] entry"
                );
                return Err(Refusal::new(Reason::UnknownTable, message));
            }
            None => table,
        };
        let renamed = (own.and_then(|own| own.settings.rename.as_deref()))
            .or_else(|| self.overrides.table(name))
            .or_else(|| self.overrides.table(&qualified));
        let is_plain = renamed.is_none() && name == table && !schema.is_empty();
        let table = spanner_name(renamed.unwrap_or(name));
        let named_table = is_plain.then(|| format!("{}.{table}", spanner_name(schema)));
        Ok(Some(Route { own, session, table, named_table }))
    }

    /// `None` if the column is dropped.
    fn column_name<'a>(
        &'a self,
        route: &Route<'a>,
        shape: &Shape,
        old: &'a str,
    ) -> Option<&'a str> {
        if shape.mapped {
            return Some(old);
        }
        if let Some(TableMapping { settings, .. }) = route.own {
            if settings.drop_columns.iter().any(|dropped| dropped == old) {
                return None;
            }
            if let Some(new) = settings.rename_columns.get(old) {
                return Some(new);
            }
        }
        let name = match route.session.and_then(|session| session.columns.get(old)) {
            Some(new) => new.as_deref()?,
            None => old,
        };
        let in_session = route.session.and_then(|session| session.target.as_deref());
        let mut tables = in_session.into_iter().chain([shape.table.as_str()]);
        Some(tables.find_map(|table| self.overrides.column(table, name)).unwrap_or(name))
    }

    /// The shard's id, a synthetic key and computed columns. A later one replaces a namesake.
    fn added_columns<'a>(
        &'a self,
        route: &Route<'a>,
        shape: &Shape,
        kept: &[Projected],
    ) -> Result<Vec<(&'a str, ColumnSource)>, Refusal> {
        let mut added = Vec::new();
        if shape.mapped {
            return Ok(added);
        }
        let shard = self.shards.id(shape);
        if let Some(name) = self.shard_column(route) {
            let in_event = kept.iter().any(|column| column.name.eq_ignore_ascii_case(name));
            match shard {
                Some(id) => added.push((name, ColumnSource::Shard(id.to_owned()))),
                None if in_event => {}
                None if !self.shards.is_empty() => {
                    let Shape { schema, stream, .. } = shape;
                    let message = format!(
                        "column `{name}`: no shard is listed for database `{schema}` of stream \
                         `{stream}`"
                    );
                    return Err(Refusal::new(Reason::MappingFailed, message));
                }
                None if self.shard_column.is_some() => {
                    added.push((name, ColumnSource::Shard(shape.schema.clone())));
                }
                None => {}
            }
        }
        if let Some(name) = route.synthetic_key() {
            let uuid = shape.details.iter().position(|detail| detail == "uuid");
            added.push((name, ColumnSource::Synthetic(uuid)));
        }
        for (name, program) in route.own.iter().flat_map(|own| &own.computed) {
            added.push((name, ColumnSource::Computed(Expression::bind(program, shape, shard))));
        }
        Ok(added)
    }
}

fn refuse_namesakes(shape: &Shape, columns: &[Projected]) -> Result<(), Refusal> {
    let mut seen = HashSet::new();
    columns.iter().find(|column| !seen.insert(column.name.to_lowercase())).map_or(Ok(()), |twin| {
        let message = format!(
            "two columns of table `{}` go to column `{}`; rename or drop one",
            shape.table, twin.name
        );
        Err(Refusal::new(Reason::MappingFailed, message))
    })
}

/// Spanner refuses a name that starts with an underscore, so `_id` becomes `x_id`.
pub fn spanner_name(name: &str) -> String {
    if name.starts_with('_') { format!("x{name}") } else { name.to_owned() }
}
