//! The schema files and `metadata`, which all writers share.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use tokio::sync::OnceCell;

use super::clock::tick;
use super::{Settings, StorageError};
use crate::format::ticdc::layout::{self, SchemaName};
use crate::format::ticdc::{Ddl, Encoding, Manifest, Protocol, SchemaFile, Table};
use crate::model::Fault;
use crate::store::{Store, StoreError, private};

#[derive(Clone)]
pub struct Archive {
    pub store: Store,
    pub settings: Arc<Settings>,
    pub encoding: Arc<Encoding>,
    has_manifest: Arc<OnceCell<()>>,
}

impl Archive {
    /// It creates nothing.
    pub async fn open(settings: &Settings, base: &Path) -> Result<Self, Fault> {
        let archive = Self::over(Store::open(&settings.path, base).await?, settings)?;
        archive.check_manifest().await?;
        archive.restrict_earlier_files().await?;
        Ok(archive)
    }

    /// A consumer reads all files by one set of options.
    async fn check_manifest(&self) -> Result<(), Fault> {
        let Some((bytes, _)) = self.store.read(Manifest::NAME).await? else { return Ok(()) };
        let Manifest { mut csv, .. } =
            Manifest::parse(&bytes).map_err(|cause| self.damaged(Manifest::NAME, cause))?;
        csv.output_field_header = self.encoding.csv.output_field_header;
        if self.encoding.protocol == Protocol::Csv && csv != self.encoding.csv {
            return Err(StorageError::Setting("[target.csv] differs from what the archive was written with; put it back as \
                 spanferry.json there has it, or give the job an empty `target.path` and `state.path`").into());
        }
        Ok(())
    }

    /// Earlier releases left an archive open to every user. Its `metadata` then is so too.
    async fn restrict_earlier_files(&self) -> Result<(), Fault> {
        let metadata = self.store.location(layout::METADATA);
        if self.store.is_bucket() || !private::is_open(metadata.as_ref()) {
            return Ok(());
        }
        let objects = self.store.list("").await?;
        let schemas = objects.iter().filter(|object| SchemaName::parse(&object.name).is_some());
        let databases: BTreeSet<_> = schemas.filter_map(|at| at.name.split('/').next()).collect();
        for name in databases.into_iter().chain([layout::METADATA]) {
            private::restrict(self.store.location(name).as_ref());
        }
        Ok(())
    }

    pub fn over(store: Store, settings: &Settings) -> Result<Self, Fault> {
        let (encoding, settings) = (settings.encoding()?.into(), settings.clone().into());
        Ok(Self { store, encoding, settings, has_manifest: Arc::default() })
    }

    /// Every transaction below it is stored.
    pub async fn checkpoint(&self) -> Result<Option<u64>, Fault> {
        let damaged = || self.damaged(layout::METADATA, "it holds no `checkpoint-ts`".into());
        let found = self.store.read(layout::METADATA).await?;
        found.map(|(bytes, _)| layout::parse_metadata(&bytes).ok_or_else(damaged)).transpose()
    }

    pub async fn set_checkpoint(&self, checkpoint: u64) -> Result<(), Fault> {
        let manifest = || Manifest::new(self.encoding.csv.clone()).render().into();
        self.has_manifest.get_or_try_init(|| self.store.write(Manifest::NAME, manifest())).await?;
        Ok(self.store.write(layout::METADATA, layout::metadata(checkpoint).into()).await?)
    }

    /// Writes a schema file, unless it is there.
    pub async fn add(&self, file: &SchemaFile) -> Result<SchemaName, Fault> {
        let name = file.name();
        match self.store.swap(&name.path(), file.render().into(), None).await {
            Ok(_) | Err(StoreError::Conflict { .. }) => Ok(name),
            Err(error) => Err(error.into()),
        }
    }

    /// Records a definition that holds from about `file.version` on. Several may follow one
    /// transaction, and each may be told again after a restart.
    pub async fn define(&self, mut file: SchemaFile) -> Result<(), Fault> {
        let (names, first) = (self.schemas(&file.table).await?, file.version);
        let newest =
            names.iter().rfind(|name| name.version <= first + tick::REREAD - 1 - tick::SCHEMA);
        if let Some(newest) = newest {
            let is_told = newest.checksum == file.table.checksum()
                && (file.query.is_empty()
                    || (newest.version >= first && self.read(newest).await?.query == file.query));
            if is_told {
                return Ok(());
            }
            file.version = first.max(newest.version + 1);
        }
        self.add(&file).await.map(drop)
    }

    /// The table's schema files, oldest first.
    pub async fn schemas(&self, table: &Table) -> Result<Vec<SchemaName>, Fault> {
        let objects = self.store.list(&SchemaName::prefix(&table.folder())).await?;
        let mut names: Vec<_> =
            objects.iter().filter_map(|at| SchemaName::parse(&at.name)).collect();
        names.sort_by_key(|name| name.version);
        Ok(names)
    }

    /// The version under which a row of `table` with this commit timestamp is stored. There always
    /// is one: what another writer has written never discards a row.
    pub async fn version_for(
        &self,
        table: &Table,
        names: &mut Vec<SchemaName>,
        commit_ts: u64,
    ) -> Result<u64, Fault> {
        let (checksum, later) =
            (table.checksum(), names.partition_point(|at| at.version <= commit_ts));
        for name in names[..later].iter().rev() {
            if name.checksum == checksum {
                return Ok(name.version);
            } else if !self.read(name).await?.query.is_empty() {
                // Consumers pass over the folders that are older than a statement.
                break;
            }
        }
        // A writer that started later has the same definition. Past a TRUNCATE, though, a consumer
        // would apply this row after the table was emptied.
        for name in &names[later..] {
            if self.read(name).await?.ddl.empties() {
                break;
            } else if name.checksum == checksum {
                return Ok(name.version);
            }
        }
        let is_free = |version: &u64| names.iter().all(|name| name.version != *version);
        let version = (0..=commit_ts).rev().find(is_free).unwrap_or(0);
        let file =
            SchemaFile { table: table.clone(), version, query: String::new(), ddl: Ddl::NONE };
        names.push(self.add(&file).await?);
        names.sort_by_key(|name| name.version);
        Ok(version)
    }

    async fn read(&self, name: &SchemaName) -> Result<SchemaFile, Fault> {
        let (bytes, _) = self.store.read(&name.path()).await?.unzip();
        SchemaFile::parse(name, &bytes.unwrap_or_default())
            .map_err(|cause| self.damaged(&name.path(), cause))
    }

    fn damaged(&self, name: &str, cause: String) -> Fault {
        StorageError::Damaged { file: self.store.location(name), cause }.into()
    }
}
