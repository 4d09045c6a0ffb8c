//! Which shard a change comes from.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::hocon;
use crate::model::Shape;

type ByDatabase = BTreeMap<String, String>;

#[derive(Debug, Default)]
pub struct Shards {
    by_stream: BTreeMap<String, ByDatabase>,
    by_database: ByDatabase,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(rename = "shardConfigs", default)]
    shards: Vec<Shard>,
    /// The form that earlier releases of the template took.
    #[serde(rename = "StreamToDbAndShardMap", default)]
    by_stream: BTreeMap<String, ByDatabase>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Shard {
    #[serde(default)]
    stream_id: String,
    db_name: String,
    logical_shard_id: String,
}

#[derive(Deserialize)]
struct TransformationContext {
    #[serde(rename = "SchemaToShardId", default)]
    by_database: ByDatabase,
}

fn stream_id(stream: &str) -> &str {
    stream.rsplit('/').next().unwrap_or(stream)
}

impl Shards {
    pub fn add_configuration(&mut self, text: &str) -> Result<(), String> {
        let file: Configuration =
            serde_json::from_value(hocon::parse(text)?).map_err(|error| error.to_string())?;
        self.by_stream = file.by_stream;
        for Shard { stream_id: stream, db_name, logical_shard_id: id } in file.shards {
            if [&stream, &db_name, &id].iter().any(|text| text.contains("${")) {
                return Err(format!("shard `{id}` uses a substitution; write its value in place"));
            }
            let databases = self.by_stream.entry(stream_id(&stream).to_owned()).or_default();
            if let Some(other) = databases.insert(db_name, id.clone()).filter(|other| *other != id)
            {
                return Err(format!("shards `{other}` and `{id}` have one streamId and dbName"));
            }
        }
        if self.by_stream.is_empty() { Err("it has no `shardConfigs`".into()) } else { Ok(()) }
    }

    pub fn add_transformation_context(&mut self, text: &str) -> Result<(), String> {
        const FORM: &str = r#"{"SchemaToShardId": {"database": "shard"}}"#;
        let file: TransformationContext =
            serde_json::from_str(text).map_err(|error| format!("{error}; write it as {FORM}"))?;
        self.add_databases(file.by_database);
        Ok(())
    }

    pub fn add_databases(&mut self, ids: ByDatabase) {
        self.by_database.extend(ids);
    }

    pub fn is_empty(&self) -> bool {
        self.by_stream.is_empty() && self.by_database.is_empty()
    }

    pub fn id<'a>(&'a self, shape: &'a Shape) -> Option<&'a str> {
        let in_stream = |stream| self.by_stream.get(stream)?.get(&shape.schema);
        (shape.shard.as_ref())
            .or_else(|| in_stream(stream_id(&shape.stream)))
            .or_else(|| in_stream(""))
            .or_else(|| self.by_database.get(&shape.schema))
            .map(String::as_str)
    }
}
