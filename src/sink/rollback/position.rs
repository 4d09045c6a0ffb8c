//! The way back's own tables in the old database. They change in the transactions that they tell of.
//!
//! One has a position row for each job. The other has a row for each change before that position
//! which is not applied and still matters. A checkpoint may lag behind both, so only they can say,
//! after a crash, which changes that are read again have to become letters again.

use std::collections::{BTreeMap, BTreeSet};

use super::RollbackError;
use crate::db::driver::{Column, Kind, POSITION_TABLE, REFUSAL_TABLE, Table, Writer, Writing};
use crate::db::stream::CommitTime;
use crate::model::{Fault, KeyPart, Reason, Refusal, Row, Value};

const FORMAT: i64 = 1;
const LONGEST_MESSAGE: usize = 1_000;
const JOB: (&str, &str) = ("job", "varchar(100)");

/// A change's commit time in nanoseconds, and its number there.
pub type Place = [u64; 2];

/// One job's rows.
pub struct Tables {
    job: String,
    positions: Table,
    refusals: Table,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// Rises with each run, and only the newest may write.
    pub generation: u64,
    /// How many transactions it has made in all. If it falls, the database went back in time.
    pub commits: u64,
    /// Every change up to this time has its outcome.
    pub through: CommitTime,
}

#[derive(Clone, Debug, Default)]
pub struct Refusals {
    /// Each with a digest of its row's table and key.
    by_place: BTreeMap<Place, (u128, Refusal)>,
    by_row: BTreeSet<(u128, Place)>,
}

fn define(name: &str, key: usize, columns: &[(&str, &str)]) -> Table {
    let column = |&(name, declared): &(&str, &str)| Column {
        name: name.into(),
        declared: declared.into(),
        kind: if declared == "bigint" { Kind::Int } else { Kind::Text { length: None } },
        ..Column::default()
    };
    Table {
        name: name.into(),
        columns: columns.iter().map(column).collect(),
        key: (0..key).map(|column| KeyPart { column, descending: false }).collect(),
        ..Table::default()
    }
}

fn definitions() -> [Table; 2] {
    let number = |name| (name, "bigint");
    let [format, generation, commits, nanos] =
        ["format", "generation", "commits", "commit_nanos"].map(number);
    let rest = [("row_digest", "varchar(32)"), ("reason", "varchar(32)"), ("message", "text")];
    [
        define(POSITION_TABLE, 1, &[JOB, format, generation, commits, nanos]),
        define(REFUSAL_TABLE, 3, &[&[JOB, nanos, number("change_number")][..], &rest].concat()),
    ]
}

fn int(number: u64) -> Value<'static> {
    Value::Int(number as i64)
}

fn number(row: &Row, at: usize) -> u64 {
    if let Value::Int(number) = row.view().get(at) { number as u64 } else { 0 }
}

fn text(row: &Row, at: usize) -> &str {
    if let Value::Text(text) = row.view().get(at) { text } else { "" }
}

/// The server has no cause to refuse what goes into these tables.
fn taken<T>(attempt: Result<T, Refusal>) -> Result<T, Fault> {
    attempt.map_err(|refusal| RollbackError::Altered(refusal.message).into())
}

impl Tables {
    /// `None` if either table is missing.
    pub async fn find(writer: &dyn Writer, job: &str) -> Result<Option<Self>, Fault> {
        let [mut positions, mut refusals] = definitions();
        for table in [&mut positions, &mut refusals] {
            let Some(name) = writer.find_own(&table.name).await? else { return Ok(None) };
            table.sql_name = name;
        }
        Ok(Some(Self { job: job.to_owned(), positions, refusals }))
    }

    /// Makes the tables and the job's position row, as far as they are missing.
    pub async fn create(writer: &dyn Writer, job: &str) -> Result<(), Fault> {
        for table in definitions() {
            if writer.find_own(&table.name).await?.is_none() {
                writer.create_own(&table).await?;
            }
        }
        let tables = Self::find(writer, job).await?.ok_or(RollbackError::Gone)?;
        let mut writing = writer.begin().await?;
        if tables.own_rows(&mut *writing, &tables.positions).await?.is_empty() {
            let (all, row) = (Vec::from_iter(0..5), tables.row(Position::default()));
            taken(writing.insert(&tables.positions, &all, &[row]).await?)?;
        }
        writing.commit().await
    }

    pub async fn has_position(&self, writer: &dyn Writer) -> Result<bool, Fault> {
        Ok(!self.own_rows(&mut *writer.begin().await?, &self.positions).await?.is_empty())
    }

    /// Removes the job's rows, and the tables too unless another job has rows there.
    pub async fn remove(self, writer: &dyn Writer) -> Result<(), Fault> {
        let mut writing = writer.begin().await?;
        for table in [&self.positions, &self.refusals] {
            let rows = self.own_rows(&mut *writing, table).await?;
            writing.delete(table, &rows).await?;
        }
        let formats = [Row::of([Value::Int(FORMAT)])];
        let others = taken(writing.lock(&self.positions, &[1], &formats).await?)?;
        writing.commit().await?;
        for table in [&self.refusals, &self.positions].into_iter().filter(|_| others.is_empty()) {
            writer.drop_own(table).await?;
        }
        Ok(())
    }

    async fn own_rows(&self, writing: &mut dyn Writing, table: &Table) -> Result<Vec<Row>, Fault> {
        taken(writing.lock(table, &[0], &[Row::of([Value::Text(&self.job)])]).await?)
    }

    fn row(&self, Position { generation, commits, through }: Position) -> Row {
        let job = Value::Text(&self.job);
        Row::of([job, Value::Int(FORMAT), int(generation), int(commits), int(through.0)])
    }

    /// No other transaction gets past this until this one ends.
    pub async fn lock(&self, writing: &mut dyn Writing) -> Result<Position, Fault> {
        let row =
            self.own_rows(writing, &self.positions).await?.pop().ok_or(RollbackError::Gone)?;
        let [format, generation, commits, through] = [1, 2, 3, 4].map(|at| number(&row, at));
        if format != FORMAT as u64 {
            return Err(RollbackError::Altered(format!("its format is {format}")).into());
        }
        Ok(Position { generation, commits, through: CommitTime(through) })
    }

    pub async fn set(&self, writing: &mut dyn Writing, position: Position) -> Result<(), Fault> {
        writing.update(&self.positions, &self.row(position)).await
    }

    pub async fn refusals(&self, writing: &mut dyn Writing) -> Result<Refusals, Fault> {
        let mut refusals = Refusals::default();
        for row in self.own_rows(writing, &self.refusals).await? {
            let digest = u128::from_str_radix(text(&row, 3), 16).unwrap_or_default();
            let reason = Reason::from_code(text(&row, 4)).unwrap_or(Reason::Refused);
            let place = [number(&row, 1), number(&row, 2)];
            refusals.insert(place, digest, Refusal::new(reason, text(&row, 5)));
        }
        Ok(refusals)
    }

    /// Stores what `refusals` now has at these places.
    pub async fn store(
        &self,
        writing: &mut dyn Writing,
        refusals: &Refusals,
        places: &BTreeSet<Place>,
    ) -> Result<(), Fault> {
        let key = |[at, number]: Place| [Value::Text(&self.job), int(at), int(number)];
        let keys = Vec::from_iter(places.iter().map(|place| Row::of(key(*place))));
        let old = taken(writing.lock(&self.refusals, &[0, 1, 2], &keys).await?)?;
        writing.delete(&self.refusals, &old).await?;
        let row = |place: &Place| {
            let (digest, Refusal { reason, message }) = refusals.by_place.get(place)?;
            // Any encoding holds these.
            let plain = |it: char| if it.is_ascii() && !it.is_control() { it } else { '?' };
            let message = String::from_iter(message.chars().take(LONGEST_MESSAGE).map(plain));
            let digest = format!("{digest:032x}");
            let texts = [&*digest, reason.code(), &message].map(Value::Text);
            Some(Row::of(key(*place).into_iter().chain(texts)))
        };
        let rows = Vec::from_iter(places.iter().filter_map(row));
        taken(writing.insert(&self.refusals, &Vec::from_iter(0..6), &rows).await?).map(drop)
    }
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.by_place.is_empty()
    }

    pub fn at(&self, place: &Place) -> Option<&Refusal> {
        self.by_place.get(place).map(|(_, refusal)| refusal)
    }

    /// The places of one row's, oldest first.
    pub fn of_row(&self, digest: u128) -> impl DoubleEndedIterator<Item = Place> {
        self.by_row.range((digest, [0; 2])..=(digest, [u64::MAX; 2])).map(|(_, place)| *place)
    }

    pub fn insert(&mut self, place: Place, digest: u128, refusal: Refusal) {
        self.by_place.insert(place, (digest, refusal));
        self.by_row.insert((digest, place));
    }

    /// Says whether there was one.
    pub fn remove(&mut self, place: &Place) -> bool {
        self.by_place.remove(place).is_some_and(|(digest, _)| self.by_row.remove(&(digest, *place)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::driver::own_definition;

    #[test]
    fn the_tables_keep_their_format() {
        let ddl = definitions().map(|it| format!("{} {}\n", it.name, own_definition(&it))).concat();
        assert_eq!(ddl, include_str!("../../../tests/golden/rollback-tables-1.txt"));
    }
}
