//! The storage target as its source sees it: it cannot be searched, and keeps each schema change.

use std::sync::Arc;

use async_trait::async_trait;

use super::check::UNLOGGED_REMEDY;
use super::clock::{self, tick};
use super::gather::SharedPiece;
use super::lineages::Lineages;
use super::table::Plan;
use super::{Archive, StorageError};
use crate::format::ticdc::{Ddl, SchemaFile, Table};
use crate::mapping::Mapping;
use crate::model::{Fault, LogPoint, Position, Row, Shape, Version};
use crate::source::{KeyPage, Mirror, SchemaChange};

pub struct Schemas {
    pub archive: Archive,
    pub lineages: Lineages,
    pub mapping: Arc<Mapping>,
    pub piece: SharedPiece,
}

impl Schemas {
    /// `None` if none of its rows will be written, as they are skipped or severe.
    fn table(&self, shape: &Arc<Shape>) -> Option<Table> {
        let plan = Plan::new(self.mapping.project(shape).ok()??).ok()?;
        Some(Arc::unwrap_or_clone(plan.table))
    }
}

#[async_trait]
impl Mirror for Schemas {
    /// The source asks this to mend a cascade, which must have been added since the job started.
    async fn rows_where(
        &self,
        shape: &Arc<Shape>,
        _: &[usize],
        _: &[Row],
        _: &[usize],
    ) -> Result<Vec<Row>, Fault> {
        let cause =
            format!("a cascade that is not logged changed `{}`. {UNLOGGED_REMEDY}", shape.table);
        self.table(shape).map_or(Ok(Vec::new()), |_| Err(StorageError::Unsuitable(cause).into()))
    }

    /// A consumer empties the table, for a `TRUNCATE` or before the table is copied again.
    async fn raise_floor(&self, shape: &Arc<Shape>, floor: &Version) -> Result<(), Fault> {
        let Some(table) = self.table(shape) else { return Ok(()) };
        let version = match floor.transaction() {
            None | Some(0) => self.lineages.commit_ts(floor.lineage, tick::FLOOR).await?,
            Some(number) => {
                let tick = self.piece.next_tick(floor.lineage, number) - 1;
                clock::commit_ts(floor.lineage, number, tick)?
            }
        };
        let query = format!("TRUNCATE TABLE `{}`", table.name.replace('`', "``"));
        self.archive.add(&SchemaFile { table, version, query, ddl: Ddl::TRUNCATE }).await?;
        Ok(())
    }

    async fn keys_below(
        &self,
        _: &Arc<Shape>,
        _: &Version,
        _: Option<Row>,
    ) -> Result<KeyPage, Fault> {
        Ok(KeyPage::default())
    }

    async fn announce(&self, change: &SchemaChange) -> Result<(), Fault> {
        let SchemaChange { shape, before, version, statement } = change;
        let (transaction, tick) = match version.position {
            Position::Log(LogPoint::Reread { transaction }) => (transaction, tick::SCHEMA),
            Position::Log(LogPoint::Copied | LogPoint::Recopied) => (0, tick::FLOOR),
            // A TRUNCATE, whose floor has its schema file.
            _ => return Ok(()),
        };
        let (shape, ddl) = match before {
            _ if statement.is_empty() => (shape, Ddl::NONE),
            Some(before) if shape.columns.is_empty() => (before, Ddl::DROP_TABLE),
            Some(_) => (shape, Ddl::ALTER_TABLE),
            None => (shape, Ddl::CREATE_TABLE),
        };
        let Some(table) = self.table(shape) else { return Ok(()) };
        let version = clock::commit_ts(version.lineage, transaction, tick)?;
        Ok(self
            .archive
            .define(SchemaFile { table, version, query: statement.clone(), ddl })
            .await?)
    }
}
