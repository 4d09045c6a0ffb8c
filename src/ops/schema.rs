//! The target's schema as the commands beside a job see it: `schema`, `check` and `cutover`.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::db::driver::{LiveError, Renames};
use crate::model::{Classify, ErrorClass, Fault, Schema};
use crate::run::{Request, Status, status, submit};
use crate::schema::baseline::Baseline;
use crate::schema::cache::SchemaCache;
use crate::schema::deploy::{Applied, Deploy, Deployer, Past, Survey};
use crate::schema::notes::Notes;
use crate::schema::plan::{self, Effect, Phase, Plan, Statement, Step};
use crate::schema::renames::require_mapped;
use crate::schema::wanted::{self, Options, Samples, Wanted};
use crate::sink::guarded::record;
use crate::source::live::{self as source, AcceptedSchema};

/// How long a running job is given to come to a change of the schema.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error(
        "nothing was changed, as the marked statements drop data from the target:\n{}\n`--yes` runs them", shown(.0)
    )]
    Unconfirmed(Vec<Statement>),
    #[error(
        "nothing was changed, as the running job still writes what these statements take away. Let \
         it come to the change and pause, or stop it:\n{}", shown(.0)
    )]
    InUse(Vec<Statement>),
}

impl Classify for ApplyError {
    fn class(&self) -> ErrorClass {
        if matches!(self, Self::Unconfirmed(_)) { ErrorClass::Usage } else { ErrorClass::Failed }
    }
}

fn shown(statements: &[Statement]) -> String {
    Vec::from_iter(statements.iter().map(|it| format!("{it};"))).join("\n")
}

#[derive(Default)]
pub struct Script {
    pub statements: Vec<Statement>,
    pub notes: Notes,
    /// How many steps wait for the job to catch up, or for the other shards.
    pub deferred: usize,
    pub refusals: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub interleave: bool,
    /// Empty for all.
    pub phases: Vec<Phase>,
    pub accepts_loss: bool,
}

impl Choice {
    fn has(&self, step: &Step) -> bool {
        self.phases.is_empty() || self.phases.contains(&step.phase)
    }
}

/// The job's shards, and its target.
pub struct Schemas {
    pub deployer: Deployer,
    pub deploys: Vec<Deploy>,
    /// The job has a change of the schema or a copy before it.
    is_behind: bool,
}

fn no_tables() -> Fault {
    LiveError::Settings("the source has no table that [source] selects and its user may see".into())
        .into()
}

/// All the statements, for an empty database with the dialect and the names of `target`.
pub async fn script(
    file: &PipelineFile,
    target: &Schema,
    choice: &Choice,
) -> Result<Script, Fault> {
    let (mapping, empty) = (connect::mapping(file).await?, Schema::new(target.dialect, Vec::new()));
    // Shards have the same tables, but not the same values.
    let (mut samples, mut catalogs) = (Samples::default(), Vec::new());
    for (_, driver) in live::drivers(file)? {
        let catalog = driver.catalog().await?;
        samples.take(&*driver, &catalog, &mapping, &empty).await?;
        catalogs.push(catalog);
    }
    let catalog = catalogs.first().filter(|it| !it.tables.is_empty()).ok_or_else(no_tables)?;
    let options = Options { interleave: choice.interleave, is_fresh: true };
    let wanted = Wanted::of(wanted::Inputs {
        catalog,
        mapping: &mapping,
        target,
        baseline: None,
        samples: &samples,
        options,
    })?;
    wanted.require_every_table()?;
    let inputs = plan::Inputs {
        wanted: &wanted,
        baseline: &Baseline::default(),
        target: &empty,
        catalog,
        renames: &Renames::default(),
        is_selected: &|_| true,
        shared: &Default::default(),
        shadow_prefix: "",
        lean: &Default::default(),
    };
    let plan = Plan::new(inputs, &|_| true);
    let statements = plan
        .taken
        .iter()
        .filter(|it| choice.has(it))
        .flat_map(|it| it.statements.clone())
        .collect();
    Ok(Script { statements, notes: wanted.notes.and(plan.notes), ..Script::default() })
}

/// Brings the target to the wanted schema.
pub async fn apply(file: &PipelineFile, choice: &Choice) -> Result<Script, Fault> {
    // An index that is still being built shows in the schema, and may yet fail.
    connect::target(file).await?.await_ddl().await?;
    let began = Instant::now();
    loop {
        let (schemas, job) = (Schemas::open(file, choice.interleave).await?, status(file).await?);
        // A running job comes to the change by itself, and has paused before anything is dropped.
        // One that was killed may have left its position row ahead of its checkpoint.
        if schemas.is_behind && !job.running && !job.consistency.is_empty() {
            submit(file, Request::Lapse).await?;
        }
        match schemas.apply(choice, &job).await {
            Err(fault)
                if matches!(fault.downcast_ref(), Some(ApplyError::InUse(_)))
                    && began.elapsed() < PATIENCE =>
            {
                tokio::time::sleep(POLL).await;
            }
            result => return result,
        }
    }
}

/// Whether each of the job's shards is paused at a change of the schema.
pub fn is_paused(job: &Status, shards: usize) -> bool {
    job.progress.warnings.iter().filter(|it| it.contains(LiveError::PAUSED)).count() >= shards
}

impl Schemas {
    pub async fn open(file: &PipelineFile, interleave: bool) -> Result<Self, Fault> {
        live::settings(file)?;
        let (mapping, target) = (connect::mapping(file).await?, connect::target(file).await?);
        let (schema, state) = (target.schema().await?, connect::state(file).await?);
        let Status { position, sealed, .. } = Status::read(&state).await?;
        let saved = position.as_ref().map(source::read_position).transpose()?.unwrap_or_default();
        let (state, mut samples) = (state.child("source"), Samples::default());
        let (mut deploys, mut is_behind) = (Vec::new(), false);
        let drivers = live::drivers_for(&live::beside(file), &mapping, &Arc::new(schema.clone()))?;
        for (settings, driver) in drivers {
            let catalog = Arc::new(driver.catalog().await?);
            samples.take(&*driver, &catalog, &mapping, &schema).await?;
            let saved = saved.iter().find(|it| it.shard == settings.shard);
            let accepted = match saved.and_then(|it| it.accepted.as_ref()) {
                // A running job removes the old object when it adopts another.
                Some(name) => Some(
                    AcceptedSchema::load(&state, name, &settings.shard).await.unwrap_or_default(),
                ),
                None => None,
            };
            let mut deploy = source::deploy(driver, &settings, &state, catalog, accepted.as_ref());
            if let Some((saved, accepted)) = saved.zip(accepted) {
                let read = saved.plans.alteration.as_ref().map(|it| it.statement.as_str());
                deploy.renames =
                    source::renames(&deploy, &accepted, read, &saved.mark.position).await?;
                let fitted = deploy.shelf().await?.baseline.map(|it| it.catalog);
                is_behind |= deploy.past != Past::Same
                    || fitted.is_some_and(|it| it != deploy.catalog.digest())
                    || !(saved.copies.is_empty() && saved.plans.recopy.is_empty());
            }
            deploys.push(deploy);
        }
        deploys.first().filter(|it| !it.catalog.tables.is_empty()).ok_or_else(no_tables)?;
        deploys.iter().for_each(|it| _ = it.samples.set(samples.clone()));
        let guarding = connect::guarding(file, &mapping, &schema)?;
        let cache = SchemaCache::new(target, schema, guarding);
        let mut shared = record::tables_of_others(&cache, &file.name).await?;
        // After the cutover the application writes them all, and nothing is copied again.
        shared.extend(
            cache
                .current()
                .schema
                .tables()
                .iter()
                .filter(|_| sealed)
                .map(|it| it.name.as_str().into()),
        );
        let options = Options { interleave, is_fresh: false };
        Ok(Self { deployer: Deployer { cache, mapping, options, shared }, deploys, is_behind })
    }

    /// The steps that `schema --apply` would take, and the wanted schema. Shards have the same tables.
    pub async fn differences(&self) -> Result<(Vec<Step>, Wanted), Fault> {
        let survey = self.deployer.survey(self.deploys.first().ok_or_else(no_tables)?).await?;
        survey.wanted.require_every_table()?;
        Ok((survey.plan(|_| false)?.left, survey.wanted))
    }

    /// Whether the job has yet to take a deploy, or to finish one.
    pub async fn is_deploying(&self) -> Result<bool, Fault> {
        for deploy in &self.deploys {
            let is_done =
                |it: Baseline| it.catalog == deploy.catalog.digest() && it.approved.is_empty();
            if !deploy.shelf().await?.baseline.is_none_or(is_done) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn apply(&self, choice: &Choice, job: &Status) -> Result<Script, Fault> {
        let shapes =
            |deploy: &Deploy| Vec::from_iter(deploy.catalog.tables.iter().map(|it| it.digest()));
        let agree = self.deploys.windows(2).all(|pair| shapes(&pair[0]) == shapes(&pair[1]));
        let decide = |survey: &Survey<'_>| self.choose(survey, choice, job, agree);
        let mut script = Script::default();
        for deploy in &self.deploys {
            require_mapped(&self.deployer.mapping, &deploy.catalog, &deploy.renames)?;
            if self.deploys.len() > 1 {
                let survey = self.deployer.survey(deploy).await?;
                let emptied = decide(&survey)?.after.emptied.into_iter();
                let emptied = emptied
                    .filter(|(table, count)| survey.baseline.emptied.get(table) != Some(count));
                let emptied = Vec::from_iter(emptied.map(|(table, _)| table));
                for other in
                    self.deploys.iter().filter(|it| it.settings.shard != deploy.settings.shard)
                {
                    self.deployer.note_emptied(other, &emptied).await?;
                }
            }
            let Applied { statements, refusals, plan, .. } =
                self.deployer.apply(deploy, &decide).await?;
            let waiting =
                plan.left.iter().filter(|it| choice.has(it) && it.effect == Effect::Tightens);
            script.deferred = script.deferred.max(waiting.count().saturating_sub(refusals.len()));
            script.statements.extend(statements);
            script.refusals.extend(refusals);
            script.notes = script.notes.and(plan.notes);
        }
        if let Some(deploy) = self.deploys.first() {
            script.notes = self.deployer.survey(deploy).await?.wanted.notes.and(script.notes);
        }
        Ok(script)
    }

    fn choose(
        &self,
        survey: &Survey<'_>,
        choice: &Choice,
        job: &Status,
        agree: bool,
    ) -> Result<Plan, Fault> {
        survey.wanted.require_every_table()?;
        let has_rows = job.position.is_some() && !job.sealed;
        let plan_with = |waits: bool| {
            let must_wait =
                |step: &Step| step.effect == Effect::Tightens && (!agree || waits && step.is_new);
            survey.plan(|step| {
                (choice.has(step) || step.is_needed && step.is_new && step.effect == Effect::Alters)
                    && !must_wait(step)
            })
        };
        let mut plan = plan_with(has_rows && self.is_behind)?;
        if has_rows && plan.after.emptied != survey.baseline.emptied {
            plan = plan_with(true)?;
        }
        let made = plan.taken.iter().filter(|step| !step.statements.is_empty());
        survey.wanted.require_good_names(made.map(|step| &step.id))?;
        plan.approve(|step| agree && has_rows && step.is_new && choice.has(step));
        let statements = || plan.statements().cloned().collect();
        if plan.taken.iter().any(|it| it.removes) && !agree {
            let message = "the shards' schemas differ, and one still has what the other has dropped or \
                renamed; deploy the change to all of them, and run this again";
            Err(LiveError::Failed(message.into()).into())
        } else if plan.taken.iter().any(Step::needs_consent) && !choice.accepts_loss {
            Err(ApplyError::Unconfirmed(statements()).into())
        } else if plan.taken.iter().any(|it| it.removes)
            && job.running
            && !is_paused(job, self.deploys.len())
        {
            Err(ApplyError::InUse(statements()).into())
        } else {
            Ok(plan)
        }
    }
}
