//! Remembers where the changes of each table in a job's files went.
//!
//! Files are read once. If the mapping later sends a table elsewhere, the new table gets only the
//! changes that are still to come. Under another key or filter, those changes miss the rows that are
//! there. So the job refuses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Binder, BindingError};
use crate::dead_letter::{Filter, Tally};
use crate::model::{Batch, Fault, Reason, Shape};
use crate::run::checkpoint::Head;
use crate::sink::guarded::record::{self, Content, Edit, Records};

/// By the source's `schema.table`.
pub type Routes = BTreeMap<String, Route>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    /// The table's name in the ledger, which may lack the schema.
    table: String,
    /// The last table of the target that it went to.
    target: Option<String>,
    /// Its latest changes went to none.
    is_dropped: bool,
    /// It has had no filter, or one that deletes rows, so no replay makes up for another.
    needs_reset: bool,
    /// Those of each stream's recent change, so that a later mapping can be tried before any is read.
    columns: BTreeMap<String, Vec<String>>,
    /// For each table of the target that it has gone to, since rows stay there after a `reset`.
    recipes: BTreeMap<String, Recipes>,
}

/// [`Mapping::key_and_filter`](crate::mapping::Mapping::key_and_filter) by stream, which may decide
/// the shard.
type Recipes = BTreeMap<String, (BTreeMap<String, u64>, u64)>;

/// A route that is to take the place of the stored one.
pub(super) struct NewRoute {
    source: String,
    stored: Option<Route>,
    route: Route,
}

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Key,
    Filter,
}

impl Content for Route {
    const KIND: &str = "route";
}

impl Binder {
    /// The stored routes. A job that ran without a record has only the names in its ledger, and is
    /// taken to have had today's mapping.
    pub(super) async fn routes(&self, head: &Head, records: &Records) -> Result<Routes, Fault> {
        if self.is_live() {
            return Ok(Routes::new());
        }
        if records.contains_key(&head.key()) {
            return record::list(&self.catalog, &head.key()).await;
        }
        let tables = head.tally.tables.keys().filter(|_| self.ran_unrecorded(head));
        let known = self.catalog.current();
        let route = |table: &String| {
            // Until a change tells the source's columns, they are taken to be the target's.
            let held = self.mapping.find_table(table, &known.schema).into_iter();
            let columns = held.flat_map(|it| &it.columns).map(|it| it.name.clone()).collect();
            let columns = [(String::new(), columns)].into();
            self.route(table, &Route { table: table.clone(), columns, ..Route::default() })
        };
        Ok(tables.map(|table| (table.clone(), route(table))).collect())
    }

    /// What the mapping makes of the route now.
    fn route(&self, source: &str, old: &Route) -> Route {
        let (known, mut route) = (self.catalog.current(), old.clone());
        let target = self.mapping.find_table(source, &known.schema);
        (route.target, route.is_dropped) = (target.map(|it| it.name.clone()), target.is_none());
        let Some(target) = target else { return route };
        let (schema, table) = source.split_once('.').unwrap_or(("", source));
        let recipes = route.recipes.entry(target.name.clone()).or_default();
        route.needs_reset = false;
        for (stream, columns) in old.columns.clone() {
            let mut shape = Shape { stream, primary_key: columns.clone(), ..Shape::default() };
            (shape.schema, shape.table, shape.columns) = (schema.into(), table.into(), columns);
            shape.primary_key.retain(|column| target.is_in_key(column));
            let shape = Arc::new(shape);
            let recipe = self.mapping.key_and_filter(&shape, &known.schema);
            recipes.extend(recipe.map(|recipe| (shape.stream.clone(), recipe)));
            route.needs_reset |= !self.mapping.only_skips(&shape);
        }
        route
    }

    /// The target's tables that the job has had changes for.
    pub(super) fn written(&self, head: &Head, routes: &Routes) -> BTreeSet<String> {
        self.targets(head.tally.tables.keys(), routes)
    }

    /// The target's tables for these tables of the ledger.
    pub(super) fn targets<'a>(
        &self,
        tables: impl Iterator<Item = &'a String>,
        routes: &Routes,
    ) -> BTreeSet<String> {
        let tables: BTreeSet<_> = tables.collect();
        let routed = routes.values().filter(|route| tables.contains(&route.table));
        let known: BTreeSet<_> = routed.clone().map(|route| &route.table).collect();
        let others = tables.difference(&known).filter_map(|table| self.target_of(table));
        routed.filter_map(|route| route.target.clone()).chain(others).collect()
    }

    /// Refuses a mapping under which a table of the target would lack changes that were read.
    pub(super) fn check_routes(&self, head: &Head, routes: &Routes) -> Result<(), BindingError> {
        for (source, route) in routes {
            if has_arrived(head, route) {
                self.refuse_move(source, route)?;
            }
            let has = |reason| has_letters(head, route, reason);
            if has_arrived(head, route) || has(Reason::Filtered) {
                self.refuse_other(Part::Filter, source, route)?;
            }
            if route.is_dropped && has(Reason::DroppedTable) && self.target_of(source).is_some() {
                let (table, name) = (source.clone(), route.table.clone());
                return Err(BindingError::NoLongerDropped { table, name });
            }
        }
        Ok(())
    }

    fn refuse_move(&self, source: &str, route: &Route) -> Result<(), BindingError> {
        match route.target.clone().zip(self.target_of(source)) {
            Some((from, to)) if !from.eq_ignore_ascii_case(&to) => {
                Err(BindingError::Rerouted { table: source.to_owned(), from, to })
            }
            _ => self.refuse_other(Part::Key, source, route),
        }
    }

    /// Refuses a mapping that makes this part of the same table of the target in another way.
    fn refuse_other(&self, part: Part, source: &str, old: &Route) -> Result<(), BindingError> {
        let now = self.route(source, old);
        let both = old.recipes.iter().map(|(target, old)| (old, &now.recipes[target]));
        let mut both =
            both.flat_map(|(old, now)| old.iter().map(|(stream, old)| (old, &now[stream])));
        let differs = both.any(|((old_key, old_filter), (key, filter))| match part {
            // A column that only one key has comes from a change of the source's key.
            Part::Key => {
                key.iter().any(|(name, it)| old_key.get(name).is_some_and(|old| old != it))
            }
            Part::Filter => old_filter != filter,
        });
        if differs {
            Err(BindingError::Remapped { table: source.to_owned(), part })
        } else {
            Ok(())
        }
    }

    /// Reading the files again removes no row that an earlier key or filter has left.
    /// `own` are the job's records, from this state or earlier ones.
    pub(super) async fn refuse_remapped_rows(&self, own: &Records) -> Result<(), Fault> {
        let (known, mut routes) = (self.catalog.current(), Routes::new());
        for job in own.keys() {
            routes.extend(record::list(&self.catalog, job).await?);
        }
        for (source, route) in &routes {
            let key = self.refuse_other(Part::Key, source, route);
            if let Err(refusal) = key.and_then(|()| self.refuse_other(Part::Filter, source, route))
                && let Some(table) = self.mapping.find_table(source, &known.schema)
                && self.has_rows(table).await?
            {
                return Err(refusal.into());
            }
        }
        Ok(())
    }

    /// A replay of all that a table's filter has skipped makes up for a wider one.
    pub async fn accept_filters(&self, head: &Head, replayed: &Filter) -> Result<(), Fault> {
        let (job, mut edit) = (head.key(), Edit::default());
        for (source, mut route) in record::list::<Route>(&self.catalog, &job).await? {
            let is_enough = !(route.needs_reset && has_arrived(head, &route));
            if is_enough && replayed.takes_all(Reason::Filtered, &route.table) {
                self.refuse_move(&source, &route)?;
                route.recipes = self.route(&source, &route).recipes;
                edit.put(&job, &source, &route);
            }
        }
        edit.commit(&self.catalog).await
    }

    /// Stores routes as the mapping gives them now: all of them, or else those that have changed
    /// before any change arrived.
    pub(super) fn renew_routes(&self, head: &Head, routes: &Routes, all: bool, edit: &mut Edit) {
        for (source, old) in routes {
            let may_change = match self.refuse_other(Part::Filter, source, old) {
                Ok(()) => self.refuse_move(source, old).is_err(),
                Err(_) => !has_letters(head, old, Reason::Filtered),
            };
            if all || (may_change && !has_arrived(head, old)) {
                edit.put(&head.key(), source, &self.route(source, old));
            }
        }
    }

    /// The route of a batch's table, if another is stored. Fails if the mapping has changed it.
    pub(super) async fn new_route(
        &self,
        job: &str,
        batch: &Batch,
    ) -> Result<Option<NewRoute>, Fault> {
        let shape = &batch.shape;
        let Some(change) = batch.changes.first().filter(|_| !self.is_live() && !shape.mapped)
        else {
            return Ok(None);
        };
        let source = format!("{}.{}", shape.schema, shape.bare_table());
        let stored = record::get::<Route>(&self.catalog, job, &source).await?;
        let mut old = stored.clone().unwrap_or_default();
        self.refuse_move(&source, &old)?;
        self.refuse_other(Part::Filter, &source, &old)?;
        old.columns.insert(shape.stream.clone(), shape.columns.clone());
        old.table = Tally::table_of(shape, &change).into();
        let mut route = self.route(&source, &old);
        route.target = route.target.or(old.target);
        route.needs_reset = old.needs_reset || !self.mapping.only_skips(shape);
        Ok((stored.as_ref() != Some(&route)).then_some(NewRoute { source, stored, route }))
    }

    /// Stores what [`new_route`](Self::new_route) gave.
    pub(super) async fn note_route(
        &self,
        job: &str,
        batch: &Batch,
        mut new: Option<NewRoute>,
    ) -> Result<(), Fault> {
        while let Some(NewRoute { source, stored, route }) = new {
            let mut edit = Edit::default();
            edit.put(job, &source, &route);
            if edit.commit_if(&self.catalog, job, &source, |held| held == stored.as_ref()).await? {
                break;
            }
            // Another stream has stored its own recipe meanwhile.
            new = self.new_route(job, batch).await?;
        }
        Ok(())
    }
}

fn has_arrived(head: &Head, route: &Route) -> bool {
    head.tally.tables.get(&route.table).is_some_and(|it| it.applied + it.superseded > 0)
}

fn has_letters(head: &Head, route: &Route, wanted: Reason) -> bool {
    let counts = head.tally.tables.get(&route.table);
    counts.is_some_and(|it| it.groups().any(|(_, reason, _)| reason == wanted))
}
