//! Counts and sums that each server works out for itself. The comparison of rows sends the source
//! through the job's own converter, so a fault there would cancel itself; here it does not.

use super::pair::{Member, Pair};
use super::report::Total;
use super::sides::Sides;
use crate::db::driver::{Column, Kind};
use crate::db::target::TargetError;
use crate::mapping::Rules;
use crate::mapping::convert::{Decimal, Planned};
use crate::model::{Dialect, Engine, Fault, Type, Value};
use crate::retry::patiently;

/// Totals that have moved during each of so many readings are given up.
const ATTEMPTS: usize = 4;
/// A difference counts once so many readings in a row show the same figures.
const STEADY: usize = 3;
/// Both servers limit the expressions of one query.
const MEASURES_PER_QUERY: usize = 200;
/// A sum is held in units of the ninth decimal, as `NUMERIC` is.
const SCALE: usize = 9;

/// The name of the total that counts rows.
pub const ROWS: &str = "rows";

/// One figure, as each side's SQL spells it. `{}` stands for the column.
#[derive(Clone, Copy)]
struct Measure {
    name: &'static str,
    source: &'static str,
    target: &'static str,
}

const COUNT: Measure = Measure { name: "count", source: "COUNT({})", target: "COUNT({})" };

/// The figures of both sides; `None` if there are none that must agree, or they never held still.
pub async fn compare(sides: &Sides, pair: &Pair) -> Result<Option<Vec<Total>>, Fault> {
    if pair.members.iter().any(|member| member.plan.projection.has_filter()) {
        return Ok(None);
    }
    let (mut readings, mut sums) = (Vec::new(), sides.target_has_sql);
    while readings.len() < ATTEMPTS {
        let totals = match read(sides, pair, sums, !readings.is_empty()).await {
            // A sum may pass what NUMERIC holds.
            Err(fault)
                if sums && matches!(fault.downcast_ref(), Some(TargetError::Refused { .. })) =>
            {
                tracing::warn!(
                    "{}: comparing counts alone, as the target says: {fault}",
                    pair.table.name
                );
                sums = false;
                continue;
            }
            result => result?,
        };
        if totals.iter().all(Total::agrees) || !sides.catch_up().await? {
            return Ok(Some(totals));
        }
        // The count of changes moves even if the totals come back to where they were.
        readings.push((totals, sides.totals(pair).await?.read));
        let last = readings.last();
        match readings.iter().rev().take_while(|&reading| Some(reading) == last).count() {
            STEADY.. => return Ok(readings.pop().map(|(totals, _)| totals)),
            2.. if pair.is_numbered() && !sides.is_settled(pair).await? => break,
            2.. if !sides.await_settled(pair).await? => break,
            _ => {}
        }
    }
    Ok(None)
}

/// With `waits`, the job catches up between the two sides.
async fn read(sides: &Sides, pair: &Pair, sums: bool, waits: bool) -> Result<Vec<Total>, Fault> {
    let mut wanted = vec![(None, COUNT)];
    for at in 0..pair.plan().columns.len() {
        let of = |member: &Member| measures(pair, member, &member.plan.columns[at], sums);
        let agree = |measure: &Measure| {
            pair.members
                .iter()
                .all(|member| of(member).iter().any(|it| it.source == measure.source))
        };
        wanted.extend(of(&pair.members[0]).into_iter().filter(agree).map(|it| (Some(at), it)));
    }
    let mut totals = Vec::new();
    for wanted in wanted.chunks(MEASURES_PER_QUERY) {
        totals.extend(read_some(sides, pair, wanted, waits).await?);
    }
    Ok(totals)
}

/// Each measure comes with its column's place in the layout, or is of the rows.
async fn read_some(
    sides: &Sides,
    pair: &Pair,
    wanted: &[(Option<usize>, Measure)],
    waits: bool,
) -> Result<Vec<Total>, Fault> {
    let dialect = pair.schema.dialect;
    let mut source = vec![Some(0_i128); wanted.len()];
    for member in &pair.members {
        let name = |at: usize| {
            member.driver.quote(
                &source_column(member, &member.plan.columns[at])
                    .map(|it| it.name.clone())
                    .unwrap_or_default(),
            )
        };
        let spell = |(at, measure): &(Option<usize>, Measure)| {
            measure.source.replace("{}", &at.map_or("*".into(), name))
        };
        let list = wanted.iter().map(spell).collect::<Vec<_>>().join(", ");
        let query = format!("SELECT {list} FROM {}", member.table.sql_name);
        let row = patiently(|| member.driver.query(&query)).await?.into_iter().flatten();
        for (sum, figure) in source.iter_mut().zip(row) {
            let figure = figure.map_or(Some(0), |figure| units(&figure));
            *sum = sum.zip(figure).and_then(|(sum, figure)| sum.checked_add(figure));
        }
    }
    if waits {
        sides.catch_up().await?;
    }

    let names = &pair.plan().layout.columns;
    let spell = |(at, measure): &(Option<usize>, Measure)| {
        measure.target.replace("{}", &at.map_or("*".into(), |at| dialect.quote(&names[at])))
    };
    let list = wanted.iter().map(spell).collect::<Vec<_>>().join(", ");
    let kind = |(_, it): &(_, Measure)| {
        if it.target.contains("NUMERIC") { sum_type(dialect) } else { Type::Int64 }
    };
    // Without an alias, a column that is named as its table would mean the whole row.
    let query =
        format!("SELECT {list} FROM {} AS spanferry_row", dialect.quote_table(&pair.table.name));
    let target = ask_target(pair, &query, &wanted.iter().map(kind).collect::<Vec<_>>()).await?;

    let totals =
        wanted.iter().zip(source).zip(target).filter_map(|(((at, measure), source), target)| {
            let name = at.map_or(ROWS.into(), |at| format!("{} of {}", measure.name, names[at]));
            Some(Total { name, source: spelled(source?), target: spelled(target?) })
        });
    Ok(totals.collect())
}

async fn ask_target(pair: &Pair, query: &str, kinds: &[Type]) -> Result<Vec<Option<i128>>, Fault> {
    let rows = patiently(|| pair.target.query(query, kinds)).await?;
    let figure =
        |value: Value<'_>| if value.is_null() { Some(0) } else { units(&value.to_string()) };
    Ok(rows.iter().flat_map(|row| row.iter().map(figure)).collect())
}

fn sum_type(dialect: Dialect) -> Type {
    if dialect == Dialect::GoogleSql { Type::Numeric } else { Type::PgNumeric }
}

fn source_column<'a>(member: &'a Member, planned: &Planned) -> Option<&'a Column> {
    member.table.columns.get(planned.projected.source.position()?)
}

/// What must agree for a column. A rule may change its values, so then nothing must.
fn measures(pair: &Pair, member: &Member, planned: &Planned, sums: bool) -> Vec<Measure> {
    let column =
        source_column(member, planned).filter(|_| planned.projected.rules == Rules::default());
    let Some(column) = column else { return Vec::new() };
    let is =
        |names: &[&str]| names.contains(&column.declared.split('(').next().unwrap_or_default());
    // The driver gives a large object's bytes, where the server sees its number.
    if column.declared.starts_with("large object") {
        return Vec::new();
    }
    let (is_mysql, is_google) =
        (member.table.engine != Engine::Postgres, pair.schema.dialect == Dialect::GoogleSql);
    let measure = |name, source, target| Some(Measure { name, source, target });
    let sum = match (&column.kind, &pair.table.columns[planned.position].kind) {
        _ if !sums => None,
        (Kind::Int | Kind::Decimal { .. }, Type::Int64 | Type::Numeric | Type::PgNumeric)
            if !is(&["oid", "bit"]) =>
        {
            measure("sum", "SUM({})", "SUM(CAST({} AS NUMERIC))")
        }
        (Kind::Bool, Type::Bool) => measure(
            "true values",
            "COUNT(CASE WHEN {} THEN 1 END)",
            "COUNT(CASE WHEN {} THEN 1 END)",
        ),
        (Kind::Text { .. }, Type::String(_))
            if is(&[
                "varchar",
                "character varying",
                "text",
                "tinytext",
                "mediumtext",
                "longtext",
            ]) && !column.declared.ends_with(']') =>
        {
            // In a database of the encoding SQL_ASCII, `char_length` counts bytes. Text that refers
            // to a `char(n)` arrives without trailing spaces.
            let (source, target) = match is_mysql {
                true => ("SUM(CHAR_LENGTH({}))", "SUM(LENGTH({}))"),
                false => (
                    "SUM(length(convert_to(rtrim({}), 'UTF8'), 'UTF8'))",
                    "SUM(LENGTH(RTRIM({}, ' ')))",
                ),
            };
            measure("characters", source, target)
        }
        (Kind::Bytes { .. }, Type::Bytes(_))
            if is(&[
                "bytea",
                "binary",
                "varbinary",
                "blob",
                "tinyblob",
                "mediumblob",
                "longblob",
            ]) =>
        {
            measure("bytes", "SUM(OCTET_LENGTH({}))", "SUM(LENGTH({}))")
        }
        (Kind::Timestamp, Type::Timestamp) if is_google => {
            let source = match is_mysql {
                true => "SUM(TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', {}))",
                false => "SUM(extract(epoch FROM {}) * 1000000)",
            };
            measure("microseconds since 1970", source, "SUM(CAST(UNIX_MICROS({}) AS NUMERIC))")
        }
        (Kind::Date, Type::Date) if is_google => {
            let source = if is_mysql {
                "SUM(DATEDIFF({}, '1970-01-01'))"
            } else {
                "SUM({} - DATE '1970-01-01')"
            };
            measure("days since 1970", source, "SUM(UNIX_DATE({}))")
        }
        _ => None,
    };
    column.nullable.then_some(COUNT).into_iter().chain(sum).collect()
}

/// `None` for `NaN`, or a figure that is wider than `NUMERIC`.
fn units(figure: &str) -> Option<i128> {
    let mut plain = String::new();
    Decimal::parse(figure)
        .filter(|it| it.scale() <= SCALE as i64 && it.whole_digits() <= 29)?
        .write(&mut plain);
    let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
    format!("{whole}{fraction:0<SCALE$}").parse().ok()
}

fn spelled(units: i128) -> String {
    let mut plain = String::new();
    Decimal::parse(&format!("{units}e-{SCALE}")).unwrap_or_default().write(&mut plain);
    plain
}
