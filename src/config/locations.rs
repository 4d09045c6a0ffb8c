//! Every file, folder and socket that a pipeline names.

use std::path::PathBuf;

use super::{PipelineFile, TargetSettings};
use crate::db::driver;
use crate::store::{Place, private};

/// What earlier releases kept under `dead_letters.path` and `state.path`, open to every user.
const LETTERS: [&str; 4] = ["retry", "severe", "skipped", "success"];
const STATE: [&str; 10] = [
    "checkpoint.json",
    "claims",
    "heartbeat.json",
    "lineages",
    "refusals",
    "requests",
    "source",
    "verify",
    "verify.html",
    "verify.json",
];

impl PipelineFile {
    /// Where each of its paths leads, by its key; `None` where that cannot be told.
    #[doc(hidden)]
    pub fn places(&self) -> Vec<(String, Option<Place>)> {
        let mut stored = vec![
            ("dead_letters.path".to_owned(), self.dead_letters.path.as_str()),
            ("state.path".to_owned(), self.state.path.as_str()),
        ];
        stored.extend(self.source.path().map(|path| ("source.path".to_owned(), path)));
        let mut local = self.source.live().map(paths_of).unwrap_or_default();
        if let Some(rollback) = &self.rollback {
            let urls = rollback.shards.iter().map(|shard| &shard.url).chain([&rollback.url]);
            local.extend(urls.flat_map(|url| url.paths()).map(|path| ("rollback.url", path)));
            let files = rollback.tls.iter().flat_map(|tls| [&tls.ca, &tls.cert, &tls.key]);
            local.extend(files.flatten().map(|path| ("rollback.tls", path.clone())));
        }
        match &self.target {
            TargetSettings::Spanner(_) => {}
            TargetSettings::Storage(target) => stored.push(("target.path".into(), &target.path)),
            TargetSettings::Embedded(target) => {
                stored.push(("target.schema".into(), &target.schema));
                local.push(("target.path", target.path.as_str().into()));
            }
        }
        let mapping = serde_json::to_value(&self.mapping).unwrap_or_default();
        for (key, value) in mapping.as_object().into_iter().flatten() {
            let file = value.as_str().filter(|_| key.ends_with("_file"));
            stored.extend(file.map(|file| (format!("mapping.{key}"), file)));
        }
        // No store opens a URL of another kind.
        stored.retain(|(_, at)| matches!(at.split_once("://"), None | Some(("gs" | "file", _))));
        let stored = stored.into_iter().map(|(key, at)| (key, Place::of(at, &self.base)));
        let local =
            local.into_iter().map(|(key, at)| (key.into(), Place::local(&self.base.join(at))));
        stored.chain(local).collect()
    }

    /// Makes private the letters and state of earlier releases. The two folders themselves keep
    /// their modes, since they may hold a user's own files too.
    #[doc(hidden)]
    pub fn restrict_earlier_files(&self) {
        let folders = [(&self.dead_letters.path, &LETTERS[..]), (&self.state.path, &STATE[..])];
        for (location, names) in folders {
            if let Some(Place::Local(folder)) = Place::of(location, &self.base) {
                names.iter().for_each(|name| private::restrict(&folder.join(name)));
            }
        }
    }
}

fn paths_of(source: &driver::Settings) -> Vec<(&'static str, PathBuf)> {
    let mut paths = Vec::new();
    if let Some(tls) = &source.tls {
        let files = [
            ("source.tls.ca", &tls.ca),
            ("source.tls.cert", &tls.cert),
            ("source.tls.key", &tls.key),
        ];
        paths.extend(files.into_iter().filter_map(|(key, path)| Some((key, path.clone()?))));
    }
    let mut urls = vec![("source.url", &source.url)];
    urls.extend(source.copy_url.iter().map(|url| ("source.copy_url", url)));
    urls.extend(source.replicas.iter().map(|url| ("source.replicas", url)));
    for shard in &source.shards {
        urls.push(("source.shards.url", &shard.url));
        urls.extend(shard.copy_url.iter().map(|url| ("source.shards.copy_url", url)));
    }
    for (key, url) in urls {
        paths.extend(url.paths().into_iter().map(|path| (key, path)));
    }
    paths
}
