//! Finds what would go wrong in a run, all at once and without writing anything.

mod names;
mod sample;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use self::sample::Sample;
use crate::config::{PipelineError, PipelineFile};
use crate::connect;
use crate::mapping::{Affected, Mapping, MappingProblem, Settings};
use crate::model::{ErrorClass, Fault, Finding, Schema, VersionKind};
use crate::ops::cutover::rollback;
use crate::ops::schema::Schemas;
use crate::run::binding::{Binder, BindingError, Origin};
use crate::run::checkpoint::Head;
use crate::run::error::JobError;
use crate::run::reverse::{self, Saved, WayBack};
use crate::schema::cache::{SchemaError, Tables};
use crate::schema::limits;
use crate::store::{Generation, Store, StoreError};

/// A refused connection fails at once; this bounds a server that never answers.
const PATIENCE: Duration = Duration::from_secs(30);
/// A survey reads a catalog, or hundreds of files.
const SURVEY_PATIENCE: Duration = Duration::from_secs(300);
/// The name that a store is tried with.
const PROBE: &str = ".spanferry-check";

#[derive(Default)]
struct Findings {
    all: Vec<Finding>,
    /// A record that would become a letter is only a warning.
    tolerates_letters: bool,
}

impl Findings {
    fn add(&mut self, finding: Finding) {
        if !self.all.contains(&finding) {
            self.all.push(finding);
        }
    }

    fn problem(&mut self, place: impl ToString, cause: impl ToString, remedy: impl ToString) {
        self.add(Finding::problem(place, cause, remedy));
    }

    fn warning(&mut self, place: impl ToString, cause: impl ToString, remedy: impl ToString) {
        self.add(Finding::warning(place, cause, remedy));
    }

    /// For single records, which a run sets aside as letters.
    fn letter(&mut self, place: impl ToString, cause: impl ToString, remedy: impl ToString) {
        let is_problem = !self.tolerates_letters;
        self.add(Finding { is_problem, ..Finding::warning(place, cause, remedy) });
    }

    /// Notes why a place cannot be used, if it cannot.
    fn reached<T>(&mut self, place: &str, result: Reached<T>) -> Option<T> {
        const UNREACHABLE: &str =
            "Check its address, and that it is running and reachable from here.";
        const UNFIT: &str = "Mend the setting, or the job's access to what it names.";
        match result {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(fault)) => {
                let remedy =
                    if fault.class() == ErrorClass::Unavailable { UNREACHABLE } else { UNFIT };
                self.problem(place, fault, remedy);
            }
            Err(_) => self.problem(place, "it does not answer", UNREACHABLE),
        }
        None
    }
}

type Reached<T> = Result<Result<T, Fault>, tokio::time::error::Elapsed>;

/// The findings for a file that cannot be loaded.
pub fn unreadable(error: PipelineError) -> Vec<Finding> {
    let PipelineError::Invalid { problems, .. } = error else {
        let remedy = "Mend that, or write a new one with `spanferry init`.";
        return vec![Finding::problem("the pipeline file", error, remedy)];
    };
    let mut findings = Findings::default();
    problems.iter().for_each(|it| findings.problem(it.place(), &it.cause, &it.remedy));
    findings.all
}

pub struct Checked {
    /// Problems come first, then warnings. What `run` would create is neither.
    pub findings: Vec<Finding>,
    /// The job was cut over, so they are about its way back.
    pub is_way_back: bool,
}

pub async fn check(file: &PipelineFile) -> Checked {
    find(file, Findings::default()).await
}

/// The same for a job that is about to start, which a few bad records do not keep from running.
#[cfg(feature = "server")]
pub async fn check_for_start(file: &PipelineFile) -> Vec<Finding> {
    find(file, Findings { tolerates_letters: true, ..Findings::default() }).await.findings
}

async fn find(file: &PipelineFile, findings: Findings) -> Checked {
    // A state that cannot be read has its finding on the way there.
    let (mut findings, is_way_back) = match timeout(PATIENCE, reverse::begun(file)).await {
        Ok(Ok(Some(reversed))) => (find_on_the_way_back(&reversed, findings).await, true),
        _ => (find_on_the_way_there(file, findings).await, false),
    };
    findings.sort_by_key(|finding| !finding.is_problem);
    Checked { findings, is_way_back }
}

/// What would stop `reverse`, and what it would leave behind. `file` is reversed.
async fn find_on_the_way_back(file: &PipelineFile, mut findings: Findings) -> Vec<Finding> {
    let inspecting = async {
        let head = Head::read_or_new(file).await?;
        if head.sealed {
            return Ok(None);
        }
        let (way, saved) = (WayBack::open(file).await?, Saved::read(head.position.as_ref())?);
        let inspection = way.inspect().await?;
        Ok(Some((way.obstacles(&inspection, &saved), way.problems(&inspection, &saved))))
    };
    let (inspected, letters, state) = tokio::join!(
        timeout(SURVEY_PATIENCE, inspecting),
        timeout(PATIENCE, probe(&file.dead_letters.path, &file.base)),
        timeout(PATIENCE, probe(&file.state.path, &file.base)),
    );
    findings.reached("dead_letters.path", letters);
    findings.reached("state.path", state);
    match findings.reached("rollback", inspected) {
        Some(Some((obstacles, gaps))) => {
            findings.all.extend(obstacles);
            gaps.into_iter().for_each(|it| findings.letter(it.place, it.cause, it.remedy));
        }
        Some(None) => {
            let cause = "the way back has ended, by a cutback or a cleanup";
            findings.problem("state.path", cause, "Give a new migration a new name and state.");
        }
        None => {}
    }
    findings.all
}

async fn find_on_the_way_there(file: &PipelineFile, mut findings: Findings) -> Vec<Finding> {
    let ((mapping, flaws), survey, schema, letters, state) = tokio::join!(
        Mapping::load_what_is_sound(&file.mapping, &file.base),
        timeout(SURVEY_PATIENCE, async { Ok(connect::survey(file).await) }),
        timeout(PATIENCE, target_schema(file)),
        timeout(PATIENCE, probe(&file.dead_letters.path, &file.base)),
        timeout(PATIENCE, probe_state(file)),
    );
    let mut sample =
        Sample::decode(findings.reached("source", survey).unwrap_or_default(), &mut findings);
    let schema = findings.reached("target", schema).flatten();
    if schema.is_some() {
        let access = timeout(PATIENCE, connect::check_access(file)).await;
        let denied = findings.reached("target", access).unwrap_or_default();
        findings.all.extend(denied);
    }
    if let Some(path) = file.target.local_file()
        && let Some(folder) = file.base.join(path).parent()
    {
        findings.reached("target.path", Ok(probe_folder(folder).map_err(Fault::from)));
    }
    findings.reached("dead_letters.path", letters);
    if findings.reached("state.path", state).is_some() && schema.is_some() {
        // A source that does not answer has a finding of its own.
        if let Ok(Err(fault)) = timeout(PATIENCE, probe_binding(file)).await
            && (fault.downcast_ref::<BindingError>().is_some()
                || matches!(fault.downcast_ref(), Some(JobError::Sealed)))
        {
            findings.problem("target", fault, "Until then, `run` refuses.");
        }
    }

    if file.mapping.requires_step {
        let cause =
            "the job needs a step that this program lacks, so the sample is tried without it";
        let remedy = "Run the job from the program that has the step.";
        findings.warning("mapping.requires_step", cause, remedy);
    }
    let is_live = file.source.live().is_some();
    names::against_source(&file.mapping, &sample.shapes, is_live, &mut findings);
    let mut changes = sample.batches.iter().flat_map(|batch| &batch.changes);
    let kind = changes.next().map(|change| change.version.kind());
    let kind = if is_live { Some(VersionKind::Log) } else { kind };

    // Tables that a flaw in the mapping affects are left out: their findings would only repeat it.
    let knows_names = flaws.iter().all(|flaw| flaw.affected != Affected::Everything);
    for MappingProblem { key, cause, affected, .. } in flaws {
        let then = match &affected {
            Affected::Nothing => "",
            Affected::Table(_) => "; then this table can be checked too",
            Affected::Everything => "; then the source's tables can be checked too",
        };
        let remedy = format!("Mend it as docs/mapping.md describes{then}.");
        findings.problem(format!("mapping.{key}"), cause, remedy);
        sample.leave_out(&affected);
    }
    if knows_names {
        let unfit = timeout(PATIENCE, connect::sink::findings(file, &mapping)).await;
        let unfit = findings.reached("source", unfit).unwrap_or_default();
        findings.all.extend(unfit);
    }
    let schema = schema.and_then(|whole| {
        names::renames(&file.mapping, &whole, &mut findings);
        if knows_names {
            names::cascades(&file.mapping, &mapping, &whole, &mut findings);
        }
        data_tables(file, &mapping, whole, kind, &mut findings)
    });
    if let Some(schema) = schema.as_ref().filter(|_| is_live && knows_names) {
        // The survey has reported a source that cannot be reached.
        let untold = async {
            connect::live::untold_keys(&connect::live::drivers(file)?, &mapping, schema).await
        };
        let untold = timeout(PATIENCE, untold).await;
        findings.all.extend(untold.into_iter().flatten().flatten());
    }
    // To open the embedded target would write to it.
    if let Some(schema) = schema.as_ref().filter(|_| file.target.is_spanner()) {
        against_wanted(file, schema, is_live && knows_names, &mut findings).await;
    }
    if file.rollback.is_some() && schema.is_some() && knows_names {
        let unfit = timeout(SURVEY_PATIENCE, rollback::findings(file)).await;
        findings
            .reached("rollback.url", unfit)
            .into_iter()
            .flatten()
            .for_each(|it| findings.add(it));
    }
    sample.try_out(Arc::new(mapping), schema.as_ref(), &mut findings);
    findings.all
}

/// What the target lacks of the wanted schema, if that can be known, and what it cannot hold.
async fn against_wanted(
    file: &PipelineFile,
    held: &Schema,
    is_known: bool,
    findings: &mut Findings,
) {
    let mut tables = held.tables().len();
    let comparing = async { Schemas::open(file, false).await?.differences().await };
    if is_known && let Ok(Ok((steps, wanted))) = timeout(SURVEY_PATIENCE, comparing).await {
        let wanted_tables = wanted.objects.iter().filter(|it| it.as_table().is_some());
        tables += wanted_tables.filter(|it| held.table(&it.name).is_none()).count();
        findings.all.extend(limits::of_objects(&wanted.objects));
        // The sample shows a missing table or column.
        for lack in steps.into_iter().filter(|it| !it.is_needed).filter_map(|it| it.lack) {
            let remedy = "`cutover` requires it, and `spanferry schema --apply` creates it.";
            findings.warning("target", format!("it lacks {lack}"), remedy);
        }
    }
    findings.all.extend(limits::of_tables(tables, connect::keeps_shadows_apart(file)));
}

/// `None` for a target that has no tables, whose folder is tried instead.
async fn target_schema(file: &PipelineFile) -> Result<Option<Schema>, Fault> {
    if let Some(folder) = file.target.folder() {
        probe(folder, &file.base).await?;
    }
    connect::schema(file).await
}

/// Tries the state's folder, and whether a checkpoint there lets this job run.
async fn probe_state(file: &PipelineFile) -> Result<(), Fault> {
    probe(&file.state.path, &file.base).await?;
    let state = connect::state(file).await?.impatient();
    let Some(head) = Head::read(&state).await? else { return Ok(()) };
    head.check_identity(&connect::identity(file), &state)?;
    Origin::check(&head.origins, &Origin::of(file)?)?;
    if head.sealed { Err(JobError::Sealed.into()) } else { Ok(()) }
}

/// Whether the target's records let this state run. To open the embedded target would write to it.
async fn probe_binding(file: &PipelineFile) -> Result<(), Fault> {
    if !file.target.is_spanner() || crate::run::status(file).await?.running {
        return Ok(());
    }
    let head = Head::read_or_new(file).await?;
    Binder::open(file).await?.admit(&head).await
}

/// Tries a folder that the job will write to, and leaves nothing in it.
async fn probe(location: &str, base: &Path) -> Result<(), Fault> {
    let store = Store::open(location, base).await?.impatient();
    store.list(PROBE).await?;
    if !store.is_bucket() {
        return Ok(probe_folder(Path::new(&store.location("")))?);
    }
    // GCS tests the permission first and the condition, which no object meets, after it.
    match store.swap(PROBE, Bytes::from_static(b"\n"), Some(Generation(1))).await {
        Ok(_) | Err(StoreError::Conflict { .. }) => Ok(store.delete(PROBE).await?),
        Err(error) => Err(error.into()),
    }
}

/// Makes a file without a name in the folder, or in the nearest one above it that exists.
fn probe_folder(folder: &Path) -> Result<(), StoreError> {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let location = nearest.display().to_string();
    if !nearest.is_dir() {
        return Err(StoreError::Invalid { location, cause: "it is not a folder" });
    }
    let refused =
        |error| StoreError::Failed { location, cause: format!("it takes no new file: {error}") };
    tempfile::tempfile_in(nearest).map(drop).map_err(refused)
}

/// Checks the target's shadow tables, and gives its schema without them.
fn data_tables(
    file: &PipelineFile,
    mapping: &Mapping,
    whole: Schema,
    kind: Option<VersionKind>,
    findings: &mut Findings,
) -> Option<Arc<Schema>> {
    // What is wrong with the cascades has a finding of its own.
    let without_cascades = PipelineFile { mapping: Settings::default(), ..file.clone() };
    let guarding = connect::guarding(file, mapping, &whole)
        .or_else(|_| connect::guarding(&without_cascades, mapping, &whole))
        .ok()?;
    let tables = Tables::new(whole, &guarding, Instant::now());
    match kind.map(|kind| tables.shadow_ddl(kind)) {
        Some(Err(error)) => {
            let remedy = "Each table needs a shadow table of its own, with its key.";
            findings.problem("target.shadow_prefix", error, remedy);
        }
        Some(Ok(statements)) if !statements.is_empty() && !guarding.create => {
            let cause = SchemaError::ShadowsMissing(statements);
            let remedy = "Run those statements, or let the job run them.";
            findings.problem("target.create_shadow_tables", cause, remedy);
        }
        _ => {}
    }
    Some(tables.schema)
}
