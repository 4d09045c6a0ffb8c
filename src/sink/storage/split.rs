//! A transaction's net change to one table, for a sink that has no guard.
//!
//! An update of a primary or unique key is split into a delete and an insert, and all deletes come
//! first. A consumer can then apply the changes one by one without meeting a duplicate key.

use foldhash::HashMap;

use crate::format::ticdc::Edit;
use crate::model::Row;

/// The positions of a table's keys among its columns.
#[derive(Clone, Debug, Default)]
pub struct Keys {
    pub primary: Vec<usize>,
    pub unique: Vec<Vec<usize>>,
}

/// Which updates stay whole although they change a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Raw {
    None,
    /// For a format whose updates do not tell the old primary key.
    OfUniqueKeys,
    All,
}

#[derive(Debug, Default, PartialEq)]
pub struct Net {
    /// Deletes, then updates, then inserts.
    pub edits: Vec<Edit>,
    /// How many of the given edits later ones undid or replaced.
    pub superseded: u64,
}

/// What became of one primary key.
struct Slot {
    net: Edit,
    /// The edits that touched it first and last.
    first: usize,
    last: usize,
}

/// `edits` are in the order in which they were made.
pub fn net(edits: Vec<Edit>, keys: &Keys, raw: Raw) -> Net {
    let (mut slots, mut places) = (Vec::<Slot>::new(), HashMap::<Row, usize>::default());
    // For each edit, the slot that it took its row from and the one that it left it in.
    let mut paths = Vec::with_capacity(edits.len());
    for (index, Edit { before, after, is_partial }) in edits.into_iter().enumerate() {
        let mut slot_of = |row: &Row| {
            *places.entry(row.view().pick(&keys.primary)).or_insert_with(|| {
                slots.push(Slot { net: Edit::default(), first: index, last: index });
                slots.len() - 1
            })
        };
        let (from, to) = (before.as_ref().map(&mut slot_of), after.as_ref().map(&mut slot_of));
        if let Some(slot) = from.map(|from| &mut slots[from]) {
            if slot.first == index {
                (slot.net.before, slot.net.is_partial) = (before, is_partial);
            }
            (slot.net.after, slot.last) = (None, index);
        }
        if let Some(slot) = to.map(|to| &mut slots[to]) {
            (slot.net.after, slot.last) = (after, index);
        }
        paths.push((from, to));
    }

    let mut superseded = 0;
    for (index, &(from, to)) in paths.iter().enumerate() {
        let shows = |slot: &Slot| slot.last == index && slot.net != Edit::default();
        superseded += u64::from(!to.or(from).is_some_and(|own| shows(&slots[own])));
        let is_alone = |at: usize| slots[at].first == index && slots[at].last == index;
        if let (Raw::All, Some(from), Some(to)) = (raw, from, to)
            && from != to
            && is_alone(from)
            && is_alone(to)
        {
            slots[from].net.after = slots[to].net.after.take();
        }
    }

    let (mut deletes, mut updates, mut inserts) = (Vec::new(), Vec::new(), Vec::new());
    for Slot { net, .. } in slots {
        match (&net.before, &net.after) {
            (Some(before), Some(after)) if raw != Raw::None || !keys.differ(before, after) => {
                updates.push(net);
            }
            _ => {
                let Edit { before, after, is_partial } = net;
                let delete = |row| Edit { before: Some(row), after: None, is_partial };
                deletes.extend(before.map(delete));
                inserts.extend(after.map(|row| Edit { after: Some(row), ..Edit::default() }));
            }
        }
    }
    deletes.extend(updates.into_iter().chain(inserts));
    Net { edits: deletes, superseded }
}

impl Keys {
    /// Whether a unique key changed. To or from `NULL` counts, and `NULL` to `NULL` does not.
    fn differ(&self, before: &Row, after: &Row) -> bool {
        self.unique.iter().flatten().any(|&at| before.view().get(at) != after.view().get(at))
    }
}
