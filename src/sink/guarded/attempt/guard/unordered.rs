//! Changes whose order their versions do not tell.
//!
//! The order does not matter if both leave the row the same, so a repeated event, and a backfill
//! that agrees with the log, are settled by reading the row. Anything else is a letter.

use std::cmp::Ordering;
use std::collections::HashSet;

use crate::db::target::{Lookup, TargetError, Transaction};
use crate::model::{Ambiguity, Feed, Layout, Op, Reason, Row, RowView, Version, VersionKind};
use crate::schema::relations::Link;
use crate::schema::shadow::Held;
use crate::sink::guarded::attempt::{Action, Attempt, Map, Slot, distinct};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

const ANOTHER: &str = "another change of this row";
/// Datastream is taken to read a logged change within this many seconds.
const LONGEST_LAG: u64 = 3_600;

/// What must be known of a slot's row before the slot may go ahead.
pub(super) enum Question<'a> {
    /// Nothing: it may not.
    Refuse(Reason, String),
    /// The shadow has its very version.
    Tie,
    /// This change and the shadow's are a backfill and a logged change, in either order.
    Race(&'a Entry),
    /// It is a backfill that may only repeat the shadow's logged change.
    Echo,
    /// It inserts a row, so the target must have none; or, if `may_agree`, none that differs.
    Vacant { may_agree: bool },
    /// It updates a row that has no known key, so the target must have that row.
    Present,
}

/// The letter of a change that is in doubt against `other`.
pub(super) fn refusal(doubt: Ambiguity, other: &str) -> (Reason, String) {
    match doubt {
        Ambiguity::Clock | Ambiguity::Log => (
            Reason::OrderUnknown,
            format!(
                "the log and the clock disagree on whether it came before {other}: the log started \
                 anew, the clock was set back, or a statement ran for long"
            ),
        ),
        Ambiguity::Backfill => (
            Reason::OrderWaits,
            format!(
                "a backfill and the log disagree, within an hour, on this change and {other}; if \
                 the log has no more to tell, backfill the table again an hour after the change"
            ),
        ),
    }
}

fn tie() -> (Reason, String) {
    let message = "another change leaves this row different, at the same position or in the same \
        backfill, and nothing tells which came last; or the row was written by something else, or \
        under another mapping. To apply a new mapping, backfill the table, or empty it and \
        `reset`; then run and replay";
    (Reason::OrderUnknown, message.into())
}

/// For a slot that has been judged against `held`.
pub(super) fn question<'a>(slot: &Slot<'a>, held: &Held) -> Option<Question<'a>> {
    let (stack, held) = (slot.stack, held.version.as_ref());
    let newest = &stack.newest;
    if newest.version().kind() == VersionKind::Log {
        // Both halves of TiCDC's updates have the version of all its transaction's inserts.
        let is_tied = held == Some(newest.version()) && !newest.is_delete();
        return (is_tied && newest.header().shape.feed == Feed::Ticdc).then_some(Question::Tie);
    }
    let refuse = |(reason, message)| Some(Question::Refuse(reason, message));
    let against_held =
        |entry| held.map_or((Ordering::Greater, None), |held| order::against(entry, held));
    let (mut question, is_stale) = match against_held(newest) {
        (_, Some(Ambiguity::Backfill)) => (Some(Question::Race(newest)), false),
        (_, Some(doubt)) => return refuse(refusal(doubt, ANOTHER)),
        (Ordering::Greater, None) if held.is_some_and(|held| may_echo(stack, held)) => {
            (Some(Question::Echo), false)
        }
        (order, None) => (order.is_eq().then_some(Question::Tie), order.is_lt()),
    };
    let mut tied = Vec::new();
    for entry in &stack.older {
        let (order, doubt) = match against_held(entry) {
            (Ordering::Less, None) => continue,
            (_, Some(Ambiguity::Backfill)) if is_stale => {
                question = Some(Question::Race(entry));
                continue;
            }
            (Ordering::Equal, None) if is_stale => continue,
            _ if is_stale => return refuse(refusal(Ambiguity::Clock, ANOTHER)),
            _ => order::between(entry, newest),
        };
        match (order, doubt) {
            (_, Some(Ambiguity::Backfill)) if order::does_the_same(entry, newest) => {}
            (_, Some(doubt)) => return refuse(refusal(doubt, ANOTHER)),
            (Ordering::Greater, None) => return refuse(refusal(Ambiguity::Clock, ANOTHER)),
            (Ordering::Equal, None) if !order::does_the_same(entry, newest) => tied.push(entry),
            _ => {}
        }
    }
    if tied.is_empty() || come_before(&tied, stack) { question } else { refuse(tie()) }
}

/// Any logged change that was read after a backfill began replaces that backfill's row. So a
/// backfill that changes nothing leaves the log's position in the shadow, to keep older ones out.
fn may_echo(stack: &KeyChanges, held: &Version) -> bool {
    let own = stack.newest.version();
    !held.is_backfill()
        && stack.entries().all(|entry| entry.version().is_backfill())
        && own.lineage == held.lineage
        && own.seconds().zip(held.seconds()).is_some_and(|(a, b)| a.abs_diff(b) <= LONGEST_LAG)
}

/// Whether changes that share the newest's position are known to precede it.
fn come_before(tied: &[&Entry], KeyChanges { newest, .. }: &KeyChanges) -> bool {
    let is_in_its_file = |entry: &&&Entry| {
        entry.file() == newest.file() && entry.change().record != newest.change().record
    };
    let placed: HashSet<_> =
        tied.iter().filter(is_in_its_file).map(|entry| order::event(entry)).collect();
    !newest.version().is_backfill()
        && tied
            .iter()
            .all(|entry| entry.change().moves_key || placed.contains(&order::event(entry)))
}

/// Whether the stack's upsert comes after any delete that has its version.
fn follows_its_delete(KeyChanges { newest, older }: &KeyChanges) -> bool {
    let version = newest.version();
    // MySQL gives all the rows of an update one position, and one may take the key that another left.
    let may_shift = version.kind() == VersionKind::MySql && newest.change().op == Op::Update;
    may_shift
        || version.is_backfill()
        || older.iter().any(|entry| entry.is_delete() && entry.version() == version)
}

impl<'a> Attempt<'a> {
    /// Reads the rows that the questions are about, and decides their slots.
    pub(super) async fn answer(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
        questions: Vec<(usize, Question<'a>)>,
    ) -> Result<(), TargetError> {
        if questions.is_empty() {
            return Ok(());
        }
        let asking = questions.iter().filter(|(_, it)| !matches!(it, Question::Refuse(..)));
        let stacks: Vec<_> = asking.map(|(slot, _)| self.slots[*slot].stack).collect();
        let (layout, rows) = self.read_rows(transaction, table, &stacks).await?;
        let key_columns = self.relations(table).key.len();
        let rows: Map<RowView<'_>, RowView<'_>> =
            rows.iter().map(|row| (row.view().split_at(key_columns).0, row.view())).collect();
        let parents = &self.relations(table).parents;
        let may_have_cascaded = parents.iter().any(Link::removes_children);
        let may_be_buried = parents.iter().any(|link| link.unlogged);
        for (slot, question) in questions {
            let stack = self.slots[slot].stack;
            let (newest, row) = (&stack.newest, rows.get(&stack.key()).copied());
            let agrees = |entry: &Entry| match row {
                Some(row) => !entry.is_delete() && order::agrees(entry, &layout, row),
                None => entry.is_delete(),
            };
            let kind = newest.version().kind();
            let objection = match question {
                Question::Refuse(reason, message) => Some((reason, message)),
                Question::Tie if agrees(newest) || newest.change().moves_key => None,
                // TiCDC gives a row's net change, so no other upsert has its version. A row that
                // differs was written under other settings.
                Question::Tie if kind == VersionKind::Log => {
                    self.slots[slot].action = Action::Upsert;
                    None
                }
                Question::Tie if row.is_some() => Some(tie()),
                // The row is gone: a cascade took it, or a delete of this very version.
                Question::Tie if kind == VersionKind::MySql && may_have_cascaded => None,
                Question::Tie if follows_its_delete(stack) => {
                    self.slots[slot].action = Action::Upsert;
                    None
                }
                Question::Tie => (!may_be_buried).then(tie),
                // Only a cascade removes a backfill's row and leaves its shadow.
                Question::Race(entry) if row.is_none() && !entry.version().is_backfill() => None,
                Question::Race(entry) => {
                    (!agrees(entry)).then(|| refusal(Ambiguity::Backfill, ANOTHER))
                }
                Question::Echo => {
                    if agrees(newest) {
                        self.slots[slot].action = Action::Keep;
                    }
                    None
                }
                Question::Vacant { may_agree } => {
                    (row.is_some() && !(may_agree && agrees(newest))).then(super::keys::taken)
                }
                Question::Present => row.is_none().then(super::keys::unfound),
            };
            if let Some((reason, message)) = objection {
                self.hold_back(slot, reason, message);
            }
        }
        Ok(())
    }

    /// The stacks' rows, in the columns that any of their changes gives.
    async fn read_rows(
        &self,
        transaction: &mut dyn Transaction,
        table: usize,
        stacks: &[&KeyChanges],
    ) -> Result<(Layout, Vec<Row>), TargetError> {
        let (definition, key) = (self.table(table), &self.relations(table).key);
        let entries = stacks.iter().flat_map(|stack| stack.entries());
        let layouts: HashSet<&Layout> = entries.map(|entry| &*entry.header().layout).collect();
        let is_given = |at: &usize| {
            let name = &definition.columns[*at].name;
            !key.contains(at) && layouts.iter().any(|layout| layout.columns.contains(name))
        };
        let columns: Vec<usize> =
            key.iter().copied().chain((0..definition.columns.len()).filter(is_given)).collect();
        let names = columns.iter().map(|&at| definition.columns[at].name.clone());
        let layout = Layout { table: definition.name.clone(), columns: names.collect() };
        let values = distinct(stacks.iter().map(|stack| stack.key()).collect());
        if values.is_empty() {
            return Ok((layout, Vec::new()));
        }
        let lookup =
            Lookup { table: definition, by: key, values: &values, columns: &columns, limit: None };
        Ok((layout, transaction.read(lookup).await?))
    }
}
