//! Finds the largest set of slots that nothing outside it blocks.
//!
//! All start out going ahead, and those with a need that the rest do not meet are dropped until
//! none is left. So rows that only block each other, as in a unique swap or a foreign-key cycle,
//! stay in and share the commit.

use super::{Attempt, row_id};
use crate::model::{Reason, Refusal, RowView};

/// What a slot needs of one other row.
#[derive(Clone)]
pub(super) struct Need {
    pub row_id: u64,
    pub condition: Condition,
    /// The slot's refusal if the need is not met.
    refusal: Refusal,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Condition {
    /// Nothing in this commit meets it.
    Unmet,
    /// That slot goes ahead.
    With(usize),
    /// That slot does not.
    Without(usize),
}

impl Condition {
    pub fn met_by(slot: Option<usize>) -> Self {
        slot.map_or(Self::Unmet, Self::With)
    }
}

impl Attempt<'_> {
    /// Unless `condition` holds, the slot waits for the row that has this table and key.
    pub(super) fn need(
        &mut self,
        slot: usize,
        condition: Condition,
        (table, key): (usize, RowView<'_>),
        reason: Reason,
        message: impl Into<String>,
    ) {
        let (row_id, refusal) =
            (row_id(&self.table(table).name, key), Refusal::new(reason, message));
        self.slots[slot].extra().needs.push(Need { row_id, condition, refusal });
    }

    /// Gives each slot that cannot go ahead its refusal.
    pub(super) fn meet_needs(&mut self) {
        let (mut unmet, mut yielding, mut dependents) = (Vec::new(), Vec::new(), Vec::new());
        for (at, slot) in self.slots.iter().enumerate() {
            let Some(extra) = &slot.extra else { continue };
            for (need, Need { condition, .. }) in extra.needs.iter().enumerate() {
                match *condition {
                    Condition::Unmet => unmet.push((at, need)),
                    Condition::With(other) => dependents.push((other, at, need)),
                    Condition::Without(other) => yielding.push((other, at, need)),
                }
            }
        }
        dependents.sort_unstable();
        unmet.reverse();
        self.block(unmet, &dependents);
        for (other, slot, need) in yielding {
            if !self.slots[other].is_blocked() {
                self.block(vec![(slot, need)], &dependents);
            }
        }
    }

    fn block(&mut self, mut unmet: Vec<(usize, usize)>, dependents: &[(usize, usize, usize)]) {
        let mut next = Vec::new();
        // Level by level, so that a slot's refusal names what is nearest to the cause.
        while !unmet.is_empty() {
            while let Some((slot, need)) = unmet.pop() {
                let extra = self.slots[slot].extra();
                if extra.refusal.is_none() {
                    extra.refusal = Some(extra.needs[need].refusal.clone());
                    let first = dependents.partition_point(|(other, ..)| *other < slot);
                    let own = dependents[first..].iter().take_while(|(other, ..)| *other == slot);
                    next.extend(own.map(|&(_, slot, need)| (slot, need)));
                }
            }
            std::mem::swap(&mut unmet, &mut next);
        }
    }
}
