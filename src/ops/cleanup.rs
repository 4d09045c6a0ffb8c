//! Removes what a job made for its own use.
//!
//! Either side may be gone by then, and that must not keep the other from being cleaned: a slot
//! that stays fills the source's disk.

use std::sync::Arc;
use std::time::Duration;

use crate::config::PipelineFile;
use crate::connect::{self, live, rollback};
use crate::db::driver::{Driver, LiveError, POSITION_TABLE, Writer};
use crate::db::stream::ChangeStream;
use crate::model::Fault;
use crate::retry::patiently;
use crate::run::binding::{Binder, Remains};
use crate::run::checkpoint::{Checkpoint, Head};
use crate::run::error::JobError;
use crate::run::reverse::{self, RECEIPT, Receipt};
use crate::run::status;
use crate::schema::shadow;
use crate::sink::rollback::position::Tables;

/// A side that does not answer for this long counts as gone.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Leftovers {
    /// For people.
    pub names: Vec<String>,
    /// What stays on purpose, and why.
    pub kept: Vec<String>,
    /// What could not be looked at or removed, and why.
    pub failures: Vec<String>,
    pub was_cut_over: bool,
    /// The file of the way back, if Spanner's changes can still flow back.
    pub way_back: Option<PipelineFile>,
    stream: Option<Arc<dyn ChangeStream>>,
    positions: Vec<(String, Arc<dyn Writer>, Tables)>,
    drivers: Vec<(String, Arc<dyn Driver>)>,
    target: Option<(Binder, Remains)>,
}

impl Leftovers {
    pub async fn find(file: &PipelineFile) -> Result<Self, Fault> {
        let state = connect::state(file).await?;
        let head = Head::read(&state).await?;
        if let Some(head) = &head {
            head.check_identity(&connect::identity(file), &state)?;
        }
        let was_cut_over =
            head.as_ref().is_some_and(|it| it.sealed) && Receipt::read(file).await?.is_some();
        let mut found = Self { was_cut_over, ..Self::default() };
        if let Some(head) = &head {
            found.find_way_back(file, head).await?;
        }
        // The checkpoint knows the tables that had changes; a live source also knows its empty ones.
        let mut tables = Vec::new();
        for (settings, driver) in live::any_drivers(file)? {
            let shard = settings.shard.map(|it| format!(" of shard {it}")).unwrap_or_default();
            let side = format!("the source{shard}");
            let Some(names) = found.reach(&side, driver.leftovers()).await else { continue };
            if let Some(catalog) = found.reach(&side, driver.catalog()).await {
                tables.extend(catalog.tables.iter().map(|table| table.name.clone()));
            }
            found.drivers.extend((!names.is_empty()).then_some((side, driver)));
            found.names.extend(names.into_iter().map(|name| name + &shard));
        }
        if connect::table_settings(file).is_none() {
            return Ok(found);
        }
        let Some(binder) = found.reach("the target", Binder::open(file)).await else {
            return Ok(found);
        };
        let remains = binder.remains(head.as_ref(), &tables).await?;
        let (records, shadows): (Vec<_>, Vec<_>) = remains
            .tables
            .iter()
            .partition(|table| [shadow::RECORDS, shadow::POSITIONS].contains(&&*table.name));
        found.names.extend(shadows.iter().map(|table| format!("shadow table {}", table.name)));
        found.names.extend(records.iter().map(|table| format!("table {}", table.name)));
        if remains.is_open && records.iter().all(|table| table.name != shadow::RECORDS) {
            found.names.push(format!("the job's claim in {}", shadow::RECORDS));
        }
        if !remains.users.is_empty() {
            found.kept.push(format!(
                "The shadow tables stay for the jobs that still use them: {}. The last one to be \
                 cleaned up removes them.",
                remains.users.join(", ")
            ));
        } else if remains.keeps_record && !remains.has_pipelines {
            found.kept.push(format!(
                "The table {} stays, so that no run of these files overwrites the application's \
                 rows. Drop it once they are gone.",
                shadow::RECORDS
            ));
        }
        if remains.has_pipelines {
            found.kept.push(format!(
                "The table {} stays for the pipelines that keep their marks in it with \
                 `WriteSpanner`. None of them can go on without it.",
                shadow::RECORDS
            ));
        }
        found.target = Some((binder, remains));
        Ok(found)
    }

    async fn find_way_back(&mut self, file: &PipelineFile, head: &Head) -> Result<(), Fault> {
        let begun = reverse::begun(file).await?;
        if file.rollback.is_none() && begun.is_none() {
            return Ok(());
        }
        if let Some(reversed) = begun {
            self.way_back = (!Head::read_or_new(&reversed).await?.sealed).then_some(reversed);
        }
        let stream = rollback::stream(file)?;
        if let Some(Some(_)) =
            self.reach("the target", async { Ok(stream.describe().await?) }).await
        {
            self.names.push(format!("change stream {}", stream.name()));
            self.stream = Some(stream);
        }
        let writers =
            self.reach("the way back's position", async { rollback::writers(file) }).await;
        for (shard, writer) in writers.into_iter().flatten() {
            let shard = shard.map(|it| format!(" of shard {it}")).unwrap_or_default();
            let side = format!("the old database{shard}");
            let finding = async {
                let Some(tables) = Tables::find(&*writer, &head.key()).await? else {
                    return Ok(None);
                };
                Ok(tables.has_position(&*writer).await?.then_some(tables))
            };
            if let Some(Some(tables)) = self.reach(&side, finding).await {
                self.names.push(format!("the job's position in {POSITION_TABLE}{shard}"));
                self.positions.push((side, writer, tables));
            }
        }
        Ok(())
    }

    async fn reach<T>(
        &mut self,
        side: &str,
        call: impl Future<Output = Result<T, Fault>>,
    ) -> Option<T> {
        let cause = match tokio::time::timeout(PATIENCE, call).await {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(fault)) => fault.to_string(),
            Err(_) => "it does not answer".to_owned(),
        };
        // A side is asked several times, and its first failure explains the others.
        let failure = format!("{side} was not cleaned up: ");
        if !self.failures.iter().any(|it| it.starts_with(&failure)) {
            self.failures.push(failure + &cause);
        }
        None
    }

    pub async fn remove(&mut self, file: &PipelineFile) -> Result<(), Fault> {
        if let Some(unfinished) = self.way_back.as_ref().or((!self.was_cut_over).then_some(file)) {
            if status(unfinished).await?.running {
                let way = if unfinished.is_reversed { "back" } else { "over" };
                let message = format!(
                    "the job is running, and needs all of these; stop it or cut it {way} first"
                );
                return Err(LiveError::Settings(message).into());
            }
            let state = connect::state(unfinished).await?;
            state.delete(RECEIPT).await?;
            // Without its shadow tables or its position, a later run could move rows backwards.
            let seal = |head: &mut Head| {
                head.sealed = true;
                Ok::<_, JobError>(())
            };
            Checkpoint::claim(&state, &connect::identity(file), seal).await?;
        }
        for (side, writer, tables) in std::mem::take(&mut self.positions) {
            self.reach(&side, tables.remove(&*writer)).await;
        }
        for (side, driver) in std::mem::take(&mut self.drivers) {
            self.reach(&side, driver.remove_leftovers()).await;
        }
        if let Some(stream) = &self.stream {
            patiently(|| stream.remove()).await?;
        }
        let Some((binder, remains)) = &self.target else { return Ok(()) };
        binder.seal(remains).await?;
        binder.catalog.drop_tables(&remains.tables).await
    }
}
