//! Keeps requests until a checkpoint has them.
//!
//! The grandchildren of a cascade are found through its children in the target. Once those are
//! deleted, a job that is killed and replays the cascade finds neither. So the requests that a
//! re-read raises are written down before its rows are given out.

use serde::{Deserialize, Serialize};

use super::database::Database;
use super::position::RereadRequest;
use crate::db::driver::LiveError;
use crate::model::Fault;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    #[serde(rename = "doubts")]
    requests: Vec<RereadRequest>,
}

fn folder(db: &Database) -> String {
    format!("doubts/shard{}/", hex::encode(db.settings.shard.as_deref().unwrap_or_default()))
}

/// Gives the name of the new entry.
pub async fn write(db: &Database, requests: &[RereadRequest]) -> Result<String, Fault> {
    let name = format!("{}{}-{:016x}.json", folder(db), db.context.generation, fastrand::u64(..));
    let entry = serde_json::json!(Entry { format: FORMAT, requests: requests.to_vec() });
    db.context.state.write(&name, entry.to_string().into()).await?;
    Ok(name)
}

/// The entries that earlier runs left, by name.
pub async fn read(db: &Database) -> Result<Vec<(String, Vec<RereadRequest>)>, Fault> {
    let (state, mut entries) = (&db.context.state, Vec::new());
    for object in state.list(&folder(db)).await? {
        let Some((bytes, _)) = state.read(&object.name).await? else { continue };
        let entry =
            serde_json::from_slice::<Entry>(&bytes).ok().filter(|entry| entry.format == FORMAT);
        let entry = entry.ok_or_else(|| {
            LiveError::Failed(format!(
                "this release cannot read {}. Use the one that wrote it, or remove the file and run \
                 `spanferry verify --repair`",
                state.location(&object.name)
            ))
        })?;
        entries.push((object.name, entry.requests));
    }
    Ok(entries)
}
