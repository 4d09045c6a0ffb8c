//! Takes each table through its stages, and saves how far it has come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use tokio::time::Instant;

use super::balance::Balance;
use super::pair::Pair;
use super::proof::{Proof, Proofs, Stage};
use super::reading::{Reading, Suspect};
use super::recheck::{Rechecked, judge_strays, recheck};
use super::report::{Mismatch, TableReport};
use super::sides::Sides;
use super::whole::{self, Finding};
use super::{ROWS_PER_READING, totals};
use crate::db::driver::KeyRange;
use crate::model::Fault;
use crate::retry::patiently;

/// Over all tables; the others go to files of their own.
const MOST_LISTED: usize = 20_000;
/// So many entries may wait for a second look.
const MOST_UNCANCELLED: usize = 20_000;
/// So many rows that may be extra share one scan of the source.
const MOST_STRAYS: usize = 100_000;
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// A second look waits for the job, so on a busy source saves are further apart.
const RECHECK_EVERY: Duration = Duration::from_secs(15);
const LOG_EVERY: Duration = Duration::from_secs(30);
const STILL_COPYING: &str = "the job is still copying it";
const OVERFLOW: &str = "verify/overflow/";

pub struct Walk<'a> {
    sides: &'a Sides,
    pub proofs: Proofs,
    /// The rows that never held still, by table.
    pub changing: BTreeMap<String, Vec<Suspect>>,
    strays: Vec<(Suspect, Mismatch)>,
    /// How many of the table's changes the job had read when this walk began to page through it.
    read_before: Option<u64>,
    with_totals: bool,
    progress: &'a ProgressBar,
    balance: Balance,
    saved: Instant,
    logged: Instant,
}

impl<'a> Walk<'a> {
    /// Goes on from `proofs`.
    pub async fn new(
        sides: &'a Sides,
        proofs: Proofs,
        with_totals: bool,
        progress: &'a ProgressBar,
    ) -> Result<Self, Fault> {
        let (balance, now) = (Balance::open().await?, Instant::now());
        Ok(Self {
            sides,
            proofs,
            changing: BTreeMap::new(),
            strays: Vec::new(),
            read_before: None,
            with_totals,
            progress,
            balance,
            saved: now,
            logged: now,
        })
    }

    pub async fn table(
        &mut self,
        name: &str,
        pair: &Result<Arc<Pair>, String>,
    ) -> Result<(), Fault> {
        self.progress.set_message(name.to_owned());
        let earlier = self.proofs.tables.remove(name);
        let proof = match pair {
            Ok(pair) if !self.sides.await_copy(pair).await? => not_compared(name, STILL_COPYING),
            Ok(pair) => self.finish(pair, earlier).await?,
            Err(cause) => not_compared(name, cause),
        };
        self.proofs.tables.insert(name.to_owned(), proof);
        Ok(())
    }

    async fn finish(&mut self, pair: &Arc<Pair>, earlier: Option<Proof>) -> Result<Proof, Fault> {
        self.read_before = None;
        let mut proof = match earlier.filter(|it| it.fingerprint == pair.fingerprint()) {
            Some(earlier) => earlier,
            None => self.begin(pair).await?,
        };
        if matches!(proof.next, Some(Stage::Share { .. })) {
            pair.trust.withdraw();
        }
        self.progress.inc(proof.report.rows);
        while let Some(stage) = proof.next.take() {
            let was_keyed = pair.is_keyed();
            self.step(pair, stage, &mut proof).await?;
            self.save_if_due(pair, &mut proof, was_keyed).await?;
            if is_void(pair, was_keyed) {
                self.balance.clear().await?;
                self.balance.take_rows();
                self.strays.clear();
                self.changing.remove(&pair.table.name);
                proof = match pair.trust.failure() {
                    Some(cause) => not_compared(&pair.table.name, cause),
                    None => self.begin(pair).await?,
                };
            }
        }
        Ok(proof)
    }

    async fn begin(&mut self, pair: &Pair) -> Result<Proof, Fault> {
        for old in self.sides.state.list(&overflow_folder(pair)).await? {
            self.sides.state.delete(&old.name).await?;
        }
        let mut report = TableReport::new(&pair.table.name);
        let next = if pair.is_keyed() {
            self.read_before = Some(self.sides.totals(pair).await?.read);
            Stage::Source { member: 0, after: None }
        } else {
            let of;
            (report.rows, of) = whole::measure(pair).await?;
            Stage::Share { number: 0, of }
        };
        Ok(Proof { fingerprint: pair.fingerprint(), next: Some(next), report })
    }

    /// Does a little, and leaves in the proof what comes next.
    async fn step(
        &mut self,
        pair: &Arc<Pair>,
        stage: Stage,
        proof: &mut Proof,
    ) -> Result<(), Fault> {
        proof.next = match stage {
            Stage::Source { member, .. } if member >= pair.members.len() => {
                Some(Stage::Target { after: None })
            }
            Stage::Source { member, after } => {
                let (source, rest) = (&pair.members[member], KeyRange { after, through: None });
                let last =
                    patiently(|| source.driver.nth_key(&source.table, &rest, ROWS_PER_READING))
                        .await?;
                let range = KeyRange { through: last.clone(), ..rest };
                self.balance.add(Reading::Range { pair: pair.clone(), member, range }).await?;
                Some(Stage::Source { member: member + usize::from(last.is_none()), after: last })
            }
            Stage::Target { after } => {
                let columns = &pair.columns()[..pair.identifying_columns()];
                let rows =
                    pair.scan(&pair.table, columns, after.as_ref(), ROWS_PER_READING).await?;
                let last = rows.last().filter(|_| rows.len() == ROWS_PER_READING);
                let after = last.map(|row| pair.key_of(row).to_row());
                self.balance.add(Reading::Strays { pair: pair.clone(), rows }).await?;
                Some(if after.is_some() { Stage::Target { after } } else { Stage::Totals })
            }
            Stage::Share { number, of } => {
                let share = whole::Share { number, of };
                if !pair.is_numbered() {
                    whole::weigh(pair, share, &mut self.balance).await?;
                    self.settle(pair, &mut proof.report).await?;
                } else {
                    let report = &mut proof.report;
                    match whole::compare(self.sides, pair, share, &mut self.balance).await? {
                        Finding::Mismatches(found) => self.record(pair, found, report).await?,
                        Finding::Changing => report.changing += report.rows.div_ceil(of).max(1),
                        Finding::Copying => report.error = Some(STILL_COPYING.into()),
                    }
                }
                Some(if number + 1 < of {
                    Stage::Share { number: number + 1, of }
                } else {
                    Stage::Totals
                })
            }
            Stage::Totals => {
                self.settle(pair, &mut proof.report).await?;
                self.settle_strays(pair, &mut proof.report).await?;
                let report = &mut proof.report;
                let is_restless = pair.is_numbered() && report.changing > 0;
                if self.with_totals && report.is_equal() && !is_restless {
                    report.totals = totals::compare(self.sides, pair).await?.unwrap_or_default();
                    self.check_pages(pair, report).await?;
                }
                None
            }
        };
        self.count_rows(&mut proof.report);
        Ok(())
    }

    /// A table that nobody wrote must have as many rows as its pages gave. If not, they follow
    /// another order than its keys compare in, and it is read whole instead.
    async fn check_pages(&self, pair: &Pair, report: &TableReport) -> Result<(), Fault> {
        let counted = report.totals.iter().find(|total| total.name == totals::ROWS);
        if pair.is_keyed() && counted.is_some_and(|it| it.source != report.rows.to_string()) {
            self.sides.catch_up().await?;
            if self.read_before == Some(self.sides.totals(pair).await?.read) {
                pair.trust.withdraw();
            }
        }
        Ok(())
    }

    /// A saved stage must have no row before it that is still to be judged.
    async fn save_if_due(
        &mut self,
        pair: &Pair,
        proof: &mut Proof,
        was_keyed: bool,
    ) -> Result<(), Fault> {
        let (size, waited) = (self.balance.size(), self.saved.elapsed());
        if size < MOST_UNCANCELLED && waited < if size == 0 { SAVE_EVERY } else { RECHECK_EVERY } {
            return Ok(());
        }
        self.settle(pair, &mut proof.report).await?;
        if self.strays.len() >= MOST_STRAYS {
            self.settle_strays(pair, &mut proof.report).await?;
        }
        if self.strays.is_empty() && !is_void(pair, was_keyed) {
            self.proofs.tables.insert(pair.table.name.clone(), proof.clone());
            self.proofs.save(&self.sides.state).await?;
            self.proofs.tables.remove(&pair.table.name);
        }
        self.saved = Instant::now();
        if self.logged.elapsed() > LOG_EVERY {
            tracing::info!("verifying {}: {} rows so far", pair.table.name, proof.report.rows);
            self.logged = self.saved;
        }
        Ok(())
    }

    async fn settle(&mut self, pair: &Pair, report: &mut TableReport) -> Result<(), Fault> {
        let verdict = recheck(self.sides, pair, &mut self.balance).await?;
        self.take(pair, verdict, report).await
    }

    async fn settle_strays(&mut self, pair: &Pair, report: &mut TableReport) -> Result<(), Fault> {
        let verdict = judge_strays(pair, std::mem::take(&mut self.strays)).await?;
        self.take(pair, verdict, report).await
    }

    async fn take(
        &mut self,
        pair: &Pair,
        verdict: Rechecked,
        report: &mut TableReport,
    ) -> Result<(), Fault> {
        report.changing += verdict.changing.len() as u64;
        self.changing.entry(pair.table.name.clone()).or_default().extend(verdict.changing);
        self.strays.extend(verdict.strays);
        if verdict.is_undecided && pair.is_logged() {
            report.error = Some("the job kept copying or mending its rows".into());
        }
        self.count_rows(report);
        self.record(pair, verdict.mismatches, report).await
    }

    fn count_rows(&self, report: &mut TableReport) {
        let rows = self.balance.take_rows();
        report.rows += rows;
        self.progress.inc(rows);
    }

    async fn record(
        &self,
        pair: &Pair,
        mut found: Vec<Mismatch>,
        report: &mut TableReport,
    ) -> Result<(), Fault> {
        found.iter().for_each(|mismatch| report.count(mismatch));
        let others: usize = self.proofs.tables.values().map(|it| it.report.listed.len()).sum();
        let room = MOST_LISTED.saturating_sub(others + report.listed.len());
        let overflow = found.split_off(room.min(found.len()));
        report.listed.append(&mut found);
        if !overflow.is_empty() {
            let line =
                |it| format!("{}\n", serde_json::json!(Mismatch { rereads: Vec::new(), ..it }));
            let name = format!("{}{:06}.json", overflow_folder(pair), report.overflow.len());
            let lines: String = overflow.into_iter().map(line).collect();
            self.sides.state.write(&name, lines.into()).await?;
            report.overflow.push(self.sides.state.location(&name));
        }
        Ok(())
    }
}

/// Whether what was found of the table so far rests on keys that have since proved unsound.
fn is_void(pair: &Pair, was_keyed: bool) -> bool {
    pair.trust.failure().is_some() || was_keyed != pair.is_keyed()
}

fn overflow_folder(pair: &Pair) -> String {
    let name =
        percent_encoding::utf8_percent_encode(&pair.table.name, percent_encoding::NON_ALPHANUMERIC);
    format!("{OVERFLOW}{name}/")
}

fn not_compared(table: &str, cause: &str) -> Proof {
    let report = TableReport { error: Some(cause.to_owned()), ..TableReport::new(table) };
    Proof { fingerprint: String::new(), next: None, report }
}
