//! What a process knows of the target's schema, and the shadow tables that go with it.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::formulas::Formulas;
use super::relations::Relations;
use super::shadow::{self, Design, NameError, Shadow};
use crate::db::target::{Target, TargetError};
use crate::model::{Classify, ErrorClass, Fault, Schema, Table, VersionKind};
use crate::retry::{Backoff, patiently};

/// However many rows name an unknown table, the schema is read no more often than this.
const BETWEEN_RELOADS: Duration = Duration::from_millis(500);
/// For DDL that the target refuses. An outage is waited out without limit.
const DDL_TRIES: u32 = 6;

#[derive(Debug, thiserror::Error)]
pub enum SchemaError {
    #[error("this needs a target with tables, and `storage` has none")]
    NoTables,
    #[error("`unlogged_cascades` names `{table}`, which {problem}")]
    UnloggedCascade { table: String, problem: &'static str },
    #[error(
        "the target lacks shadow tables, and `create_shadow_tables` is off. Turn it on, or run:\n{};",
        .0.join(";\n")
    )]
    ShadowsMissing(Vec<String>),
    #[error(
        "the key of `{shadow}` differs from that of `{table}`. If the table was made anew, drop \
         `{shadow}`; otherwise set another `shadow_prefix`"
    )]
    ShadowKey { shadow: String, table: String },
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("cannot create or drop the shadow tables or `spanferry_jobs`: {0}")]
    Ddl(TargetError),
}

impl Classify for SchemaError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Ddl(_) => ErrorClass::Failed,
            _ => ErrorClass::Usage,
        }
    }
}

/// What decides the shadow tables, beside the target's schema.
#[derive(Clone, Debug, Default)]
pub struct Guarding {
    /// Ends in `_`.
    pub prefix: String,
    pub create: bool,
    /// The target's tables whose cascades the source does not log.
    pub unlogged_cascades: Vec<String>,
    /// Pairs of a child and its parent in the target, where the source is known not to cascade.
    pub uncascaded: Vec<(String, String)>,
    /// See [`Version::count_restarts`](crate::model::Version::count_restarts).
    pub restarts: Vec<i64>,
}

/// The shadows for one kind of version.
#[derive(Debug)]
pub struct Shadows {
    /// By the position of their tables.
    pub of_tables: Vec<Shadow>,
    /// Only a source with [`VersionKind::Log`] sets floors.
    pub floors: Option<Shadow>,
}

/// The target's schema at one moment.
#[derive(Debug)]
pub struct Tables {
    /// The data tables alone.
    pub schema: Arc<Schema>,
    /// By the position of their tables.
    pub relations: Vec<Relations>,
    /// With the shadow tables.
    pub whole: Schema,
    shadows: BTreeMap<VersionKind, Shadows>,
    /// By the position of their tables. Only a refused commit needs them.
    formulas: Vec<OnceLock<Formulas>>,
    guarding: Guarding,
    asked_at: Instant,
    stamp: OnceLock<Stamp>,
}

/// Tells another process which [`Tables`] this one went by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// Equal for equal data tables.
    pub digest: u64,
    /// Differs from one read of the schema to the next.
    read: u64,
}

impl Tables {
    pub fn new(whole: Schema, guarding: &Guarding, asked_at: Instant) -> Self {
        let data = whole.tables().iter().filter(|table| !shadow::is_own(&guarding.prefix, table));
        let schema = Arc::new(Schema::new(whole.dialect, data.cloned().collect()));
        let mut relations = Relations::of(&schema, &guarding.unlogged_cascades);
        let position = |name: &String| schema.position(name);
        let uncascaded: HashSet<_> =
            guarding.uncascaded.iter().filter_map(|(a, b)| position(a).zip(position(b))).collect();
        for link in
            relations.iter_mut().flat_map(|it| it.parents.iter_mut().chain(&mut it.children))
        {
            link.only_target_cascades = uncascaded.contains(&(link.child, link.parent));
        }
        let (shadows, guarding) = (BTreeMap::new(), guarding.clone());
        let formulas = relations.iter().map(|_| OnceLock::new()).collect();
        let stamp = OnceLock::new();
        let mut tables =
            Self { schema, relations, whole, shadows, formulas, guarding, asked_at, stamp };
        for kind in shadow::KINDS {
            let resolved = tables.designs(kind).map(|found| {
                let (design, existing) = found.ok()?;
                design.resolve(existing?, &tables.guarding.restarts)
            });
            if let Some(mut of_tables) = resolved.collect::<Option<Vec<_>>>() {
                let floors = of_tables.pop_if(|_| kind == VersionKind::Log);
                tables.shadows.insert(kind, Shadows { of_tables, floors });
            }
        }
        tables
    }

    pub fn stamp(&self) -> Stamp {
        let digest = || xxh3_64(format!("{:?}", self.schema.tables()).as_bytes());
        *self.stamp.get_or_init(|| Stamp { digest: digest(), read: fastrand::u64(..) })
    }

    /// The shadows for this kind, once [`SchemaCache::guarded`] has made them.
    pub fn shadows(&self, kind: VersionKind) -> Option<&Shadows> {
        self.shadows.get(&kind)
    }

    pub fn formulas(&self, table: usize) -> &Formulas {
        self.formulas[table]
            .get_or_init(|| Formulas::of(&self.schema.tables()[table], self.schema.dialect))
    }

    /// The table's shadow, if it has one.
    pub fn shadow_of(&self, table: &str) -> Option<&Table> {
        shadow::find(&self.guarding.prefix, &self.whole, table)
    }

    /// Whether any table is a shadow.
    pub fn has_shadows(&self) -> bool {
        let is_data = |table: &Table| self.schema.table(&table.name).is_some();
        let is_shared =
            |table: &Table| [shadow::RECORDS, shadow::POSITIONS].contains(&&*table.name);
        self.whole.tables().iter().any(|table| !is_data(table) && !is_shared(table))
    }

    /// The statements that give every table its shadow.
    pub fn shadow_ddl(&self, kind: VersionKind) -> Result<Vec<String>, SchemaError> {
        let mut statements = Vec::new();
        for found in self.designs(kind) {
            let (design, existing) = found?;
            if let Some(shadow) = existing.filter(|shadow| !design.has_key_of(shadow)) {
                let (shadow, table) = (shadow.name.clone(), design.table.name.clone());
                return Err(SchemaError::ShadowKey { shadow, table });
            }
            statements.extend(design.ddl(self.schema.dialect, existing));
        }
        Ok(statements)
    }

    fn designs(
        &self,
        kind: VersionKind,
    ) -> impl Iterator<Item = Result<(Design<'_>, Option<&Table>), NameError>> {
        let data = self.schema.tables().iter().zip(self.relations.iter().map(Some));
        let floors = (kind == VersionKind::Log).then_some((&*shadow::FLOORS, None));
        data.chain(floors).map(move |(table, links)| {
            let name = shadow::place(&self.guarding.prefix, &self.whole, &table.name)?;
            let existing = self.whole.table(&name);
            // MySQL's files tell of no cascade, so a late child is compared with its parent's
            // deletes and changes of key.
            let from_mysql = links.filter(|_| kind == VersionKind::MySql);
            let keeps_deletes = links.is_some_and(Relations::keeps_deletes)
                || from_mysql.is_some_and(|it| it.children.iter().any(|link| link.cascades));
            let keeps_history = from_mysql.is_some_and(Relations::is_referred_to_by_key)
                && (self.guarding.create || existing.is_none());
            Ok((Design { name, table, kind, keeps_deletes, keeps_history }, existing))
        })
    }
}

/// Gives the DDL that a schema still needs.
pub trait Plan: Fn(&Tables) -> Result<Vec<String>, SchemaError> {}

impl<F: Fn(&Tables) -> Result<Vec<String>, SchemaError>> Plan for F {}

/// The target, and its schema as last read. One is shared by all the workers of a process.
pub struct SchemaCache {
    pub target: Arc<dyn Target>,
    pub guarding: Guarding,
    current: RwLock<Arc<Tables>>,
    /// Held while the schema is read or altered, so that many callers share one call.
    busy: tokio::sync::Mutex<()>,
    turn: tokio::sync::Mutex<()>,
    /// The tables whose shadows lack a key history that the job may not add.
    warned_of: tokio::sync::Mutex<HashSet<String>>,
    /// Why this process's writes wait, for the job's status.
    trouble: RwLock<Option<String>>,
    /// The rows that this process has committed, for the job's rate.
    pub written: AtomicU64,
}

impl SchemaCache {
    /// `schema` is what the target has just given.
    pub fn new(target: Arc<dyn Target>, schema: Schema, guarding: Guarding) -> Arc<Self> {
        let current = RwLock::new(Arc::new(Tables::new(schema, &guarding, Instant::now())));
        let (busy, turn, warned_of, trouble, written) = Default::default();
        Arc::new(Self { target, guarding, current, busy, turn, warned_of, trouble, written })
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// `None` once a write has passed.
    pub fn note_trouble(&self, fault: Option<&Fault>) {
        *self.trouble.write().unwrap_or_else(PoisonError::into_inner) =
            fault.map(|fault| format!("the job waits, as {fault}"));
    }

    /// Held during a transaction, if the target runs only one at a time and would abort another.
    /// It lets the job's record go next, ahead of the commits that wait for their turn.
    pub async fn serialize(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.target.most_transactions() == 1 { Some(self.turn.lock().await) } else { None }
    }

    pub fn current(&self) -> Arc<Tables> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The schema as it was at some moment after `since`.
    pub async fn read_after(&self, since: Instant) -> Result<Arc<Tables>, Fault> {
        let fresh = || Some(self.current()).filter(|tables| tables.asked_at >= since);
        if let Some(tables) = fresh() {
            return Ok(tables);
        }
        let _busy = self.busy.lock().await;
        if let Some(tables) = fresh() {
            return Ok(tables);
        }
        tokio::time::sleep_until(self.current().asked_at + BETWEEN_RELOADS).await;
        self.reload().await
    }

    /// The schema after DDL of this process.
    pub async fn read_now(&self) -> Result<Arc<Tables>, Fault> {
        let _busy = self.busy.lock().await;
        self.reload().await
    }

    /// The schema, once every table in it has a shadow for versions of this kind.
    pub async fn guarded(&self, kind: VersionKind) -> Result<Arc<Tables>, Fault> {
        let tables = self.current();
        if tables.shadows(kind).is_some() {
            return Ok(tables);
        }
        self.alter_shadows(|tables| tables.shadow_ddl(kind)).await
    }

    /// Gives the table's shadow a [`shadow::KeyHistory`]. Only a table's changes show that it needs
    /// one. If the job may not alter shadow tables, it goes on without, and says so once.
    pub async fn add_key_history(&self, table: &str, kind: VersionKind) -> Result<(), Fault> {
        let ddl = |tables: &Tables| {
            let own = tables.designs(kind).flatten().find(|(it, _)| it.table.name == table);
            own.map_or(Vec::new(), |(design, existing)| {
                Design { keeps_history: true, ..design }.ddl(tables.schema.dialect, existing)
            })
        };
        if self.guarding.create {
            self.alter_shadows(|tables| Ok(ddl(tables))).await?;
        } else if self.warned_of.lock().await.insert(table.into()) {
            tracing::warn!(
                "two rows of the source may overwrite each other in `{table}`; to prevent it, run \
                 this and restart the job: {}",
                ddl(&self.current()).join("; ")
            );
        }
        Ok(())
    }

    /// Runs the statements that `lacking` gives for the schema, until it gives none.
    async fn alter_shadows(&self, lacking: impl Plan) -> Result<Arc<Tables>, Fault> {
        let _busy = self.busy.lock().await;
        let plan = |tables: &Tables| match lacking(tables)? {
            statements if self.guarding.create || statements.is_empty() => Ok(statements),
            statements => Err(SchemaError::ShadowsMissing(statements)),
        };
        let mut tables = self.current();
        while !plan(&tables)?.is_empty() {
            self.run_ddl(plan).await?;
            tables = self.reload().await?;
        }
        Ok(tables)
    }

    /// Runs the statements that `plan` gives for the schema, and gives the new schema.
    pub async fn alter(&self, plan: impl Plan) -> Result<Arc<Tables>, Fault> {
        let _busy = self.busy.lock().await;
        self.run_ddl(plan).await?;
        self.reload().await
    }

    /// The same, for a change that nothing looks for in the cached schema.
    pub async fn alter_without_reload(&self, plan: impl Plan) -> Result<(), Fault> {
        let _busy = self.busy.lock().await;
        self.run_ddl(plan).await
    }

    /// For a command that ends with it: the cached schema keeps the tables.
    pub async fn drop_tables(&self, tables: &[Table]) -> Result<(), Fault> {
        let plan = |Tables { whole, .. }: &Tables| {
            let left = tables.iter().filter_map(|table| whole.table(&table.name));
            Ok(left.flat_map(|table| shadow::drop_ddl(whole.dialect, table)).collect())
        };
        self.alter_without_reload(plan).await
    }

    /// A batch that fails may have run in part, and another process may be making the same change.
    /// So each new try is planned from the schema as it is then.
    async fn run_ddl(&self, plan: impl Plan) -> Result<(), Fault> {
        let (mut statements, mut backoff) = (plan(&self.current())?, Backoff::default());
        while let Some(first) = statements.first() {
            tracing::info!(statements = statements.len(), first, "changing the target's schema");
            let turn = self.serialize().await;
            let Err(error) = self.target.alter(&statements).await else { break };
            drop(turn);
            if error.class() != ErrorClass::Unavailable && backoff.failures() >= DDL_TRIES {
                return Err(SchemaError::Ddl(error).into());
            }
            match error.class() {
                ErrorClass::Unavailable => {
                    let fault = error.into();
                    self.note_trouble(Some(&fault));
                    backoff.wait_out(&fault).await;
                }
                _ => backoff.sleep().await,
            }
            statements = plan(&*self.reload().await?)?;
        }
        Ok(())
    }

    async fn reload(&self) -> Result<Arc<Tables>, Fault> {
        let asked_at = Instant::now();
        let schema = patiently(|| self.target.schema()).await?;
        let tables = Arc::new(Tables::new(schema, &self.guarding, asked_at));
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = tables.clone();
        Ok(tables)
    }
}
