//! The map and convert steps as the dataflow runs them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use tokio::time::Instant;

use crate::beam::{self, AsyncDoFn, BoxError, DoFn, Output};
use crate::dead_letter::Letter;
use crate::mapping::convert::{self, Converter};
use crate::mapping::{MAX_PLANS, Mapped, Mapper};
use crate::model::{Batch, Shape, Tag, Writes};
use crate::schema::cache::SchemaCache;

/// A shape that the target did not know is not asked about again for this long.
const BETWEEN_ASKS: Duration = Duration::from_secs(3);

beam::outputs! {
    pub struct MapOutputs => Maps {
        mapped: Mapped,
        skipped: Letter,
        severe: Letter,
    }
}

impl DoFn for Mapper {
    type Input = Batch;
    type Outputs = MapOutputs;

    fn process(&mut self, batch: Batch, out: &mut MapOutputs) -> Result<(), BoxError> {
        let (mapped, rejected) = self.map(batch);
        out.mapped.extend(mapped);
        for letter in rejected.into_iter().map(Letter::from) {
            let to = if letter.tag == Tag::Skipped { &mut out.skipped } else { &mut out.severe };
            to.emit(letter);
        }
        Ok(())
    }
}

/// Reads the target's schema again before a row is given up for an unknown table or column.
#[derive(Clone)]
pub struct Refresh {
    pub schemas: Arc<SchemaCache>,
    pub asked: HashMap<Arc<Shape>, Instant>,
}

impl AsyncDoFn for Refresh {
    type Input = Mapped;
    type Outputs = Output<Mapped>;

    fn concurrency(&self) -> usize {
        256
    }

    fn process(&mut self, mapped: Mapped) -> BoxFuture<'static, Result<Output<Mapped>, BoxError>> {
        let since = (!convert::fits(&mapped, &self.schemas.current().schema)).then(|| {
            if self.asked.len() >= MAX_PLANS {
                self.asked.clear();
            }
            let asked = self.asked.entry(mapped.batch().shape.clone()).or_insert_with(Instant::now);
            if asked.elapsed() > BETWEEN_ASKS {
                *asked = Instant::now();
            }
            *asked
        });
        let schemas = self.schemas.clone();
        async move {
            if let Some(since) = since {
                schemas.read_after(since).await?;
            }
            Ok(Output::from_iter([mapped]))
        }
        .boxed()
    }
}

beam::outputs! {
    pub struct ConvertOutputs => Converts {
        writes: Writes,
        severe: Letter,
    }
}

#[derive(Clone)]
pub struct Convert {
    pub schemas: Arc<SchemaCache>,
    pub converter: Converter,
}

impl DoFn for Convert {
    type Input = Mapped;
    type Outputs = ConvertOutputs;

    fn process(&mut self, mapped: Mapped, out: &mut ConvertOutputs) -> Result<(), BoxError> {
        let (writes, rejected) = self.converter.convert(mapped, &self.schemas.current().schema);
        out.writes.extend(writes);
        out.severe.extend(rejected.into_iter().map(Letter::from));
        Ok(())
    }
}
