//! The table `spanferry_jobs`, where the target keeps a record of each job that writes to it.
//!
//! A row's key is the kind of its content, the job's key and a table's name, which is empty for the
//! [`Record`] itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::db::target::{Lookup, RefusalCode, TargetError, Transaction};
use crate::model::{
    Classify, Dialect, ErrorClass, Fault, Mutation, Row, RowView, Table, Type, Value,
};
use crate::retry::patiently;
use crate::schema::cache::{SchemaCache, Tables};
use crate::schema::object::Name;
use crate::schema::shadow::{RECORDS, text_table};
use crate::store::versioned::{self, DecodeError};

const COLUMNS: [&str; 4] = ["kind", "job", "table_name", "content"];
const JOB: usize = 1;
const TABLE_NAME: usize = 2;

static NAMES: LazyLock<[String; 4]> = LazyLock::new(|| COLUMNS.map(str::to_owned));
static TABLE: LazyLock<Table> = LazyLock::new(|| text_table(RECORDS, &COLUMNS, 3, false));

/// What a row holds, as JSON.
pub trait Content: Serialize + DeserializeOwned {
    /// One of [`KINDS`], if the row is a job's own.
    const KIND: &str;
}

const KINDS: [&str; 5] = ["job", "fence", "sample", "claim", "route"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// Its source: a folder, or each shard's host and database.
    pub places: Vec<String>,
    pub is_live: bool,
    pub shadow_prefix: String,
    /// The target's tables that it writes.
    pub tables: BTreeSet<String>,
    /// Random for each run.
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

impl Content for Record {
    const KIND: &str = "job";
}

/// The mark of a user's pipeline, under its state's id and its step's name.
#[derive(Serialize, Deserialize)]
pub struct Reached {
    pub mark: u64,
}

impl Content for Reached {
    const KIND: &str = "pipeline";
}

/// Changes with each commit that deletes rows of a table and leaves no shadow rows. It is kept for
/// all jobs together, under an empty key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deleted {
    pub writer: u32,
    pub transaction: u64,
}

impl Content for Deleted {
    const KIND: &str = "deleted";
}

/// Names the one run that may commit what it has read from a live source. It has a row of its
/// own, since each checkpoint's write of the [`Record`] would abort the commits that read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    pub job: String,
    /// See [`Record::writer`].
    pub writer: u32,
}

impl Content for Fence {
    const KIND: &str = "fence";
}

impl Fence {
    /// Unless this fails, the transaction commits before any other run takes over, or not at all.
    pub async fn check(&self, transaction: &mut dyn Transaction) -> Result<(), TargetError> {
        let key = row([Self::KIND, &self.job, ""]);
        let rows = match transaction.read(lookup(&[key.view()])).await {
            Err(TargetError::Refused { code: RefusalCode::NotFound, .. }) => Vec::new(),
            rows => rows?,
        };
        let held = decode::<Self>(&rows, JOB).unwrap_or_default();
        if held.get(&self.job) == Some(self) { Ok(()) } else { Err(TargetError::Fenced) }
    }
}

/// By the job's key.
pub type Records = BTreeMap<String, Record>;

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
    let plan = |Tables { whole, .. }: &Tables| {
        Ok(Vec::from_iter(whole.table(RECORDS).is_none().then(|| ddl(whole.dialect))))
    };
    catalog.alter_without_reload(plan).await
}

fn row<const N: usize>(cells: [&str; N]) -> Row {
    Row::of(cells.map(Value::Text))
}

fn text(row: &Row, at: usize) -> &str {
    if let Value::Text(text) = row.view().get(at) { text } else { "" }
}

/// The rows whose keys start with one of `prefixes`, which are all of one length.
fn lookup<'a>(prefixes: &'a [RowView<'a>]) -> Lookup<'a> {
    let by = &[0, 1, 2][..prefixes.first().map_or(0, |prefix| prefix.iter().count())];
    Lookup { table: &TABLE, by, values: prefixes, columns: &[0, 1, 2, 3], limit: None }
}

/// The rows' contents, by their values in the column `by`.
fn decode<T: Content>(rows: &[Row], by: usize) -> Result<BTreeMap<String, T>, Fault> {
    let one = |row: &Row| {
        let job = text(row, JOB);
        let location = format!("the target's record of `{job}`");
        match versioned::decode(text(row, 3).as_bytes(), location) {
            Ok(content) => Ok((text(row, by).to_owned(), content)),
            Err(DecodeError::Unreadable { cause, .. }) => {
                let row = format!("the row `{job}` of the target's `{RECORDS}`");
                Err(TargetError::Failed(format!("{row} cannot be read: {cause}")).into())
            }
            Err(other) => Err(other.into()),
        }
    };
    rows.iter().map(one).collect()
}

async fn select(catalog: &SchemaCache, prefixes: &[Row]) -> Result<Vec<Row>, Fault> {
    let prefixes: Vec<_> = prefixes.iter().map(Row::view).collect();
    patiently(|| catalog.target.read(lookup(&prefixes))).await
}

/// `None` if the target has no such table. An outage is the caller's to wait out.
pub async fn read(catalog: &SchemaCache) -> Result<Option<Records>, Fault> {
    match catalog.target.read(lookup(&[row([Record::KIND]).view()])).await {
        Ok(rows) => decode(&rows, JOB).map(Some),
        Err(TargetError::Refused { code: RefusalCode::NotFound, .. }) => Ok(None),
        Err(error) if error.class() == ErrorClass::Unavailable => Err(error.into()),
        Err(error) => match catalog.target.schema().await?.table(RECORDS) {
            None => Ok(None),
            Some(_) => Err(error.into()),
        },
    }
}

/// The target's tables that other jobs write.
pub async fn tables_of_others(catalog: &SchemaCache, job: &str) -> Result<BTreeSet<Name>, Fault> {
    if catalog.current().whole.table(RECORDS).is_none() {
        return Ok(BTreeSet::new());
    }
    let others = read(catalog).await?.unwrap_or_default().into_values().filter(|it| it.name != job);
    Ok(others.flat_map(|it| it.tables).map(Name).collect())
}

/// Whether a user's pipeline keeps its mark in the table.
pub async fn has_pipelines(catalog: &SchemaCache) -> Result<bool, Fault> {
    Ok(catalog.current().whole.table(RECORDS).is_some()
        && !select(catalog, &[row([Reached::KIND])]).await?.is_empty())
}

/// A job's rows of one kind, by table.
pub async fn list<T: Content>(
    catalog: &SchemaCache,
    job: &str,
) -> Result<BTreeMap<String, T>, Fault> {
    decode(&select(catalog, &[row([T::KIND, job])]).await?, TABLE_NAME)
}

pub async fn get<T: Content>(
    catalog: &SchemaCache,
    job: &str,
    table: &str,
) -> Result<Option<T>, Fault> {
    Ok(decode(&select(catalog, &[row([T::KIND, job, table])]).await?, JOB)?.remove(job))
}

/// Writes a row and deletes it in one commit, which only the database's state can refuse. Where the
/// table is missing, the commit is empty.
pub async fn write_nothing(catalog: &SchemaCache) -> Result<(), TargetError> {
    let probe = row(["probe", "", "", ""]);
    let mutations = [
        Mutation::Upsert { table: &TABLE, columns: &*NAMES, rows: vec![probe.view()] },
        Mutation::Delete { table: &TABLE, keys: vec![probe.view().split_at(3).0] },
    ];
    let _turn = catalog.serialize().await;
    match catalog.target.begin().commit(&mutations).await {
        Err(TargetError::Refused { code: RefusalCode::NotFound, .. }) => {
            catalog.target.begin().commit(&[]).await.map(drop)
        }
        committed => committed.map(drop),
    }
}

/// What one transaction writes to the table.
#[derive(Default)]
pub struct Edit {
    upserts: Vec<Row>,
    deletes: Vec<Row>,
}

impl Edit {
    pub fn put<T: Content>(&mut self, job: &str, table: &str, content: &T) {
        let json = versioned::encode(content);
        self.upserts.push(row([T::KIND, job, table, &String::from_utf8_lossy(&json)]));
    }

    /// Removes all of a job's rows, but for those that are put again.
    pub async fn remove(&mut self, catalog: &SchemaCache, job: &str) -> Result<(), Fault> {
        let rows = select(catalog, &KINDS.map(|kind| row([kind, job]))).await?;
        self.deletes.extend(rows.iter().map(|row| row.view().split_at(3).0.to_row()));
        Ok(())
    }

    pub fn mutations(&self) -> Vec<Mutation<'_>> {
        let [keys, rows] =
            [&self.deletes, &self.upserts].map(|it| Vec::from_iter(it.iter().map(Row::view)));
        let deletes = (!keys.is_empty()).then(|| Mutation::Delete { table: &TABLE, keys });
        let upserts =
            (!rows.is_empty()).then(|| Mutation::Upsert { table: &TABLE, columns: &*NAMES, rows });
        deletes.into_iter().chain(upserts).collect()
    }

    pub async fn commit(&self, catalog: &SchemaCache) -> Result<(), Fault> {
        if self.upserts.is_empty() && self.deletes.is_empty() {
            return Ok(());
        }
        patiently(|| async { Update::begin(catalog).await.commit(self).await }).await
    }

    /// Commits only if `accept` takes the job's row as it is then, and says whether it did.
    pub async fn commit_if<T: Content>(
        &self,
        catalog: &SchemaCache,
        job: &str,
        table: &str,
        accept: impl Fn(Option<&T>) -> bool,
    ) -> Result<bool, Fault> {
        let attempt = || async {
            let mut update = Update::begin(catalog).await;
            if accept(update.read(&[row([T::KIND, job, table])]).await?.get(job)) {
                return update.commit(self).await.map(|()| true);
            }
            update.rollback().await;
            Ok(false)
        };
        patiently(attempt).await
    }
}

/// A transaction on the table.
pub struct Update<'a> {
    catalog: &'a SchemaCache,
    transaction: Box<dyn Transaction>,
    _turn: Option<tokio::sync::MutexGuard<'a, ()>>,
}

impl<'a> Update<'a> {
    pub async fn begin(catalog: &'a SchemaCache) -> Self {
        Self { catalog, _turn: catalog.serialize().await, transaction: catalog.target.begin() }
    }

    pub async fn records(&mut self) -> Result<Records, Fault> {
        self.read(&[row([Record::KIND])]).await
    }

    /// What these jobs have for one table, by job.
    pub async fn of_jobs<T: Content>(
        &mut self,
        jobs: &Records,
        table: &str,
    ) -> Result<BTreeMap<String, T>, Fault> {
        self.read(&Vec::from_iter(jobs.keys().map(|job| row([T::KIND, job, table])))).await
    }

    async fn read<T: Content>(&mut self, prefixes: &[Row]) -> Result<BTreeMap<String, T>, Fault> {
        let prefixes: Vec<_> = prefixes.iter().map(Row::view).collect();
        let rows = self.transaction.read(lookup(&prefixes)).await;
        decode(&noted(self.catalog, rows)?, JOB)
    }

    pub async fn rollback(self) {
        self.transaction.rollback().await;
    }

    pub async fn commit(self, edit: &Edit) -> Result<(), Fault> {
        noted(self.catalog, self.transaction.commit(&edit.mutations()).await)?;
        self.catalog.note_trouble(None);
        Ok(())
    }
}

/// No constraint applies to these rows, so a refusal is the database's, and is waited out.
fn noted<T>(catalog: &SchemaCache, result: Result<T, TargetError>) -> Result<T, Fault> {
    result.map_err(|error| Fault::from(error.blaming_the_database())).inspect_err(|fault| {
        if fault.class() == ErrorClass::Unavailable && !fault.is_conflict {
            catalog.note_trouble(Some(fault));
        }
    })
}
