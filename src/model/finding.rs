//! What `check` reports.

use serde::Serialize;

/// Something that `check` found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// Whether it keeps the job from running correctly; otherwise it is a warning.
    pub is_problem: bool,
    /// The setting, table or column that it is about.
    pub place: String,
    pub cause: String,
    pub remedy: String,
}
