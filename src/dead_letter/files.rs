//! Letter files: `TAG/YYYY/MM/DD/HH/mm/JOB-ID-gGENERATION-eEPOCH-PART.json`.
//!
//! A file never changes. Its name tells whether a checkpoint covers it.

use bytes::Bytes;

use super::Letter;
use crate::model::{Fault, Tag, Timestamp};
use crate::store::Store;

/// The run that writes a file.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Owner {
    pub job: String,
    /// Drawn with the job's first checkpoint, so that files outlive a lost one untouched.
    pub id: u32,
    pub generation: u64,
}

/// What the name of one of our files says.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    pub owner: Owner,
    pub epoch: u64,
}

/// A file of letters, by its name within the [`Folder`].
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct LetterFile {
    pub tag: Tag,
    pub name: String,
}

impl LetterFile {
    /// `None` for a file that something else wrote, such as Google's template.
    pub fn stamp(&self) -> Option<Stamp> {
        let name = self.name.rsplit('/').next()?.strip_suffix(".json")?;
        let mut fields = name.rsplitn(5, '-').skip(1);
        let epoch = fields.next()?.strip_prefix('e')?.parse().ok()?;
        let generation = fields.next()?.strip_prefix('g')?.parse().ok()?;
        let id = u32::from_str_radix(fields.next()?, 16).ok()?;
        Some(Stamp { owner: Owner { job: fields.next()?.into(), id, generation }, epoch })
    }
}

/// A job's `dead_letters.path`.
#[derive(Clone, Debug)]
pub struct Folder(pub Store);

impl Folder {
    /// The files of one tag, oldest first.
    pub async fn list(&self, tag: Tag) -> Result<Vec<LetterFile>, Fault> {
        let objects = self.0.list(&format!("{}/", tag.name())).await?;
        let is_draft = |name: &str| {
            name.split('/').any(|part| part.starts_with('.') || part.ends_with(".temp"))
        };
        let whole = objects.into_iter().filter(|object| object.size > 0 && !is_draft(&object.name));
        Ok(whole.map(|object| LetterFile { tag, name: object.name }).collect())
    }

    /// Its letters; none if it is gone.
    pub async fn read(&self, file: &LetterFile) -> Result<Vec<Letter>, Fault> {
        let Some((bytes, _)) = self.0.read(&file.name).await? else { return Ok(Vec::new()) };
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let lines = bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).zip(1..);
        let parse = |(line, number): (&[u8], u64)| {
            Letter::parse(file.tag, line, || format!("{}#{number}", self.0.location(&file.name)))
        };
        Ok(lines.filter(|(line, _)| !line.is_empty()).map(parse).collect::<Result<_, _>>()?)
    }

    /// Writes a new file of letters. `part` tells it from the others of its epoch.
    pub async fn write(
        &self,
        stamp: &Stamp,
        part: &str,
        tag: Tag,
        letters: &[&Letter],
    ) -> Result<LetterFile, Fault> {
        let mut lines = Vec::new();
        letters.iter().for_each(|letter| letter.write(&mut lines));
        Ok(LetterFile { tag, name: self.write_lines(stamp, part, tag.name(), lines).await? })
    }

    /// Writes a new file of any lines under `prefix`, and gives its name.
    pub async fn write_lines(
        &self,
        stamp: &Stamp,
        part: &str,
        prefix: &str,
        lines: Vec<u8>,
    ) -> Result<String, Fault> {
        let Stamp { owner: Owner { job, id, generation }, epoch } = stamp;
        let now = chrono::DateTime::from_timestamp(Timestamp::now().seconds(), 0);
        let minute = now.unwrap_or_default().format("%Y/%m/%d/%H/%M");
        let name = format!("{prefix}/{minute}/{job}-{id:08x}-g{generation}-e{epoch}-{part}.json");
        self.0.write(&name, Bytes::from(lines)).await?;
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_its_run_and_the_templates_tells_none() {
        let stamp = |name: &str| {
            LetterFile { tag: Tag::Retry, name: format!("retry/2025/01/01/00/00/{name}") }.stamp()
        };
        let owner = Owner { job: "my-shop".into(), id: 0xbeef, generation: 3 };
        assert_eq!(stamp("my-shop-0000beef-g3-e17-w0.json"), Some(Stamp { owner, epoch: 17 }));
        assert_eq!(stamp("error-2025-01-01T00:00:00.000Z-pane-0-00003-of-00020.json"), None);
    }
}
