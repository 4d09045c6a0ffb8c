//! Compares a live source with its target, row by row, while both are being written.
//!
//! # Why a table that is reported equal is equal
//!
//! - **Both sides are read afresh.** Nothing that the job believes is used, but for its mapping and
//!   its conversions. A fault in those would cancel itself, so each server also works out counts
//!   and sums that do not pass through them (`totals`).
//! - **Both sides are read in full.** Paging the source finds missing and different rows, and paging
//!   the target finds extra rows and keys that two rows share (`walk`). Where a key does not lead
//!   to its counterpart, the two sides are compared as multisets instead (`whole`).
//! - **An absence is never inferred from a look-up alone** (`compare`).
//!
//! # Why a mismatch is real
//!
//! The target trails the source, so the first pass only yields candidates. One is a mismatch once it
//! has held still on both sides while the job caught up (`recheck`). A row that never holds still
//! is counted as changing: each row is equal as of some moment, and only `cutover` proves that all
//! are at the same one.

pub(super) mod compare;
mod page;
pub(super) mod pair;
mod ranges;
pub(super) mod recheck;
mod report;
pub(super) mod resume;
pub(super) mod sides;
mod totals;
mod walk;
mod way_back;
mod whole;

use std::collections::BTreeMap;

use indicatif::ProgressBar;

pub use report::{Mismatch, Report, TableReport};

use crate::config::{PipelineFile, nearest};
use crate::db::driver::LiveError;
use crate::model::{Fault, Row, distinct};
use crate::run::{Request, reverse, status, submit};
use crate::source::live::Command;
use crate::store::Store;
use page::Page;
use report::Kind;
use resume::{TableState, Verification};
use sides::Sides;

const ROWS_PER_PAGE: usize = 2_000;

#[derive(Clone, Debug)]
pub struct Options {
    /// By the source's or the target's name; all if empty.
    pub tables: Vec<String>,
    pub repair: bool,
    /// Also compares counts and sums that each server works out.
    pub totals: bool,
    /// Does not go on from a verification that was cut short.
    pub restart: bool,
    /// Counts the source's rows.
    pub progress: ProgressBar,
}

pub async fn verify(file: &PipelineFile, options: &Options) -> Result<Report, Fault> {
    let noticed = noticed(file, options).await?;
    let mut sides = Sides::open(file, false).await?;
    let tables = select(&sides, &options.tables)?;
    let mut found = compare(&sides, &tables, options).await?;
    let before: u64 = found.values().map(|it| it.report.mismatches()).sum();
    if options.repair && before > 0 {
        let mended = repair(&sides, &found).await?;
        // The first run of a job makes the shadow tables.
        sides = Sides::open(file, true).await?;
        sides.catch_up().await?;
        for pair in mended.iter().filter_map(|table| sides.pairs.get(table)).flatten() {
            while !sides.await_settled(pair).await? && sides.is_copying(pair).await? {
                tracing::info!("waiting for the job to copy {} again", pair.table.name);
            }
        }
        found.extend(compare(&sides, &mended, options).await?);
    }
    let resumed = found.values().any(|it| it.is_resumed);
    let reports = found.into_values().map(|it| conclude(&sides, it.report));
    let mut report = Report::of(&file.name, reports.collect());
    report.repaired = before.saturating_sub(report.mismatches);
    report.not_compared = sides.pairs.keys().filter(|it| !tables.contains(it)).cloned().collect();
    report.resumed = resumed;
    report.note(&sides.state).await?;
    if let Some(noticed) = noticed.filter(|_| report.equal && report.changing == 0) {
        let command = serde_json::json!(reverse::Command::Verified { noticed });
        submit(file, Request::Source(command)).await?;
    }
    Ok(report)
}

/// How many things the way back has noticed, if there are some that this verification can clear.
async fn noticed(file: &PipelineFile, options: &Options) -> Result<Option<u64>, Fault> {
    if !file.is_reversed {
        return Ok(None);
    } else if options.repair {
        let message = "the job flows back, and `--repair` only writes to Spanner. Write each row that \
            differs again in Spanner, or mend it in the old database";
        return Err(LiveError::Settings(message.into()).into());
    }
    let status = status(file).await?;
    let saved = reverse::Saved::read(status.position.as_ref())?;
    let can_clear = !status.sealed && options.tables.is_empty() && !saved.notices.is_empty();
    Ok(can_clear.then_some(saved.noticed))
}

/// The job copies a table that the log lacks, or that has no key, again after each change. Unless
/// that has come to rest, a row that was lost cannot be told from one that is on its way.
fn conclude(sides: &Sides, mut report: TableReport) -> TableReport {
    let pair = sides.pairs.get(&report.table).and_then(|pair| pair.as_ref().ok());
    if report.changing > 0 && pair.is_some_and(|pair| !pair.is_logged() || pair.is_numbered()) {
        report.error.get_or_insert(report::UNSETTLED.into());
    }
    report
}

/// Writes `verify.json` and `verify.html`, and says where they are.
pub async fn publish(report: &Report, folder: &Store) -> Result<[String; 2], Fault> {
    let names = ["verify.json", "verify.html"];
    folder.write(names[0], format!("{:#}\n", serde_json::json!(report)).into()).await?;
    folder.write(names[1], Page(report).to_string().into()).await?;
    Ok(names.map(|name| folder.location(name)))
}

/// Compares these tables of the target.
pub(super) async fn compare(
    sides: &Sides,
    tables: &[String],
    options: &Options,
) -> Result<BTreeMap<String, TableState>, Fault> {
    // The way back's notices are cleared only by rows that are compared after them.
    let resumed = if options.restart || sides.file.is_reversed { &[] } else { tables };
    let mut verification = Verification::resume(&sides.state, resumed).await?;
    if !verification.tables.is_empty() {
        tracing::info!("going on from a verification that was cut short");
    }
    let pairs = || sides.pairs.iter().filter(|(name, _)| tables.contains(name));
    let members = pairs().flat_map(|(_, pair)| pair).flat_map(|pair| &pair.members);
    options.progress.reset();
    options.progress.set_length(members.filter_map(|member| member.table.estimated_rows).sum());
    for (name, pair) in pairs() {
        options.progress.set_message(name.clone());
        let state = match pair {
            Ok(pair) => walk::table(sides, options, &mut verification, pair).await?,
            Err(cause) => TableState::not_compared(name, cause),
        };
        verification.tables.insert(name.clone(), state);
    }
    options.progress.finish_and_clear();
    verification.finish(&sides.state).await
}

/// The target's names for the tables that a user named.
fn select(sides: &Sides, wanted: &[String]) -> Result<Vec<String>, Fault> {
    if wanted.is_empty() {
        return Ok(sides.pairs.keys().cloned().collect());
    }
    let find = |name: &String| {
        let by_source = sides.pairs.iter().find(|(_, pair)| {
            pair.iter().flat_map(|pair| &pair.members).any(|member| member.table.name == *name)
        });
        let found =
            by_source.or_else(|| sides.pairs.iter().find(|it| it.0.eq_ignore_ascii_case(name)));
        found.map(|(table, _)| table.clone()).ok_or_else(|| {
            let known: Vec<_> = sides.pairs.keys().map(String::as_str).collect();
            let hint = nearest(name, known).map(|near| format!("; did you mean `{near}`?"));
            let message = format!("the job migrates no table `{name}`{}", hint.unwrap_or_default());
            LiveError::Settings(message).into()
        })
    };
    wanted.iter().map(find).collect()
}

/// Has the job read the rows that differ again, or the whole table where they are not all known.
/// Gives the tables that it touched.
async fn repair(sides: &Sides, found: &BTreeMap<String, TableState>) -> Result<Vec<String>, Fault> {
    let (mut commands, mut recopy, mut mended) = (Vec::new(), Vec::new(), Vec::new());
    for (name, TableState { report, .. }) in found.iter().filter(|it| it.1.report.mismatches() > 0)
    {
        let Some(Ok(pair)) = sides.pairs.get(name) else { continue };
        mended.push(name.clone());
        // A row of the source whose key cannot be converted may be any of those that seem extra.
        let is_unplaced = |it: &Mismatch| it.kind == Kind::Missing && it.cause.is_some();
        let keeps_extras = !pair.is_keyed() && report.listed.iter().any(is_unplaced);
        let mendable = || report.listed.iter().filter(|it| !keeps_extras || it.kind != Kind::Extra);
        for (index, member) in pair.members.iter().enumerate() {
            let table = &member.table;
            let rereads = mendable().flat_map(|mismatch| &mismatch.rereads);
            let own = rereads.filter(|reread| reread.member == index);
            let keys: Vec<Row> = own.filter_map(|reread| reread.key.clone()).collect();
            // A new copy deletes extra rows, for which the target's keys must lead to the source's.
            if pair.is_numbered() || (pair.is_keyed() && !report.overflow.is_empty()) {
                recopy.push(table.name.clone());
            } else if !keys.is_empty() {
                let (shard, table) = (table.shard.clone(), table.name.clone());
                commands.push(Command::Reread { shard, table, keys });
            }
        }
    }
    commands.extend((!recopy.is_empty()).then_some(Command::Recopy { tables: distinct(recopy) }));
    for command in commands {
        submit(&sides.file, Request::Source(command.to_json())).await?;
    }
    Ok(mended)
}
