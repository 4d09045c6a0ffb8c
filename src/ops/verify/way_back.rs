//! What a comparison needs if the job flows back, so that the source follows the target.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::sides::Shard;
use crate::config::PipelineFile;
use crate::connect;
use crate::db::stream::ChangeStream;
use crate::mapping::convert::Plan;
use crate::mapping::{Mapping, Projection};
use crate::model::{Fault, Schema};
use crate::sink::rollback::{Route, stays_behind};

pub struct WayBack {
    pub stream: Arc<dyn ChangeStream>,
    leave: Vec<String>,
    /// The columns that do not come back, in lower case, by their table's place in the schema.
    passed_over: BTreeMap<usize, BTreeSet<String>>,
}

impl WayBack {
    /// `None` on the way there.
    pub fn of(
        file: &PipelineFile,
        schema: &Schema,
        shards: &[Shard],
        mapping: &Mapping,
    ) -> Result<Option<Self>, Fault> {
        if !file.is_reversed {
            return Ok(None);
        }
        let leave = file.rollback.as_ref().map(|it| it.leave.clone()).unwrap_or_default();
        let mut passed_over = BTreeMap::<_, BTreeSet<_>>::new();
        for source in shards.iter().flat_map(|shard| &shard.catalog.tables) {
            let Ok(Some(projection)) = mapping.project(&Arc::new(source.shape())) else { continue };
            let Ok(plan) = Plan::new(&projection, schema) else { continue };
            let route = Route::new(source.clone(), plan, schema, &leave);
            passed_over.entry(route.plan.table).or_default().extend(route.passed_over);
        }
        Ok(Some(Self { stream: connect::rollback::stream(file)?, leave, passed_over }))
    }

    /// Whether the table that the projection goes to stays behind.
    pub fn leaves(&self, projection: &Projection, schema: &Schema) -> bool {
        stays_behind(&self.leave, projection, schema)
    }

    /// The columns of that table that do not come back.
    pub fn omitted(&self, projection: &Projection, schema: &Schema) -> Option<&BTreeSet<String>> {
        self.passed_over.get(&projection.position_in(schema)?)
    }
}
