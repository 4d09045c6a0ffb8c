//! The step that ends a failure or a pause.

use serde::{Deserialize, Serialize};

/// An error carries it as data, since its message may quote names from the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// `recopy --all`.
    Recopy,
    /// `schema --apply`.
    Schema,
    /// The same, where that drops data from the target.
    LossySchema,
    Reset,
    /// Mending the dead letters.
    Letters,
    /// `cleanup`, as the way back cannot go on.
    GiveUp,
}
