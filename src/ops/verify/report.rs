//! What a verification found.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::db::driver::cells;
use crate::model::{Fault, Row, RowView, Timestamp, Value};
use crate::run::state::Verification;
use crate::store::Store;

/// Longer values are cut to this many characters.
const LONGEST_VALUE: usize = 120;
const LONGEST_KEY: usize = 400;
pub(super) const UNSETTLED: &str = "the job copies it again after each change, and it never settled. \
    Verify it while it is not written, or leave it to `cutover`";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub job: String,
    pub finished: String,
    /// Whether each of `tables` was compared, and none differs.
    pub equal: bool,
    /// The job's other tables, which `--table` left out.
    pub not_compared: Vec<String>,
    /// It went on from a verification that was cut short, so some rows were compared by that one.
    pub resumed: bool,
    /// Rows of the source that were compared.
    pub rows: u64,
    /// Keys that differ.
    pub mismatches: u64,
    /// Rows that changed too often to be compared.
    pub changing: u64,
    /// Mismatches that `--repair` found and that are gone now.
    pub repaired: u64,
    pub tables: Vec<TableReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableReport {
    /// The target's name for it.
    pub table: String,
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    pub changing: u64,
    /// The first of its mismatches.
    pub listed: Vec<Mismatch>,
    /// Where the others are, a JSON object a line.
    pub overflow: Vec<String>,
    /// Empty if rows differ, the mapping filters them, or the totals never held still.
    pub totals: Vec<Total>,
    /// Why it could not be compared.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The source has it, and the target does not.
    Missing,
    Extra,
    Different,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mismatch {
    pub kind: Kind,
    pub key: String,
    pub columns: Vec<Difference>,
    /// Why the source's row cannot be converted.
    pub cause: Option<String>,
    /// What a repair reads again. No report shows it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rereads: Vec<Reread>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reread {
    pub member: usize,
    #[serde(with = "cells::optional")]
    pub key: Option<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub column: String,
    pub source: String,
    pub target: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Total {
    pub name: String,
    pub source: String,
    pub target: String,
}

impl Report {
    pub fn of(job: &str, mut tables: Vec<TableReport>) -> Self {
        tables.sort_by(|one, other| one.table.cmp(&other.table));
        tables.iter_mut().flat_map(|table| &mut table.listed).for_each(|it| it.rereads.clear());
        Self {
            job: job.to_owned(),
            finished: Timestamp::new(Timestamp::now().seconds(), 0).to_string(),
            equal: tables.iter().all(TableReport::is_equal),
            rows: tables.iter().map(|table| table.rows).sum(),
            mismatches: tables.iter().map(TableReport::mismatches).sum(),
            changing: tables.iter().map(|table| table.changing).sum(),
            tables,
            ..Self::default()
        }
    }

    /// What it shows, and no more than that.
    pub fn verdict(&self) -> String {
        let failed = self.tables.iter().filter(|table| table.error.is_some()).count();
        let differing = self.tables.iter().filter(|table| !table.is_equal()).count() - failed;
        let (compared, all) =
            (self.tables.len() - failed, self.tables.len() + self.not_compared.len());
        let tables = if all == 1 { "table" } else { "tables" };
        let mut verdict = match differing {
            0 if compared == all && self.changing == 0 => "The target equals the source.".into(),
            0 if compared == 0 => "No table was compared.".into(),
            0 if compared == all => "No row that held still differs.".into(),
            0 => format!("No difference in {compared} of {all} {tables}."),
            _ => format!("The target differs from the source in {differing} of {all} {tables}."),
        };
        if (1..all).contains(&compared) {
            let rest = all - compared;
            verdict += &format!(" {rest} {} not compared.", if rest == 1 { "was" } else { "were" });
        }
        if self.changing > 0 {
            verdict +=
                &format!(" {} rows kept changing, and are left to `cutover`.", self.changing);
        }
        if self.resumed {
            verdict += " This went on from a verification that was cut short, so some rows were \
                compared earlier; `--restart` compares them all again.";
        }
        verdict
    }

    /// Leaves it for the job's state.
    pub async fn note(&self, state: &Store) -> Result<(), Fault> {
        let differing = self.tables.iter().filter(|it| !it.is_equal() && !it.is_unsettled());
        let differing =
            BTreeMap::from_iter(differing.map(|it| (it.table.clone(), it.mismatches())));
        let note = Verification {
            finished: self.finished.clone(),
            equal: differing.is_empty(),
            complete: self.not_compared.is_empty(),
            rows: self.rows,
            mismatches: self.mismatches,
            changing: self.changing,
            verdict: self.verdict(),
            differing,
            ..Verification::default()
        };
        note.save(state, &self.not_compared).await
    }
}

impl TableReport {
    pub fn new(table: &str) -> Self {
        Self { table: table.to_owned(), ..Self::default() }
    }

    pub fn mismatches(&self) -> u64 {
        self.missing + self.extra + self.different
    }

    pub fn is_equal(&self) -> bool {
        self.mismatches() == 0 && self.error.is_none() && self.totals.iter().all(Total::agrees)
    }

    /// Whether nothing is amiss but that only `cutover` can compare it.
    fn is_unsettled(&self) -> bool {
        self.mismatches() == 0 && self.error.as_deref() == Some(UNSETTLED)
    }

    pub fn count(&mut self, mismatch: &Mismatch) {
        *match mismatch.kind {
            Kind::Missing => &mut self.missing,
            Kind::Extra => &mut self.extra,
            Kind::Different => &mut self.different,
        } += 1;
    }

    /// One line on how it stands.
    pub fn summary(&self) -> String {
        if let Some(error) = &self.error {
            return format!("not compared: {error}");
        }
        let totals = self.totals.iter().filter(|total| !total.agrees()).count() as u64;
        let counts = [
            (self.missing, "missing"),
            (self.extra, "extra"),
            (self.different, "different"),
            (totals, "totals differ"),
            (self.changing, "kept changing"),
        ];
        let mut parts = vec![format!("{} rows", self.rows)];
        parts.extend((self.is_equal() && self.changing == 0).then(|| "equal".to_owned()));
        parts.extend(
            counts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")),
        );
        parts.join(", ")
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Extra => "extra",
            Self::Different => "different",
        }
    }
}

impl Total {
    pub fn agrees(&self) -> bool {
        self.source == self.target
    }
}

impl Difference {
    /// Long values are shown from just before where they part.
    pub fn of(column: &str, source: Value<'_>, target: Value<'_>) -> Self {
        let (source, target) = (source.to_string(), target.to_string());
        let shared =
            source.chars().zip(target.chars()).take_while(|(one, other)| one == other).count();
        let skip = if shared < LONGEST_VALUE { 0 } else { shared - LONGEST_VALUE / 4 };
        let show = |text: &str| cut(text, skip, LONGEST_VALUE);
        Self { column: column.to_owned(), source: show(&source), target: show(&target) }
    }
}

/// Values with their names, as `id=7, line=2`.
pub fn shown(names: &[String], values: RowView<'_>) -> String {
    let show = |(name, value): (&String, Value<'_>)| {
        format!("{name}={}", cut(&value.to_string(), 0, LONGEST_VALUE))
    };
    cut(&names.iter().zip(values.iter()).map(show).collect::<Vec<_>>().join(", "), 0, LONGEST_KEY)
}

fn cut(text: &str, skip: usize, most: usize) -> String {
    let mut letters = text.chars().skip(skip);
    let kept: String = letters.by_ref().take(most).collect();
    let (before, after) = (if skip > 0 { "…" } else { "" }, letters.next().map_or("", |_| "…"));
    format!("{before}{kept}{after}")
}
