//! The source's tables and a little of its input, mapped and converted without writing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Findings;
use super::names::{is_named, suggest};
use crate::format::Decoder;
use crate::mapping::convert::{Converter, Plan};
use crate::mapping::{Affected, Expression, Mapper, Mapping, Projection};
use crate::model::{Batch, Feed, Op, Reason, Refusal, Rejected, Schema, Shape, Tag, Uniqueness};
use crate::sink::guarded::claims::{Claimant, Collision};
use crate::source::{Survey, Work};

pub struct Sample {
    pub shapes: Vec<Arc<Shape>>,
    pub batches: Vec<Batch>,
}

impl Sample {
    pub fn decode(survey: Survey, findings: &mut Findings) -> Self {
        findings.all.extend(survey.findings);
        let (mut decoder, mut batches) = (Decoder::default(), Vec::new());
        for work in survey.sample {
            match work {
                Work::Changes(batch) => batches.push(batch),
                Work::Chunk(chunk) => {
                    let decoded = decoder.decode(&chunk);
                    batches.extend(decoded.batches);
                    if let Some(first) = decoded.undecodable.first() {
                        let cause =
                            format!("record {} cannot be decoded: {}", first.record, first.message);
                        let remedy =
                            "Deliver a sound copy, or move the file away if it is no input.";
                        findings.letter(&*first.place, cause, remedy);
                    }
                }
                Work::Lines(_)
                | Work::Fetch(_)
                | Work::FetchOn { .. }
                | Work::Whole(_)
                | Work::Run(_) => {}
            }
        }
        let (mut shapes, mut seen) = (survey.shapes, HashSet::new());
        shapes.extend(batches.iter().map(|batch| batch.shape.clone()));
        shapes.retain(|shape| seen.insert(shape.clone()));
        Self { shapes, batches }
    }

    pub fn leave_out(&mut self, affected: &Affected) {
        let is_known = |shape: &Shape| match affected {
            Affected::Nothing => true,
            Affected::Table(name) => !is_named(shape, name),
            Affected::Everything => false,
        };
        self.shapes.retain(|shape| is_known(shape));
        self.batches.retain(|batch| is_known(&batch.shape));
    }

    /// Without a schema, only the mapping is tried.
    pub fn try_out(
        self,
        mapping: Arc<Mapping>,
        schema: Option<&Arc<Schema>>,
        findings: &mut Findings,
    ) {
        let mut plans = Vec::new();
        for shape in &self.shapes {
            let unmapped = |refusal: Refusal| {
                findings.problem(place(shape), refusal.message, remedy(refusal.reason));
            };
            let Ok(Some(projection)) = mapping.project(shape).map_err(unmapped) else { continue };
            inspect_expressions(&projection, findings);
            match schema.map(|schema| Plan::new(&projection, schema)).transpose() {
                Ok(plan) => plans.extend(plan),
                Err(refusal) => refuse(shape, &refusal, "", findings),
            }
        }
        plans.iter().for_each(|plan| inspect(plan, findings));
        if let Some(schema) = schema {
            find_collisions(&plans, &mapping, schema, findings);
        }

        let (mut mapper, mut converter) = (Mapper::new(mapping), Converter::default());
        let mut seen = HashSet::new();
        for batch in self.batches {
            let plan = plans.iter().find(|plan| plan.projection.shape == batch.shape);
            let (mapped, mut rejected) = mapper.map(batch);
            rejected.retain(|one| one.refusal.reason.tag() == Tag::Severe);
            if let Some((mapped, schema)) = mapped.zip(schema) {
                rejected.extend(converter.convert(mapped, schema).1);
            }
            for one in rejected {
                let others = plan.map(|plan| refusals_by_column(plan, &one)).unwrap_or_default();
                for refusal in [&one.refusal].into_iter().chain(&others) {
                    // One example stands for a cause, whatever lengths its messages give.
                    if seen.insert((one.shape.table.clone(), without_figures(&refusal.message))) {
                        let example = format!(", as at {}", one.change.origin(&one.place));
                        refuse(&one.shape, refusal, &example, findings);
                    }
                }
            }
        }
    }
}

/// A run stops at a row's first refusal; this tries every column.
fn refusals_by_column(plan: &Plan, Rejected { change, place, .. }: &Rejected) -> Vec<Refusal> {
    let cells: Vec<_> = change.row.iter().collect();
    let (mut computed, mut out, mut scratch) = Default::default();
    let columns = if change.op == Op::Delete { plan.key() } else { &plan.columns };
    let tried = columns.iter().map(|column| {
        let value = column.projected.read(&cells, change, place, &mut computed)?;
        column.cast.push(value, &mut out, &mut scratch)
    });
    tried.filter_map(Result::err).collect()
}

/// Keeps the digits of the column's name, which comes before the first colon.
fn without_figures(message: &str) -> String {
    let (column, cause) = message.split_once(": ").unwrap_or((message, ""));
    column.to_owned() + &cause.replace(|letter: char| letter.is_ascii_digit(), "")
}

fn inspect_expressions(projection: &Projection, findings: &mut Findings) {
    let shape = &projection.shape;
    for name in projection.expressions().flat_map(Expression::unknown_names) {
        let remedy = suggest(name, shape.columns.iter().map(String::as_str));
        let cause = format!("an expression reads `{name}`, which is no column");
        findings.problem(place(shape), cause, remedy);
    }
}

fn place(shape: &Shape) -> String {
    format!("table {}", shape.table)
}

/// A letter's remedy, for when there is no letter yet.
fn remedy(reason: Reason) -> String {
    reason.remedy().replace(" that the letter names", "").replace(", then replay", "")
}

/// Adds a finding, unless it is known for this table. One without an example is about every row.
fn refuse(shape: &Shape, refusal: &Refusal, example: &str, findings: &mut Findings) {
    let Refusal { reason, message } = refusal;
    let (place, cause) = (place(shape), format!("{message}{example}"));
    if findings.all.iter().any(|known| known.place == place && known.cause.starts_with(message)) {
        return;
    }
    let remedy = match reason {
        Reason::UnknownTable if shape.feed == Feed::Live => {
            "Create it as `spanferry schema` prints it, or drop it in the mapping.".into()
        }
        _ => remedy(*reason),
    };
    match example {
        "" => findings.problem(place, cause, remedy),
        _ => findings.letter(place, cause, remedy),
    }
}

fn inspect(plan: &Plan, findings: &mut Findings) {
    let (projection, table) = (&plan.projection, &plan.layout.table);
    let shape = &projection.shape;
    plan.obstacles.iter().for_each(|obstacle| refuse(shape, obstacle, "", findings));
    for column in &plan.left_out {
        let cause =
            format!("`{table}` has no column `{column}`, so `drop_unknown_columns` leaves it out");
        findings.warning(place(shape), cause, remedy(Reason::UnknownColumn));
    }
    if shape.feed == Feed::Datastream && plan.identity.uniqueness == Uniqueness::Synthetic {
        let cause = "its key is synthetic, so its updates and deletes become severe letters, as \
            do rows that the target may have already";
        findings.warning(place(shape), cause, "Give it a key that the source has.");
    }
}

/// The tables whose claims would stop the job.
fn find_collisions(plans: &[Plan], mapping: &Mapping, schema: &Schema, findings: &mut Findings) {
    let (mut holders, mut told) = (HashMap::new(), HashSet::new());
    for shape in plans.iter().map(|plan| &plan.projection.shape) {
        let Some(stake) = mapping.stake(shape, schema) else { continue };
        let own = Claimant::of(shape);
        for claim in own.claims(&stake) {
            let (holder, held) =
                holders.entry(claim).or_insert_with(|| (own.clone(), stake.clone()));
            let collision =
                own.collision(&stake, holder, held).filter(|_| told.insert(own.clone()));
            if let Some(Collision { target, holder, second, remedy }) = collision {
                let cause = format!(
                    "it takes the rows of {holder} and {second}; those with equal keys would \
                     overwrite each other"
                );
                let remedy = format!("The job stops at that: {remedy}.");
                findings.problem(format!("table {target}"), cause, remedy);
            }
        }
    }
}
