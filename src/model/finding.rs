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

impl Finding {
    /// One that keeps the job from running correctly.
    pub fn problem(place: impl ToString, cause: impl ToString, remedy: impl ToString) -> Self {
        Self { is_problem: true, ..Self::warning(place, cause, remedy) }
    }

    /// One that does not.
    pub fn warning(place: impl ToString, cause: impl ToString, remedy: impl ToString) -> Self {
        let (place, cause, remedy) = (place.to_string(), cause.to_string(), remedy.to_string());
        Self { is_problem: false, place, cause, remedy }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}; {}", self.place, self.cause, self.remedy)
    }
}
