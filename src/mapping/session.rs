//! The Spanner Migration Tool's session file, in which ids link the two schemas.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Deserializer};

/// What a session file says of one source table.
#[derive(Debug)]
pub struct SessionTable {
    schema: String,
    /// `None` if the table is dropped.
    pub target: Option<String>,
    /// Each source column's name in the target; `None` if it is dropped.
    pub columns: HashMap<String, Option<String>>,
    /// The source's columns of the type `TIME`.
    pub times: Vec<String>,
    /// The source's columns that hold text.
    pub texts: Vec<String>,
    pub synthetic_key: Option<String>,
    pub shard_column: Option<String>,
    id: String,
    /// `None` if the file does not tell them.
    foreign_keys: Option<Vec<ForeignKey>>,
}

impl SessionTable {
    /// Whether the source is known to keep rows of this table when their `parent` is deleted.
    pub fn outlives(&self, parent: &Self) -> bool {
        let Some(keys) = &self.foreign_keys else { return false };
        let keys: Vec<_> = keys.iter().filter(|key| key.refer_table_id == parent.id).collect();
        // Early releases of the tool leave the action empty.
        let keeps = |action: &str| !action.is_empty() && !action.eq_ignore_ascii_case("CASCADE");
        keys.is_empty() || keys.iter().any(|key| keeps(&key.on_delete))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ForeignKey {
    refer_table_id: String,
    on_delete: String,
}

#[derive(Debug)]
pub struct Session(BTreeMap<String, Vec<SessionTable>>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    src_schema: BTreeMap<String, FileTable>,
    sp_schema: BTreeMap<String, FileTable>,
    synthetic_p_keys: Option<BTreeMap<String, FileKey>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FileTable {
    name: String,
    schema: Option<String>,
    col_defs: Option<BTreeMap<String, FileColumn>>,
    shard_id_column: Option<String>,
    #[serde(default, deserialize_with = "null_as_empty")]
    foreign_keys: Option<Vec<ForeignKey>>,
}

fn null_as_empty<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<ForeignKey>>, D::Error> {
    Ok(Some(Option::deserialize(from)?.unwrap_or_default()))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FileColumn {
    name: String,
    #[serde(default)]
    r#type: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FileKey {
    col_id: String,
}

impl FileTable {
    fn column(&self, id: &str) -> Option<String> {
        Some(self.col_defs.as_ref()?.get(id)?.name.clone())
    }

    /// The columns whose type has such a name, in lower case.
    fn columns_of(&self, is_wanted: fn(&str) -> bool) -> Vec<String> {
        let columns = self.col_defs.iter().flat_map(BTreeMap::values);
        let wanted = columns.filter(|column| {
            column.r#type["Name"].as_str().is_some_and(|kind| is_wanted(&kind.to_lowercase()))
        });
        wanted.map(|column| column.name.clone()).collect()
    }

    /// The column that an entry refers to, which must exist.
    fn referred(&self, id: Option<&String>) -> Result<Option<String>, String> {
        let missing = |id| format!("table `{}` refers to a column `{id}` that it lacks", self.name);
        let id = id.filter(|id| !id.is_empty());
        id.map(|id| self.column(id).ok_or_else(|| missing(id))).transpose()
    }
}

fn is_text(kind: &str) -> bool {
    kind.contains("char") || kind.ends_with("text") || kind.ends_with("clob") || kind == "enum"
}

impl Session {
    pub fn parse(text: &str) -> Result<Self, String> {
        let file: File = serde_json::from_str(text).map_err(|error| {
            format!("{error}; give the JSON file that the Spanner Migration Tool saves")
        })?;
        let synthetic_keys = file.synthetic_p_keys.unwrap_or_default();
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        for (id, source) in file.src_schema {
            let mut table = SessionTable {
                times: source.columns_of(|kind| kind == "time"),
                texts: source.columns_of(is_text),
                schema: source.schema.unwrap_or_default(),
                target: None,
                columns: HashMap::new(),
                synthetic_key: None,
                shard_column: None,
                id: id.clone(),
                foreign_keys: source.foreign_keys,
            };
            if let Some(target) = file.sp_schema.get(&id) {
                let columns = source.col_defs.into_iter().flatten();
                table.target = Some(target.name.clone());
                table.columns = columns.map(|(id, old)| (old.name, target.column(&id))).collect();
                table.shard_column = target.referred(target.shard_id_column.as_ref())?;
                table.synthetic_key =
                    target.referred(synthetic_keys.get(&id).map(|key| &key.col_id))?;
            }
            tables.entry(source.name).or_default().push(table);
        }
        Ok(Self(tables))
    }

    /// Each table, as `table` or `schema.table`.
    pub fn tables(&self) -> impl Iterator<Item = (String, &SessionTable)> {
        let all = self.0.iter().flat_map(|(name, tables)| tables.iter().map(move |it| (name, it)));
        all.map(|(name, table)| match table.schema.is_empty() || name.contains('.') {
            true => (name.clone(), table),
            false => (format!("{}.{name}", table.schema), table),
        })
    }

    /// The schema decides only between tables of one name, since every shard has its own.
    pub fn table(&self, schema: &str, table: &str) -> Option<&SessionTable> {
        let namesakes = self.0.get(&format!("{schema}.{table}")).or_else(|| self.0.get(table))?;
        match namesakes.as_slice() {
            [only] => Some(only),
            several => several.iter().find(|table| table.schema == schema),
        }
    }
}
