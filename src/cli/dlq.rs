//! `spanferry dlq`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::value::RawValue;

use super::summary::{self, printable, table_name};
use super::terminal::{print, print_json, tell};
use super::{CommandError, Exit};
use crate::config::PipelineFile;
use crate::dead_letter::{Filter, Letter};
use crate::model::{Fault, Reason, Tag};
use crate::ops::browse;
use crate::run::{self, Job, Request};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Groups letters by tag, reason and table, with an example and a remedy for each
    List(Choice),
    /// Prints letters whole, one JSON object a line
    Show {
        #[command(flatten)]
        choice: Choice,
        /// Print at most this many
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Sends letters through the pipeline again; the severe ones, unless a filter says otherwise
    Replay(Choice),
    /// Moves letters to skipped/; the severe ones, unless a filter says otherwise
    Discard(Choice),
}

#[derive(Debug, clap::Args)]
struct Choice {
    /// The pipeline file
    pipeline: String,
    /// Only letters in these folders
    #[arg(long, value_delimiter = ',', value_parser = one_of(&Tag::ALL, Tag::name))]
    tag: Vec<Tag>,
    /// Only letters with these reasons
    #[arg(long, value_delimiter = ',', value_parser = one_of(Reason::ALL, Reason::code))]
    reason: Vec<Reason>,
    /// Only letters of these tables of the source
    #[arg(long, value_delimiter = ',')]
    table: Vec<String>,
    /// Only letters whose id starts like one of these
    #[arg(long, value_delimiter = ',')]
    id: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&one| name(one))).try_map(move |given| {
        all.iter().copied().find(|&one| name(one) == given).ok_or("it is not known")
    })
}

impl Choice {
    /// Without `--tag`, it searches the `usual` tags, or all `possible` ones if a reason or id is
    /// given.
    fn filter(&self, usual: &[Tag], possible: &[Tag]) -> Filter {
        let is_named =
            |tag: &Tag| match (self.tag.is_empty(), self.reason.is_empty() && self.id.is_empty()) {
                (false, _) => self.tag.contains(tag),
                (true, true) => usual.contains(tag),
                (true, false) => true,
            };
        let tags = possible.iter().copied().filter(is_named).collect();
        let (reasons, tables, ids) = (self.reason.clone(), self.table.clone(), self.id.clone());
        Filter { tags, reasons, tables, ids }
    }
}

pub async fn run(Args { action }: Args) -> Result<Exit, Fault> {
    let (Action::List(choice)
    | Action::Show { choice, .. }
    | Action::Replay(choice)
    | Action::Discard(choice)) = &action;
    let file = run::reverse::current(PipelineFile::load(&choice.pipeline).await?).await?;
    let status = match &action {
        Action::List(_) => return list(&file, choice).await,
        Action::Show { limit, .. } => {
            return show(&file, choice, limit.unwrap_or(usize::MAX)).await;
        }
        Action::Replay(_) => {
            Job::new(file.clone()).replay_matching(choice.filter(&[Tag::Severe], &Tag::ALL)).await?
        }
        Action::Discard(_) if choice.tag.contains(&Tag::Skipped) => {
            let message = "skipped letters are discarded already; give --tag severe or --tag retry";
            return Err(CommandError::Arguments(message).into());
        }
        Action::Discard(_) => {
            let filter = choice.filter(&[Tag::Severe], &[Tag::Retry, Tag::Severe]);
            run::submit(&file, Request::Discard(filter)).await?
        }
    };
    Ok(summary::conclude(
        &status.ledger,
        &file,
        &choice.pipeline,
        choice.json.then_some(&status.ledger),
    ))
}

#[derive(Serialize)]
struct Group {
    tag: Tag,
    reason: Reason,
    table: String,
    count: u64,
    example: Example,
    remedy: &'static str,
}

#[derive(Serialize)]
struct Example {
    id: String,
    origin: String,
    error_message: String,
}

async fn list(file: &PipelineFile, choice: &Choice) -> Result<Exit, Fault> {
    let mut groups = BTreeMap::new();
    let count = |Letter { tag, refusal, table, id, origin, .. }: Letter| {
        let (reason, example) =
            (refusal.reason, Example { id, origin, error_message: refusal.message });
        let remedy = reason.remedy_on(file.is_reversed);
        let first = Group { tag, reason, table: table.clone(), count: 0, example, remedy };
        groups.entry((tag, reason, table)).or_insert(first).count += 1;
        ControlFlow::Continue(())
    };
    browse::letters(file, &choice.filter(&Tag::ALL, &Tag::ALL), count).await?;
    let groups: Vec<Group> = groups.into_values().collect();
    if choice.json {
        print_json(&BTreeMap::from([("groups", &groups)]));
    } else if groups.is_empty() {
        print("No dead letters match.");
    } else {
        for Group { tag, reason, table, count, example, remedy } in &groups {
            let (count, tag, reason) = (HumanCount(*count), tag.name(), reason.code());
            let [message, origin, id] =
                [&example.error_message, &example.origin, &example.id].map(|it| printable(it));
            print(format_args!("{count} {tag} {reason} in {}", table_name(table)));
            print(format_args!("    example: {message}"));
            print(format_args!("    origin:  {origin} (id {id})"));
            print(format_args!("    remedy:  {remedy}"));
        }
    }
    Ok(Exit::Done)
}

async fn show(file: &PipelineFile, choice: &Choice, limit: usize) -> Result<Exit, Fault> {
    let (mut shown, mut gathered) = (0, Vec::new());
    let take = |letter: Letter| {
        if shown == limit {
            return ControlFlow::Break(());
        }
        shown += 1;
        if choice.json {
            gathered.extend(RawValue::from_string(letter.line()))
        } else {
            print(letter.line())
        }
        ControlFlow::Continue(())
    };
    browse::letters(file, &choice.filter(&Tag::ALL, &Tag::ALL), take).await?;
    if choice.json {
        print_json(&BTreeMap::from([("letters", gathered)]));
    } else if shown == 0 {
        tell("No dead letters match.");
    }
    Ok(Exit::Done)
}
