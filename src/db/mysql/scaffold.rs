//! The tables that gh-ost and pt-online-schema-change work in until they swap one in.
//!
//! A name proves nothing, so a table is passed over only where the tool has left its mark. One that
//! may be either the tool's or the user's is left out while the job follows, so that a schema change
//! can run. But no job starts, and no batch run, verification or cutover succeeds, until the user has
//! said which it is.

use std::collections::BTreeMap;

use super::server::Server;
use crate::db::driver::Settings;
use crate::model::{Fault, Finding};

const GH_OST: [&str; 4] = ["_gho", "_ghc", "_ghk", "_del"];
const PT_OSC: [&str; 2] = ["_new", "_old"];
/// The tools cut a table's name short to stay within this.
const LONGEST_NAME: usize = 64;

pub enum Scaffold {
    Proven,
    /// With the table that it is named after.
    Undecided(String),
}

/// Of all the database's `tables`, the selected ones that are, or may be, a tool's.
pub async fn find(
    server: &Server,
    settings: &Settings,
    tables: &[String],
) -> Result<BTreeMap<String, Scaffold>, Fault> {
    let selection = settings.selection()?;
    let suspects =
        tables.iter().filter(|name| selection.has(name) && !settings.tables.contains(name));
    let suspects = suspects.filter_map(|name| Some((name, original(name, tables)?)));
    let suspects: Vec<_> = suspects.collect();
    if suspects.is_empty() {
        return Ok(BTreeMap::new());
    }
    let changelogs = "SELECT table_name, column_name FROM information_schema.columns \
        WHERE table_schema = DATABASE() AND table_name LIKE '%ghc' ORDER BY ordinal_position";
    let mut columns = BTreeMap::<_, Vec<_>>::new();
    for [table, column] in server.table(changelogs).await? {
        columns.entry(table).or_default().push(column);
    }
    columns.retain(|_, columns| *columns == ["id", "last_update", "hint", "value"]);
    let triggers = "SELECT event_object_table FROM information_schema.triggers \
        WHERE trigger_schema = DATABASE() AND trigger_name LIKE 'pt\\_osc\\_%'";
    let triggered = server.table(triggers).await?;
    let judge = |(name, table): (&String, &String)| {
        let is_at_work = match PT_OSC.iter().any(|end| name.ends_with(end)) {
            true => {
                triggered.iter().any(|[on]| on == name || (on == table && name.ends_with("_new")))
            }
            false => columns.keys().any(|changelog| original(changelog, tables) == Some(table)),
        };
        let scaffold =
            if is_at_work { Scaffold::Proven } else { Scaffold::Undecided(table.clone()) };
        (name.clone(), scaffold)
    };
    Ok(suspects.into_iter().map(judge).collect())
}

/// The table that a tool would name one of its own `name` after.
fn original<'a>(name: &str, tables: &'a [String]) -> Option<&'a String> {
    let stem = GH_OST.iter().chain(&PT_OSC).find_map(|end| name.strip_suffix(end))?;
    let stem = stem.strip_prefix('_')?;
    // gh-ost can add the time, and pt-online-schema-change adds underscores until the name is free.
    let is_time = |text: &str| text.len() == 14 && text.bytes().all(|byte| byte.is_ascii_digit());
    let stem = stem.rsplit_once('_').filter(|(_, end)| is_time(end)).map_or(stem, |(stem, _)| stem);
    tables.iter().filter(|table| *table != name).find(|table| {
        stem.strip_suffix(table.as_str()).is_some_and(|start| start.bytes().all(|it| it == b'_'))
            || (name.len() == LONGEST_NAME && table.starts_with(stem))
    })
}

/// A problem for each table of which the user must say whose it is.
pub async fn undecided(server: &Server, settings: &Settings) -> Result<Vec<Finding>, Fault> {
    let finding = |(name, scaffold)| {
        let Scaffold::Undecided(table) = scaffold else { return None };
        let listed = if settings.tables.is_empty() { "\"*\"" } else { "…" };
        let cause = format!(
            "it is left out, as gh-ost or pt-online-schema-change may have made it to change \
             `{table}`, but nothing proves that"
        );
        let remedy = format!(
            "if it is yours, name it in `tables = [{listed}, {name:?}]`; if not, let the tool \
             finish, drop it, or list it in `exclude_tables`"
        );
        Some(Finding::problem(name, cause, remedy))
    };
    let tables: Vec<_> = server.table("SHOW TABLES").await?.into_iter().map(|[it]| it).collect();
    Ok(find(server, settings, &tables).await?.into_iter().filter_map(finding).collect())
}
