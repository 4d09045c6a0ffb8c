//! Why a change was not applied, and where it goes instead.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Change, Shape};

/// The folder that a dead letter is kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tag {
    /// Another change may unblock it.
    Retry,
    /// Only a person can mend it.
    Severe,
    /// The user chose to drop it.
    Skipped,
}

impl Tag {
    /// Every tag.
    pub const ALL: [Self; 3] = [Self::Retry, Self::Severe, Self::Skipped];

    /// The name of its folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Severe => "severe",
            Self::Skipped => "skipped",
        }
    }
}

macro_rules! reasons {
    ($($reason:ident $code:literal $remedy:literal,)*) => {
        /// A stable code for each cause of a dead letter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $remedy] #[serde(rename = $code)] $reason,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$reason),*];

            /// Its code in a letter.
            pub fn code(self) -> &'static str {
                match self { $(Self::$reason => $code,)* }
            }

            /// What the user can do about it.
            pub fn remedy(self) -> &'static str {
                match self { $(Self::$reason => $remedy,)* }
            }
        }
    };
}

reasons! {
    Undecodable "undecodable" "Deliver a sound copy of the input, then discard the letter.",
    Unconvertible "unconvertible" "Change the column's type or give it a rule in the mapping, then replay.",
    ValueTooLong "value_too_long" "Widen the column or give it the `truncate` rule, then replay.",
    RowTooLarge "row_too_large" "The key or row passes Spanner's limits: shorten or drop a column in the mapping, then replay.",
    NullNotAllowed "null_not_allowed" "Drop NOT NULL from the column or compute a value in the mapping, then replay.",
    CheckViolated "check_violated" "Relax the CHECK constraint and replay, or mend the row in the source.",
    UnknownTable "unknown_table" "Create the table, or rename or drop it in the mapping, then replay.",
    UnknownColumn "unknown_column" "Add the column, or rename or drop it in the mapping, then replay.",
    MissingKey "missing_key" "Give every key column a value through the mapping, then replay.",
    MappingFailed "mapping_failed" "Mend the expression, shard list or step that the letter names, then replay.",
    Refused "refused" "Mend what the target's message names, then replay.",
    MissingParent "missing_parent" "Deliver the parent row's change, or mend its letter; this one then follows by itself.",
    RemainingChild "remaining_child" "Deliver the child rows' changes, or mend their letters. If Datastream's source deletes them unlogged, list their table in `unlogged_cascades`.",
    UniqueHeld "unique_held" "Deliver the change that frees the unique value; this one then follows by itself.",
    CascadeWaits "cascade_waits" "Deliver the changes of the rows that the delete would take with it, or do what the letter says.",
    OrderWaits "order_waits" "Deliver the row's later changes; this one then follows by itself. If none is due, do what the letter says.",
    OrderUnknown "order_unknown" "If the source's log started anew, list the time in `source.restarts`; otherwise backfill the table. Then replay.",
    KeyWaits "key_waits" "Deliver the row's other changes; this one then follows by itself. If none is due, do what the letter says.",
    KeysMeet "keys_meet" "Give the target a key that tells the source's rows apart, or name one in `source_key`, then replay.",
    MayRepeat "may_repeat" "If the target has these rows, discard the letters. Otherwise set `allow_duplicates` for the table, then replay.",
    DroppedTable "dropped_table" "To apply these after all, keep the table in the mapping and replay `--tag skipped`.",
    Filtered "filtered" "To apply these after all, change the filter and replay `--tag skipped`.",
    Discarded "discarded" "To apply these after all, replay `--tag skipped`.",
    Imported "imported" "Google's template wrote this letter: mend what its message names, then replay.",
}

impl Reason {
    /// The reason that has this code.
    pub fn from_code(code: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.code() == code)
    }

    /// The remedy in the direction that the job has. On the way back, the old database has refused.
    pub(crate) fn remedy_on(self, is_way_back: bool) -> &'static str {
        match self {
            _ if !is_way_back => self.remedy(),
            Self::UnknownTable => {
                "Create the table in the old database and replay, or list it in `rollback.leave`."
            }
            Self::UnknownColumn => {
                "Add the column to the old database, or list it in `rollback.leave`, then replay."
            }
            Self::Unconvertible | Self::ValueTooLong => {
                "Widen the old database's column or change its type, then replay; or change the row in Spanner."
            }
            _ if self.tag() == Tag::Skipped => self.remedy(),
            _ => {
                "Mend what the message names in the old database, then replay; or change the row in Spanner."
            }
        }
    }

    /// Where a change first goes for this reason.
    pub fn tag(self) -> Tag {
        match self {
            Self::MissingParent
            | Self::RemainingChild
            | Self::UniqueHeld
            | Self::CascadeWaits
            | Self::OrderWaits
            | Self::KeyWaits => Tag::Retry,
            Self::DroppedTable | Self::Filtered | Self::Discarded => Tag::Skipped,
            _ => Tag::Severe,
        }
    }
}

/// A reason, and the words that name the column and the cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// A change that goes no further.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejected {
    pub shape: Arc<Shape>,
    pub place: Arc<str>,
    pub change: Change,
    pub refusal: Refusal,
}

impl Rejected {
    pub fn new(shape: &Arc<Shape>, place: &Arc<str>, change: Change, refusal: Refusal) -> Self {
        Self { shape: shape.clone(), place: place.clone(), change, refusal }
    }
}
