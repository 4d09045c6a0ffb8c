//! The table `spanferry_jobs`, where the target keeps a record of each job that writes to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::BindingError;
use super::sample::Samples;
use crate::db::target::{Lookup, RefusalCode, TargetError};
use crate::model::{
    Classify, Column, Dialect, ErrorClass, Fault, KeyPart, Mutation, Row, Table, Type, Value,
};
use crate::retry::{Backoff, patiently};
use crate::run::checkpoint::Head;
use crate::schema::cache::{SchemaCache, SchemaError};
use crate::schema::shadow::RECORDS;
use crate::store::versioned::{self, DecodeError};

const COLUMNS: [&str; 4] = ["kind", "job", "table_name", "content"];
/// The `kind` of a row that holds a [`Record`].
const JOB: &str = "job";
/// The `kind` of a row that holds a job's sample of one table.
const SAMPLE: &str = "sample";
/// Another job may be creating the table.
const DDL_TRIES: u32 = 6;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let column = |name: &str| Column {
        name: name.into(),
        kind: Type::String(None),
        nullable: false,
        generated: None,
        has_default: false,
    };
    let key = (0..3).map(|column| KeyPart { column, descending: false }).collect();
    Table { name: RECORDS.into(), columns: COLUMNS.map(column).into(), key, ..Table::default() }
});

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// See [`Origin::place`](super::Origin::place).
    pub places: Vec<String>,
    pub is_live: bool,
    pub shadow_prefix: String,
    /// The target's tables that it writes.
    pub tables: BTreeSet<String>,
    /// Tells the run that wrote this from any other.
    pub writer: u32,
    /// Rises with each write.
    pub mark: u64,
    /// The mark of a checkpoint that was saved before this was written.
    pub saved: u64,
    /// The highest that a live source has used.
    pub lineage: u32,
    /// It was cut over or cleaned up.
    pub sealed: bool,
    /// TiCDC's schema changes that the user has made in the target by hand.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub skip_ddl: BTreeSet<u64>,
}

/// By [`key`].
pub type Records = BTreeMap<String, Record>;

/// Tells a state from any other, also from an earlier one of the same job.
pub fn key(head: &Head) -> String {
    format!("{}-{:08x}", head.identity.name, head.id)
}

pub fn ddl(dialect: Dialect) -> String {
    let text = dialect.spell(&Type::String(None));
    let columns = COLUMNS.map(|name| format!("{name} {text} NOT NULL")).join(", ");
    let key = format!("PRIMARY KEY ({})", COLUMNS[..3].join(", "));
    match dialect {
        Dialect::GoogleSql => format!("CREATE TABLE {RECORDS} ({columns}) {key}"),
        Dialect::PostgreSql => format!("CREATE TABLE {RECORDS} ({columns}, {key})"),
    }
}

pub async fn create(catalog: &SchemaCache) -> Result<(), Fault> {
    let (statements, mut backoff) = ([ddl(catalog.current().whole.dialect)], Backoff::default());
    loop {
        let Err(error) = catalog.target.alter(&statements).await else { return Ok(()) };
        if patiently(|| catalog.target.schema()).await?.table(RECORDS).is_some() {
            return Ok(());
        }
        if error.class() != ErrorClass::Unavailable && backoff.failures() >= DDL_TRIES {
            return Err(SchemaError::Ddl(error).into());
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}

fn row(cells: &[&str]) -> Row {
    Row::of(cells.iter().map(|cell| Value::Text(cell)))
}

fn text(row: &Row, at: usize) -> &str {
    if let Value::Text(text) = row.view().get(at) { text } else { "" }
}

fn decode<T: DeserializeOwned>(row: &Row) -> Result<T, Fault> {
    let job = text(row, 1).to_owned();
    versioned::decode(text(row, 3).as_bytes(), format!("the target's record of `{job}`")).map_err(
        |error| match error {
            DecodeError::Unreadable { cause, .. } => {
                BindingError::Unreadable { job, cause: cause.to_string() }.into()
            }
            other => other.into(),
        },
    )
}

fn encode(key: [&str; 3], content: &impl Serialize) -> Row {
    row(&[key[0], key[1], key[2], &String::from_utf8_lossy(&versioned::encode(content))])
}

/// The rows whose key starts with these cells.
async fn rows(catalog: &SchemaCache, start: &[&str]) -> Result<Vec<Row>, TargetError> {
    let (by, start) = (&[0, 1, 2][..start.len()], row(start));
    let (values, columns) = (&[start.view()], &[0, 1, 2, 3]);
    catalog.target.read(Lookup { table: &TABLE, by, values, columns, limit: None }).await
}

/// `None` if the target has no such table.
pub async fn read(catalog: &SchemaCache) -> Result<Option<Records>, Fault> {
    match rows(catalog, &[JOB]).await {
        Ok(rows) => {
            let records = rows.iter().map(|row| Ok((text(row, 1).to_owned(), decode(row)?)));
            records.collect::<Result<_, Fault>>().map(Some)
        }
        Err(TargetError::Refused { code: RefusalCode::NotFound, .. }) => Ok(None),
        Err(error) if error.class() == ErrorClass::Unavailable => Err(error.into()),
        Err(error) => match catalog.target.schema().await?.table(RECORDS) {
            None => Ok(None),
            Some(_) => Err(error.into()),
        },
    }
}

/// Whether another job fills the table from another source than this job's.
pub async fn has_other_source(
    catalog: &SchemaCache,
    job: &str,
    table: &str,
) -> Result<bool, Fault> {
    let records = read(catalog).await?.unwrap_or_default();
    let (own, others): (Vec<_>, Vec<_>) = records.into_values().partition(|it| it.name == job);
    let is_apart = |other: &Record| own.iter().all(|own| own.places != other.places);
    Ok(others.iter().any(|other| other.tables.contains(table) && is_apart(other)))
}

pub async fn samples(catalog: &SchemaCache, job: &str) -> Result<Samples, Fault> {
    let start = [SAMPLE, job];
    let rows = patiently(|| rows(catalog, &start)).await?;
    rows.iter().map(|row| Ok((text(row, 2).to_owned(), decode(row)?))).collect()
}

/// What one transaction does to the table.
#[derive(Default)]
pub struct Edit {
    upserts: Vec<Row>,
    deletes: Vec<Row>,
}

impl Edit {
    pub fn put(&mut self, job: &str, record: &Record) {
        self.upserts.push(encode([JOB, job, ""], record));
    }

    pub fn put_sample(&mut self, job: &str, table: &str, sample: &impl Serialize) {
        self.upserts.push(encode([SAMPLE, job, table], sample));
    }

    /// Removes all that the table has of these jobs, unless it is put again.
    pub async fn remove(&mut self, catalog: &SchemaCache, jobs: &[String]) -> Result<(), Fault> {
        for job in jobs {
            let start = [SAMPLE, job];
            let samples = patiently(|| rows(catalog, &start)).await?;
            self.deletes.extend(samples.iter().map(|row| row.view().split_at(3).0.to_row()));
            self.deletes.push(row(&[JOB, job, ""]));
        }
        Ok(())
    }

    /// Commits if `accept` takes the job's record as it is then, and says whether it did.
    pub async fn commit(
        &self,
        catalog: &SchemaCache,
        job: &str,
        accept: impl Fn(Option<&Record>) -> bool,
    ) -> Result<bool, Fault> {
        let _door = catalog.door().await;
        let (key, mut transaction) = (row(&[JOB, job, ""]), catalog.target.begin());
        let (values, columns) = (&[key.view()], &[0, 1, 2, 3]);
        let lookup = Lookup { table: &TABLE, by: &[0, 1, 2], values, columns, limit: None };
        let held = transaction.read(lookup).await?.first().map(decode::<Record>).transpose()?;
        if !accept(held.as_ref()) {
            transaction.rollback().await;
            return Ok(false);
        }
        let columns = COLUMNS.map(str::to_owned);
        let mut mutations = Vec::new();
        if !self.deletes.is_empty() {
            let keys = self.deletes.iter().map(Row::view).collect();
            mutations.push(Mutation::Delete { table: &TABLE, keys });
        }
        let rows = self.upserts.iter().map(Row::view).collect();
        mutations.push(Mutation::Upsert { table: &TABLE, columns: &columns, rows });
        match transaction.commit(&mutations).await {
            Ok(_) => Ok(true),
            // No rule applies to these rows, so it is the database that takes no writes now.
            Err(TargetError::Refused { code: RefusalCode::FailedPrecondition, message }) => {
                Err(TargetError::Unavailable { message, retry_after: None }.into())
            }
            Err(error) => Err(error.into()),
        }
    }
}
