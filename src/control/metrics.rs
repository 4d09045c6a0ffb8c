//! The jobs in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::jobs::Shown;
use crate::model::WaitKind;
use crate::run::State;
use crate::run::status::{Metrics, Status};

/// A metric's name without `spanferry_`, its type and its help.
type Family = (&'static str, &'static str, &'static str);

const STATE: Family = ("job_state", "gauge", "1 for the state that the job is in.");
const STAGE: Family = ("stage", "gauge", "1 for the stage that the migration is in.");
const ATTENTION: Family = ("needs_attention", "gauge", "1 while a person is needed.");
const WAITING: Family = ("waiting_seconds", "gauge", "How long the job has waited, by kind.");
const AGE: Family = ("age_seconds", "gauge", "How old the job's figures are.");
const RATE: Family = ("records_per_second", "gauge", "Records done in the last few seconds.");
const RESTARTS: Family = ("job_restarts", "gauge", "Restarts since the job was last resumed.");
const HELD: Family = ("job_held", "gauge", "1 while the circuit breaker holds the input back.");
const CONSISTENT: Family =
    ("consistent", "gauge", "1 while the target shows a state that the source had.");
const LAPSES: Family = ("lapses_total", "counter", "Times that it ceased to, by cause.");
const READ: Family = ("read_total", "counter", "Records read from the source.");
const OUTCOMES: Family =
    ("outcomes", "gauge", "Records by their outcome now; they add up to those read.");
const LETTERS: Family = ("letters", "gauge", "Dead letters by folder and reason.");
const COMMITS: Family = ("commits_total", "counter", "Transactions that wrote to the target.");
const LAG: Family = ("lag_seconds", "gauge", "How far the finished input is behind the source.");
const COPIED: Family = ("copied_rows", "gauge", "Rows copied of each table that is being copied.");
const LATENCY: Family = ("commit_seconds", "histogram", "How long commits took in this run.");
const BUDGET: Family = ("budget_bytes", "gauge", "The memory budget for changes in flight.");
const BUDGET_USED: Family = ("budget_used_bytes", "gauge", "How much of the budget is in use.");
const OLDEST_RETRY: Family =
    ("oldest_retry_seconds", "gauge", "How long the oldest waiting change has waited.");
const USER: Family = ("user_total", "counter", "The counters of a custom step, in this run.");

/// The lines of each family, which must stand together.
#[derive(Default)]
struct Samples<'a> {
    families: BTreeMap<Family, String>,
    job: &'a str,
}

pub fn render(jobs: &[Shown]) -> String {
    let mut samples = Samples::default();
    for job in jobs {
        samples.job = &job.name;
        samples.add(STATE, &[("state", job.process_state)], 1.0);
        samples.add(RESTARTS, &[], job.run.restarts.into());
        let state = job.state.as_ref().ok();
        samples.add(ATTENTION, &[], state.is_none_or(|it| it.needs_attention).into());
        if let Some(state) = state {
            samples.add_state(state);
            samples.add_ledger(&state.status);
            samples.add_run(&state.status);
        }
    }
    let family = |((name, kind, help), lines): (Family, String)| {
        format!("# HELP spanferry_{name} {help}\n# TYPE spanferry_{name} {kind}\n{lines}")
    };
    samples.families.into_iter().map(family).collect()
}

impl Samples<'_> {
    fn add(&mut self, family: Family, labels: &[(&str, &str)], value: f64) {
        self.add_part(family, "", labels, value);
    }

    /// The label is `pipeline` because Prometheus sets `job` itself.
    fn add_part(&mut self, family: Family, suffix: &str, labels: &[(&str, &str)], value: f64) {
        let lines = self.families.entry(family).or_default();
        let _ = write!(lines, "spanferry_{}{suffix}{{pipeline=\"{}\"", family.0, self.job);
        for (label, text) in labels {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let _ = write!(lines, ",{label}=\"{escaped}\"");
        }
        let _ = writeln!(lines, "}} {value}");
    }

    fn add_state(&mut self, State { stage, waiting, age_seconds, .. }: &State) {
        self.add(STAGE, &[("stage", &stage.name().replace(' ', "_"))], 1.0);
        self.add(HELD, &[], waiting.iter().any(|it| it.kind == WaitKind::Breaker).into());
        age_seconds.iter().for_each(|&age| self.add(AGE, &[], age));
        // Several shards may wait for the same.
        for same in waiting.chunk_by(|one, other| one.kind == other.kind) {
            self.add(WAITING, &[("kind", &same[0].kind.code())], same[0].seconds.unwrap_or(0.0));
        }
    }

    fn add_ledger(&mut self, Status { ledger, consistency, .. }: &Status) {
        for (shard, it) in consistency {
            self.add(CONSISTENT, &[("shard", shard)], it.consistent.into());
            for (kind, count) in &it.lapses {
                let kind = serde_json::json!(kind);
                self.add(
                    LAPSES,
                    &[("shard", shard), ("cause", kind.as_str().unwrap_or_default())],
                    *count as f64,
                );
            }
        }
        self.add(COMMITS, &[], ledger.commits as f64);
        for (table, totals) in &ledger.tables {
            self.add(READ, &[("table", table)], totals.read as f64);
            for (outcome, count) in totals.named().into_iter().skip(1) {
                self.add(OUTCOMES, &[("table", table), ("outcome", outcome)], count as f64);
            }
        }
        for group in &ledger.letters {
            let (tag, reason) = (group.tag.name(), group.reason.code());
            let labels = [("table", &*group.table), ("tag", tag), ("reason", reason)];
            self.add(LETTERS, &labels, group.count as f64);
        }
    }

    fn add_run(&mut self, Status { progress, metrics, .. }: &Status) {
        metrics.records_per_second.iter().for_each(|&rate| self.add(RATE, &[], rate));
        self.add(BUDGET, &[], metrics.budget_bytes as f64);
        self.add(BUDGET_USED, &[], metrics.budget_used_bytes as f64);
        self.add(OLDEST_RETRY, &[], metrics.oldest_retry_seconds.unwrap_or(0.0));
        progress.lag_seconds.into_iter().for_each(|lag| self.add(LAG, &[], lag));
        for (name, count) in &metrics.counters {
            self.add(USER, &[("name", name)], *count as f64);
        }
        for copy in &progress.copying {
            self.add(COPIED, &[("table", &copy.table)], copy.rows as f64);
        }
        for (bound, count) in Metrics::COMMIT_BOUNDS.iter().zip(metrics.commits_within) {
            self.add_part(LATENCY, "_bucket", &[("le", &bound.to_string())], count as f64);
        }
        self.add_part(LATENCY, "_bucket", &[("le", "+Inf")], metrics.commits as f64);
        self.add_part(LATENCY, "_sum", &[], metrics.commit_seconds);
        self.add_part(LATENCY, "_count", &[], metrics.commits as f64);
    }
}
