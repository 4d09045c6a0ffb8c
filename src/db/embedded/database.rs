//! The file as a [`Target`].
//!
//! A transaction takes no lock. It is aborted if any commit comes between its first read and its
//! own commit, which is safe beside other processes and leaves nothing behind when one is killed.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::commit::{definition_of, position_in, refused};
use super::file::{Access, File, Snapshot};
use super::rows::{Rows, fetch};
use crate::beam::lock;
use crate::db::target::{
    Cost, Lookup, MAX_COMMIT_BYTES, MAX_MUTATIONS, RefusalCode, Scan, Target, TargetError,
    Transaction, cost,
};
use crate::model::{Mutation, Row, Schema, Table, Timestamp, Type};

#[derive(Clone)]
pub struct Database {
    file: Arc<Mutex<File>>,
    on_disk: bool,
}

impl Database {
    pub fn new(file: File, on_disk: bool) -> Self {
        Self { file: Arc::new(Mutex::new(file)), on_disk }
    }

    pub fn transact<T>(
        &self,
        access: Access,
        work: impl FnOnce(&Snapshot<'_>) -> Result<T, TargetError>,
    ) -> Result<T, TargetError> {
        let run = || lock(&self.file).transact(access, work);
        if self.on_disk { blocking(run) } else { run() }
    }
}

/// Lets other tasks go on while `work` waits for the disk, or for another process's lock.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// The caller's table may be older than the stored one, so its columns are found by name.
fn resolve<'a, const N: usize>(
    snapshot: &Snapshot<'a>,
    known: &Table,
    lists: [&[usize]; N],
) -> Result<(Rows<'a>, [Vec<usize>; N]), TargetError> {
    let table = &definition_of(snapshot.catalog, &known.name)?.table;
    let mut resolved = [const { Vec::new() }; N];
    for (list, positions) in lists.iter().zip(&mut resolved) {
        for &at in *list {
            positions.push(position_in(table, &known.columns[at].name)?);
        }
    }
    Ok((snapshot.rows(table), resolved))
}

fn look_up(snapshot: &Snapshot<'_>, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
    let (rows, [by, columns]) = resolve(snapshot, lookup.table, [lookup.by, lookup.columns])?;
    rows.find(&by, lookup.values, &columns, lookup.limit.unwrap_or(usize::MAX))
}

#[async_trait]
impl Target for Database {
    async fn schema(&self) -> Result<Schema, TargetError> {
        self.transact(Access::Read, |snapshot| Ok(snapshot.catalog.schema()))
    }

    async fn alter(&self, statements: &[String]) -> Result<(), TargetError> {
        if statements.is_empty() {
            return Ok(());
        }
        self.transact(Access::Write, |snapshot| snapshot.alter(statements))
    }

    fn begin(&self) -> Box<dyn Transaction> {
        Box::new(Optimistic { database: self.clone(), clock: None })
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.transact(Access::Read, |snapshot| look_up(snapshot, lookup))
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError> {
        self.transact(Access::Read, |snapshot| {
            let (rows, [columns]) = resolve(snapshot, scan.table, [scan.columns])?;
            rows.scan(&columns, scan.after, scan.limit)
        })
    }

    /// The query is SQLite's, over the view of each table.
    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError> {
        self.transact(Access::Read, |snapshot| {
            let invalid = |why: String| refused(RefusalCode::InvalidArgument, why);
            // The view of a table in a named schema has the dot in its name.
            let statement = snapshot.sqlite.prepare(&sql.replace("`.`", "."));
            let mut statement = statement.map_err(|error| invalid(error.to_string()))?;
            if !statement.readonly() {
                return Err(invalid("a query cannot write".into()));
            }
            fetch(&mut statement, 0, &columns.iter().collect::<Vec<_>>(), usize::MAX)
        })
    }

    fn most_transactions(&self) -> usize {
        1
    }
}

struct Optimistic {
    database: Database,
    /// The database's clock at the first read.
    clock: Option<i64>,
}

fn check_undisturbed(clock: &mut Option<i64>, snapshot: &Snapshot<'_>) -> Result<(), TargetError> {
    if *clock.get_or_insert(snapshot.clock) == snapshot.clock {
        return Ok(());
    }
    Err(TargetError::aborted("another one committed first"))
}

#[async_trait]
impl Transaction for Optimistic {
    async fn read(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.database.transact(Access::Read, |snapshot| {
            check_undisturbed(&mut self.clock, snapshot)?;
            look_up(snapshot, lookup)
        })
    }

    async fn commit(
        mut self: Box<Self>,
        mutations: &[Mutation<'_>],
    ) -> Result<Timestamp, TargetError> {
        let total: Cost = mutations.iter().map(cost).sum();
        if !total.fits() {
            let Cost { mutations, bytes } = total;
            let message = format!(
                "The transaction holds {mutations} mutations and {bytes} bytes; the limits are \
                 {MAX_MUTATIONS} and {MAX_COMMIT_BYTES}"
            );
            return Err(refused(RefusalCode::InvalidArgument, message));
        }
        self.database.transact(Access::Write, |snapshot| {
            check_undisturbed(&mut self.clock, snapshot)?;
            snapshot.commit(mutations)
        })
    }

    async fn rollback(self: Box<Self>) {}
}
