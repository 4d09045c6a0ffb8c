//! The inverse of the mapping for one table, and what keeps a table from having one.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::db::driver::{Column, Kind, Table};
use crate::mapping::convert::{Plan, Planned};
use crate::mapping::{ColumnSource, Projection, Rule};
use crate::model::{self, Finding, Reason, Schema};

/// How the rows of a table of Spanner return to a table of one shard.
pub struct Route {
    pub table: Arc<Table>,
    /// The way there.
    pub plan: Plan,
    /// The columns that hold a column of `table`: their places in the plan, and their positions there.
    pub carried: Vec<(usize, usize)>,
    /// Those of them by which a row is looked up.
    pub sought: Vec<(usize, usize)>,
    /// Spanner's columns that do not return, in lower case: those that are computed or are left.
    pub passed_over: BTreeSet<String>,
}

/// Whether the pipeline file leaves a table or `table.column` of Spanner behind.
pub fn is_left(leave: &[String], name: &str) -> bool {
    leave.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// The same for the table that a projection goes to.
pub fn stays_behind(leave: &[String], projection: &Projection, schema: &Schema) -> bool {
    let held = projection.position_in(schema).map(|at| &schema.tables()[at].name);
    is_left(leave, held.unwrap_or(&projection.table))
}

impl Route {
    pub fn new(table: Arc<Table>, plan: Plan, schema: &Schema, leave: &[String]) -> Self {
        let held = &schema.tables()[plan.table];
        let is_listed = |name: &str| is_left(leave, &format!("{}.{name}", held.name));
        let source = |it: &Planned| {
            let position = it.projected.source.position().filter(|&at| at < table.columns.len());
            position.filter(|_| !is_listed(&held.columns[it.position].name))
        };
        let carried =
            plan.columns.iter().enumerate().filter_map(|(at, it)| Some((at, source(it)?)));
        let carried = Vec::from_iter(carried);
        let finds = |&(at, source): &(usize, usize)| match table.key.is_empty() {
            true => is_comparable(&table.columns[source], &plan.columns[at]),
            false => at < plan.key_len,
        };
        let sought = carried.iter().copied().filter(finds).collect();
        let is_passed_over = |(position, column): &(usize, &model::Column)| match plan
            .columns
            .iter()
            .find(|it| it.position == *position)
        {
            Some(planned) => source(planned).is_none(),
            None => column.generated.is_some() || is_listed(&column.name),
        };
        let passed_over = held.columns.iter().enumerate().filter(is_passed_over);
        let passed_over = passed_over.map(|(_, column)| column.name.to_lowercase()).collect();
        Self { table, plan, carried, sought, passed_over }
    }

    pub fn is_keyless(&self) -> bool {
        self.table.key.is_empty()
    }

    /// The column of Spanner's key that holds the shard's name.
    pub fn shard_column(&self) -> Option<&str> {
        let is_shard = |it: &Planned| matches!(it.projected.source, ColumnSource::Shard(_));
        self.plan.key().iter().position(is_shard).map(|at| self.plan.layout.columns[at].as_str())
    }

    /// Why no row could come back rightly.
    pub fn obstacle(&self) -> Option<Finding> {
        let (table, plan) = (&self.table, &self.plan);
        let problem = |cause: String, remedy: &str| {
            Some(Finding::problem(format!("table {}", table.name), cause, remedy))
        };
        if let Some(cause) = &table.unsupported {
            return problem(cause.clone(), "Mend that, or leave the table out.");
        }
        for planned in &plan.columns {
            let (name, source) = (&planned.projected.name, &planned.projected.source);
            let hidden = table.columns.iter().position(|it| it.name.eq_ignore_ascii_case(name));
            if matches!(source, ColumnSource::Computed(_))
                && hidden.is_some_and(|at| plan.column_from(at).is_none())
            {
                let cause =
                    format!("the mapping computes `{name}`, and an expression has no inverse");
                return problem(cause, "Give the computed column a name of its own.");
            }
        }
        for (planned, name) in plan.key().iter().zip(&plan.layout.columns) {
            let is_own =
                planned.projected.source.position().is_some_and(|at| at < table.columns.len());
            if is_own && self.passed_over.contains(&name.to_lowercase()) {
                let cause = format!("`{name}` is in Spanner's key, so it cannot stay behind");
                return problem(cause, "Remove it from `rollback.leave`.");
            }
        }
        for &(at, source) in &self.carried {
            let (planned, column) = (&plan.columns[at], &table.columns[source]);
            if at < plan.key_len && planned.projected.key_rules.may_lose() {
                let cause = format!("a rule may give two values of `{}` one key", column.name);
                return problem(
                    cause,
                    "Remove its `column_rules`, and choose a type that holds them all.",
                );
            }
            if planned.projected.spelling.is_some()
                && !planned.cast.is_respelled_reversibly()
                && !column.declared.starts_with("interval")
            {
                let cause = format!("the spelling of `{}` does not tell its text", column.name);
                return problem(cause, "Give the column the `text` spelling.");
            }
        }
        let is_sought = |at: &usize| self.sought.iter().any(|(_, source)| source == at);
        let unique = table.indexes.iter().filter(|it| it.unique && !it.is_partial);
        let mut keys = unique.map(|index| &index.parts).chain([&table.key]);
        if self.is_keyless() && self.sought.is_empty() {
            let cause = "it has neither a key nor a column that a row can be found by".into();
            problem(cause, "Give it a primary key.")
        } else if !self.is_keyless() && !keys.any(|key| key.iter().all(|it| is_sought(&it.column)))
        {
            let cause =
                format!("the key of Spanner's `{}` holds none of its keys", plan.layout.table);
            problem(cause, "Give Spanner's table a key with the columns of this one's.")
        } else {
            None
        }
    }

    /// What would keep some rows from coming back, or change them.
    pub fn findings(&self, schema: &Schema) -> Vec<Finding> {
        let (table, held, mut findings) = (&self.table, &schema.tables()[self.plan.table], vec![]);
        for (position, column) in held.columns.iter().enumerate() {
            if self.plan.columns.iter().all(|it| it.position != position)
                && !self.passed_over.contains(&column.name.to_lowercase())
            {
                let name = format!("{}.{}", held.name, column.name);
                findings.push(Finding::problem(
                    format!("Spanner's column {name}"),
                    format!("`{}` has no such column, so its values cannot come back", table.name),
                    format!("Add it there, or list \"{name}\" in `rollback.leave`."),
                ));
            }
        }
        for (at, column) in table.columns.iter().enumerate() {
            let place = format!("column {}.{}", table.name, column.name);
            let is_carried = self.carried.iter().any(|(_, source)| *source == at);
            let twin = self.plan.projection.column_from(at).and_then(|it| held.position(&it.name));
            if is_carried && column.generated.is_some() {
                let cause =
                    "only the old database generates it, so Spanner's values do not come back";
                let remedy = "Have the application write the same values, or `cutback` stops at \
                    the difference; or list it in `rollback.leave`.";
                findings.push(Finding::warning(&place, cause, remedy));
            }
            if is_carried || column.generated.is_some() {
                continue;
            }
            findings.push(if twin.is_some_and(|at| held.columns[at].generated.is_some()) {
                let cause = "Spanner generates it, and a change stream leaves such values out";
                Finding::problem(place, cause, "Generate it on both sides, or on neither.")
            } else if column.nullable || column.default.is_some() || column.auto_increment {
                let cause =
                    "it does not come back, so rows that are inserted in Spanner get its default";
                Finding::warning(place, cause, "Rows that are updated keep their values.")
            } else {
                let cause = "it does not come back, and is NOT NULL without a default, so the old \
                    database could take no new row";
                let (table, name) = (&table.name, &column.name);
                let remedy = format!("ALTER TABLE {table} ALTER COLUMN {name} SET DEFAULT …;");
                Finding::problem(place, cause, remedy)
            });
        }
        let place = format!("table {}", table.name);
        for refusal in self.plan.obstacles.iter().filter(|it| it.reason == Reason::UnknownColumn) {
            let remedy = "Add it there, or list it in the mapping's `drop_columns`.";
            findings.push(Finding::problem(
                &place,
                format!("in Spanner, {}", refusal.message),
                remedy,
            ));
        }
        if self.plan.projection.has_filter() {
            let cause = "a row of Spanner that its filter leaves out becomes a letter";
            findings.push(Finding::warning(
                place,
                cause,
                "Have the application write no such row.",
            ));
        }
        findings
    }
}

/// Whether SQL's `=` on the value that comes back finds the value that went.
fn is_comparable(column: &Column, planned: &Planned) -> bool {
    let rules = planned.projected.rules;
    let is_named = |words: &[&str]| words.iter().any(|word| column.declared.contains(word));
    let is_exact = |lossy: &[Rule]| {
        !rules.has(Rule::InvalidToNull) && lossy.iter().all(|&rule| !rules.has(rule))
    };
    column.generated.is_none()
        && !column.declared.ends_with(']')
        && match column.kind {
            Kind::Bool | Kind::Int | Kind::Decimal { .. } => {
                is_exact(&[Rule::Round, Rule::CutFraction, Rule::NonzeroIsTrue])
            }
            Kind::Date | Kind::Timestamp => {
                is_exact(&[Rule::DropTime, Rule::ClampDates, Rule::ZeroDatesToNull])
            }
            Kind::Text { .. } => {
                is_named(&["char", "text", "uuid", "enum("])
                    && matches!(planned.cast.kind(), model::Type::String(_))
                    && is_exact(&[Rule::Truncate])
            }
            Kind::Bytes { .. } => {
                is_named(&["binary", "blob", "bytea"]) && is_exact(&[Rule::Truncate])
            }
            Kind::Float32 | Kind::Float | Kind::Json | Kind::Array(_) => false,
        }
}
