//! From the source's values to the target's types: exactly, by a rule, or a refusal that names the
//! column and the cause.

mod cast;
mod decimal;
mod grisu;
mod identity;
mod json;
mod loss;
mod number;
mod plan;
mod respell;
mod rows;
mod text;
mod time;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

pub use cast::{Cast, Scratch};
pub use decimal::Decimal;
pub use plan::{Plan, Planned};

use self::rows::RowWriter;
use super::{MAX_PLANS, Mapped, Projection};
use crate::model::{Batch, Reason, Refusal, Rejected, Schema, WriteHeader, Writes};

type Compiled = Result<Arc<Plan>, Refusal>;

/// Converts batches, compiling a plan once for each projection and schema.
#[derive(Clone, Debug, Default)]
pub struct Converter {
    schema: Arc<Schema>,
    /// By the projection's address, which the entry keeps from being reused.
    plans: HashMap<usize, (Arc<Projection>, Compiled)>,
    writer: RowWriter,
    takes_partial_rows: bool,
    omitted: BTreeSet<String>,
}

impl Converter {
    /// One that lets a change lack a `NOT NULL` column, for a caller that adds the value.
    pub fn for_partial_rows() -> Self {
        Self { takes_partial_rows: true, ..Self::default() }
    }

    /// One whose plans are [`Plan::without`] these columns.
    pub fn without(omitted: BTreeSet<String>) -> Self {
        Self { omitted, ..Self::default() }
    }

    /// A change of the target's key becomes two writes: the old key's, then the new key's.
    pub fn convert(
        &mut self,
        mapped: Mapped,
        schema: &Arc<Schema>,
    ) -> (Option<Writes>, Vec<Rejected>) {
        let plan = self.plan(mapped.projection(), schema);
        let (Batch { shape, place, changes }, removes) = mapped.into_batch();
        let reject = |change, refusal| Rejected::new(&shape, &place, change, refusal);
        let plan = match plan {
            Ok(plan) => plan,
            Err(refusal) => {
                let rejected = changes.into_iter().map(|change| reject(change, refusal.clone()));
                return (None, rejected.collect());
            }
        };
        let (layout, identity) = (plan.layout.clone(), plan.identity_of(&changes));
        let header = WriteHeader { layout, shape: shape.clone(), place: place.clone(), identity };
        let (mut writes, mut rejected) = (Writes::new(header, changes), Vec::new());
        for (index, removes) in removes.enumerate() {
            let row = writes.changes().only_new_row(index).filter(|_| !removes);
            if let Some(copied) = row.and_then(|row| self.writer.copy(&plan, row)) {
                copied.push_writes(index, &mut writes);
                continue;
            }
            let change = &writes.changes()[index];
            match self.writer.convert(&plan, change, &place, removes) {
                Ok(converted) => converted.push_writes(index, &mut writes),
                Err(refusal) => rejected.push(reject(change.clone(), refusal)),
            }
        }
        ((!writes.is_empty()).then_some(writes), rejected)
    }

    fn plan(&mut self, projection: &Arc<Projection>, schema: &Arc<Schema>) -> Compiled {
        if !Arc::ptr_eq(&self.schema, schema) || self.plans.len() >= MAX_PLANS {
            self.schema = schema.clone();
            self.plans.clear();
        }
        let finish = |mut plan: Plan| {
            plan.obstacles
                .retain(|it| !self.takes_partial_rows || it.reason != Reason::NullNotAllowed);
            Arc::new(plan)
        };
        let compile =
            || (projection.clone(), Plan::without(projection, schema, &self.omitted).map(finish));
        self.plans.entry(Arc::as_ptr(projection).addr()).or_insert_with(compile).1.clone()
    }
}

/// False if the schema lacks the batch's table or one of its columns, and so may be out of date.
pub fn fits(mapped: &Mapped, schema: &Schema) -> bool {
    let projection = mapped.projection();
    projection.position_in(schema).is_some_and(|table| {
        let table = &schema.tables()[table];
        projection.columns.iter().all(|column| table.position(&column.name).is_some())
    })
}
