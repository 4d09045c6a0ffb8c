//! The job's side of a [watch](crate::run::watch): it notes the rows that each commit touches.
//!
//! It stands between the job and its target and sees the mutations themselves, so it depends on
//! nothing that the job believes. A commit is noted before it is sent, in case the process dies,
//! and again once it has ended, since a cutover may have compared those rows in between. Both
//! precede the checkpoint that covers the commit.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{FRESH, LAPSES_AFTER_SECONDS, Note, REQUEST, Request, clear};
use crate::beam::lock;
use crate::config::PipelineFile;
use crate::connect;
use crate::db::target::{Attempts, Columns, Lookup, Read, Scan, Target, TargetError, Transaction};
use crate::model::{Fault, Mutation, Row, RowView, Schema, Table, Timestamp, Type, distinct};
use crate::schema::relations::Relations;
use crate::store::{Store, versioned};

/// The target for a job to write to. Only a job with a live source can be cut over.
pub async fn recorded(
    file: &PipelineFile,
    target: Arc<dyn Target>,
) -> Result<Arc<dyn Target>, Fault> {
    if file.source.live().is_none() {
        return Ok(target);
    }
    let (state, known, looking) =
        (connect::state(file).await?, Mutex::default(), Default::default());
    Ok(Arc::new(RecordedTarget(Arc::new(Recorder { target, state, known, looking }))))
}

struct RecordedTarget(Arc<Recorder>);

struct Recorder {
    target: Arc<dyn Target>,
    state: Store,
    /// When the last check for a request began, and what it found.
    known: Mutex<Option<(Instant, Option<Arc<Watching>>)>>,
    looking: tokio::sync::Mutex<()>,
}

/// A request, with the target's schema as it was then.
struct Watching {
    request: Request,
    schema: Schema,
    relations: Vec<Relations>,
}

struct RecordedTransaction {
    transaction: Box<dyn Transaction>,
    recorder: Arc<Recorder>,
}

impl Recorder {
    async fn watching(&self) -> Result<Option<Arc<Watching>>, TargetError> {
        let known = || lock(&self.known);
        let within = |age| known().clone().filter(|(at, _)| at.elapsed() < age).map(|it| it.1);
        // One commit checks early, so that the others need not wait for the store.
        let _looking = match (within(FRESH), self.looking.try_lock()) {
            (_, Ok(looking)) => looking,
            (Some(watching), Err(_)) => return Ok(watching),
            (None, Err(_)) => self.looking.lock().await,
        };
        if let Some(watching) = within(FRESH / 2) {
            return Ok(watching);
        }
        let (began, earlier) = (Instant::now(), known().clone().and_then(|it| it.1));
        let watching = match (self.request().await.map_err(unnoted)?, earlier) {
            (None, _) => None,
            (Some(request), Some(earlier)) if earlier.request == request => Some(earlier),
            (Some(request), _) => {
                let schema = self.target.schema().await?;
                Some(Arc::new(Watching { request, relations: Relations::of(&schema, &[]), schema }))
            }
        };
        *known() = Some((began, watching.clone()));
        Ok(watching)
    }

    async fn request(&self) -> Result<Option<Request>, Fault> {
        let Some(object) = self.state.find(REQUEST).await? else { return Ok(None) };
        if Timestamp::now().seconds() - object.modified.seconds() > LAPSES_AFTER_SECONDS {
            clear(&self.state).await?;
        }
        Ok(versioned::read(&self.state, REQUEST).await?.map(|(request, _)| request))
    }

    /// Withdraws the request, which ends the cutover. A read for it was refused because the
    /// target's schema has changed, and the commit's rows must not be blamed for that.
    async fn give_up(&self) -> Result<(), TargetError> {
        clear(&self.state).await.map_err(unnoted)
    }

    async fn leave(&self, watching: &Watching, note: &Note) -> Result<(), TargetError> {
        let name = format!("{}{:032x}.json", watching.request.notes(), fastrand::u128(..));
        self.state.write(&name, versioned::encode(note)).await.map_err(unnoted)
    }
}

fn unnoted(fault: impl std::fmt::Display) -> TargetError {
    TargetError::Failed(format!("cannot tell a cutover what the job writes: {fault}"))
}

impl Watching {
    /// The keys that the mutations name.
    fn note(&self, mutations: &[Mutation<'_>]) -> Note {
        let mut note = Note::default();
        for mutation in mutations {
            let (table, rows) = (mutation.table(), mutation.rows());
            if self.request.tables.contains_key(&table.name) {
                let keys = rows.iter().map(|row| row.split_at(table.key.len()).0.to_row());
                note.tables.entry(table.name.clone()).or_default().keys.extend(keys);
            }
        }
        note
    }

    /// The same, with the values that they will overwrite and the rows that their cascades will
    /// delete.
    async fn foresee(
        &self,
        transaction: &mut dyn Transaction,
        mutations: &[Mutation<'_>],
    ) -> Result<Note, TargetError> {
        let mut note = self.note(mutations);
        for mutation in mutations {
            match mutation {
                Mutation::Upsert { table, columns, rows } => {
                    let replaced = self.replaced(transaction, table, columns, rows).await?;
                    if let Some(touched) = note.tables.get_mut(&table.name) {
                        touched.released.extend(replaced);
                    }
                }
                Mutation::Delete { table, keys } => {
                    self.follow_delete(transaction, table, keys, &mut note).await?;
                }
            }
        }
        Ok(note)
    }

    fn requested(&self, table: &Table) -> Vec<usize> {
        let names = self.request.tables.get(&table.name).into_iter().flatten();
        names.filter_map(|name| table.position(name)).collect()
    }

    /// What the requested columns hold now, in those of the rows where that changes.
    async fn replaced(
        &self,
        transaction: &mut dyn Transaction,
        table: &Table,
        written: &[String],
        rows: &[RowView<'_>],
    ) -> Result<Vec<Row>, TargetError> {
        let (key, requested) = (table.key_columns(), self.requested(table));
        if requested.iter().all(|column| key.contains(column)) {
            return Ok(Vec::new());
        }
        let mut columns = Columns(key.clone());
        let places = columns.add(&requested);
        let place =
            |&column: &usize| written.iter().position(|it| *it == table.columns[column].name);
        let (compared, new): (Vec<_>, Vec<_>) =
            columns.0.iter().enumerate().filter_map(|(at, it)| Some((at, place(it)?))).unzip();
        let new: HashSet<_> = rows.iter().map(|row| row.pick(&new)).collect();
        let values = &distinct(rows.iter().map(|row| row.split_at(key.len()).0));
        let lookup = Lookup { table, by: &key, values, columns: &columns.0, limit: None };
        let held = transaction.read(lookup).await?;
        let changing = held.iter().filter(|row| !new.contains(&row.view().pick(&compared)));
        Ok(changing.map(|row| row.view().pick(&places)).collect())
    }

    /// Notes the rows that go with these keys, by the target's own cascades at any depth.
    async fn follow_delete(
        &self,
        transaction: &mut dyn Transaction,
        table: &Table,
        keys: &[RowView<'_>],
        note: &mut Note,
    ) -> Result<(), TargetError> {
        let Some(first) = self.schema.position(&table.name) else { return Ok(()) };
        let keys: Vec<_> = keys.iter().map(|key| key.to_row()).collect();
        let mut next = vec![(first, &self.relations[first].key, keys)];
        let mut seen = HashSet::new();
        while let Some((at, by, values)) = next.pop() {
            let (table, relations) = (&self.schema.tables()[at], &self.relations[at]);
            let mut columns = Columns(relations.key.clone());
            let requested = columns.add(&self.requested(table));
            let links = relations.children.iter().filter(|link| link.cascades);
            let links: Vec<_> = links.map(|it| (it, columns.add(&it.parent_columns))).collect();
            let values = &distinct(values.iter().map(Row::view));
            let lookup = Lookup { table, by, values, columns: &columns.0, limit: None };
            let mut rows = transaction.read(lookup).await?;
            let key_of = |row: &Row| row.view().split_at(relations.key.len()).0.to_row();
            rows.retain(|row| seen.insert((at, key_of(row))));
            if self.request.tables.contains_key(&table.name) && !rows.is_empty() {
                let touched = note.tables.entry(table.name.clone()).or_default();
                touched.keys.extend(rows.iter().map(key_of));
                let deleted = rows.iter().filter(|_| !requested.is_empty());
                touched.released.extend(deleted.map(|row| row.view().pick(&requested)));
            }
            for (link, places) in links {
                let values = rows.iter().map(|row| row.view().pick(&places));
                let values: Vec<_> = values.filter(|it| link.refers_by(it)).collect();
                next.extend((!values.is_empty()).then_some((link.child, &link.columns, values)));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for RecordedTransaction {
    async fn read(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.transaction.read(lookup).await
    }

    async fn read_among(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.transaction.read_among(lookup).await
    }

    async fn read_beside(
        &mut self,
        small: Lookup<'_>,
        main: Read<'_>,
    ) -> Result<[Vec<Row>; 2], TargetError> {
        self.transaction.read_beside(small, main).await
    }

    async fn commit(self: Box<Self>, mutations: &[Mutation<'_>]) -> Result<Timestamp, TargetError> {
        let Self { mut transaction, recorder } = *self;
        let mut foreseen = None;
        if let Some(watching) = recorder.watching().await? {
            let note = match watching.foresee(&mut *transaction, mutations).await {
                Err(TargetError::Refused { message, .. }) => {
                    recorder.give_up().await?;
                    return Err(TargetError::Aborted { message, retry_after: Some(FRESH) });
                }
                note => note?,
            };
            recorder.leave(&watching, &note).await?;
            foreseen = Some((watching, note));
        }
        let result = transaction.commit(mutations).await;
        if matches!(result, Err(TargetError::Refused { .. } | TargetError::Aborted { .. })) {
            return result;
        }
        match (recorder.watching().await?, foreseen) {
            (None, _) => {}
            (Some(watching), Some((same, note))) if Arc::ptr_eq(&watching, &same) => {
                recorder.leave(&watching, &note).await?;
            }
            (Some(watching), _) => recorder.leave(&watching, &watching.note(mutations)).await?,
        }
        result
    }

    async fn rollback(self: Box<Self>) {
        self.transaction.rollback().await;
    }
}

#[async_trait]
impl Target for RecordedTarget {
    async fn schema(&self) -> Result<Schema, TargetError> {
        self.0.target.schema().await
    }

    async fn alter(&self, statements: &[String]) -> Result<(), TargetError> {
        self.0.target.alter(statements).await
    }

    async fn await_ddl(&self) -> Result<(), TargetError> {
        self.0.target.await_ddl().await
    }

    fn begin(&self) -> Box<dyn Transaction> {
        self.begin_attempt(&Attempts::default())
    }

    fn begin_attempt(&self, attempts: &Attempts) -> Box<dyn Transaction> {
        let transaction = self.0.target.begin_attempt(attempts);
        Box::new(RecordedTransaction { transaction, recorder: self.0.clone() })
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.0.target.read(lookup).await
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError> {
        self.0.target.scan(scan).await
    }

    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError> {
        self.0.target.query(sql, columns).await
    }

    fn most_transactions(&self) -> usize {
        self.0.target.most_transactions()
    }

    fn silent_since(&self) -> Option<Timestamp> {
        self.0.target.silent_since()
    }
}
