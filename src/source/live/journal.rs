//! Keeps doubts until a checkpoint has them.
//!
//! The grandchildren of a cascade are found through its children in the target. Once those are
//! deleted, a job that is killed and replays the cascade finds neither. So the doubts that a
//! re-read raises are written down before its rows are given out.

use serde::{Deserialize, Serialize};

use super::position::RereadRequest;
use super::site::Site;
use crate::db::driver::LiveError;
use crate::model::Fault;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    doubts: Vec<RereadRequest>,
}

fn folder(site: &Site) -> String {
    format!("doubts/shard{}/", hex::encode(site.settings.shard.as_deref().unwrap_or_default()))
}

/// Gives the name of the new entry.
pub async fn write(site: &Site, doubts: &[RereadRequest]) -> Result<String, Fault> {
    let name =
        format!("{}{}-{:016x}.json", folder(site), site.context.generation, fastrand::u64(..));
    let entry = serde_json::json!(Entry { format: FORMAT, doubts: doubts.to_vec() });
    site.context.state.write(&name, entry.to_string().into()).await?;
    Ok(name)
}

/// The entries that earlier runs left, by name.
pub async fn read(site: &Site) -> Result<Vec<(String, Vec<RereadRequest>)>, Fault> {
    let (state, mut entries) = (&site.context.state, Vec::new());
    for object in state.list(&folder(site)).await? {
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
        entries.push((object.name, entry.doubts));
    }
    Ok(entries)
}
