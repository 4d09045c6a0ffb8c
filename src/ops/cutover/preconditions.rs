//! What a cutover requires that a comparison of rows cannot show.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Halt, Options};
use crate::db::driver::OpenWrites;
use crate::model::Schema;
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::schema::ddl::{self, Phase, Rule, Statement};
use crate::schema::relations::Relations;
use crate::schema::wanted;

/// What can be refused before any row is read.
pub async fn require_all(sides: &Sides, options: &Options) -> Result<(), Halt> {
    Writers::default().find(sides).await?;
    require_every_table(sides).await?;
    if !options.allow_schema_differences {
        require_rules(sides).await?;
    }
    for pair in sides.pairs.values().flatten() {
        if !sides.await_copy(pair).await? {
            return Err(Halt::Obstacle(format!("the job is still copying `{}`", pair.table.name)));
        }
    }
    Ok(())
}

/// Each table of the source must be migrated, or left out by the pipeline file in so many words.
async fn require_every_table(sides: &Sides) -> Result<(), Halt> {
    let mut passed_over = BTreeSet::new();
    for shard in &sides.shards {
        for table in shard.driver.passed_over(&shard.catalog).await? {
            let is_dropped = matches!(sides.mapping.project(&Arc::new(table.shape())), Ok(None));
            passed_over.extend((!is_dropped).then(|| format!("`{}`", table.name)));
        }
    }
    if passed_over.is_empty() {
        return Ok(());
    }
    Err(Halt::Obstacle(format!(
        "the job passes over the source's {}, and `spanferry check` says why; list each in \
         `tables` to migrate it, or in `exclude_tables` to leave it behind",
        Vec::from_iter(passed_over).join(", ")
    )))
}

/// The target must have each table, unique index and foreign key that `schema` gives, by any name.
async fn require_rules(sides: &Sides) -> Result<(), Halt> {
    let mut options = ddl::Options { dialect: sides.schema.dialect, ..Default::default() };
    for shard in &sides.shards {
        options.wide.extend(wanted::wide_columns(&*shard.driver, &shard.catalog).await?);
    }
    // Shards have the same tables.
    let Some(shard) = sides.shards.first() else { return Ok(()) };
    let script = wanted::script(&shard.catalog, &sides.mapping, &sides.schema, &options)?;
    let relations = Relations::of(&sides.schema, &[]);
    let lacking = script.statements.iter().filter_map(|it| lack(&sides.schema, &relations, it));
    let lacking = Vec::from_iter(BTreeSet::from_iter(lacking));
    if lacking.is_empty() {
        return Ok(());
    }
    Err(Halt::Obstacle(format!(
        "the target lacks {}; `spanferry schema --apply` creates them, and \
         `--allow-schema-differences` accepts a schema of your own design",
        lacking.join(", ")
    )))
}

/// What the target lacks of a statement, for people.
fn lack(target: &Schema, relations: &[Relations], statement: &Statement) -> Option<String> {
    let name = &statement.table;
    let Some(at) = target.position(name) else {
        return (statement.phase == Phase::Tables).then(|| format!("the table `{name}`"));
    };
    let table = &target.tables()[at];
    match statement.rule.as_ref()? {
        Rule::Unique { columns } => {
            let wanted: Vec<_> = columns.iter().filter_map(|it| table.position(it)).collect();
            let unique = table.indexes.iter().filter(|index| index.unique);
            let mut held = unique.map(|index| &index.columns).chain([&relations[at].key]);
            let is_held = held.any(|held| held.iter().all(|column| wanted.contains(column)));
            (!is_held).then(|| format!("a unique index on `{name}` ({})", columns.join(", ")))
        }
        Rule::Reference { columns, parent, parent_columns } => {
            let is_held = relations[at].parents.iter().any(|link| {
                let held = || link.columns.iter().zip(&link.parent_columns);
                let is_linked = |(own, theirs): (&String, &String)| {
                    let wanted =
                        table.position(own).zip(target.tables()[link.parent].position(theirs));
                    held().any(|(&own, &theirs)| wanted == Some((own, theirs)))
                };
                target.position(parent) == Some(link.parent)
                    && columns.iter().zip(parent_columns).all(is_linked)
            });
            (!is_held).then(|| {
                format!("a foreign key from `{name}` ({}) to `{parent}`", columns.join(", "))
            })
        }
    }
}

/// The rules were checked, and the job's notes follow the cascades, by the schema as it was then.
pub async fn require_same_target(sides: &Sides) -> Result<(), Halt> {
    let now = patiently(|| sides.target.schema()).await?;
    for old in sides.pairs.values().flatten().map(|pair| &pair.table) {
        let is_same = now.table(&old.name).is_some_and(|new| {
            (&new.key, &new.interleave, &new.foreign_keys)
                == (&old.key, &old.interleave, &old.foreign_keys)
                && old.indexes.iter().all(|index| !index.unique || new.indexes.contains(index))
        });
        if !is_same {
            let obstacle =
                format!("the target's `{}` was altered meanwhile; start again", old.name);
            return Err(Halt::Obstacle(obstacle));
        }
    }
    Ok(())
}

/// Transactions that have written and are still open. One of them could commit after the proof,
/// so a source that does not show them is not cut over.
#[derive(Default)]
pub struct Writers {
    /// Where the server does not name tables: the transactions that were open at the first call, by
    /// shard. They count whatever database their session uses. Later ones count only if it is this.
    first: Option<BTreeSet<(Option<String>, String)>>,
}

impl Writers {
    /// Their tables or connections, for people.
    pub async fn find(&mut self, sides: &Sides) -> Result<BTreeSet<String>, Halt> {
        let (mut open, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for shard in &sides.shards {
            match shard.driver.open_writes(&shard.catalog).await? {
                OpenWrites::Tables(mut tables) => {
                    tables.retain(|table| sides.member(&shard.name, table).is_some());
                    open.extend(tables.iter().map(|table| format!("{table}, uncommitted")));
                }
                OpenWrites::Transactions(transactions) => {
                    for transaction in transactions {
                        let id = (shard.name.clone(), transaction.id);
                        let is_first = self.first.as_ref().is_none_or(|first| first.contains(&id));
                        if is_first || !transaction.is_elsewhere {
                            open.insert(transaction.description);
                        }
                        seen.insert(id);
                    }
                }
                OpenWrites::Replica { remedy } => {
                    return Err(Halt::Obstacle(format!(
                        "the source is a replica, which does not show its primary's open \
                         transactions; {remedy}"
                    )));
                }
                OpenWrites::Hidden { grant } => {
                    return Err(Halt::Obstacle(format!(
                        "the source does not show open transactions to the job's user, and one \
                         could commit after the proof; run {grant}"
                    )));
                }
            }
        }
        self.first.get_or_insert(seen);
        Ok(open)
    }
}
