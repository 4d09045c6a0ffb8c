//! Keeps a run's record in step with its checkpoints, and watches its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::record::{self, Edit, Record};
use super::sample::{self, Look, Loss, Samples};
use super::{Binder, BindingError, origin};
use crate::model::{ErrorClass, Fault};
use crate::retry::patiently;
use crate::run::checkpoint::{Checkpoint, Head};
use crate::run::error::JobError;
use crate::run::requests::{Inbox, Request};
use crate::source::live::Command;
use crate::store::Store;

/// The least time between two looks at the tables: after commits, and without any.
const BETWEEN_LOOKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// Looks take at most a tenth of the time.
const REST_PER_LOOK: u32 = 10;
/// How long a write that can be left out may hold the job up.
const PATIENCE: Duration = Duration::from_secs(5);
const SAMPLES_A_WRITE: usize = 2_000;

pub struct Binding {
    binder: Binder,
    state: Store,
    job: String,
    /// See [`Binder::embedded_file`].
    file: Option<(PathBuf, Option<u64>)>,
    /// As last written.
    record: Record,
    /// What the ledger had counted by then.
    covered: [u64; 3],
    samples: Samples,
    unwritten: BTreeSet<String>,
    /// The look that is under way. It also says whether the record is still this run's.
    looking: JoinSet<Result<(Look, bool, Duration), Fault>>,
    /// When the last one ended, how long it took, and the record's mark when it began.
    looked: (Instant, Duration, u64),
}

fn counts(head: &Head) -> [u64; 3] {
    let total = head.tally.total();
    [total.read, total.applied, total.superseded]
}

impl Binding {
    /// Proves that the state belongs to the target, and makes the record this run's. `None` if the
    /// target has no table for it and the job may not create one.
    pub async fn begin(
        binder: &Binder,
        checkpoint: &mut Checkpoint,
        state: &Store,
    ) -> Result<Option<Self>, Fault> {
        let (catalog, job) = (&*binder.catalog, record::key(&checkpoint.head));
        loop {
            let admitted = binder.admit(&checkpoint.head).await;
            // A later run's record would look like a later checkpoint's.
            require_generation(state, &checkpoint.head).await?;
            if admitted
                .as_ref()
                .is_err_and(|it| matches!(it.downcast_ref(), Some(JobError::Sealed)))
            {
                checkpoint.head.sealed = true;
                checkpoint.save().await?;
            }
            let admission = admitted?;
            match (&admission.records, catalog.guarding.create) {
                (Some(_), _) => {}
                (None, true) => record::create(catalog).await?,
                (None, false) => {
                    tracing::warn!(
                        "`create_shadow_tables` is off and the target keeps no record of the job, \
                         so a restored state or target goes unnoticed. Run: {};",
                        record::ddl(catalog.current().whole.dialect)
                    );
                    return Ok(None);
                }
            }
            let records = admission.records.unwrap_or_default();
            let earlier =
                admission.replaces.iter().chain([&job]).filter_map(|job| records.get(job));
            let head = &mut checkpoint.head;
            let mut record = binder.record(head, earlier);
            record.tables.extend(admission.tables);
            if !admission.replaces.is_empty() && binder.is_live() {
                origin::outrank(&mut head.position, &binder.origins, record.lineage);
                head.owes_copy |= admission.owes_copy;
                checkpoint.save().await?;
            }
            let mut edit = Edit::default();
            edit.remove(catalog, &admission.replaces).await?;
            edit.put(&job, &record);
            let seen = records.get(&job);
            let mut samples = match seen {
                Some(_) => record::samples(catalog, &job).await?,
                None => Samples::new(),
            };
            // Rows that the job had the user delete are no loss.
            let skips_more = seen.is_some_and(|seen| !record.skip_ddl.is_subset(&seen.skip_ddl));
            let mended = binder.mended_by_hand(&checkpoint.head);
            for (table, sample) in &mut samples {
                if skips_more || (mended.contains(table) && !binder.is_live()) {
                    sample.forget_rows();
                    edit.put_sample(&job, table, sample);
                }
            }
            let accept = |held: Option<&Record>| held == seen || held == Some(&record);
            if patiently(|| edit.commit(catalog, &job, accept)).await? {
                return Ok(Some(Self {
                    binder: binder.clone(),
                    state: state.clone(),
                    file: binder.embedded_file(),
                    covered: counts(&checkpoint.head),
                    looked: (Instant::now(), Duration::ZERO, record.mark),
                    unwritten: BTreeSet::new(),
                    looking: JoinSet::new(),
                    job,
                    record,
                    samples,
                }));
            }
        }
    }

    /// Comes before a checkpoint is saved, and says whether it has changed the head. With
    /// `must_prove` it writes the record even if nothing was committed.
    pub async fn cover(&mut self, head: &mut Head, must_prove: bool) -> Result<bool, Fault> {
        let is_due = must_prove
            || head.mark == 0
            || counts(head) != self.covered
            || head.sealed != self.record.sealed;
        if is_due {
            self.write(head).await?;
            (head.mark, self.covered) = (self.record.mark, counts(head));
        }
        Ok(is_due)
    }

    /// Tells the target that this checkpoint is saved.
    pub async fn confirm(&mut self, head: &Head) -> Result<(), Fault> {
        if self.record.saved < head.mark || !self.unwritten.is_empty() {
            self.write(head).await?;
        }
        Ok(())
    }

    /// The same, unless the target does not answer.
    pub async fn try_confirm(&mut self, head: &Head) -> Result<(), Fault> {
        tokio::time::timeout(PATIENCE, self.confirm(head)).await.unwrap_or(Ok(()))
    }

    async fn write(&mut self, head: &Head) -> Result<(), Fault> {
        self.require_file()?;
        let Record { writer, mark, .. } = self.record;
        let record = Record { writer, ..self.binder.record(head, [&self.record]) };
        let sampled: Vec<_> = self.unwritten.iter().take(SAMPLES_A_WRITE).cloned().collect();
        let mut edit = Edit::default();
        edit.put(&self.job, &record);
        for (table, sample) in sampled.iter().filter_map(|it| self.samples.get_key_value(it)) {
            edit.put_sample(&self.job, table, sample);
        }
        let accept = |held: Option<&Record>| is_held(held, writer, mark);
        let written = patiently(|| edit.commit(&self.binder.catalog, &self.job, accept)).await;
        if !matches!(written, Ok(true)) {
            self.require_record(head).await?;
            written?;
            return Err(BindingError::OlderTarget.into());
        }
        self.record = record;
        sampled.iter().for_each(|table| _ = self.unwritten.remove(table));
        Ok(())
    }

    fn require_file(&self) -> Result<(), BindingError> {
        match self.binder.embedded_file().filter(|now| Some(now) != self.file.as_ref()) {
            Some((path, _)) => Err(BindingError::FileReplaced(path.display().to_string())),
            None => Ok(()),
        }
    }

    /// Says why the record is no longer this run's, if it is not.
    async fn require_record(&self, head: &Head) -> Result<(), Fault> {
        let records = self.binder.records().await?.unwrap_or_default();
        require_generation(&self.state, head).await?;
        let is_namesake = |other: &Record| self.binder.is_namesake(other, &self.record.tables);
        Err(match records.get(&self.job) {
            held if is_held(held, self.record.writer, self.record.mark) => return Ok(()),
            Some(held) if held.sealed => JobError::Sealed.into(),
            Some(held) if held.mark < self.record.mark => BindingError::OlderTarget.into(),
            None if !records.values().any(is_namesake) => BindingError::NoRecord.into(),
            _ => BindingError::OtherState(self.record.name.clone()).into(),
        })
    }

    /// Refuses to remove what a live source lacks from tables that another job fills too.
    pub async fn refuse_shared(&self) -> Result<(), Fault> {
        let mut others = self.binder.records().await?.unwrap_or_default();
        others.retain(|job, other| {
            *job != self.job && !other.tables.is_disjoint(&self.record.tables)
        });
        if others.is_empty() {
            return Ok(());
        }
        for holding in self.binder.holdings().await?.into_iter().filter(|it| it.shard.is_none()) {
            let table = holding.table.name;
            if let Some(other) = others.values().find(|other| other.tables.contains(&table)) {
                return Err(BindingError::Shared { job: other.name.clone(), table }.into());
            }
        }
        Ok(())
    }

    /// Looks at the tables before a run reads anything.
    pub async fn look_first(&mut self) -> Result<(), Fault> {
        let (catalog, tables) = (&self.binder.catalog, self.samples.keys().cloned().collect());
        let look = patiently(|| sample::look(catalog, &tables, &self.samples)).await?;
        self.take(look, true).await.map(drop)
    }

    /// Looks at the tables once a run has saved its last checkpoint.
    pub async fn look_last(&mut self, is_hurried: bool) -> Result<(), Fault> {
        self.looking.shutdown().await;
        self.require_file()?;
        let looking =
            patiently(|| sample::look(&self.binder.catalog, &self.record.tables, &self.samples));
        let look = match is_hurried {
            true => tokio::time::timeout(PATIENCE, looking).await.unwrap_or(Ok(Look::default()))?,
            false => looking.await?,
        };
        match self.take(look, true).await? {
            Some(table) => Err(BindingError::CopyDue(table).into()),
            None => Ok(()),
        }
    }

    /// Looks at the record and the tables from time to time, beside the run. Says whether it has
    /// left a request.
    pub async fn watch(&mut self, head: &Head) -> Result<bool, Fault> {
        let mut has_asked = false;
        if let Some(looked) = self.looking.try_join_next() {
            self.looked.0 = Instant::now();
            match looked.map_err(|_| JobError::Interrupted)? {
                Ok((look, is_held, took)) => {
                    self.looked.1 = took;
                    if !is_held {
                        self.require_record(head).await?;
                    }
                    self.require_file()?;
                    has_asked = self.take(look, false).await?.is_some();
                }
                Err(fault) if fault.class() == ErrorClass::Unavailable => {}
                Err(fault) => return Err(fault),
            }
        }
        let (at, took, mark) = self.looked;
        let rest = BETWEEN_LOOKS[usize::from(head.mark <= mark)].max(REST_PER_LOOK * took);
        if self.looking.is_empty() && at.elapsed() >= rest {
            self.looked.2 = self.record.mark;
            let (catalog, job) = (self.binder.catalog.clone(), self.job.clone());
            let (own, samples) = (self.record.clone(), self.samples.clone());
            self.looking.spawn(async move {
                let began = Instant::now();
                let look = sample::look(&catalog, &own.tables, &samples).await?;
                let records = record::read(&catalog).await?.unwrap_or_default();
                Ok((look, is_held(records.get(&job), own.writer, own.mark), began.elapsed()))
            });
        }
        Ok(has_asked)
    }

    /// Has a live source copy the lost tables again, and gives one of them. In mid-run a table may
    /// be gone only for the moment, so that counts only when `is_strict`.
    async fn take(&mut self, mut look: Look, is_strict: bool) -> Result<Option<String>, Fault> {
        // Files do not say whether the source still has a table.
        look.losses.retain(|_, loss| *loss != Loss::Table || (is_strict && self.binder.is_live()));
        let mut copied = BTreeMap::new();
        if let Some((table, loss)) = look.losses.first_key_value() {
            if !self.binder.is_live() {
                return Err(match loss {
                    Loss::Shadow => BindingError::ShadowLost(table.clone()).into(),
                    _ => BindingError::RowsLost(table.clone()).into(),
                });
            }
            let holdings = self.binder.holdings().await?;
            for (table, loss) in look.losses {
                let bare = table.rsplit('.').next().unwrap_or(&table);
                let is_its = |name: &str| {
                    name == table || (loss == Loss::Table && name.eq_ignore_ascii_case(bare))
                };
                for holding in holdings.iter().filter(|holding| is_its(&holding.table.name)) {
                    if holding.table.columns.is_empty() {
                        return Err(BindingError::TableGone(table).into());
                    }
                    copied.extend(
                        (loss != Loss::Table).then(|| (holding.source.clone(), table.clone())),
                    );
                }
                look.samples.entry(table).or_default();
            }
        }
        if !copied.is_empty() {
            self.refuse_shared().await?;
            let tables: Vec<_> = copied.keys().cloned().collect();
            tracing::warn!(
                "the target has lost rows of {}, so they are copied again",
                tables.join(", ")
            );
            // The request is durable before the new samples hide the loss.
            let request = Request::Source(Command::Recopy { tables }.to_json());
            Inbox(self.state.clone()).post(&request).await?;
        }
        self.unwritten.extend(look.samples.keys().cloned());
        self.samples.extend(look.samples);
        Ok(copied.into_values().next())
    }
}

fn is_held(held: Option<&Record>, writer: u32, mark: u64) -> bool {
    held.is_some_and(|held| held.writer == writer && held.mark >= mark)
}

async fn require_generation(state: &Store, own: &Head) -> Result<(), Fault> {
    match Head::read(state).await? {
        Some(head) if (head.id, head.generation) == (own.id, own.generation) => Ok(()),
        _ => Err(JobError::Fenced.into()),
    }
}
