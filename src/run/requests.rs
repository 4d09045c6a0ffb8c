//! Work that a command hands to the job, so that the command never becomes a second writer.
//!
//! A request is an object under `state.path`. It stays until a checkpoint covers its work, so
//! after a kill the next run carries it out.

use serde::{Deserialize, Serialize};

use super::error::JobError;
use crate::dead_letter::Filter;
use crate::model::{ErrorClass, Fault, Remedy, Timestamp};
use crate::store::{Store, versioned};

const ASKED: &str = "requests/";
const REFUSED: &str = "refusals/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", content = "with", rename_all = "snake_case")]
pub enum Request {
    /// Sends letters through the job again, if it has the mapping with this fingerprint.
    Replay { filter: Filter, mapping: u64 },
    /// Moves letters to `skipped/`.
    Discard(Filter),
    /// See [`Source::command`](crate::source::Source::command). It is done once it is saved.
    Source(serde_json::Value),
    /// Gives the source the command, if any. It is done once the source has then caught up.
    CatchUp(Option<serde_json::Value>),
    /// Marks the target as not consistent, ahead of a change of its schema.
    Lapse,
    /// Ends the run, and makes later ones refuse.
    Seal,
}

#[derive(Serialize, Deserialize)]
struct Refusal {
    message: String,
    is_usage: bool,
    #[serde(default)]
    remedy: Option<Remedy>,
}

/// The requests of one job.
#[derive(Clone)]
pub struct Inbox(pub Store);

impl Inbox {
    /// Leaves a request, and gives its name.
    pub async fn post(&self, request: &Request) -> Result<String, Fault> {
        let now = Timestamp::now();
        let name =
            format!("{:012}.{:09}-{:08x}.json", now.seconds(), now.nanos(), fastrand::u32(..));
        self.0.write(&format!("{ASKED}{name}"), versioned::encode(request)).await?;
        Ok(name)
    }

    /// The requests that are not done, oldest first, by name.
    pub async fn open(&self) -> Result<Vec<(String, Request)>, Fault> {
        let mut requests = Vec::new();
        for object in self.0.list(ASKED).await? {
            if let Some((request, _)) = versioned::read(&self.0, &object.name).await? {
                requests.push((object.name.trim_start_matches(ASKED).to_owned(), request));
            }
        }
        Ok(requests)
    }

    pub async fn close(&self, name: &str) -> Result<(), Fault> {
        Ok(self.0.delete(&format!("{ASKED}{name}")).await?)
    }

    pub async fn refuse(&self, name: &str, fault: &Fault) -> Result<(), Fault> {
        let is_usage = fault.class() == ErrorClass::Usage;
        let refusal = Refusal { message: fault.to_string(), is_usage, remedy: fault.remedy };
        self.0.write(&format!("{REFUSED}{name}"), versioned::encode(&refusal)).await?;
        self.close(name).await
    }

    /// Whether the request is done; an error if it was refused.
    pub async fn is_done(&self, name: &str) -> Result<bool, Fault> {
        if self.0.find(&format!("{ASKED}{name}")).await?.is_some() {
            return Ok(false);
        }
        let name = format!("{REFUSED}{name}");
        let Some((Refusal { message, is_usage, remedy }, _)) =
            versioned::read(&self.0, &name).await?
        else {
            return Ok(true);
        };
        self.0.delete(&name).await?;
        Err(JobError::Answered { message, is_usage, remedy }.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_requests_are_read_and_written_unchanged() {
        for golden in include_str!("../../tests/golden/requests-1.json").lines() {
            let request: Request = versioned::decode(golden.as_bytes(), String::new()).unwrap();
            assert_eq!(versioned::encode(&request), golden.as_bytes());
        }
    }
}
