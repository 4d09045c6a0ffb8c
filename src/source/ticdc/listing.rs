//! What a changefeed has written: its checkpoint, its schema files and its indexes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};

use super::TicdcError;
use crate::format::ticdc::layout::{self, SchemaName, Sequence};
use crate::format::ticdc::{Encoding, Manifest, SchemaFile, Table};
use crate::store::{Generation, Object, Store};

const READS_AT_ONCE: usize = 32;
/// No schema file or index is larger.
const LARGEST: u64 = 16 << 20;

#[derive(Clone)]
pub struct Listing {
    store: Store,
    pub encoding: Encoding,
    /// Spanferry wrote it; see [`Manifest`].
    pub is_archive: bool,
    /// Every transaction below it is stored. `None` until there is a `metadata`.
    pub checkpoint: Option<u64>,
    /// By the file's name.
    pub schemas: HashMap<String, Arc<Definition>>,
    pub indexes: HashMap<String, Index>,
}

pub struct Definition {
    pub path: String,
    pub name: SchemaName,
    pub file: SchemaFile,
    pub table: Arc<Table>,
}

#[derive(Clone)]
pub struct Index {
    pub sequence: Sequence,
    /// The number of its newest file.
    pub newest: u64,
    pub table: Arc<Table>,
    generation: Generation,
}

impl Listing {
    pub fn new(store: Store, encoding: Encoding) -> Self {
        let (schemas, indexes) = (HashMap::new(), HashMap::new());
        Self { store, encoding, is_archive: false, checkpoint: None, schemas, indexes }
    }

    /// Reads what has changed. The checkpoint comes first, so the listing has all that it covers.
    /// Unless `is_forced`, it gives `None` while the checkpoint stands still.
    pub async fn refreshed(mut self, is_forced: bool) -> Result<Option<Self>, TicdcError> {
        let metadata = self.store.read_range(layout::METADATA, 0..LARGEST).await?;
        let invalid = || self.incomplete(layout::METADATA, "holds no `checkpoint-ts`");
        let checkpoint =
            metadata.map(|(bytes, _)| layout::parse_metadata(&bytes).ok_or_else(invalid));
        let checkpoint = checkpoint.transpose()?;
        if checkpoint == self.checkpoint && !is_forced {
            return Ok(None);
        }
        self.checkpoint = checkpoint;
        let (mut schemas, mut indexes) = (Vec::new(), Vec::new());
        let known = std::mem::take(&mut self.indexes);
        for object in self.store.list("").await? {
            if object.name == Manifest::NAME && !self.is_archive {
                self.read_manifest().await?;
            } else if SchemaName::parse(&object.name).is_some() {
                schemas.extend((!self.schemas.contains_key(&object.name)).then_some(object));
            } else if Sequence::folder_of_index(&object.name).is_some() {
                match known.get(&object.name) {
                    Some(index) if index.generation == object.generation => {
                        self.indexes.insert(object.name, index.clone());
                    }
                    _ => indexes.push(object),
                }
            }
        }
        for (object, bytes) in self.read_all(schemas).await? {
            let Some(name) = SchemaName::parse(&object.name) else { continue };
            let file = SchemaFile::parse(&name, &bytes)
                .map_err(|cause| self.incomplete(&object.name, &format!("is damaged: {cause}")))?;
            let table = Arc::new(file.table.clone());
            self.schemas.insert(
                object.name.clone(),
                Arc::new(Definition { path: object.name, name, file, table }),
            );
        }
        let read = self.read_all(indexes).await?;
        let mut by_version: HashMap<u64, Vec<&Definition>> = HashMap::new();
        for definition in
            self.schemas.values().filter(|definition| !definition.table.name.is_empty())
        {
            by_version.entry(definition.name.version).or_default().push(definition);
        }
        for (Object { name, generation, .. }, bytes) in read {
            let (sequence, newest) = Sequence::from_index(&name, &bytes)
                .ok_or_else(|| self.incomplete(&name, "does not name a data file"))?;
            if sequence.protocol != self.encoding.protocol {
                return Err(TicdcError::OtherProtocol(self.store.location(&name)));
            }
            let table = match known.get(&name) {
                Some(index) => Arc::clone(&index.table),
                None => self.table_of(&sequence, newest, &by_version).await?,
            };
            self.indexes.insert(name, Index { sequence, newest, table, generation });
        }
        Ok(Some(self))
    }

    /// The schema files that give a table other columns than the one before. They need not have a
    /// statement, since a changefeed's filter may leave that out.
    pub fn redefinitions(&self) -> HashSet<String> {
        let mut all: Vec<_> = self.schemas.values().filter(|_| !self.is_archive).collect();
        all.sort_by_key(|it| (&it.table.database, &it.table.name, it.file.version));
        let differ = |old: &Table, new: &Table| old.is_named_as(new) && old.columns != new.columns;
        let pairs = all.windows(2).filter(|pair| differ(&pair[0].table, &pair[1].table));
        pairs.map(|pair| pair[1].path.clone()).collect()
    }

    async fn read_manifest(&mut self) -> Result<(), TicdcError> {
        let found = self.store.read_range(Manifest::NAME, 0..LARGEST).await?;
        let Some((bytes, _)) = found else { return Ok(()) };
        let Manifest { csv, .. } = Manifest::parse(&bytes)
            .map_err(|cause| self.incomplete(Manifest::NAME, &format!("is damaged: {cause}")))?;
        self.encoding = Encoding { protocol: self.encoding.protocol, csv, ..Encoding::default() };
        self.is_archive = true;
        Ok(())
    }

    /// A data folder is its table's folder, a version, and perhaps a partition and a date.
    async fn table_of(
        &self,
        sequence: &Sequence,
        newest: u64,
        by_version: &HashMap<u64, Vec<&Definition>>,
    ) -> Result<Arc<Table>, TicdcError> {
        let folder = &sequence.folder;
        let mut readings = Vec::new();
        for (at, _) in folder.match_indices('/') {
            let version = folder[at + 1..].split('/').next().and_then(|text| text.parse().ok());
            let all = version.and_then(|version| by_version.get(&version));
            for definition in all.into_iter().flatten() {
                if definition.name.folder == folder[..at] {
                    return Ok(Arc::clone(&definition.table));
                }
            }
            readings.extend(all.filter(|_| folder[..at].parse::<u64>().is_ok()));
        }
        // Under `use-table-id-as-path` a partition's folder has an id of its own, and many tables
        // may share its version. Only its rows tell whose it is.
        if let Some(all) = readings.first() {
            let found = self.store.read_range(&sequence.path(newest), 0..LARGEST).await?;
            let named = found.and_then(|(bytes, _)| self.encoding.table_named_in(&bytes));
            let (database, name) = named.ok_or_else(|| {
                self.incomplete(
                    &sequence.path(newest),
                    "is missing, or has no row to name its table",
                )
            })?;
            for Definition { table, .. } in all.iter() {
                if table.database == database && table.name == name {
                    return Ok(Arc::clone(table));
                }
            }
        }
        Err(self.incomplete(folder, "has no schema file"))
    }

    /// Leaves out what has been removed since it was listed.
    async fn read_all(
        &self,
        objects: Vec<Object>,
    ) -> Result<Vec<(Object, bytes::Bytes)>, TicdcError> {
        let reads = objects.into_iter().map(|object| {
            let store = self.store.clone();
            async move {
                let found = store.read_range(&object.name, 0..LARGEST).await?;
                Ok::<_, TicdcError>(found.map(|(bytes, _)| (object, bytes)))
            }
        });
        let reads: Vec<_> = reads.collect();
        let found: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    fn incomplete(&self, name: &str, cause: &str) -> TicdcError {
        TicdcError::Incomplete { file: self.store.location(name), cause: cause.into() }
    }
}
