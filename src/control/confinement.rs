//! Where submitted jobs may read and write.

use std::path::Path;

use super::error::ControlError;
use super::{registry, token};
use crate::store::{Boundary, Place};

/// The current folder and `others`, without what is the server's own.
pub fn boundary(base: &Path, others: &[String], state: &str) -> Result<Boundary, ControlError> {
    let place = |location: &str| {
        Place::of(location, base).ok_or_else(|| {
            ControlError::Usage(format!("{location} is no plain path or gs://bucket/prefix"))
        })
    };
    let mut allowed = others.iter().map(|other| place(other)).collect::<Result<Vec<_>, _>>()?;
    // A service manager starts a program in the root folder unless it is told otherwise.
    allowed.extend(Place::local(base).filter(|_| base.parent().is_some()));

    let mut registry = place(state)?;
    if allowed.iter().any(|allowed| registry.holds(allowed)) {
        registry = place(&format!("{}/{}", state.trim_end_matches('/'), registry::NAME))?;
    }
    let own = token::folders().into_iter().chain(["/proc".into()]);
    let reserved = own.filter_map(|path| Place::local(&base.join(path))).chain([registry]);
    Ok(Boundary { allowed, reserved: reserved.collect() })
}
