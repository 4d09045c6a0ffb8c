//! `spanferry from-template`.

use super::{Exit, terminal};
use crate::config::template::{Parameters, translate};
use crate::model::Fault;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The template's parameters, such as instanceId=prod
    #[arg(value_name = "KEY=VALUE", required_unless_present = "parameters")]
    words: Vec<String>,
    /// The same as gcloud takes them, joined by commas
    #[arg(long, value_name = "KEY=VALUE,…")]
    parameters: Vec<String>,
    /// As for gcloud: the default for projectId
    #[arg(long, value_name = "ID")]
    project: Option<String>,
    /// As for gcloud: where the template's default dlq/ lies
    #[arg(long, value_name = "PATH")]
    temp_location: Option<String>,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let mut parameters = Parameters::parse(&[args.parameters, args.words].concat())?;
    parameters.default_to("projectId", args.project);
    parameters.default_to("tempLocation", args.temp_location);
    let translation = translate(&parameters)?;
    terminal::print(translation.text.trim_end());
    translation.notes.iter().for_each(|note| terminal::tell(format_args!("note: {note}")));
    Ok(Exit::Done)
}
