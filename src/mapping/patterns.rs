//! Patterns of tables.

use globset::{Glob, GlobSet};

/// Only a pattern with a dot is held against `schema.table`. Otherwise `audit*` would take every
/// table of a database named `audit_prod`.
#[derive(Debug, Default)]
pub struct Patterns {
    bare: GlobSet,
    qualified: GlobSet,
}

impl Patterns {
    pub fn compile(patterns: &[String]) -> Result<Self, globset::Error> {
        let globs = patterns.iter().map(|pattern| Glob::new(pattern));
        let globs = globs.collect::<Result<Vec<_>, _>>()?.into_iter();
        let (qualified, bare): (Vec<_>, Vec<_>) = globs.partition(|glob| glob.glob().contains('.'));
        Ok(Self { bare: GlobSet::new(bare)?, qualified: GlobSet::new(qualified)? })
    }

    pub fn is_empty(&self) -> bool {
        self.bare.is_empty() && self.qualified.is_empty()
    }

    pub fn name_schemas(&self) -> bool {
        !self.qualified.is_empty()
    }

    pub fn has(&self, table: &str, qualified: &str) -> bool {
        self.bare.is_match(table) || self.qualified.is_match(qualified)
    }
}
