//! Tables whose rows cannot be looked up on the other side, such as those without a key. Both
//! sides are read whole, once for each share of the rows that fits in memory.

use tokio::time::Instant;

use super::ROWS_PER_READING;
use super::balance::Balance;
use super::pair::{Expected, Pair};
use super::reading::{Entries, Entry, Reading, Suspect};
use super::report::{Kind, Mismatch, shown};
use super::sides::{Sides, pause};
use crate::db::driver::Aggregate;
use crate::mapping::canonical::digest;
use crate::model::{Fault, Row, RowView, Value};
use crate::retry::patiently;

const ROWS_PER_SHARE: u64 = 200_000;
/// A table that has changed between looks so many times is left to `cutover`.
const CHANGES: usize = 2;
/// However long they take, so many looks are given to a table.
const LOOKS: usize = 4;

pub enum Finding {
    Mismatches(Vec<Mismatch>),
    /// It never held still.
    Changing,
    /// The job's copy of it did not end.
    Copying,
}

#[derive(Clone, Copy)]
pub struct Share {
    pub number: u64,
    pub of: u64,
}

/// How many rows the source has, and into how many shares they are cut.
pub async fn measure(pair: &Pair) -> Result<(u64, u64), Fault> {
    let mut rows = 0;
    for member in &pair.members {
        let count = patiently(|| member.driver.aggregate(&member.table, &[(Aggregate::Rows, 0)]));
        rows += count.await?.iter().flatten().filter_map(|it| it.parse::<u64>().ok()).sum::<u64>();
    }
    Ok((rows, rows.div_ceil(ROWS_PER_SHARE).max(1)))
}

/// Puts one share of both sides on the balance.
pub async fn weigh(pair: &Pair, share: Share, balance: &mut Balance) -> Result<(), Fault> {
    read_source(pair, share, balance).await?;
    read_target(pair, share, balance).await
}

/// Compares one share of a table whose rows are known only by their contents.
///
/// The job copies such a table again some seconds after each change, so under writes it never
/// settles. It is waited for only as long as the source's rows stay the same.
pub async fn compare(
    sides: &Sides,
    pair: &Pair,
    share: Share,
    balance: &mut Balance,
) -> Result<Finding, Fault> {
    let (started, mut looks, mut changes, mut is_copying) = (Instant::now(), 0, 0, true);
    let (mut last_source, mut earlier, mut is_stuck) = (None, None, true);
    loop {
        let source = read_source(pair, share, balance).await?;
        let is_followed = sides.catch_up().await?;
        let is_settled = looks > 0 && sides.is_settled(pair).await?;
        read_target(pair, share, balance).await?;
        let now = (source, balance.clear().await?, sides.totals(pair).await?.read);
        if now.1.is_empty() || !is_followed || (is_settled && earlier.as_ref() == Some(&now)) {
            return Ok(Finding::Mismatches(describe(now.1)));
        }
        changes += usize::from(last_source.replace(source).is_some_and(|last| last != source));
        is_copying &= sides.is_copying(pair).await?;
        // A difference that nothing has moved is not one of timing.
        is_stuck &= earlier.as_ref().is_none_or(|earlier| *earlier == now);
        (earlier, looks) = (Some(now), looks + 1);
        if changes == CHANGES {
            return Ok(Finding::Changing);
        } else if !pause(started).await && looks >= LOOKS {
            return Ok(if is_copying || is_stuck { Finding::Copying } else { Finding::Changing });
        }
    }
}

/// Gives the sum of the entries' digests.
async fn read_source(pair: &Pair, share: Share, balance: &mut Balance) -> Result<u128, Fault> {
    let mut sum = 0_u128;
    for (index, member) in pair.members.iter().enumerate() {
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<Row>>(1);
        let (balance, sum) = (&mut *balance, &mut sum);
        let counting = async move {
            while let Some(mut rows) = receiver.recv().await {
                if member.table.key.is_empty() {
                    let numbered = |row: &Row| Row::of(row.iter().chain([Value::Int(0)]));
                    rows = rows.iter().map(numbered).collect();
                }
                let entries = pair.expect(index, rows).into_iter().map(|it| wanted(pair, it));
                let entries: Entries =
                    entries.filter(|it| share.has(it)).map(|it| (it, 1)).collect();
                *sum = entries.iter().fold(*sum, |sum, (entry, _)| sum.wrapping_add(entry.digest));
                balance.add(Reading::Known(entries)).await?;
            }
            Ok(())
        };
        tokio::try_join!(member.driver.read_all(&member.table, sender), counting)?;
    }
    Ok(sum)
}

async fn read_target(pair: &Pair, share: Share, balance: &mut Balance) -> Result<(), Fault> {
    let (columns, mut after) = (pair.columns(), None);
    loop {
        let rows = pair.scan(&pair.table, &columns, after.as_ref(), ROWS_PER_READING / 4).await?;
        let Some(last) = rows.last() else { return Ok(()) };
        after = Some(pair.key_of(last).to_row());
        let entries = rows.iter().map(|row| entry(pair, pair.canonical(row.view()).view()));
        let entries = entries.filter(|it| share.has(it)).map(|it| (it, -1));
        balance.add(Reading::Known(entries.collect())).await?;
    }
}

fn wanted(pair: &Pair, expected: Expected) -> Entry {
    let digest = expected.digest();
    match expected.row {
        Ok(row) => entry(pair, row.view()),
        Err(cause) if pair.is_numbered() => {
            named(format!("a row that cannot be converted: {cause}"), digest)
        }
        Err(_) => {
            let origin = expected.key.is_none().then_some(expected.origin);
            Entry { row: Suspect { key: expected.key, origin }, digest }
        }
    }
}

fn entry(pair: &Pair, row: RowView<'_>) -> Entry {
    if !pair.is_numbered() {
        let key = Some(row.split_at(pair.plan().key_len).0.to_row());
        return Entry { row: Suspect { key, origin: None }, digest: digest(row) };
    }
    let (names, columns) = (&pair.plan().layout.columns, pair.data_columns());
    let names: Vec<_> = columns.iter().map(|&column| names[column].clone()).collect();
    let data = row.pick(&columns);
    named(shown(&names, data.view()), digest(data.view()))
}

/// Nothing is looked up by such an entry, so its key is what a report calls the row.
fn named(name: String, digest: u128) -> Entry {
    Entry { row: Suspect { key: Some(Row::of([Value::Text(&name)])), origin: None }, digest }
}

fn describe(left: Entries) -> Vec<Mismatch> {
    let mut mismatches = Vec::new();
    for (entry, count) in left {
        let Some(Value::Text(name)) = entry.row.key.as_ref().map(|key| key.view().get(0)) else {
            continue;
        };
        let mismatch = Mismatch {
            kind: if count > 0 { Kind::Missing } else { Kind::Extra },
            key: name.to_owned(),
            columns: Vec::new(),
            cause: None,
            rereads: Vec::new(),
        };
        mismatches.extend(std::iter::repeat_n(mismatch, count.unsigned_abs() as usize));
    }
    mismatches
}

impl Share {
    fn has(self, entry: &Entry) -> bool {
        let name = entry.row.key.as_ref().map_or(0, |key| digest(key.view()));
        name as u64 % self.of == self.number
    }
}
