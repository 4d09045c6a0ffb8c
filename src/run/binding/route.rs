//! Remembers where the changes of each table in a job's files went.
//!
//! Files are read once. If the mapping later sends a table elsewhere, the new table gets only the
//! changes that are still to come. Under another key or filter, those changes miss the rows that are
//! there. So the job refuses.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Binder, BindingError};
use crate::dead_letter::Tally;
use crate::model::{Batch, Fault, Reason};
use crate::run::checkpoint::Head;
use crate::sink::guarded::record::{self, Content, Edit, Records};

/// By the source's `schema.table`.
pub type Routes = BTreeMap<String, Route>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The table's name in the ledger, which may lack the schema.
    table: String,
    /// The last table of the target that it went to.
    target: Option<String>,
    /// Its latest changes went to none.
    is_dropped: bool,
    /// See [`Mapping::key_and_filter`](crate::mapping::Mapping::key_and_filter).
    key_and_filter: Option<(u64, u64)>,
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
        Ok(tables.map(|table| (table.clone(), self.route(table, table))).collect())
    }

    /// The route that the mapping gives now.
    fn route(&self, source: &str, table: &str) -> Route {
        let known = self.catalog.current();
        let target = self.mapping.find_table(source, &known.schema);
        Route {
            table: table.to_owned(),
            target: target.map(|it| it.name.clone()),
            is_dropped: target.is_none(),
            key_and_filter: target.map(|it| self.mapping.key_and_filter(source, it)),
        }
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
            let Some(counts) = head.tally.tables.get(&route.table) else { continue };
            if has_arrived(head, route) {
                self.refuse_move(source, route)?;
            }
            let has = |wanted| counts.groups().any(|(_, reason, _)| reason == wanted);
            if (has_arrived(head, route) || has(Reason::Filtered)) && self.changed(source, route).1
            {
                return Err(BindingError::Remapped { table: source.clone(), part: "filter" });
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
            _ if self.changed(source, route).0 => {
                Err(BindingError::Remapped { table: source.to_owned(), part: "key" })
            }
            _ => Ok(()),
        }
    }

    /// Whether the mapping gives the same table of the target another key, and another filter.
    fn changed(&self, source: &str, old: &Route) -> (bool, bool) {
        let now = self.route(source, &old.table);
        let both = old.key_and_filter.zip(now.key_and_filter).filter(|_| old.target == now.target);
        both.map_or((false, false), |(old, now)| (old.0 != now.0, old.1 != now.1))
    }

    /// Reading the files again removes no row that an earlier key or filter has left.
    /// `own` are the job's records, from this state or earlier ones.
    pub(super) async fn refuse_remapped_rows(&self, own: &Records) -> Result<(), Fault> {
        let (known, mut routes) = (self.catalog.current(), Routes::new());
        for job in own.keys() {
            routes.extend(record::list(&self.catalog, job).await?);
        }
        for (source, route) in &routes {
            let (has_other_key, has_other_filter) = self.changed(source, route);
            if let Some(table) = route.target.as_ref().and_then(|name| known.schema.table(name))
                && (has_other_key || has_other_filter)
                && self.has_rows(table).await?
            {
                let part = if has_other_key { "key" } else { "filter" };
                return Err(BindingError::Remapped { table: source.clone(), part }.into());
            }
        }
        Ok(())
    }

    /// Stores routes as the mapping gives them now: all of them, or else those that have moved
    /// before any change arrived.
    pub(super) fn renew_routes(&self, head: &Head, routes: &Routes, all: bool, edit: &mut Edit) {
        for (source, old) in routes {
            let is_unused = !has_arrived(head, old) && !self.changed(source, old).1;
            if all || (is_unused && self.refuse_move(source, old).is_err()) {
                edit.put(&head.key(), source, &self.route(source, &old.table));
            }
        }
    }

    /// Adds the route of a batch's table to `edit`, unless it is stored already.
    pub(super) async fn note_route(
        &self,
        job: &str,
        batch: &Batch,
        edit: &mut Edit,
    ) -> Result<(), Fault> {
        let shape = &batch.shape;
        let Some(change) = batch.changes.first().filter(|_| !self.is_live() && !shape.mapped)
        else {
            return Ok(());
        };
        let source = format!("{}.{}", shape.schema, shape.bare_table());
        let mut route = self.route(&source, Tally::table_of(shape, change));
        let stored = record::get::<Route>(&self.catalog, job, &source).await?;
        if let Some(stored) = &stored {
            self.refuse_move(&source, stored)?;
            route.target = route.target.or(stored.target.clone());
            route.key_and_filter = route.key_and_filter.or(stored.key_and_filter);
        }
        if stored.as_ref() != Some(&route) {
            edit.put(job, &source, &route);
        }
        Ok(())
    }
}

fn has_arrived(head: &Head, route: &Route) -> bool {
    head.tally.tables.get(&route.table).is_some_and(|it| it.applied + it.superseded > 0)
}
