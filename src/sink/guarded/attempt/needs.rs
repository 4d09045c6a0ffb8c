//! Finds the largest set of stacks that nothing outside it blocks.
//!
//! All start out going ahead, and those with a need that the rest do not meet are dropped until
//! none is left. So rows that only block each other, as in a unique swap or a foreign-key cycle,
//! stay in and share the commit.

use super::{Attempt, token};
use crate::model::{Reason, Refusal, RowView};

/// What a slot needs of one other row.
#[derive(Clone)]
pub(super) struct Need {
    pub token: u64,
    condition: Condition,
    /// The slot's refusal if the need is not met.
    refusal: Refusal,
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    /// Nothing in this commit meets it.
    Unmet,
    /// That slot goes ahead.
    With(usize),
    /// That slot does not.
    Without(usize),
}

impl Need {
    pub fn unmet(token: u64, reason: Reason, message: String) -> Self {
        Self::met_by(None, token, reason, message)
    }

    pub fn met_by(slot: Option<usize>, token: u64, reason: Reason, message: String) -> Self {
        let condition = slot.map_or(Condition::Unmet, Condition::With);
        Self { token, condition, refusal: Refusal::new(reason, message) }
    }

    pub fn yields_to(slot: usize, token: u64, reason: Reason, message: String) -> Self {
        Self { condition: Condition::Without(slot), ..Self::unmet(token, reason, message) }
    }

    pub fn may_be_met(&self) -> bool {
        self.condition != Condition::Unmet
    }
}

impl Attempt<'_> {
    pub(super) fn token(&self, table: usize, key: RowView<'_>) -> u64 {
        token(&self.table(table).name, key)
    }

    /// Gives each slot that cannot go ahead its refusal.
    pub(super) fn meet_needs(&mut self) {
        let (mut unmet, mut yielding, mut dependents) = (Vec::new(), Vec::new(), Vec::new());
        for (slot, extra) in
            self.slots.iter().enumerate().filter_map(|(at, slot)| Some((at, slot.extra.as_ref()?)))
        {
            for (need, Need { condition, .. }) in extra.needs.iter().enumerate() {
                match *condition {
                    Condition::Unmet => unmet.push((slot, need)),
                    Condition::With(other) => dependents.push((other, slot, need)),
                    Condition::Without(other) => yielding.push((other, slot, need)),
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
