//! Dead letters in a user's pipeline.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Unreadable;
use super::destination::Destination;
use super::write_files::{Origin, write_batches};
use crate::beam::{Element, InBatches, Map, Output, PCollection, PTransform};
use crate::dead_letter::{Folder, Letter, Owner, Stamp};
use crate::format::Undecodable;
use crate::model::{Reason, Tag};

const FILE_WEIGHT: usize = 16 << 20;

/// A record that was not applied, whole, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeadLetter(pub(super) Letter);

impl DeadLetter {
    /// Its folder.
    pub fn tag(&self) -> Tag {
        self.0.tag
    }

    /// The cause, as a stable code.
    pub fn reason(&self) -> Reason {
        self.0.refusal.reason
    }

    /// The cause, for people.
    pub fn message(&self) -> &str {
        &self.0.refusal.message
    }

    /// The file and record, or the log position, that it came from.
    pub fn origin(&self) -> &str {
        &self.0.origin
    }

    /// Its table; empty if that is not known.
    pub fn table(&self) -> &str {
        &self.0.table
    }
}

impl From<Unreadable> for DeadLetter {
    fn from(Unreadable { file, record, message, raw }: Unreadable) -> Self {
        Self(Undecodable { place: file.into(), record, message, raw: raw.into() }.into())
    }
}

/// Files letters as a migration does, under `retry/`, `severe/` and `skipped/`, and gives the
/// location of each file.
///
/// A letter is durable before its time finishes. Each run adds files of its own, so a restart that
/// reads the same input files the same letters again; a letter from a source keeps its `id`.
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let temporary = tempfile::tempdir()?;
/// # let [input, letters] = ["in.jsonl", "dlq"].map(|name| temporary.path().join(name).display().to_string());
/// std::fs::write(&input, "not JSON\n")?;
/// let files = TestPipeline::on_workers(1).run(|pipeline| {
///     let unreadable = pipeline.apply("read", ReadJsonLines::<u8>::from(&input)).unreadable;
///     unreadable.apply("file", WriteDeadLetters::to(&letters))
/// })?;
/// assert!(std::fs::read_to_string(&files[0])?.contains(r#""reason":"undecodable""#));
/// # Ok::<(), BoxError>(())
/// ```
pub struct WriteDeadLetters(String);

impl WriteDeadLetters {
    /// A transform that writes to a folder or under `gs://bucket/prefix`.
    pub fn to(folder: &str) -> Self {
        Self(folder.to_owned())
    }
}

impl<T: Element + Into<DeadLetter>> PTransform<PCollection<T>> for WriteDeadLetters {
    type Output = PCollection<String>;

    fn expand(self, input: PCollection<T>) -> PCollection<String> {
        let letters = Map::new(|letter: T| letter.into().0).expand(input);
        let owner = Owner { job: "pipeline".to_owned(), id: fastrand::u32(..), generation: 0 };
        let batches = InBatches::of(FILE_WEIGHT, Letter::weight).expand(letters);
        let folder = Arc::new(Destination::new(self.0));
        write_batches(batches, folder, move |store, batch, Origin { worker, number, .. }| {
            let stamp = Stamp { owner: owner.clone(), epoch: batch.time };
            Box::pin(async move {
                let (folder, part) = (Folder(store), format!("w{worker}n{number}"));
                let mut files = Output::default();
                for tag in Tag::ALL {
                    let letters = Vec::from_iter(batch.elements.iter().filter(|it| it.tag == tag));
                    if !letters.is_empty() {
                        let file = folder.write(&stamp, &part, tag, &letters).await?;
                        files.emit(folder.0.location(&file.name));
                    }
                }
                Ok(files)
            })
        })
    }
}
