//! The routes of all tables, as both schemas were at one time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::time::Instant;

use super::Shard;
use super::route::{Route, stays_behind};
use crate::db::driver::{Catalog, Column, ColumnOf, KeyOf, Kind, Table};
use crate::mapping::Mapping;
use crate::mapping::convert::Plan;
use crate::model::{self, Engine, Finding, Reason, Refusal, Schema, Shape};

pub struct Routes {
    pub schema: Schema,
    /// For each shard.
    pub catalogs: Vec<Catalog>,
    /// By Spanner's table in lower case, and the shard's number.
    tables: HashMap<(String, usize), Result<Arc<Route>, Refusal>>,
    /// What keeps whole tables from coming back.
    obstacles: Vec<Finding>,
    /// Both schemas were read after this.
    pub read_at: Instant,
}

impl Routes {
    pub fn new(
        (schema, catalogs): (Schema, Vec<Catalog>),
        mapping: &Mapping,
        leave: &[String],
        read_at: Instant,
    ) -> Self {
        let (mut tables, mut obstacles) = (HashMap::new(), Vec::new());
        let all = catalogs.iter().enumerate();
        for (shard, table) in
            all.flat_map(|(at, it)| it.tables.iter().map(move |table| (at, table)))
        {
            let problem = |cause: String, remedy| {
                Finding::problem(format!("table {}", table.name), cause, remedy)
            };
            let Some(projection) = mapping.project(&Arc::new(table.shape())).transpose() else {
                continue;
            };
            if projection.as_ref().is_ok_and(|it| stays_behind(leave, it, &schema)) {
                continue;
            }
            let plan = match projection.and_then(|it| Plan::new(&it, &schema)) {
                Ok(plan) => plan,
                Err(refusal) => {
                    let remedy = "Create it with `spanferry schema --apply`, or mend the mapping.";
                    obstacles.push(problem(refusal.message, remedy));
                    continue;
                }
            };
            let key = (plan.layout.table.to_lowercase(), shard);
            let route = Route::new(table.clone(), plan, &schema, leave);
            let name = &route.plan.layout.table;
            let obstacle = if tables.contains_key(&key) {
                let cause = format!("it shares Spanner's `{name}` with another table");
                Some(problem(cause, "Give each a table of its own."))
            } else if catalogs.len() > 1
                && !route
                    .shard_column()
                    .zip(mapping.column_of_shards())
                    .is_some_and(|(own, usual)| own.eq_ignore_ascii_case(usual))
            {
                let cause = format!("the key of Spanner's `{name}` does not tell a row's shard");
                Some(problem(cause, "Set `mapping.shard_column`, and put it in the key."))
            } else {
                route.obstacle()
            };
            let refusal = obstacle.as_ref().map(|it| Refusal::new(Reason::Refused, it.to_string()));
            tables.insert(key, refusal.map_or(Ok(Arc::new(route)), Err));
            obstacles.extend(obstacle);
        }
        Self { schema, catalogs, tables, obstacles, read_at }
    }

    pub fn of(&self, shape: &Shape, shard: usize) -> Result<&Arc<Route>, Refusal> {
        match self.tables.get(&(shape.table.to_lowercase(), shard)) {
            Some(route) => route.as_ref().map_err(Refusal::clone),
            None => {
                let message = format!("no table of the old database goes to `{}`", shape.table);
                Err(Refusal::new(Reason::UnknownTable, message))
            }
        }
    }

    /// Whether a table of the old database goes to this one of Spanner.
    pub fn leads_to(&self, table: &str) -> bool {
        (0..self.catalogs.len())
            .any(|shard| self.tables.contains_key(&(table.to_lowercase(), shard)))
    }

    /// Those of one shard, by their tables' names.
    pub fn in_shard(&self, shard: usize) -> impl Iterator<Item = &Arc<Route>> {
        let own = self.tables.iter().filter(|((_, at), _)| *at == shard);
        BTreeMap::from_iter(own.filter_map(|((name, _), it)| Some((name, it.as_ref().ok()?))))
            .into_values()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Route>> {
        (0..self.catalogs.len()).flat_map(|shard| self.in_shard(shard))
    }

    /// What the mapping and the two schemas keep from coming back.
    pub fn findings(&self, shards: &[Shard]) -> Vec<Finding> {
        let mut findings = self.obstacles.clone();
        findings.extend(self.all().flat_map(|route| route.findings(&self.schema)));
        for (at, shard) in shards.iter().enumerate() {
            findings.extend(self.narrow_columns(at, shard));
            let unlogged = self.in_shard(at).filter(|route| !shard.driver.logs(&route.table));
            findings.extend(unlogged.map(|route| {
                let cause =
                    "its changes are not in the log, so a write by anyone else goes unnoticed";
                let remedy = "`verify` and `cutback` find such a write.";
                Finding::warning(format!("table {}", route.table.name), cause, remedy)
            }));
        }
        let mut distinct = Vec::new();
        for finding in findings {
            distinct.extend((!distinct.contains(&finding)).then_some(finding));
        }
        distinct
    }

    /// The columns that cannot hold what Spanner makes by itself, or what the application may write.
    fn narrow_columns(&self, at: usize, shard: &Shard) -> Vec<Finding> {
        let (catalog, mut findings) = (&self.catalogs[at], Vec::new());
        let (mut counted, mut stamped, mut strict) = (Vec::new(), Vec::new(), Vec::new());
        for route in self.in_shard(at) {
            for &(place, source) in &route.carried {
                let position = route.plan.columns[place].position;
                let held = &self.schema.tables()[route.plan.table].columns[position];
                let (column, own) = (&route.table.columns[source], (route.table.clone(), source));
                if is_counted(held) {
                    counted.push(own);
                } else if cuts_time(column, route.table.engine) && is_stamped(held) {
                    stamped.push(own);
                } else if cuts_time(column, route.table.engine)
                    || column.declared.starts_with("character(")
                    || (held.kind != model::Type::Int64
                        && matches!(column.kind, Kind::Decimal { precision: Some(_), scale: ..9 }))
                {
                    strict.push(own);
                }
            }
        }
        let mut narrow = with_children(counted, catalog);
        findings.extend(beyond_keys(&narrow, catalog, shard));
        narrow.retain(|(table, at)| is_narrow(&table.columns[*at]));
        for (columns, cause) in [
            (narrow, "Spanner's counters give 64-bit keys, which do not fit"),
            (stamped, "Spanner fills in the time to the microsecond, which does not fit"),
        ] {
            if !columns.is_empty() {
                let remedy = shard.writer.widening(catalog, &columns);
                findings.push(Finding::problem(
                    shard.place("the old database"),
                    format!("{cause} {}{}", names(&columns), views_in_the_way(&columns, catalog)),
                    remedy,
                ));
            }
        }
        findings.extend((!strict.is_empty()).then(|| {
            Finding::warning(
                "the old database",
                format!("it would round or pad what Spanner takes as it is, in {}", names(&strict)),
                "Such a value becomes a letter. Have the application write them as they were \
                 stored, or give the columns types that keep them.",
            )
        }));
        findings
    }

    /// The foreign keys of a shard that Spanner has too, since both of their ends come back.
    pub fn foreign_keys(&self, shard: usize) -> Vec<KeyOf> {
        let (routes, mut keys) = (Vec::from_iter(self.in_shard(shard)), Vec::new());
        for route in &routes {
            let is_carried = |at: &usize| route.carried.iter().any(|(_, source)| source == at);
            let own = route.table.foreign_keys.iter().filter(|key| {
                key.columns.iter().all(is_carried)
                    && routes.iter().any(|it| it.table.name == key.parent)
            });
            keys.extend(own.map(|key| (route.table.clone(), key.name.clone())));
        }
        keys
    }
}

/// What a wider key may overflow, although no foreign key leads there.
fn beyond_keys(keys: &[ColumnOf], catalog: &Catalog, shard: &Shard) -> Vec<Finding> {
    let (mut namesakes, mut findings) = (Vec::new(), Vec::new());
    for table in &catalog.tables {
        for (at, column) in table.columns.iter().enumerate() {
            let mut same =
                keys.iter().filter(|(it, at)| it.columns[*at].name == column.name).peekable();
            if is_narrow(column)
                && !column.name.eq_ignore_ascii_case("id")
                && same.peek().is_some()
                && same.all(|(it, _)| it.name != table.name)
            {
                namesakes.push((table.clone(), at));
            }
        }
    }
    let place = shard.place("the old database");
    if !namesakes.is_empty() {
        let cause = format!(
            "going by its name, a 64-bit key of Spanner's may go into {}",
            names(&namesakes)
        );
        findings.push(Finding::warning(&place, cause, shard.writer.widening(catalog, &namesakes)));
    }
    if !keys.is_empty()
        && catalog.objects.iter().any(|it| ["routine", "trigger"].contains(&&*it.kind))
    {
        let cause = "after a cutback, its routines and triggers meet Spanner's 64-bit keys";
        let remedy =
            "Widen their parameters and variables, and the columns that they copy keys to.";
        findings.push(Finding::warning(place, cause, remedy));
    }
    findings
}

/// PostgreSQL alters no column that a view uses.
fn views_in_the_way(columns: &[ColumnOf], catalog: &Catalog) -> String {
    let is_read = |query: &str, table: &Table| {
        table.engine == Engine::Postgres
            && table.name.rsplit('.').next().is_some_and(|it| query.contains(it))
    };
    let views = catalog.views.iter().filter(|view| {
        view.query
            .as_ref()
            .is_some_and(|query| columns.iter().any(|(table, _)| is_read(query, table)))
    });
    match Vec::from_iter(views.map(|view| view.name.as_str())).join(", ") {
        views if views.is_empty() => views,
        views => format!(". While they are altered, these views may have to be dropped: {views}"),
    }
}

fn names(columns: &[ColumnOf]) -> String {
    const MOST: usize = 12;
    let name = |(table, at): &ColumnOf| format!("{}.{}", table.name, table.columns[*at].name);
    let listed = Vec::from_iter(columns.iter().take(MOST).map(name)).join(", ");
    match columns.len().saturating_sub(MOST) {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

fn is_counted(column: &model::Column) -> bool {
    let default = column.default.as_deref().unwrap_or_default().to_lowercase();
    column.is_identity
        || ["get_next_sequence_value", "nextval("].iter().any(|it| default.contains(it))
}

fn is_stamped(column: &model::Column) -> bool {
    let default = column.default.as_deref().unwrap_or_default().to_lowercase();
    column.stamps_updates || ["current_timestamp", "now("].iter().any(|it| default.contains(it))
}

/// A domain's type is not told by its name, so it passes.
fn is_narrow(column: &Column) -> bool {
    match column.kind {
        Kind::Int => !column.declared.starts_with("bigint") && !column.declared.contains('.'),
        Kind::Decimal { precision: Some(precision), scale } => precision.saturating_sub(scale) < 19,
        _ => false,
    }
}

fn cuts_time(column: &Column, engine: Engine) -> bool {
    column.kind == Kind::Timestamp
        && !column.declared.contains("(6)")
        && (engine != Engine::Postgres || column.declared.contains('('))
}

/// These columns, and all that refer to them at any depth.
fn with_children(mut columns: Vec<ColumnOf>, catalog: &Catalog) -> Vec<ColumnOf> {
    let mut next = 0;
    while let Some((parent, at)) = columns.get(next).cloned() {
        next += 1;
        for table in &catalog.tables {
            let keys = table.foreign_keys.iter().filter(|key| key.parent == parent.name);
            for (&own, theirs) in keys.flat_map(|key| key.columns.iter().zip(&key.parent_columns)) {
                if theirs.eq_ignore_ascii_case(&parent.columns[at].name)
                    && !columns.iter().any(|it| it.0.name == table.name && it.1 == own)
                {
                    columns.push((table.clone(), own));
                }
            }
        }
    }
    columns
}
