//! How a state and a target can fail to belong together.

use crate::model::{Classify, ErrorClass, Remedy};

#[derive(Debug, thiserror::Error)]
pub enum BindingError {
    #[error(
        "the target has seen a later checkpoint than {0}, so that is an older copy. Use the newest \
         `state.path`, or start over with `spanferry reset`"
    )]
    OlderState(String),
    #[error(
        "the target lacks changes that the checkpoint counts as applied, as after it is restored \
         from a backup. Unless the application has moved to it, `spanferry reset` fills it again"
    )]
    OlderTarget,
    #[error(
        "the target has no record of this job in `spanferry_jobs`: it was made anew or restored, \
         or another job took its tables over. Unless the application has moved to it, \
         `spanferry reset` fills it again"
    )]
    NoRecord,
    #[error(
        "the checkpoint counts applied changes, but the target has no shadow table for `{0}`. \
         Restore `shadow_prefix` if that has changed; if the target was made anew, `spanferry \
         reset` fills it again"
    )]
    NoShadow(String),
    #[error(
        "the job `{0}` has run from another `state.path` since, so this one is out of date. Use \
         that one, or remove this one if that is lost. If it is another job, give it its own `name`"
    )]
    OtherState(String),
    #[error(
        "the checkpoint is that of a job that reads {stored}, not {given}. If that is the same \
         source in a new place, `spanferry reset` reads it again; otherwise give this job its own \
         `name` and `state.path`"
    )]
    OtherSource { stored: String, given: String },
    #[error(
        "the job `{job}` was cut over or cleaned up, so the rows of the target's `{table}` are the \
         application's now, and this job would overwrite them. Give it another target"
    )]
    Ended { job: String, table: String },
    #[error(
        "the target's `{0}` holds rows that no record in `spanferry_jobs` explains, and a first \
         copy would leave those that the source lacks. If the application uses this target, give \
         the job another. If they are another shard's, run that job first. If they are left from \
         an earlier run, `spanferry reset` copies again and deletes them; with `--keep-rows` it \
         leaves them"
    )]
    Unexplained(String),
    #[error(
        "the job `{job}` writes the target's `{table}` too, and no shard column tells whose a row \
         is, so removing what this source lacks would delete that job's rows. `spanferry reset \
         --keep-rows` copies again and deletes nothing. If that job is over and its rows may go, \
         remove its record with `spanferry cleanup --forget {job}`"
    )]
    Shared { job: String, table: String },
    #[error(
        "the job `{job}` fills the target's `{table}` from {place}, and this job's rows would \
         overwrite those with equal keys. Put `shard_column` in the table's key and give each job \
         its own shard id, or set `mapping.merge_schemas` in both if their keys never meet. If this \
         job takes the other's place, remove that one's record with `spanferry cleanup --forget {job}`"
    )]
    Claimed { job: String, place: String, table: String },
    #[error(
        "the changes of `{table}` that were read so far went to `{from}`, so `{to}` would lack them. \
         Send the table to `{from}` again, or read all input again with `spanferry reset`. If `{to}` \
         has those rows already, `spanferry reset --keep-rows` goes on"
    )]
    Rerouted { table: String, from: String, to: String },
    #[error(
        "the mapping gives `{table}` another {} than the changes that were read so far had. Undo \
         that, or empty its table in the target and run `spanferry reset`. If its rows are right as \
         they are, `spanferry reset --keep-rows` goes on",
        format!("{part:?}").to_lowercase()
    )]
    Remapped { table: String, part: super::route::Part },
    #[error(
        "the mapping keeps `{table}` now, but its earlier changes were skipped, so the target lacks \
         them. Apply them with `spanferry dlq replay --tag skipped --table {name}`, or read all input \
         again with `spanferry reset`"
    )]
    NoLongerDropped { table: String, name: String },
    #[error(
        "the target's `{0}` is empty although the checkpoint counts applied changes, and the job has \
         no record yet that could say why. If the table was emptied, `spanferry reset` fills it again. \
         If the source deleted all its rows, `spanferry reset --keep-rows` goes on"
    )]
    Empty(String),
    #[error(
        "the target's `{0}` has lost rows that no job deleted, as when a table is emptied or made \
         anew. Unless the application has moved to it, `spanferry reset` fills it again; if you \
         deleted them on purpose, `spanferry reset --keep-rows` goes on without them"
    )]
    RowsLost(String),
    #[error(
        "the shadow table of `{0}` is gone or was emptied, so an old change could overwrite a new \
         one. Restore `shadow_prefix` if that has changed; otherwise `spanferry reset` reads all \
         input again"
    )]
    ShadowLost(String),
    #[error("the target's `{0}` was emptied or made anew during the run; run again to copy it")]
    CopyDue(String),
    #[error(
        "the target no longer has the table `{0}`; create it with `spanferry schema --apply`, and \
         the next run copies it"
    )]
    TableGone(String),
    #[error(
        "`{0}` would drop every change as applied already, and `create_shadow_tables` is off. \
         Delete its rows, then reset the job"
    )]
    StaleShadow(String),
    #[error("only a record can explain the rows, and `create_shadow_tables` is off. Run:\n{0};")]
    NoTable(String),
    #[error(
        "{0} was removed or replaced during the run. Put it back, or fill the new one by \
         `spanferry reset`"
    )]
    FileReplaced(String),
    #[error("`--keep-rows` is for a target with tables")]
    NothingToKeep,
    #[error(
        "the job flows back, and starting over would send each change round in a loop; end the way \
         back first, with `spanferry cutback` or `spanferry cleanup`"
    )]
    FlowsBack,
    #[error("the target's `spanferry_jobs` has no record of another job named `{0}`")]
    NoSuchJob(String),
    #[error(
        "this process does not find the running job's checkpoint; put `state.path` in GCS or on a \
         disk that all processes share"
    )]
    UnsharedState,
}

impl Classify for BindingError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::CopyDue(_) => ErrorClass::Failed,
            _ => ErrorClass::Usage,
        }
    }

    fn remedy(&self) -> Option<Remedy> {
        match self {
            Self::OlderTarget | Self::NoRecord | Self::Empty(_) | Self::RowsLost(_) => {
                Some(Remedy::Reset)
            }
            Self::TableGone(_) => Some(Remedy::Schema),
            _ => None,
        }
    }
}
