//! The checkpoint: the source's position, the ledger and which letter files are live, saved
//! together by one compare-and-swap.
//!
//! # Why it is right
//!
//! A checkpoint is saved only between epochs whose commits and letters are durable, in this order:
//!
//! 1. The job's [record](super::binding) in the target.
//! 2. New letter files. A file's name holds its run and epoch, and it counts only once a head covers
//!    that epoch.
//! 3. The head, which covers the new files and retires those that they replace.
//! 4. Only then are retired files removed, the source's position acknowledged and requests closed.
//!
//! After a crash before step 3, the next run voids the uncovered files and reads the same changes
//! again. The guard drops those that were committed, and the ledger counts each once, since it was
//! saved with the position. After a crash in step 4, the next run finishes that step.
//!
//! Each start raises the generation by the same compare-and-swap. So an earlier run that is still
//! alive can save nothing more, and its files are never covered.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::binding::Origin;
use super::error::JobError;
use crate::config::PipelineFile;
use crate::connect;
pub use crate::connect::Identity;
use crate::dead_letter::{LetterFile, Owner, Stamp, Tally};
use crate::model::{Fault, Tag, Timestamp};
use crate::source::{LapseKind, Progress};
use crate::store::fenced::Fenced;
use crate::store::{Store, versioned};

const NAME: &str = "checkpoint.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub identity: Identity,
    /// See [`Owner::id`].
    pub id: u32,
    /// Rises with each start, which fences the run before.
    pub generation: u64,
    /// The last epoch that is covered, for each generation that wrote letters.
    pub covered: BTreeMap<u64, u64>,
    /// Files whose letters are resolved or filed anew, but that may not have been removed yet.
    pub retired: Vec<String>,
    pub tally: Tally,
    pub position: Option<serde_json::Value>,
    pub progress: Progress,
    /// What each process did in the last run.
    pub processes: Vec<Share>,
    /// Set by a cutover or a cleanup.
    pub sealed: bool,
    /// How many changes had been applied when the job last started over.
    pub applied_before_reset: u64,
    pub saved_at: Timestamp,
    /// The sources that the position belongs to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<Origin>,
    /// The mark that the job's [record](super::binding) in the target has reached; 0 without one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mark: u64,
    /// A live source has yet to be told to copy every table again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub owes_copy: bool,
    /// A server started the last run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_served: bool,
    /// By the shard's name, which may be empty, once the job has run in ordered mode.
    #[serde(default, skip_serializing_if = "is_default")]
    pub consistency: BTreeMap<String, Consistency>,
}

/// Whether the target shows a state that a shard of the source had.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Consistency {
    pub consistent: bool,
    /// Why it does not.
    pub reason: Option<String>,
    /// How often it has ceased to, for each kind of cause.
    pub lapses: BTreeMap<LapseKind, u64>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One process's part in a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The records that it decoded or copied.
    pub read: u64,
    /// The rows that it committed.
    pub written: u64,
}

/// What a letter file is to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its letters are in the ledger.
    Live,
    /// It is retired, or was written after the checkpoint.
    Void,
    /// Google's template wrote it.
    Template,
    /// This job wrote it under a checkpoint that is lost.
    Orphan,
    /// It is another job's.
    Foreign,
}

impl Head {
    pub async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        Ok(versioned::read(state, NAME).await?.map(|(head, _)| head))
    }

    /// The job's checkpoint, or a blank one if it has not run.
    pub async fn read_or_new(file: &PipelineFile) -> Result<Self, Fault> {
        let head = Self::read(&connect::state(file).await?).await?;
        Ok(head.unwrap_or_else(|| Self { identity: connect::identity(file), ..Self::default() }))
    }

    /// The key of its record in the target. It differs from that of any other state, even of one job.
    pub fn key(&self) -> String {
        format!("{}-{:08x}", self.identity.name, self.id)
    }

    pub fn owner(&self) -> Owner {
        Owner { job: self.identity.name.clone(), id: self.id, generation: self.generation }
    }

    /// Pins the source only once a record has been read, so that a mistyped one can still be
    /// corrected.
    pub fn note_origins(&mut self, origins: &[Origin]) {
        if self.position.is_some() && self.tally.total().read > 0 {
            origins.clone_into(&mut self.origins);
        }
    }

    pub fn standing(&self, file: &LetterFile) -> Standing {
        if self.retired.contains(&file.name) {
            return Standing::Void;
        }
        let Some(Stamp { owner, epoch }) = file.stamp() else {
            return if file.tag == Tag::Skipped { Standing::Foreign } else { Standing::Template };
        };
        match self.covered.get(&owner.generation) {
            _ if owner.job != self.identity.name => Standing::Foreign,
            _ if owner.id != self.id => Standing::Orphan,
            // A later run has taken over, and only its own checkpoint can judge its files.
            _ if owner.generation > self.generation => Standing::Foreign,
            Some(&last) if epoch <= last => Standing::Live,
            _ => Standing::Void,
        }
    }

    /// Refuses a checkpoint that another job saved.
    pub fn check_identity(&self, given: &Identity, state: &Store) -> Result<(), JobError> {
        let stored = &self.identity;
        let pairs = [
            ("name", &stored.name, &given.name),
            ("source", &stored.source, &given.source),
            ("target", &stored.target, &given.target),
        ];
        for (what, stored, given) in pairs {
            if stored != given {
                let (location, stored, given) =
                    (state.location(NAME), stored.clone(), given.clone());
                return Err(JobError::OtherJob { location, what, stored, given });
            }
        }
        Ok(())
    }
}

/// The checkpoint, in the hands of the one run that may save it.
#[derive(Clone)]
pub struct Checkpoint {
    pub head: Head,
    /// As it was last saved.
    saved: Head,
    fenced: Fenced,
}

impl Checkpoint {
    /// Raises the generation, once `admit` has accepted, and perhaps edited, what is stored.
    pub async fn claim(
        state: &Store,
        identity: &Identity,
        admit: impl Fn(&mut Head) -> Result<(), JobError>,
    ) -> Result<Self, Fault> {
        let admitted = |head: Option<Head>| {
            let new =
                || Head { identity: identity.clone(), id: fastrand::u32(..), ..Head::default() };
            let mut head = head.unwrap_or_else(new);
            admit(&mut head)?;
            head.check_identity(identity, state)?;
            head.saved_at = Timestamp::now();
            Ok(head)
        };
        let (fenced, head) = Fenced::claim(state, NAME, admitted, |it| &mut it.generation).await?;
        Ok(Self { saved: head.clone(), head, fenced })
    }

    pub async fn save(&mut self) -> Result<(), Fault> {
        self.head.saved_at = Timestamp::now();
        self.saved.clone_from(&self.head);
        self.write().await
    }

    /// Saves one change at once, and none of the others that the head has by now.
    pub async fn amend(&mut self, change: impl Fn(&mut Head)) -> Result<(), Fault> {
        change(&mut self.head);
        change(&mut self.saved);
        self.write().await
    }

    async fn write(&mut self) -> Result<(), Fault> {
        if self.fenced.save(&self.saved).await? { Ok(()) } else { Err(JobError::Fenced.into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("../../tests/golden/checkpoint-1.json");

    fn golden() -> Head {
        versioned::decode(GOLDEN.as_bytes(), NAME.into()).unwrap()
    }

    #[test]
    fn the_golden_checkpoint_is_read_and_written_unchanged() {
        let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        assert_eq!(json(&versioned::encode(&golden())), json(GOLDEN.as_bytes()));
        assert_eq!(golden().tally.total().accounted(), 10);
    }

    #[test]
    fn a_later_format_is_refused() {
        let error = versioned::decode::<Head>(br#"{"format": 2}"#, NAME.into()).unwrap_err();
        assert!(matches!(error, versioned::DecodeError::LaterFormat { format: 2, .. }));
    }

    #[test]
    fn only_covered_files_of_this_checkpoint_are_live() {
        for (name, standing) in [
            ("shop-0000002a-g1-e7-w0.json", Standing::Live),
            ("shop-0000002a-g1-e8-w0.json", Standing::Void),
            ("shop-0000002a-g2-e0-w0.json", Standing::Void),
            ("shop-0000002a-g1-e3-r0.json", Standing::Void),
            ("shop-0000002a-g4-e0-w0.json", Standing::Foreign),
            ("shop-0000002b-g1-e7-w0.json", Standing::Orphan),
            ("other-0000002a-g1-e9-w0.json", Standing::Foreign),
            ("error-pane-0-00003-of-00020.json", Standing::Template),
        ] {
            let file =
                LetterFile { tag: Tag::Retry, name: format!("retry/2025/01/01/00/00/{name}") };
            assert_eq!(golden().standing(&file), standing, "{name}");
        }
    }
}
