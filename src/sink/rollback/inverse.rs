//! Spanner's rows as the old database takes them, and the proof that it has kept them.
//!
//! A value's inverse is only a guess, and the server may round, pad or respell it. So what was stored
//! goes through the conversion of the way there, and counts only if that gives Spanner's value.

use std::sync::Arc;

use super::route::Route;
use crate::db::driver::{Column, Kind};
use crate::mapping::convert::{Planned, Scratch};
use crate::mapping::{ColumnSource, Filtered, Rule, canonical};
use crate::model::{
    Change, Dialect, Op, Reason, Refusal, Row, RowBuilder, RowView, Shape, Value, Version,
};
use crate::sink::guarded::view::source_value;

/// A route, for changes of one shape.
pub struct Inverse {
    pub route: Arc<Route>,
    dialect: Dialect,
    shape: Arc<Shape>,
    /// For each column of the plan, its place in the shape.
    given: Vec<Option<usize>>,
    /// The columns that are written: their places in the plan, and their positions in the table.
    written: Vec<(usize, usize)>,
    /// The places in the plan that tell one row from another.
    identifying: Vec<usize>,
    /// The table's other columns, whose values a row keeps when it is replaced.
    kept: Vec<usize>,
    /// The places in the shape that the table has no column for.
    unknown: Vec<usize>,
}

/// Buffers that the conversions reuse.
#[derive(Default)]
pub struct Buffers {
    scratch: Scratch,
    read: RowBuilder,
    row: RowBuilder,
}

impl Inverse {
    pub fn new(route: &Arc<Route>, shape: &Arc<Shape>, dialect: Dialect) -> Result<Self, Refusal> {
        let (plan, table) = (&route.plan, &route.table);
        let place =
            |name: &String| shape.columns.iter().position(|it| it.eq_ignore_ascii_case(name));
        let given = Vec::from_iter(plan.layout.columns.iter().map(place));
        let is_written = |(at, source): &(usize, usize)| {
            given[*at].is_some() && table.columns[*source].generated.is_none()
        };
        let written = Vec::from_iter(route.carried.iter().copied().filter(is_written));
        let identifying = match route.is_keyless() {
            true => Vec::from_iter(written.iter().map(|(at, _)| *at)),
            false => Vec::from_iter(0..plan.key_len),
        };
        let needed = identifying.iter().chain(route.sought.iter().map(|(at, _)| at));
        if let Some(&at) = needed.into_iter().find(|&&at| given[at].is_none()) {
            let message = format!("the change lacks `{}`", plan.layout.columns[at]);
            return Err(Refusal::new(Reason::MissingKey, message));
        }
        let is_kept = |at: &usize| {
            table.columns[*at].generated.is_none() && written.iter().all(|(_, it)| it != at)
        };
        let is_unknown = |at: &usize| {
            !given.contains(&Some(*at))
                && !route.passed_over.contains(&shape.columns[*at].to_lowercase())
        };
        Ok(Self {
            kept: (0..table.columns.len()).filter(is_kept).collect(),
            unknown: (0..shape.columns.len()).filter(is_unknown).collect(),
            route: route.clone(),
            shape: shape.clone(),
            dialect,
            given,
            written,
            identifying,
        })
    }

    /// Why a row of a table without a key is not this shard's. In any other table its key says so.
    pub fn of_other_shard(&self, row: &Row) -> Option<Refusal> {
        let cells = Vec::from_iter(row.iter());
        let is_other = |(at, planned): (usize, &Planned)| matches!(&planned.projected.source, ColumnSource::Shard(id) if self.held(&cells, at) != Value::Text(id));
        let at = self.route.plan.key().iter().enumerate().position(is_other)?;
        let message = format!("`{}` names no shard", self.route.plan.layout.columns[at]);
        Some(Refusal::new(Reason::Refused, message))
    }

    /// The positions of the columns by which rows are looked up.
    pub fn by(&self) -> Vec<usize> {
        self.route.sought.iter().map(|(_, source)| *source).collect()
    }

    /// A row's values for those.
    pub fn sought(&self, row: &Row) -> Result<Row, Refusal> {
        self.restore_all(&self.route.sought, row, None).map(|mut values| values.finish())
    }

    /// The positions of the columns that an insert gives, when it replaces a row and when not.
    pub fn columns(&self, replaces: bool) -> Vec<usize> {
        let kept = self.kept.iter().filter(|_| replaces);
        self.written.iter().map(|(_, source)| source).chain(kept).copied().collect()
    }

    /// A row's values for those, given the stored row that it replaces.
    pub fn restore(&self, row: &Row, replaced: Option<&Row>) -> Result<Row, Refusal> {
        if let Some(&at) = self.unknown.iter().find(|&&at| !row.view().get(at).is_null()) {
            let (table, column) = (&self.route.table.name, &self.shape.columns[at]);
            let message = format!("the old database's `{table}` has no column for `{column}`");
            return Err(Refusal::new(Reason::UnknownColumn, message));
        }
        let mut values = self.restore_all(&self.written, row, replaced)?;
        if let Some(replaced) = replaced {
            self.kept.iter().for_each(|&at| values.push(replaced.view().get(at)));
        }
        Ok(values.finish())
    }

    /// A stored value that lost something on its way there stays, until Spanner's changes.
    fn restore_all(
        &self,
        columns: &[(usize, usize)],
        row: &Row,
        replaced: Option<&Row>,
    ) -> Result<RowBuilder, Refusal> {
        let (cells, mut out) = (Vec::from_iter(row.iter()), RowBuilder::default());
        out.reserve(row.size());
        for &(at, source) in columns {
            let (planned, column) =
                (&self.route.plan.columns[at], &self.route.table.columns[source]);
            let is_unchanged = |stored: &&Row| {
                let converted = self.convert(stored, [at].into_iter(), &mut Buffers::default());
                converted == Some(self.pick(row, [at].into_iter()))
            };
            if planned.projected.rules.may_lose()
                && let Some(stored) = replaced.filter(is_unchanged)
            {
                out.push(stored.view().get(source));
                continue;
            }
            let shape = &self.route.plan.projection.shape;
            restore(shape, planned, column, self.held(&cells, at), &mut out)
                .ok_or_else(|| self.refusal(at, "no value that it holds becomes Spanner's"))?;
        }
        Ok(out)
    }

    fn held<'a>(&self, cells: &[Value<'a>], at: usize) -> Value<'a> {
        self.given[at].and_then(|place| cells.get(place)).copied().unwrap_or(Value::Null)
    }

    /// Equal for a row of Spanner, and for the stored row that becomes it: the key, or all values
    /// if the table has none.
    pub fn identity(&self, row: &Row) -> Row {
        self.pick(row, self.identifying.iter().copied())
    }

    /// `None` if the stored row does not go to Spanner at all.
    pub fn stored_identity(&self, stored: &Row, buffers: &mut Buffers) -> Option<Row> {
        self.convert(stored, self.identifying.iter().copied(), buffers)
    }

    /// The same with every value that is written.
    pub fn contents(&self, row: &Row) -> Row {
        self.pick(row, self.proven())
    }

    pub fn stored_contents(&self, stored: &Row, buffers: &mut Buffers) -> Option<Row> {
        self.convert(stored, self.proven(), buffers)
    }

    fn proven(&self) -> impl Iterator<Item = usize> {
        let key = self.identifying.iter().copied().filter(|_| !self.route.is_keyless());
        key.chain(self.written.iter().map(|(at, _)| *at))
    }

    /// Why a row did not come back as it is, given what was stored for it.
    pub fn explain(&self, row: &Row, stored: &[Row]) -> Refusal {
        let buffers = &mut Buffers::default();
        if let [stored] = stored
            && self.passes_filter(stored)
            && let Some(at) = self.proven().find(|&at| {
                self.convert(stored, [at].into_iter(), buffers)
                    != Some(self.pick(row, [at].into_iter()))
            })
        {
            return self.refusal(at, "it would round, pad or respell Spanner's value");
        }
        let table = &self.route.table.name;
        let message = format!(
            "the old database's `{table}` would change the row's key, or the mapping's filter leaves \
             the row out"
        );
        Refusal::new(Reason::Refused, message)
    }

    fn refusal(&self, at: usize, cause: &str) -> Refusal {
        let planned = &self.route.plan.columns[at].projected;
        let message =
            match planned.source.position().and_then(|it| self.route.table.columns.get(it)) {
                Some(Column { name, declared, .. }) => {
                    format!("the old database's column `{name}` ({declared}): {cause}")
                }
                None => format!("`{}` is not what the mapping makes of the row", planned.name),
            };
        Refusal::new(Reason::Unconvertible, message)
    }

    fn pick(&self, row: &Row, places: impl Iterator<Item = usize>) -> Row {
        let cells = Vec::from_iter(row.iter());
        canonical::row(Row::of(places.map(|at| self.held(&cells, at))).view(), self.dialect)
    }

    fn passes_filter(&self, stored: &Row) -> bool {
        let projection = &self.route.plan.projection;
        !projection.has_filter() || projection.judge(&insert(stored.clone())) == Ok(Filtered::Keep)
    }

    /// The way there, for these columns of a stored row.
    fn convert(
        &self,
        stored: &Row,
        places: impl Iterator<Item = usize>,
        Buffers { scratch, read, row }: &mut Buffers,
    ) -> Option<Row> {
        self.passes_filter(stored).then_some(())?;
        let (cells, change) = (Vec::from_iter(stored.iter()), insert(Row::default()));
        row.clear();
        for planned in places.map(|at| &self.route.plan.columns[at]) {
            let value = planned.projected.read(&cells, &change, "", read).ok()?;
            planned.cast.push(value, row, scratch).ok()?;
        }
        Some(canonical::row(row.view(), self.dialect))
    }
}

fn insert(row: Row) -> Change {
    Change::new(Op::Insert, Version::copied(0), row, 1)
}

/// Appends what the old database's column is given for Spanner's value. A writer takes a value in
/// Spanner's type for the column, so most pass as they are.
fn restore(
    shape: &Shape,
    planned: &Planned,
    column: &Column,
    held: Value<'_>,
    out: &mut RowBuilder,
) -> Option<()> {
    let is_respelled = planned.projected.spelling.is_some();
    match (&column.kind, held) {
        (Kind::Date | Kind::Timestamp, Value::Null)
            if !column.nullable && planned.projected.rules.has(Rule::ZeroDatesToNull) =>
        {
            out.push(Value::Text("0000-00-00"));
        }
        (_, Value::Null) => out.push(held),
        (_, Value::Array(elements)) if is_respelled => {
            let restored =
                restore_each(elements, |it, out| restore(shape, planned, column, it, out))?;
            out.push(Value::Array(restored.view()));
        }
        (_, Value::Int(micros)) if is_respelled && column.declared.starts_with("interval") => {
            out.push(Value::Text(&format!("{micros} microseconds")));
        }
        _ if is_respelled => out.push(Value::Text(&planned.cast.unspell(held)?)),
        (Kind::Bytes { .. }, Value::Text(_))
        | (Kind::Text { .. } | Kind::Json, Value::Bytes(_)) => {
            out.extend(source_value(shape, planned, held)?.view());
        }
        _ => out.push(held),
    }
    Some(())
}

fn restore_each(
    elements: RowView<'_>,
    restore: impl Fn(Value<'_>, &mut RowBuilder) -> Option<()>,
) -> Option<RowBuilder> {
    let mut restored = RowBuilder::default();
    elements.iter().try_for_each(|element| restore(element, &mut restored))?;
    Some(restored)
}
