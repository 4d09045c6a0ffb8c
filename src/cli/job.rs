//! `spanferry job`.

use std::path::Path;

use reqwest::Method;
use serde_json::Value as Json;
use tokio_util::sync::CancellationToken;

use super::run::stop_on_signal;
use super::serve::USUAL_ADDRESS;
use super::summary::printable;
use super::{Exit, terminal};
use crate::control::{self, Client};
use crate::model::Fault;
use crate::run::Totals;
use crate::store::read_text;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The server; its token is SPANFERRY_API_TOKEN, or the one that it made for this user
    #[arg(long, global = true, value_name = "ADDR", default_value = USUAL_ADDRESS)]
    server: String,
    /// Print the server's reply on standard output, as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Checks a pipeline and starts it; its relative paths start at the server's folder
    Create { pipeline: String },
    /// Lists the jobs with their ledgers
    List,
    /// Shows one job with its pipeline
    Show { name: String },
    /// Checks a pipeline and puts it in place of a paused job's
    Update { name: String, pipeline: String },
    /// Stops a job at its next checkpoint
    Pause { name: String },
    /// Starts a paused or failed job from its checkpoint
    Resume { name: String },
    /// Stops and forgets a job; its checkpoint, letters and target stay
    Remove { name: String },
    /// Prints a link to the status page that signs in
    Page,
    /// What `serve` starts for each job. The name is for people who list processes.
    #[command(hide = true)]
    Work { name: String },
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let (method, path, file): (_, Vec<&str>, _) = match &args.action {
        Action::Create { pipeline } => (Method::POST, vec![], Some(pipeline)),
        Action::List => (Method::GET, vec![], None),
        Action::Show { name } => (Method::GET, vec![name], None),
        Action::Update { name, pipeline } => (Method::PUT, vec![name], Some(pipeline)),
        Action::Pause { name } => (Method::POST, vec![name, "pause"], None),
        Action::Resume { name } => (Method::POST, vec![name, "resume"], None),
        Action::Remove { name } => (Method::DELETE, vec![name], None),
        Action::Page => {
            let page = Client::new(&args.server)?.page()?;
            match args.json {
                true => terminal::print_json(&serde_json::json!({"page": page})),
                false => terminal::print(page),
            }
            return Ok(Exit::Done);
        }
        Action::Work { .. } => {
            let stop = CancellationToken::new();
            stop_on_signal(stop.clone());
            terminal::print_json(&control::work(stop).await);
            return Ok(Exit::Done);
        }
    };
    let pipeline = match file {
        Some(file) => Some(read_text(file, Path::new("")).await?),
        None => None,
    };
    let reply = Client::new(&args.server)?.call(method, &path, pipeline.as_deref()).await?;
    match &args.action {
        _ if args.json => terminal::print_json(&reply),
        Action::Remove { name } => terminal::tell(format_args!("Removed {name}.")),
        Action::List => print_table(reply["jobs"].as_array().map_or(&[], Vec::as_slice)),
        action => {
            for finding in reply["findings"].as_array().into_iter().flatten() {
                let [place, cause, remedy] =
                    ["place", "cause", "remedy"].map(|key| printable(text(&finding[key])));
                terminal::tell(format_args!("warning: {place}: {cause}\n  {remedy}"));
            }
            print_table(std::slice::from_ref(&reply));
            if matches!(action, Action::Show { .. }) {
                terminal::print(format_args!("\n{}", text(&reply["pipeline"]).trim_end()));
            }
        }
    }
    Ok(Exit::Done)
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

fn print_table(jobs: &[Json]) {
    let width = jobs.iter().map(|job| text(&job["name"]).len()).fold("job".len(), usize::max);
    let line = |name: &str, activity: &str, stage: &str, counts: [String; 6]| {
        let counts: String = counts.iter().map(|count| format!(" {count:>11}")).collect();
        terminal::print(format_args!("{name:width$}  {activity:8}  {stage:12}{counts}"));
    };
    let names = Totals::default().named().map(|(name, _)| name);
    line("job", "activity", "stage", names.map(str::to_owned));
    for job in jobs {
        let count =
            |key| job["ledger"][key].as_u64().map_or("?".to_owned(), |count| count.to_string());
        let [activity, stage] = ["activity", "stage"].map(|key| job[key].as_str().unwrap_or("?"));
        line(text(&job["name"]), activity, &stage.replace('_', " "), names.map(count));
        let causes = job["waiting"].as_array().into_iter().flatten().map(|wait| &wait["cause"]);
        let warnings = job["warnings"].as_array().into_iter().flatten();
        let unread = job["stage"].is_null().then_some(&job["error"]);
        for note in causes.chain(warnings).chain(unread).flat_map(|note| text(note).lines()) {
            terminal::print(format_args!("  {}", printable(note)));
        }
        if let Some(command) = job["next"]["command"].as_str() {
            terminal::print(format_args!("  Next: `{command}` {}.", text(&job["next"]["purpose"])));
        }
    }
}
