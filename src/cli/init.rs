//! `spanferry init`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::summary::shell_word;
use super::{CommandError, Exit, terminal};
use crate::config::{PipelineFile, job_name_like, quote};
use crate::model::Fault;

const PASSWORD: &str = "SOURCE_PASSWORD";
const SCHEMA_FILE: &str = "schema.sql";
const NO_TABLES: &str = "-- The embedded target's tables, in Spanner's DDL. For a live source, \
    `spanferry schema` prints them.";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file to write, or - for standard output. An existing file is never replaced
    #[arg(default_value = "pipeline.toml")]
    file: PathBuf,
    /// A mysql:// or postgres:// URL, or a kind: datastream, ticdc, mysql or postgres
    #[arg(long, value_name = "URL|KIND", default_value = "datastream")]
    source: String,
    /// The folder or gs://bucket/prefix of Datastream's or TiCDC's files [default: input]
    #[arg(long, value_name = "PATH")]
    input: Option<String>,
    /// projects/P/instances/I/databases/D, or a kind: spanner, embedded or storage
    #[arg(long, value_name = "DATABASE|KIND", default_value = "spanner")]
    target: String,
    /// The job's name [default: that of the source's database, or migration]
    #[arg(long)]
    name: Option<String>,
}

/// A section of the file.
struct Section {
    text: String,
    /// It has words in capitals for the user to replace.
    has_blanks: bool,
}

/// The kind of a live source that `--source` names, and its URL if that is given.
fn live_source(source: &str) -> Option<(&'static str, Option<&str>)> {
    let scheme = source.split_once("://").map(|(scheme, _)| scheme);
    let kind = match scheme.unwrap_or(source) {
        "mysql" => "mysql",
        "postgres" | "postgresql" => "postgres",
        _ => return None,
    };
    Some((kind, scheme.map(|_| source)))
}

/// The URL with a variable in place of any password that is written out.
fn without_password(url: &str) -> String {
    let variable = format!("${{{PASSWORD}}}");
    let hide = |it: &str| {
        let is_variable = it.starts_with("${") && it.find('}') == Some(it.len() - 1);
        if is_variable || it.is_empty() { it.to_owned() } else { variable.clone() }
    };
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    // As a parameter, a password may hold an `@` that ends no login.
    let parameter = ["?password=", "&password="].iter().filter_map(|it| rest.find(it)).min();
    let (rest, parameters) = rest.split_at(parameter.unwrap_or(rest.len()));
    let parts =
        rest.rsplit_once('@').and_then(|(login, place)| Some((login.split_once(':')?, place)));
    let rest = match parts {
        Some(((user, password), place)) => format!("{user}:{}@{place}", hide(password)),
        None => rest.to_owned(),
    };
    let pairs = parameters.split('&').map(|pair| match pair.split_once('=') {
        Some((key @ ("password" | "?password"), value)) => format!("{key}={}", hide(value)),
        _ => pair.to_owned(),
    });
    format!("{scheme}://{rest}{}", Vec::from_iter(pairs).join("&"))
}

fn database_of(url: &str) -> Option<&str> {
    let place = url.split_once("://")?.1.split('?').next()?.rsplit('@').next()?;
    place.split_once('/').map(|(_, database)| database).filter(|it| !it.is_empty())
}

fn source_section(args: &Args) -> Result<Section, CommandError> {
    let input = quote(args.input.as_deref().unwrap_or("input"));
    let text = match (live_source(&args.source), args.source.as_str()) {
        (Some(_), _) if args.input.is_some() => {
            return Err(CommandError::Arguments("--input is for a source of files; leave it out"));
        }
        (Some((kind, url)), _) => {
            let port = if kind == "mysql" { 3306 } else { 5432 };
            let blank = format!("{kind}://USER:${{{PASSWORD}}}@localhost:{port}/DATABASE");
            let text = format!(
                r#"kind = "{kind}"
url = {}
schema_changes = "follow"  # applies each change of the schema that loses no data
# tables = ["orders", "customer*"]  # all by default
# max_rows_per_second = 20000  # spares the source during the copy"#,
                toml::Value::from(url.map_or(blank, without_password))
            );
            return Ok(Section { text, has_blanks: url.is_none() });
        }
        (None, "datastream") => format!(
            r#"kind = "datastream"
path = {input}  # a folder or gs://bucket/prefix of Avro or JSON files
# subscription = "projects/PROJECT/subscriptions/NAME"  # finds new files by notification"#
        ),
        (None, "ticdc") => format!(
            r#"kind = "ticdc"
path = {input}  # the folder or gs://bucket/prefix of the changefeed's sink
protocol = "canal-json"  # or "csv"
# time_zone = "UTC"  # the TiCDC server's, which TIMESTAMP columns need"#
        ),
        // It may hold a password, so it is not quoted.
        _ => {
            return Err(CommandError::Arguments(
                "--source is not understood; give a URL that starts with mysql:// (for MariaDB \
                 too) or postgres://, or `datastream` or `ticdc` with --input",
            ));
        }
    };
    Ok(Section { text, has_blanks: args.input.is_none() })
}

fn target_section(target: &str) -> Result<Section, CommandError> {
    let spanner = |database| {
        format!(
            r#"kind = "spanner"
database = {}
# priority = "low"  # yields to the application's own requests
# commit_delay_ms = 100  # more rows a second for each node"#,
            quote(database)
        )
    };
    let text = match target {
        "spanner" => spanner("projects/PROJECT/instances/INSTANCE/databases/DATABASE"),
        database if database.starts_with("projects/") => spanner(database),
        "embedded" => format!(
            r#"kind = "embedded"  # a SQLite file with Spanner's rules, for rehearsals
path = "rehearsal.db"
schema = "{SCHEMA_FILE}"  # Spanner DDL"#
        ),
        "storage" => r#"kind = "storage"  # files in TiCDC's layout
path = "output"  # a folder or gs://bucket/prefix
protocol = "canal-json"  # or "csv""#
            .to_owned(),
        _ => {
            return Err(CommandError::Arguments(
                "--target is not understood; give projects/P/instances/I/databases/D, or \
                 `spanner`, `embedded` or `storage`",
            ));
        }
    };
    Ok(Section { text, has_blanks: target == "spanner" })
}

const MAPPING: &str = r#"# drop_tables = ["audit_*"]  # their changes are kept under skipped/
# rules = ["round"]  # without a rule, a value that does not fit becomes a dead letter

# [mapping.tables.customers]
# rename = "Customers"
# rename_columns = { zip = "postal_code" }
# drop_columns = ["password_hash"]
# filter = "country != 'XX'"
# computed = { full_name = "first_name + ' ' + last_name" }
# column_rules = { note = ["truncate"] }"#;

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let (source, target) = (source_section(&args)?, target_section(&args.target)?);
    let live = live_source(&args.source);
    if args.target == "storage" && live.is_none() {
        let message = "the storage target needs a live source; choose another --source or --target";
        return Err(CommandError::Arguments(message).into());
    }
    let url = live.and_then(|(_, url)| url);
    let shown = url.map(without_password);
    let name = args.name.as_deref().or(shown.as_deref().and_then(database_of));
    let name = job_name_like(name.unwrap_or("migration"));
    let (letters, state) = (quote(&format!("{name}-dlq")), quote(&format!("{name}-state")));
    let text = format!(
        "# Relative paths start at this file's folder. ${{NAME}} in a string reads the environment.\n\
         name = {}\n\n[source]\n{}\n\n[target]\n{}\n\n[mapping]\n{MAPPING}\n\n\
         [dead_letters]\npath = {letters}  # retry/, severe/ and skipped/ go here\n\n\
         [state]\npath = {state}  # the checkpoint",
        quote(&name),
        source.text,
        target.text,
    );
    // No file is left that the next command would refuse.
    PipelineFile::parse(&text, Path::new("."), &|_| Some("1".into()))?;
    if args.file.as_os_str() == "-" {
        terminal::print(text);
        return Ok(Exit::Done);
    }
    let unwritable =
        |path: &Path, error| CommandError::Unwritable(path.display().to_string(), error);
    create(&args.file, &text).map_err(|error| unwritable(&args.file, error))?;
    terminal::tell(format_args!("Wrote {}.", args.file.display()));
    let schema = args.file.with_file_name(SCHEMA_FILE);
    if args.target == "embedded" {
        match create(&schema, NO_TABLES) {
            Ok(()) => terminal::tell(format_args!("Wrote {}, with no tables.", schema.display())),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(unwritable(&schema, error).into()),
        }
    }
    if shown.as_deref() != url {
        terminal::tell(format_args!(
            "The password is not stored: the file reads it from {PASSWORD}, so export that."
        ));
    }
    let file = shell_word(&args.file.to_string_lossy());
    terminal::tell(match (source.has_blanks || target.has_blanks, args.target.as_str()) {
        (true, _) => format!("Fill in [source] and [target], then: spanferry check {file}"),
        (_, "embedded") if live.is_none() => {
            format!("Put the target's tables in {}, then: spanferry check {file}", schema.display())
        }
        _ if live.is_none() || args.target == "storage" => format!("Next: spanferry check {file}"),
        _ => format!("Next: spanferry schema {file} --apply"),
    });
    Ok(Exit::Done)
}

fn create(path: &Path, text: &str) -> std::io::Result<()> {
    writeln!(std::fs::File::create_new(path)?, "{text}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_is_kept_wherever_it_stands() {
        for (given, kept) in [
            ("mysql://me:p@ss/w:rd@h:1/d", "mysql://me:${SOURCE_PASSWORD}@h:1/d"),
            ("mysql://me:${MINE}@h/d", "mysql://me:${MINE}@h/d"),
            ("mysql://me:${MINE}x@h/d", "mysql://me:${SOURCE_PASSWORD}@h/d"),
            (
                "postgres://me@h:1/d?password=a@b&x=1",
                "postgres://me@h:1/d?password=${SOURCE_PASSWORD}&x=1",
            ),
            ("postgres://h/d?x=1&password=a", "postgres://h/d?x=1&password=${SOURCE_PASSWORD}"),
            ("postgres://me@h:1/d", "postgres://me@h:1/d"),
        ] {
            assert_eq!(without_password(given), kept);
            assert_eq!(database_of(kept), Some("d"));
        }
    }
}
