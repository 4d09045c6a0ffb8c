//! Compares copied pages with what the target then holds.
//!
//! A row that differs may only have changed meanwhile. It is a mismatch if the source still has the
//! same row, and the target still differs, once the log has been applied past the first look.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::database::Database;
use super::pages::inserts;
use crate::db::driver::{FirstRows, KeyRange, LogPosition, Table};
use crate::model::{Fault, Row, RowList, Version};

#[derive(Default)]
pub struct Inspector {
    pub pages: VecDeque<(Arc<Table>, KeyRange)>,
    suspects: VecDeque<(Arc<Table>, Vec<Row>, LogPosition)>,
    /// By table.
    mismatches: BTreeMap<String, usize>,
}

impl Inspector {
    /// Whether it has work that needs no more of the log than `scanned`.
    pub fn is_busy(&self, db: &Database, scanned: &LogPosition) -> bool {
        let is_due = |(_, _, head): &(_, _, LogPosition)| db.driver.reaches(scanned, head);
        !self.pages.is_empty() || self.suspects.iter().any(is_due)
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.suspects.is_empty()
    }

    pub fn clear(&mut self) {
        self.pages.clear();
        self.suspects.clear();
    }

    /// Looks at one page. It may give a position that the log must reach for a second look.
    pub async fn first_look(&mut self, db: &Database) -> Result<Option<LogPosition>, Fault> {
        let Some((table, range)) = self.pages.front_mut() else { return Ok(None) };
        let page = db.driver.read_page(FirstRows { table, range, rows: 10_000 }, 4 << 20).await?;
        let last = page.rows.last().filter(|_| page.more);
        let last = last.map(|row| row.pick(&table.key_columns()));
        let mut rows = differing(db, table, page.rows).await?;
        rows.iter_mut().for_each(Row::unshare);
        let head = if rows.is_empty() { None } else { Some(db.driver.head().await?) };
        self.suspects.extend(head.clone().map(|head| (table.clone(), rows, head)));
        range.after = last;
        self.pages.pop_front_if(|(_, range)| range.after.is_none());
        Ok(head)
    }

    /// `applied` is how far the log has been applied, with no re-read pending.
    pub async fn second_look(&mut self, db: &Database, applied: &LogPosition) -> Result<(), Fault> {
        let due = self.suspects.front().filter(|(_, _, head)| db.driver.reaches(applied, head));
        let Some((table, rows, _)) = due else { return Ok(()) };
        let mut differ = differing(db, table, rows.iter().map(Row::view).collect()).await?;
        let key = table.key_columns();
        let keys: Vec<_> = differ.iter().map(|row| row.view().pick(&key)).collect();
        let mut now = db.driver.read_where(table, &key, &keys).await?;
        now.sort_unstable();
        differ.retain(|row| now.binary_search(row).is_ok());
        if !differ.is_empty() {
            *self.mismatches.entry(db.name(&table.name)).or_default() += differ.len();
        }
        self.suspects.pop_front();
        Ok(())
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.mismatches.iter().map(|(table, rows)| {
            format!(
                "{rows} copied rows of `{table}` are not in the target as the source has them. See \
                 `spanferry dlq list`, and find the rows with `spanferry verify`. The count stands \
                 until the job is started again"
            )
        })
    }
}

async fn differing(db: &Database, table: &Table, rows: RowList) -> Result<Vec<Row>, Fault> {
    db.context.target.differing(inserts(table, rows, &Version::copied(0), "page")).await
}
