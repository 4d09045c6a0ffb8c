//! Keeps two tables of the source out of one table of the target.
//!
//! `a.t`, `b.t`, `a.T` and another server's `a.t` all go to `t` by default, where rows with equal
//! keys would overwrite each other without a trace. Files name their tables only as they arrive, in
//! any run and on any process, so the first to come claims the table under `state.path`, and the
//! second stops the job.

mod index;
mod keyless;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::{BoxFuture, FutureExt};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128;

use self::index::Indexes;
use self::keyless::Histories;
use crate::beam::{self, AsyncDoFn, BoxError};
use crate::dead_letter::Letter;
use crate::mapping::{Mapping, Stake, spanner_name};
use crate::model::{Batch, Classify, ErrorClass, Fault, Feed, Schema, Shape};
use crate::schema::cache::SchemaCache;
use crate::store::{Store, StoreError, versioned};

const FOLDER: &str = "claims/";

#[derive(Debug, thiserror::Error)]
#[error(
    "table `{target}` takes the rows of {holder}, and those of {second} would overwrite them; {remedy}"
)]
pub struct Collision {
    pub target: String,
    pub holder: String,
    pub second: String,
    pub remedy: &'static str,
}

impl Classify for Collision {
    fn class(&self) -> ErrorClass {
        ErrorClass::Usage
    }
}

/// A table of the source. What is empty is unknown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claimant {
    schema: String,
    table: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    stream: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    shard: String,
}

impl Claimant {
    pub fn of(shape: &Shape) -> Self {
        Self {
            schema: shape.schema.clone(),
            table: shape.bare_table().into(),
            stream: shape.stream.clone(),
            shard: shape.shard.clone().unwrap_or_default(),
        }
    }

    /// The names of its claims. Tables of unlike names meet only by a rename, which says that they
    /// should.
    pub fn claims(&self, stake: &Stake) -> Vec<String> {
        let scope = stake.scope.as_ref().map(|scope| format!("\0{scope}")).unwrap_or_default();
        let name = |table: &String| {
            let meeting =
                format!("{}\0{}{scope}", table.to_lowercase(), stake.target.to_lowercase());
            format!("{FOLDER}{:032x}.json", xxh3_128(meeting.as_bytes()))
        };
        let mut names = vec![name(&self.table), name(&spanner_name(&self.table))];
        names.dedup();
        names
    }

    /// Why it may not share the table with `holder`, whose stake is `held`.
    pub fn collision(&self, stake: &Stake, holder: &Self, held: &Stake) -> Option<Collision> {
        let differ = |one: &str, other: &str| one != other && !one.is_empty() && !other.is_empty();
        let (origins, remedy) = if self.table != holder.table
            && !stake.is_renamed
            && !held.is_renamed
        {
            (None, "rename or drop one in the mapping")
        } else if stake.merges {
            return None;
        } else if self.schema != holder.schema || differ(&self.shard, &holder.shard) {
            (
                differ(&self.shard, &holder.shard).then_some((&holder.shard, &self.shard)),
                "rename or drop one in the mapping, or put `shard_column` in the table's key, or set \
                 `mapping.merge_schemas` if their keys never meet",
            )
        } else if differ(&self.stream, &holder.stream) {
            (
                Some((&holder.stream, &self.stream)),
                "if one stream took the other's place, set `source.stream_name` to the first; \
                 otherwise list them in `shards_file` and put `shard_column` in the table's key, or \
                 set `mapping.merge_schemas` if their keys never meet",
            )
        } else {
            return None;
        };
        let name = |one: &Self, origin: Option<&String>| {
            let origin = origin.map(|origin| format!(" from `{origin}`")).unwrap_or_default();
            format!("`{}.{}`{origin}", one.schema, one.table)
        };
        let (first, second) = origins.unzip();
        let (holder, second) = (name(holder, first), name(self, second));
        Some(Collision { target: stake.target.clone(), holder, second, remedy })
    }

    fn shape(&self) -> Shape {
        let Self { schema, table, stream, shard } = self.clone();
        Shape {
            schema,
            table,
            stream,
            shard: Some(shard).filter(|it| !it.is_empty()),
            ..Shape::default()
        }
    }
}

/// Lets a batch pass once its table of the source holds the claim to its table of the target.
#[derive(Clone)]
pub struct Claims {
    state: Store,
    mapping: Arc<Mapping>,
    catalog: Arc<SchemaCache>,
    /// Each claimant with the table that it is known to hold.
    held: Arc<Mutex<HashSet<(Claimant, String)>>>,
    histories: Arc<Histories>,
    indexes: Arc<Indexes>,
}

impl Claims {
    pub fn new(state: Store, mapping: Arc<Mapping>, catalog: Arc<SchemaCache>) -> Self {
        let (held, histories, indexes) = Default::default();
        Self { state, mapping, catalog, held, histories, indexes }
    }

    /// Takes out of the batch what may not go on, as letters.
    async fn admit(&self, batch: &mut Batch) -> Result<Vec<Letter>, Fault> {
        let (shape, mut tables) = (batch.shape.clone(), self.catalog.current());
        let mut own = Claimant::of(&shape);
        if batch.changes.first().is_some_and(|change| change.redelivery.is_some()) {
            // A letter keeps the stream's name from when it was written.
            own.stream.clear();
        }
        let Some(mut stake) = self.mapping.stake(&shape, &tables.schema) else {
            return Ok(Vec::new());
        };
        if self.claim(&own, &stake, &tables.schema).await?.is_some() {
            // The target may have gained a table for one of the two since its schema was read.
            tables = self.catalog.read_after(Instant::now()).await?;
            stake = self.mapping.stake(&shape, &tables.schema).unwrap_or(stake);
            let collision = self.claim(&own, &stake, &tables.schema).await?;
            if let Some(collision) =
                collision.filter(|it| tables.schema.table(&it.target).is_some())
            {
                return Err(collision.into());
            }
        }
        if shape.feed != Feed::Datastream {
            return Ok(Vec::new());
        }
        self.index_shadow(batch).await?;
        match stake.minds_repeats {
            true => self.take_repeats(batch, &stake).await,
            false => Ok(Vec::new()),
        }
    }

    async fn claim(
        &self,
        own: &Claimant,
        stake: &Stake,
        schema: &Schema,
    ) -> Result<Option<Collision>, Fault> {
        let claim = (own.clone(), stake.target.to_lowercase());
        if self.held().contains(&claim) {
            return Ok(None);
        }
        for name in own.claims(stake) {
            loop {
                let (holder, generation) =
                    versioned::read::<Claimant>(&self.state, &name).await?.unzip();
                // A holder that goes elsewhere by now gives way.
                let held = holder.and_then(|holder| {
                    let held = self.mapping.stake(&holder.shape(), schema)?;
                    (held.target.to_lowercase() == claim.1).then_some((holder, held))
                });
                if let Some((holder, held)) = held {
                    if let Some(collision) = own.collision(stake, &holder, &held) {
                        return Ok(Some(collision));
                    }
                    let names_its_stream = holder != *own
                        && Claimant { stream: String::new(), ..own.clone() } == holder;
                    if !names_its_stream {
                        break;
                    }
                }
                match self.state.swap(&name, versioned::encode(own), generation).await {
                    Ok(_) => break,
                    Err(StoreError::Conflict { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        self.held().insert(claim);
        Ok(None)
    }

    fn held(&self) -> MutexGuard<'_, HashSet<(Claimant, String)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

beam::outputs! {
    pub struct ClaimOutputs => Claimed {
        batches: Batch,
        severe: Letter,
    }
}

impl AsyncDoFn for Claims {
    type Input = Batch;
    type Outputs = ClaimOutputs;

    fn concurrency(&self) -> usize {
        256
    }

    fn process(&mut self, mut batch: Batch) -> BoxFuture<'static, Result<ClaimOutputs, BoxError>> {
        let claims = self.clone();
        async move {
            let mut out = ClaimOutputs::default();
            out.severe.extend(claims.admit(&mut batch).await?);
            out.batches.extend((!batch.changes.is_empty()).then_some(batch));
            Ok(out)
        }
        .boxed()
    }
}

/// Frees every table, for a job that starts over.
pub async fn forget(state: &Store) -> Result<(), Fault> {
    for object in state.list(FOLDER).await? {
        state.delete(&object.name).await?;
    }
    Ok(())
}
