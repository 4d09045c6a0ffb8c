//! Makes Spanner's sequences skip the keys that were copied.
//!
//! They give bit-reversed numbers from all over the range of `INT64`, so instead of a next value
//! they have a range to skip. Changing it is DDL and takes its time, so that is done before the
//! writers stop, with room for what they write until then.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::db::driver::{Aggregate, Column, Driver, KeyRange, Kind, Sequence};
use crate::model::{Dialect, Fault, Row, Type, Value};
use crate::ops::verify::pair::Pair;
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::schema::object::Name;
use crate::schema::wanted::Wanted;

const LEAST_ROOM: i64 = 1 << 32;
/// Above the numbers of a keyless table's copied rows, and far below those of its logged ones.
const PAST_ROW_NUMBERS: i64 = 1 << 40;
const TEXT: Type = Type::String(None);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Counter {
    Identity { table: String, column: String },
    Sequence(Name),
}

type SourceSequence = (Arc<dyn Driver>, Sequence);

#[derive(Default)]
pub struct Sequences {
    /// Each counter that migrated columns use, with their pairs and their places in those.
    uses: BTreeMap<Counter, Vec<(Arc<Pair>, usize)>>,
    /// The source's own sequence for a counter, in each shard. It may be ahead of every column.
    sources: BTreeMap<Counter, Vec<SourceSequence>>,
    /// How far each skips by now.
    skips: BTreeMap<Counter, i64>,
    /// The copy numbers a keyless table's rows just as its counter would, so that must start later.
    restarts: Vec<String>,
    /// The statements that were run, or would be.
    pub statements: Vec<String>,
}

impl Sequences {
    pub async fn find(sides: &Sides, wanted: &Wanted) -> Result<Self, Fault> {
        let mut sequences = Self::default();
        if !sides.target_has_sql {
            return Ok(sequences);
        }
        let query = "SELECT table_schema, table_name, column_name, column_default, \
            identity_skip_range_max FROM information_schema.columns \
            WHERE is_identity = 'YES' OR column_default IS NOT NULL";
        let defaults = patiently(|| sides.target.query(query, const { &[TEXT; 5] })).await?;
        for pair in sides.pairs.values().flatten() {
            for (at, planned) in pair.plan().columns.iter().enumerate() {
                let column = &pair.table.columns[planned.position];
                let source = pair.members[0].source_column(at);
                let numbers_rows = planned.projected.source.position()
                    == Some(pair.members[0].table.columns.len());
                if numbers_rows && column.is_identity {
                    let dialect = sides.schema.dialect;
                    sequences.restarts.push(restart(&pair.table.name, &column.name, dialect));
                }
                let is_whole = |it: &&Column| matches!(it.kind, Kind::Int | Kind::Decimal { .. });
                if source.filter(is_whole).is_none() {
                    continue;
                }
                let row = defaults.iter().find(|row| {
                    let table = match text(row, 0) {
                        "" | "public" => text(row, 1).to_owned(),
                        schema => format!("{schema}.{}", text(row, 1)),
                    };
                    table == pair.table.name && text(row, 2) == column.name
                });
                let counter = match row.map(|row| text(row, 3)).filter(|it| !it.is_empty()) {
                    Some(default) => {
                        sequence_in(default).map(|it| Counter::Sequence(unquoted(&it)))
                    }
                    None => column.is_identity.then(|| Counter::Identity {
                        table: pair.table.name.clone(),
                        column: column.name.clone(),
                    }),
                };
                let Some(counter) = counter else { continue };
                let skip = match &counter {
                    Counter::Identity { .. } => row.and_then(|row| text(row, 4).parse().ok()),
                    Counter::Sequence(name) => skip_of(sides, name).await?,
                };
                // A range of the user's is only ever widened.
                sequences.skips.insert(counter.clone(), skip.unwrap_or(0));
                sequences.uses.entry(counter).or_default().push((pair.clone(), at));
            }
        }
        for (source, name) in &wanted.sequences {
            let Some(name) = sides.schema.sequences.iter().find(|it| it.eq_ignore_ascii_case(name))
            else {
                continue;
            };
            let counter = Counter::Sequence(name.as_str().into());
            let own = sides.shards.iter().filter_map(|shard| {
                Some((
                    shard.driver.clone(),
                    shard.catalog.sequences.iter().find(|it| it.name == *source)?.clone(),
                ))
            });
            sequences.sources.insert(counter.clone(), own.collect());
            sequences.skips.insert(counter.clone(), skip_of(sides, name).await?.unwrap_or(0));
            sequences.uses.entry(counter).or_default();
        }
        Ok(sequences)
    }

    /// Makes each counter skip the source's highest key. `first` is for the call before the freeze,
    /// which does not trust a range that may start above 1.
    pub async fn advance(
        &mut self,
        sides: &Sides,
        first: bool,
        dry_run: bool,
    ) -> Result<(), Fault> {
        let mut batch = std::mem::take(&mut self.restarts);
        for (counter, uses) in &self.uses {
            let mut highest = highest(uses).await?;
            for (driver, sequence) in self.sources.get(counter).into_iter().flatten() {
                highest =
                    highest.max(patiently(|| driver.last_value(sequence)).await?.unwrap_or(0));
            }
            let skip = self.skips.entry(counter.clone()).or_default();
            if !first && highest <= *skip {
                continue;
            }
            let room = highest.max(LEAST_ROOM).min((i64::MAX - highest) / 2);
            *skip = if highest + room / 2 <= *skip { *skip } else { highest + room };
            batch.push(counter.skip(*skip, sides.schema.dialect));
        }
        if !dry_run {
            patiently(|| sides.target.alter(&batch)).await?;
        }
        self.statements.extend(batch);
        Ok(())
    }
}

impl Counter {
    fn skip(&self, last: i64, dialect: Dialect) -> String {
        match self {
            Self::Identity { table, column } => {
                let (table, column) = (dialect.quote_table(table), dialect.quote(column));
                let change = match dialect {
                    Dialect::GoogleSql => format!("ALTER IDENTITY SET SKIP RANGE 1, {last}"),
                    Dialect::PostgreSql => format!("SET SKIP RANGE 1 {last}"),
                };
                format!("ALTER TABLE {table} ALTER COLUMN {column} {change}")
            }
            Self::Sequence(name) => {
                let change = match dialect {
                    Dialect::GoogleSql => {
                        format!("SET OPTIONS (skip_range_min = 1, skip_range_max = {last})")
                    }
                    Dialect::PostgreSql => format!("SKIP RANGE 1 {last}"),
                };
                format!("ALTER SEQUENCE {} {change}", dialect.quote_table(name))
            }
        }
    }
}

fn restart(table: &str, column: &str, dialect: Dialect) -> String {
    let (table, column) = (dialect.quote_table(table), dialect.quote(column));
    let identity = if dialect == Dialect::GoogleSql { "ALTER IDENTITY " } else { "" };
    format!(
        "ALTER TABLE {table} ALTER COLUMN {column} {identity}RESTART COUNTER WITH {PAST_ROW_NUMBERS}"
    )
}

fn text(row: &Row, column: usize) -> &str {
    if let Value::Text(text) = row.view().get(column) { text } else { "" }
}

/// The sequence in `GET_NEXT_SEQUENCE_VALUE(SEQUENCE name)` or `nextval('name'::text)`.
fn sequence_in(default: &str) -> Option<String> {
    let after =
        |start: &str| Some(&default[default.to_ascii_lowercase().find(start)? + start.len()..]);
    let name = match after("nextval('") {
        Some(rest) => rest.split('\'').next()?,
        None => after("get_next_sequence_value")?
            .split(['(', ')'])
            .nth(1)?
            .trim()
            .get("sequence".len()..)?,
    };
    Some(name.trim().to_owned())
}

fn unquoted(sequence: &str) -> Name {
    let name = sequence.replace(['`', '"'], "");
    name.strip_prefix("public.").unwrap_or(&name).into()
}

async fn skip_of(sides: &Sides, sequence: &str) -> Result<Option<i64>, Fault> {
    let query = match sides.schema.dialect {
        Dialect::GoogleSql => {
            "SELECT name, option_value FROM information_schema.sequence_options \
             WHERE option_name = 'skip_range_max'"
        }
        Dialect::PostgreSql => {
            "SELECT sequence_name, CAST(skip_range_max AS varchar) FROM information_schema.sequences"
        }
    };
    let name = sequence.rsplit('.').next().unwrap_or_default();
    let rows = patiently(|| sides.target.query(query, const { &[TEXT; 2] })).await?;
    let own = rows.iter().filter(|row| text(row, 0).eq_ignore_ascii_case(name));
    Ok(own.filter_map(|row| text(row, 1).parse().ok()).max())
}

/// The source's highest value in these columns, or 0.
async fn highest(uses: &[(Arc<Pair>, usize)]) -> Result<i64, Fault> {
    let mut highest = 0;
    let members = uses.iter().flat_map(|(pair, at)| pair.members.iter().map(move |it| (it, at)));
    for (member, at) in members {
        let Some(column) = member.plan.columns[*at].projected.source.position() else { continue };
        let wanted = [(Aggregate::Max, column)];
        let found =
            patiently(|| member.driver.aggregate(&member.table, KeyRange::ALL, &wanted)).await?;
        let found = found.iter().flatten().filter_map(|max| max.split('.').next()?.parse().ok());
        highest = found.fold(highest, i64::max);
    }
    Ok(highest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_names_its_sequence() {
        let defaults = ["get_next_sequence_value( Sequence `s`.ids )", "nextval('ids'::text)", "7"];
        assert_eq!(defaults.map(sequence_in), [Some("`s`.ids".into()), Some("ids".into()), None]);
    }
}
