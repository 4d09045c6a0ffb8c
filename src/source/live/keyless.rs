//! Copying a table that has no key: whole, in one read, with its rows numbered.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::database::{Call, result_of};
use crate::db::driver::{Driver, Table};
use crate::model::{Batch, Change, Fault, Op, Row, RowBuilder, Shape, Value, Version};

const PATIENCE: Duration = Duration::from_millis(20);

pub struct WholeRead {
    shape: Arc<Shape>,
    rows: mpsc::Receiver<Vec<Row>>,
    task: Call,
    count: u64,
}

/// The synthetic key of the `number`th row. Its bits are reversed, so that writes spread over
/// Spanner's servers; doing it twice gives the number back.
pub fn synthetic_key(number: u64) -> u64 {
    number.reverse_bits() >> 1
}

impl WholeRead {
    pub fn start(driver: Arc<dyn Driver>, table: Arc<Table>) -> Self {
        let (sender, rows) = mpsc::channel(2);
        let shape = Arc::new(table.shape());
        let task = Call::new(tokio::spawn(async move { driver.read_all(&table, sender).await }));
        Self { shape, rows, task, count: 0 }
    }

    /// The next rows, if any have come yet; `None` after the last.
    pub async fn next(&mut self, version: &Version, place: &str) -> Result<Option<Batch>, Fault> {
        let rows = match tokio::time::timeout(PATIENCE, self.rows.recv()).await {
            Ok(Some(rows)) => rows,
            Ok(None) => return result_of(&mut self.task).await.map(|()| None),
            Err(_) => Vec::new(),
        };
        let mut keyed = RowBuilder::default();
        let changes = rows.iter().map(|row| {
            self.count += 1;
            keyed.extend(row.view());
            keyed.push(Value::Int(synthetic_key(self.count) as i64));
            Change::new(Op::Insert, version.clone(), keyed.finish(), self.count)
        });
        let changes = changes.collect();
        Ok(Some(Batch { shape: self.shape.clone(), place: place.into(), changes }))
    }
}
