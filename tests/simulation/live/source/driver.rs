//! A process's driver for the server: its queries. [`super::log`] has the rest.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use spanferry::internal::db::driver::{
    Admin, Aggregate, Catalog, Column, Committed, FirstRows, ForeignKey, KeyRange, LiveError,
    LogPosition, OpenWrites, Page, Rows, Settings, Snapshot, Table,
};
use spanferry::internal::model::{Fault, Finding, Row, Value};
use tokio::sync::{mpsc, oneshot};

use super::database::{compare, packed, weight};
use super::server::{Era, Position, Server};
use crate::simulation::faults::Life;

pub struct Connection {
    pub server: Arc<Server>,
    pub life: Arc<Life>,
    pub settings: Settings,
}

impl Connection {
    pub(super) fn holds(&self) -> Result<(), Fault> {
        match (self.life.is_alive(), self.life.meets_fault()) {
            (false, _) => Err(LiveError::Failed("the run is dead".into()).into()),
            (_, true) => Err(LiveError::Unavailable("the connection was lost".into()).into()),
            _ => Ok(()),
        }
    }

    /// The source is written while the question travels, and again while the answer does.
    pub(super) async fn ask<T>(
        &self,
        answer: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.life.stirs().await;
        let answer = answer();
        self.life.passes(|| "during a query".into());
        self.life.stirs().await;
        self.holds().and(answer)
    }

    fn lag(&self) -> Duration {
        self.settings.copy_url.as_ref().map_or(Duration::ZERO, |_| self.server.replica_lag)
    }

    /// Every row, with the columns that the caller knows of.
    fn select(&self, table: &Table) -> Result<Vec<Row>, Fault> {
        let lacks = |name: &str| LiveError::Failed(format!("the source has no `{name}`"));
        let (number, commit) = self.server.visible(self.lag());
        let held = commit.database.tables.get(&table.name).ok_or_else(|| lacks(&table.name))?;
        let position =
            |it: &Column| held.definition.position(&it.name).ok_or_else(|| lacks(&it.name));
        let columns = table.columns.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        tracing::debug!("{} is read as of #{number}", table.name);
        Ok(held.rows.values().map(|cells| packed(cells, &columns)).collect())
    }

    fn select_range(&self, table: &Table, range: &KeyRange) -> Result<Vec<Row>, Fault> {
        let order = |row: &Row, key: &Row| {
            let parts = table.key.iter().zip(key.iter()).map(|(part, value)| {
                let (column, own) = (&table.columns[part.column], row.view().get(part.column));
                let order = compare(column, own, value).unwrap();
                if part.descending { order.reverse() } else { order }
            });
            parts.fold(Ordering::Equal, Ordering::then)
        };
        let (mut rows, key) = (self.select(table)?, table.key_columns());
        rows.retain(|row| {
            range.after.as_ref().is_none_or(|after| order(row, after).is_gt())
                && range.through.as_ref().is_none_or(|through| order(row, through).is_le())
        });
        rows.sort_by(|one, other| order(one, &other.view().pick(&key)));
        Ok(rows)
    }

    fn select_where(&self, table: &Table, by: &[usize], values: &[Row]) -> Result<Vec<Row>, Fault> {
        let mut rows = self.select(table)?;
        rows.retain(|row| {
            values.iter().any(|values| {
                by.iter().zip(values.iter()).all(|(&at, value)| {
                    compare(&table.columns[at], row.view().get(at), value) == Some(Ordering::Equal)
                })
            })
        });
        tracing::debug!("columns {by:?} in {values:?} give {rows:?}");
        Ok(rows)
    }
}

#[async_trait]
impl Rows for Connection {
    async fn catalog(&self) -> Result<Catalog, Fault> {
        self.ask(|| Ok(self.server.database().catalog())).await
    }

    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault> {
        self.ask(|| Ok(self.server.visible(self.lag()).0 >= Position::parse(position).commit)).await
    }

    async fn nth_key(&self, first: FirstRows<'_>) -> Result<Option<Row>, Fault> {
        let FirstRows { table, range, rows: n } = first;
        let rows = self.ask(|| self.select_range(table, range)).await?;
        Ok(rows.get(n.saturating_sub(1)).map(|row| row.view().pick(&table.key_columns())))
    }

    async fn read_page(&self, first: FirstRows<'_>, _bytes: usize) -> Result<Page, Fault> {
        let FirstRows { table, range, rows: most } = first;
        let mut rows = self.ask(|| self.select_range(table, range)).await?;
        // Large rows would cut a page short.
        let most = if self.life.one_in(8) { most.min(2) } else { most }.max(1);
        rows.truncate(most);
        Ok(Page { more: rows.len() == most, rows: rows.iter().map(Row::view).collect() })
    }

    async fn read_where(
        &self,
        table: &Table,
        columns: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        match values {
            [] => Ok(Vec::new()),
            _ => self.ask(|| self.select_where(table, columns, values)).await,
        }
    }

    async fn read_all(&self, table: &Table, chunks: mpsc::Sender<Vec<Row>>) -> Result<(), Fault> {
        self.read_snapshot(table, oneshot::channel().0, chunks).await
    }

    async fn read_snapshot(
        &self,
        table: &Table,
        told: oneshot::Sender<Snapshot>,
        chunks: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), Fault> {
        let read = || Ok((self.select(table)?, self.server.visible(self.lag()).0));
        let (rows, commit) = self.ask(read).await?;
        // At times the server leaves its last commit in doubt.
        let shown = commit.saturating_sub((commit % 7 == 0).into()).to_string();
        let _ =
            told.send(Snapshot { shown, end: Position { commit, era: Era::default() }.spell() });
        for chunk in rows.chunks(4) {
            if chunks.send(self.ask(|| Ok(chunk.to_vec())).await?).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn is_in(&self, snapshot: &Snapshot, transaction: &Committed) -> Option<bool> {
        let commit = Position::parse(&transaction.position).commit;
        let is_shown = commit <= snapshot.shown.parse().unwrap();
        (is_shown || commit > Position::parse(&snapshot.end).commit).then_some(is_shown)
    }

    async fn aggregate(
        &self,
        table: &Table,
        range: &KeyRange,
        wanted: &[(Aggregate, usize)],
    ) -> Result<Vec<Option<String>>, Fault> {
        let rows = self.ask(|| self.select_range(table, range)).await?;
        let count = |&(aggregate, at): &(Aggregate, usize)| match aggregate {
            Aggregate::Rows => Some(rows.len()),
            Aggregate::Count => {
                Some(rows.iter().filter(|row| row.view().get(at) != Value::Null).count())
            }
            _ => None,
        };
        Ok(wanted.iter().map(|it| count(it).map(|count| count.to_string())).collect())
    }

    async fn read_parents(
        &self,
        _child: &Table,
        key: &ForeignKey,
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        let Some(parent) = self.server.database().tables.remove(&key.parent) else {
            return Ok(Vec::new());
        };
        let columns = parent.referenced(key);
        let rows = self.read_where(&parent.definition, &columns, values).await?;
        Ok(rows.iter().map(|row| row.view().pick(&columns)).collect())
    }

    async fn collation_keys(&self, _: &Column, texts: &[&str]) -> Result<Vec<Vec<u8>>, Fault> {
        self.ask(|| Ok(texts.iter().map(|text| weight(text).collect()).collect())).await
    }
}

#[async_trait]
impl Admin for Connection {
    async fn check(&self, _: &Catalog) -> Result<Vec<Finding>, Fault> {
        self.ask(|| Ok(Vec::new())).await
    }

    async fn open_writes(&self, _: &Catalog) -> Result<OpenWrites, Fault> {
        self.ask(|| Ok(OpenWrites::Tables(self.server.state().open.clone()))).await
    }
}
