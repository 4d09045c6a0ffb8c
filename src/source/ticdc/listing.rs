//! What a changefeed has written: its checkpoint, its schema files and its indexes.
//!
//! A bucket's lifecycle rule may remove old schema files, but later ones can only be judged against
//! them. So each is copied into the job's state before any of its rows is read.

use std::collections::{HashMap, HashSet};
use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use xxhash_rust::xxh3::xxh3_64;

use super::error::{TicdcError, incomplete};
use crate::format::ticdc::layout::{self, SchemaName, Sequence};
use crate::format::ticdc::{Encoding, Manifest, SchemaFile, Table};
use crate::model::Fault;
use crate::store::{Generation, Object, Store, StoreError};

const CALLS_AT_ONCE: usize = 32;
/// No schema file or index is larger.
const LARGEST: u64 = 16 << 20;

#[derive(Clone)]
pub struct Listing {
    pub store: Store,
    /// Holds the copies of schema files. `check` has none, as it writes nothing.
    copies: Option<Store>,
    pub encoding: Encoding,
    /// Spanferry wrote it; see [`Manifest`].
    pub is_archive: bool,
    /// Every transaction below it is stored. `None` until there is a `metadata`.
    pub checkpoint: Option<u64>,
    /// By the file's name.
    pub schemas: HashMap<String, Arc<Definition>>,
    /// Each table's, oldest first.
    by_table: Arc<HashMap<TableKey, Vec<Arc<Definition>>>>,
    pub indexes: HashMap<String, Index>,
    /// The generation of each data file. There may be millions, so the key is a hash of its name.
    files: Arc<HashMap<u64, Generation>>,
}

/// A table's database and name, in lower case.
type TableKey = (String, String);

pub fn table_key(table: &Table) -> TableKey {
    (table.database.to_lowercase(), table.name.to_lowercase())
}

/// The lowest version of each table that these indexes are in the folders of.
pub fn first_versions<'a>(indexes: impl Iterator<Item = &'a String>) -> HashMap<TableKey, u64> {
    let mut versions = HashMap::new();
    for index in indexes {
        if let [database, table, version, ..] = index.split('/').collect::<Vec<_>>()[..]
            && let Ok(version) = version.parse::<u64>()
        {
            let first = versions.entry((database.to_lowercase(), table.to_lowercase()));
            first.and_modify(|first| *first = version.min(*first)).or_insert(version);
        }
    }
    versions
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
    pub definition: Arc<Definition>,
    generation: Generation,
}

impl Listing {
    pub fn new(store: Store, copies: Option<Store>, encoding: Encoding) -> Self {
        let (schemas, by_table, indexes, files) = Default::default();
        let (is_archive, checkpoint) = (false, None);
        Self { store, copies, encoding, is_archive, checkpoint, schemas, by_table, indexes, files }
    }

    /// Reads what has changed. The checkpoint comes first, so the listing has all that it covers.
    /// Unless `is_forced`, it gives `None` while the checkpoint stands still.
    pub async fn refreshed(mut self, is_forced: bool) -> Result<Option<Self>, Fault> {
        let metadata = self.store.read_range(layout::METADATA, 0..LARGEST).await?;
        let invalid = || self.incomplete(layout::METADATA, "holds no `checkpoint-ts`");
        let checkpoint =
            metadata.map(|(bytes, _)| layout::parse_metadata(&bytes).ok_or_else(invalid));
        let checkpoint = checkpoint.transpose()?;
        if checkpoint == self.checkpoint && !is_forced {
            return Ok(None);
        }
        self.checkpoint = checkpoint;
        let (mut schemas, mut indexes, mut files) = (Vec::new(), Vec::new(), HashMap::new());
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
            } else {
                files.insert(xxh3_64(object.name.as_bytes()), object.generation);
            }
        }
        self.files = Arc::new(files);
        if is_forced || !schemas.is_empty() {
            self.add_schemas(schemas).await?;
        }
        let read = read_all(&self.store, indexes).await?;
        let mut by_version: HashMap<u64, Vec<&Arc<Definition>>> = HashMap::new();
        for definition in self.schemas.values().filter(|it| !it.table.name.is_empty()) {
            by_version.entry(definition.name.version).or_default().push(definition);
        }
        for (Object { name, generation, .. }, bytes) in read {
            let (sequence, newest) = Sequence::from_index(&name, &bytes)
                .ok_or_else(|| self.incomplete(&name, "does not name a data file"))?;
            if sequence.protocol != self.encoding.protocol {
                return Err(TicdcError::OtherProtocol(self.store.location(&name)).into());
            }
            let definition = match known.get(&name) {
                Some(index) => Arc::clone(&index.definition),
                None => self.definition_of(&sequence, newest, &by_version).await?,
            };
            self.indexes.insert(name, Index { sequence, newest, definition, generation });
        }
        Ok(Some(self))
    }

    /// Reads new schema files and copies them, then reads the copies of those that have expired.
    async fn add_schemas(&mut self, objects: Vec<Object>) -> Result<(), Fault> {
        let store = self.store.clone();
        let mut new = read_all(&store, objects).await?;
        self.parse_schemas(&store, &new)?;
        if let Some(copies) = self.copies.clone() {
            let mut copied = copies.list("").await?;
            let names: HashSet<_> = copied.iter().map(|copy| copy.name.clone()).collect();
            new.retain(|(object, _)| !names.contains(&object.name));
            let writes =
                new.iter().map(|(object, bytes)| copies.write(&object.name, bytes.clone()));
            in_parallel(writes.collect()).await?;
            copied.retain(|copy| !self.schemas.contains_key(&copy.name));
            self.parse_schemas(&copies, &read_all(&copies, copied).await?)?;
        }
        let mut all: Vec<_> = self.schemas.values().collect();
        all.sort_by_key(|definition| (definition.file.version, &definition.path));
        let mut by_table: HashMap<_, Vec<_>> = HashMap::new();
        for definition in all {
            by_table.entry(table_key(&definition.table)).or_default().push(Arc::clone(definition));
        }
        self.by_table = Arc::new(by_table);
        Ok(())
    }

    fn parse_schemas(&mut self, store: &Store, read: &[(Object, Bytes)]) -> Result<(), Fault> {
        for (Object { name: path, .. }, bytes) in read {
            let Some(name) = SchemaName::parse(path) else { continue };
            let file = SchemaFile::parse(&name, bytes).map_err(|cause| {
                incomplete(&store.location(path), &format!("is damaged: {cause}"))
            })?;
            let table = Arc::new(file.table.clone());
            let definition = Definition { path: path.clone(), name, file, table };
            self.schemas.insert(path.clone(), Arc::new(definition));
        }
        Ok(())
    }

    /// The files that may have been begun right after file `number` of this index, each with its
    /// table. It is slow.
    pub fn successors(&self, index: &Index, number: u64) -> Vec<(String, Arc<Table>)> {
        let file =
            |it: &Index, number| (it.sequence.path(number), Arc::clone(&it.definition.table));
        if number < index.newest {
            return vec![file(index, number + 1)];
        }
        let place = |it: &Index| (it.definition.name.version, it.sequence.folder.clone());
        let later = self.indexes.values().filter(|other| {
            table_key(&other.definition.table) == table_key(&index.definition.table)
                && other.sequence.index_path() != index.sequence.index_path()
                && place(other) >= place(index)
        });
        later.map(|other| file(other, 1)).collect()
    }

    pub fn generation(&self, data_file: &str) -> Option<Generation> {
        self.files.get(&xxh3_64(data_file.as_bytes())).copied()
    }

    /// The table's schema files, oldest first.
    pub fn definitions(&self, table: &Table) -> &[Arc<Definition>] {
        self.by_table.get(&table_key(table)).map_or(&[], Vec::as_slice)
    }

    /// The schema files that may have changed rows: those with a statement, and those with other
    /// columns than the file before, since a changefeed's filter may leave a statement out. `read`
    /// are the indexes that have been read from.
    pub fn changes<'a>(&self, read: impl Iterator<Item = &'a String>) -> Vec<&Arc<Definition>> {
        let (first_read, mut changes) = (first_versions(read), Vec::new());
        for (table, definitions) in &*self.by_table {
            let mut before: Option<&Table> = None;
            for definition in definitions {
                let may_differ = match before.replace(&definition.table) {
                    Some(before) => before.columns != definition.table.columns,
                    // The definition of the rows that were read is lost.
                    None => first_read.get(table).is_some_and(|&at| at < definition.file.version),
                };
                if !definition.file.query.is_empty() || (may_differ && !self.is_archive) {
                    changes.push(definition);
                }
            }
        }
        changes
    }

    /// The commit timestamps at which a later schema file gives the index's table other columns.
    ///
    /// When columns return to what they once were, and the statement is left out, TiCDC writes no
    /// schema file but goes back to the old folder. Only a row in one of these spans shows that.
    pub fn redefined_spans(&self, index: &Index) -> Vec<Range<u64>> {
        let own = &index.definition;
        let all = if self.is_archive { &[] } else { self.definitions(&own.table) };
        let start = |definition: &Arc<Definition>| definition.file.version.saturating_add(1);
        let ends = all.iter().skip(1).map(start).chain([u64::MAX]);
        let others = all.iter().zip(ends).filter(|(other, _)| {
            other.file.version > own.file.version && other.table.columns != own.table.columns
        });
        others.map(|(other, end)| start(other)..end).collect()
    }

    async fn read_manifest(&mut self) -> Result<(), Fault> {
        let found = self.store.read_range(Manifest::NAME, 0..LARGEST).await?;
        let Some((bytes, _)) = found else { return Ok(()) };
        let Manifest { csv, .. } = Manifest::parse(&bytes)
            .map_err(|cause| self.incomplete(Manifest::NAME, &format!("is damaged: {cause}")))?;
        self.encoding = Encoding { protocol: self.encoding.protocol, csv, ..Encoding::default() };
        self.is_archive = true;
        Ok(())
    }

    /// A data folder is its table's folder, a version, and perhaps a partition and a date.
    async fn definition_of(
        &self,
        sequence: &Sequence,
        newest: u64,
        by_version: &HashMap<u64, Vec<&Arc<Definition>>>,
    ) -> Result<Arc<Definition>, Fault> {
        let folder = &sequence.folder;
        let mut readings = Vec::new();
        for (at, _) in folder.match_indices('/') {
            let version = folder[at + 1..].split('/').next().and_then(|text| text.parse().ok());
            let all = version.and_then(|version| by_version.get(&version));
            if let Some(own) = all.into_iter().flatten().find(|it| it.name.folder == folder[..at]) {
                return Ok(Arc::clone(own));
            }
            readings.extend(all.filter(|_| folder[..at].parse::<u64>().is_ok()));
        }
        // Under `use-table-id-as-path` a partition's folder has an id of its own, and many tables
        // may share its version. Only its rows tell whose it is.
        if let Some(all) = readings.first() {
            let path = sequence.path(newest);
            let found = self.store.read_range(&path, 0..LARGEST).await?;
            let named = found.and_then(|(bytes, _)| self.encoding.table_named_in(&bytes));
            let (database, name) = named.ok_or_else(|| {
                self.incomplete(&path, "is missing, or has no row to name its table")
            })?;
            let is_named = |table: &Table| table.database == database && table.name == name;
            if let Some(own) = all.iter().find(|it| is_named(&it.table)) {
                return Ok(Arc::clone(own));
            }
        }
        Err(self.incomplete(folder, "has no schema file"))
    }

    fn incomplete(&self, name: &str, cause: &str) -> Fault {
        incomplete(&self.store.location(name), cause)
    }
}

/// Leaves out what has been removed since it was listed.
async fn read_all(store: &Store, objects: Vec<Object>) -> Result<Vec<(Object, Bytes)>, StoreError> {
    let reads = objects.iter().map(|object| store.read_range(&object.name, 0..LARGEST));
    let found = in_parallel(reads.collect()).await?;
    let both = objects.into_iter().zip(found);
    Ok(both.filter_map(|(object, found)| Some((object, found?.0))).collect())
}

async fn in_parallel<T>(
    calls: Vec<impl Future<Output = Result<T, StoreError>>>,
) -> Result<Vec<T>, StoreError> {
    stream::iter(calls).buffered(CALLS_AT_ONCE).try_collect().await
}
