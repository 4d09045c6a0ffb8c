//! Takes one table through its stages, and saves how far it has come.
//!
//! The first pass over a table with keys finds the rows that may differ. The two sides order keys
//! differently, so each is paged in its own order, and the other is asked for the keys that were met.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::compare::{Candidate, Unequal, compare, find_again, keys_of};
use super::pair::{Expected, Pair};
use super::recheck::recheck;
use super::report::{Mismatch, TableReport};
use super::resume::{Stage, TableState, Verification};
use super::sides::Sides;
use super::totals::{self, Totaller};
use super::whole::{self, Contents, Share};
use super::{Options, ROWS_PER_PAGE};
use crate::db::driver::{FirstRows, KeyRange, LiveError, Page};
use crate::model::{Fault, Row};
use crate::retry::patiently;

const PAGES_IN_FLIGHT: usize = 6;
const PAGE_BYTES: usize = 4 << 20;
/// Over all tables; the others go to files of their own.
const MOST_LISTED: usize = 20_000;
/// So many rows may wait to be rechecked.
const MOST_CANDIDATES: usize = 20_000;
/// So many rows that may be extra share one scan of the source.
const MOST_UNMATCHED: usize = 100_000;
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// A recheck waits for the job, so on a busy source saves are further apart.
const RECHECK_EVERY: Duration = Duration::from_secs(15);
const LOG_EVERY: Duration = Duration::from_secs(30);
const STILL_COPYING: &str = "the job is still copying it";

struct Walk<'a> {
    sides: &'a Sides,
    options: &'a Options,
    /// The other tables.
    verification: &'a mut Verification,
    pair: &'a Arc<Pair>,
    was_keyed: bool,
    state: TableState,
    pages: JoinSet<Scanned>,
    candidates: BTreeSet<Candidate>,
    unmatched: Vec<Unequal>,
    /// How many of the table's changes the job had read when this walk began to page through it.
    read_before: Option<u64>,
    logged: Instant,
}

/// Compares a table, from where `verification` has left it.
pub async fn table(
    sides: &Sides,
    options: &Options,
    verification: &mut Verification,
    pair: &Arc<Pair>,
) -> Result<TableState, Fault> {
    let name = &pair.table.name;
    let mut earlier = verification.tables.remove(name);
    earlier.take_if(|it| it.fingerprint != pair.fingerprint());
    if !sides.await_copy(pair).await? {
        return Ok(TableState::not_compared(name, STILL_COPYING));
    }
    if matches!(earlier, Some(TableState { next: Some(Stage::Share(_)), .. })) {
        pair.require_scans();
    }
    // It starts over, with scans, if the table's keys prove unfit for look-ups.
    loop {
        if let Some(cause) = pair.failure.get() {
            return Ok(TableState::not_compared(name, cause));
        }
        let (state, read_before) = match earlier.take() {
            Some(state) => (state, None),
            None => (begin(sides, pair).await?, Some(sides.totals(pair).await?.read)),
        };
        options.progress.inc(state.report.rows);
        let mut walk = Walk {
            sides,
            options,
            verification,
            pair,
            was_keyed: pair.is_keyed(),
            state,
            pages: JoinSet::new(),
            candidates: BTreeSet::new(),
            unmatched: Vec::new(),
            read_before,
            logged: Instant::now(),
        };
        while let Some(stage) = walk.state.next.take().filter(|_| !walk.is_void()) {
            walk.state.next = walk.step(stage).await?;
            walk.save_if_due().await?;
        }
        if !walk.is_void() {
            return Ok(walk.state);
        }
    }
}

async fn begin(sides: &Sides, pair: &Pair) -> Result<TableState, Fault> {
    for old in sides.state.list(&overflow_folder(pair)).await? {
        sides.state.delete(&old.name).await?;
    }
    let mut report = TableReport::new(&pair.table.name);
    let mut next = Stage::Source { member: 0, after: None };
    if !pair.is_keyed() {
        let (rows, of) = whole::measure(pair).await?;
        (report.rows, next) = (rows, Stage::Share(Share { number: 0, of }));
    }
    Ok(TableState {
        fingerprint: pair.fingerprint(),
        next: Some(next),
        report,
        ..TableState::default()
    })
}

impl Walk<'_> {
    fn is_void(&self) -> bool {
        self.pair.has_lost_keys(self.was_keyed)
    }

    /// Does a little, and gives what comes next.
    async fn step(&mut self, stage: Stage) -> Result<Option<Stage>, Fault> {
        let pair = self.pair;
        self.join_pages(PAGES_IN_FLIGHT - 1).await?;
        Ok(Some(match stage {
            Stage::Source { member, .. } if member >= pair.members.len() => {
                Stage::Target { after: None }
            }
            Stage::Source { member, after } => {
                let (source, rest) = (&pair.members[member], KeyRange { after, through: None });
                let first = FirstRows { table: &source.table, range: &rest, rows: ROWS_PER_PAGE };
                let last = patiently(|| source.driver.nth_key(first)).await?;
                let range = KeyRange { through: last.clone(), ..rest };
                self.pages.spawn(source_range(pair.clone(), member, range));
                Stage::Source { member: member + usize::from(last.is_none()), after: last }
            }
            Stage::Target { after } => {
                let columns = &pair.columns()[..pair.identifying_columns()];
                let rows = pair.scan_target(columns, after.as_ref(), ROWS_PER_PAGE).await?;
                let last = rows.last().filter(|_| rows.len() == ROWS_PER_PAGE);
                let after = last.map(|row| pair.key_of(row).to_row());
                self.pages.spawn(target_page(pair.clone(), rows));
                if after.is_some() { Stage::Target { after } } else { Stage::Totals }
            }
            Stage::Share(share) => {
                self.compare_share(share).await?;
                let next = Share { number: share.number + 1, ..share };
                if next.number < next.of { Stage::Share(next) } else { Stage::Totals }
            }
            Stage::Totals => {
                if self.state.reading.is_none() {
                    self.recheck(true).await?;
                }
                self.compare_totals().await?;
                return Ok(self.state.reading.as_ref().map(|_| Stage::Totals));
            }
        }))
    }

    /// Waits until no more than `most` pages are being compared.
    async fn join_pages(&mut self, most: usize) -> Result<(), Fault> {
        while self.pages.len() > most
            && let Some(page) = self.pages.join_next().await
        {
            let (candidates, rows) = page.map_err(|it| LiveError::Failed(it.to_string()))??;
            self.candidates.extend(candidates);
            self.state.report.rows += rows;
            self.options.progress.inc(rows);
        }
        Ok(())
    }

    async fn compare_share(&mut self, share: Share) -> Result<(), Fault> {
        if !self.pair.is_numbered() {
            self.candidates.extend(share.candidates(self.pair).await?);
            return self.recheck(false).await;
        }
        let report = &mut self.state.report;
        match share.compare_contents(self.sides, self.pair).await? {
            Contents::Compared(mismatches) => self.record(mismatches).await?,
            Contents::Changing => report.changing += report.rows.div_ceil(share.of).max(1),
            Contents::Copying => report.error = Some(STILL_COPYING.into()),
        }
        Ok(())
    }

    /// Adds one range to the totals.
    async fn compare_totals(&mut self) -> Result<(), Fault> {
        let (sides, pair, report) = (self.sides, self.pair, &mut self.state.report);
        let is_changing = pair.is_numbered() && report.changing > 0;
        let totaller = Totaller { sides, pair, rows: report.rows };
        let reading = self.state.reading.take().or_else(|| totaller.begin());
        let is_wanted = self.options.totals && report.is_equal() && !is_changing;
        let Some(mut reading) = reading.filter(|_| is_wanted) else { return Ok(()) };
        let Some(totals) = totaller.advance(&mut reading).await? else {
            self.state.reading = Some(reading);
            return Ok(());
        };
        report.totals = totals;
        // A table that nobody wrote must have as many rows as its pages gave. If not, they follow
        // another order than its keys compare in, and it is read whole instead.
        let counted = report.totals.iter().find(|total| total.name == totals::ROWS);
        if pair.is_keyed() && counted.is_some_and(|it| it.source != report.rows.to_string()) {
            sides.catch_up().await?;
            if self.read_before == Some(sides.totals(pair).await?.read) {
                pair.require_scans();
            }
        }
        Ok(())
    }

    /// A saved stage must have no row before it that is still to be judged.
    async fn save_if_due(&mut self) -> Result<(), Fault> {
        let interval = if self.candidates.is_empty() { SAVE_EVERY } else { RECHECK_EVERY };
        if self.candidates.len() < MOST_CANDIDATES && self.verification.saved.elapsed() < interval {
            return Ok(());
        }
        self.recheck(false).await?;
        if self.unmatched.is_empty() && !self.is_void() {
            self.verification.save(&self.sides.state, &self.state).await?;
        }
        self.verification.saved = Instant::now();
        if self.logged.elapsed() > LOG_EVERY {
            let (table, rows) = (&self.pair.table.name, self.state.report.rows);
            tracing::info!("verifying {table}: {rows} rows so far");
            self.logged = Instant::now();
        }
        Ok(())
    }

    /// Judges every candidate so far. Until the end, rows that may be extra are saved up for a scan.
    async fn recheck(&mut self, is_end: bool) -> Result<(), Fault> {
        self.join_pages(0).await?;
        let candidates = std::mem::take(&mut self.candidates);
        let mut found = recheck(self.sides, self.pair, candidates).await?;
        self.unmatched.append(&mut found.unmatched);
        if is_end || self.unmatched.len() >= MOST_UNMATCHED {
            found.unmatched = std::mem::take(&mut self.unmatched);
            found.confirm_extra(self.pair).await?;
        }
        if found.is_unsettled && self.pair.is_logged() {
            self.state.report.error = Some("the job kept copying or mending its rows".into());
        }
        self.state.report.changing += found.changing.len() as u64;
        self.state.changing.extend(found.changing);
        self.record(found.mismatches).await
    }

    async fn record(&mut self, mut found: Vec<Mismatch>) -> Result<(), Fault> {
        let (report, others) = (&mut self.state.report, self.verification.tables.values());
        found.iter().for_each(|mismatch| report.count(mismatch));
        let listed = others.map(|it| it.report.listed.len()).sum::<usize>() + report.listed.len();
        let overflow = found.split_off(MOST_LISTED.saturating_sub(listed).min(found.len()));
        report.listed.append(&mut found);
        if !overflow.is_empty() {
            let line =
                |it| format!("{}\n", serde_json::json!(Mismatch { rereads: Vec::new(), ..it }));
            let name = format!("{}{:06}.json", overflow_folder(self.pair), report.overflow.len());
            let lines: String = overflow.into_iter().map(line).collect();
            self.sides.state.write(&name, lines.into()).await?;
            report.overflow.push(self.sides.state.location(&name));
        }
        Ok(())
    }
}

fn overflow_folder(pair: &Pair) -> String {
    format!("verify/overflow/{}/", utf8_percent_encode(&pair.table.name, NON_ALPHANUMERIC))
}

/// The rows that may differ, and how many rows of the source were read.
type Scanned = Result<(Vec<Candidate>, u64), Fault>;

/// Compares a range of a member's keys with the target's rows for them.
async fn source_range(pair: Arc<Pair>, index: usize, mut range: KeyRange) -> Scanned {
    let (member, mut candidates, mut count) = (&pair.members[index], Vec::new(), 0);
    let origin_of = |row: &Row| pair.origin_of(index, row);
    loop {
        // Rows that were added since the range was cut make it longer.
        let first =
            FirstRows { table: &member.table, range: &range.clone(), rows: 2 * ROWS_PER_PAGE };
        let read = || patiently(|| member.driver.read_page(first, PAGE_BYTES));
        let Page { rows, more } = read().await?;
        let rows = rows.into_rows();
        range.after = rows.last().map(|row| origin_of(row).key);
        count += rows.len() as u64;
        let expected = pair.expect(index, rows);
        let rows: Vec<_> = expected.iter().map(Expected::candidate).collect();
        let held = pair.read_target(&keys_of(&rows)).await?;
        let unequal = compare(&pair, &rows, &expected, &held);
        // These will be looked up, and one that is not found then counts as deleted.
        let origins = unequal.iter().filter_map(|it| it.row.origin.clone()).collect();
        let again = || async { Ok(read().await?.rows.into_rows().iter().map(origin_of).collect()) };
        find_again(&pair, origins, again).await?;
        candidates.extend(unequal.into_iter().map(|it| it.row));
        if !more {
            return Ok((candidates, count));
        }
    }
}

/// Finds those of the target's rows that no row of the source becomes, or more than one.
async fn target_page(pair: Arc<Pair>, rows: Vec<Row>) -> Scanned {
    let origins: Vec<_> = rows.iter().flat_map(|row| pair.origins_of(row)).collect();
    let known = pair.read_source_keys(&origins).await?;
    let mut claims = HashMap::<_, Vec<_>>::new();
    known.iter().for_each(|(origin, key)| claims.entry(key.view()).or_default().push(origin));
    let keys = rows.iter().map(|row| pair.key_of(row));
    let mut keys: Vec<_> =
        keys.filter(|key| !claims.contains_key(key)).map(|it| it.to_row()).collect();

    // Where the rows that claim one key are not all alike, the source's pass has found one already.
    let rivals = claims.into_values().filter(|claims| claims.len() > 1).flatten().cloned();
    let mut forms = HashMap::<_, HashSet<_>>::new();
    for rival in pair.read_source(&Vec::from_iter(rivals)).await? {
        forms.entry(rival.key.clone()).or_default().insert(rival.digest());
    }
    keys.extend(forms.into_iter().filter_map(|(key, forms)| key.filter(|_| forms.len() == 1)));
    Ok((keys.into_iter().map(Candidate::in_target).collect(), 0))
}
