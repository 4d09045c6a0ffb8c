//! Carries out a schema change.

use std::sync::Arc;

use super::commit::SCHEMA_CHANGE;
use super::effect::Effect;
use super::error::unlisted_rows;
use super::listing::Definition;
use crate::model::{Change, Fault, Op, Version};
use crate::source::{Draft, StaleRows, TargetView};

/// A schema change that is under way. Every earlier row has finished.
pub struct Barrier {
    pub definition: Arc<Definition>,
    /// Set while its table is still to be emptied.
    stale: Option<StaleRows>,
    deleted: u64,
}

impl Barrier {
    pub fn new(definition: Arc<Definition>, effect: Effect) -> Result<Self, Fault> {
        let Definition { file, table, .. } = &*definition;
        let stale = match effect {
            Effect::None => None,
            Effect::Empties => {
                Some(StaleRows::below(Version::logged(0, file.version, SCHEMA_CHANGE)))
            }
            Effect::Unlisted(remedy) => {
                let statement = match &*file.query {
                    "" => "a new definition without its statement".to_owned(),
                    query => format!("`{query}`"),
                };
                return Err(unlisted_rows(table, statement, file.version, remedy));
            }
        };
        Ok(Self { definition, stale, deleted: 0 })
    }

    /// Adds the next page of deletes to the draft. Says whether nothing is left to do.
    pub async fn advance(
        &mut self,
        target: &dyn TargetView,
        draft: &mut Draft,
    ) -> Result<bool, Fault> {
        let Some(stale) = &self.stale else { return Ok(true) };
        let Definition { table, path, .. } = &*self.definition;
        let shape = table.shape(&Vec::from_iter(0..table.columns.len())).into();
        if stale.after.is_none() {
            target.raise_floor(&shape, &stale.floor).await?;
        }
        let (keys, rest) = stale.page(target, &shape).await?;
        let (key_shape, place) = (table.shape(&table.key()).into(), path.as_str().into());
        for key in keys {
            self.deleted += 1;
            let delete = Change::new(Op::Delete, stale.floor.clone(), key, self.deleted);
            draft.add(&key_shape, &place, [delete]);
        }
        self.stale = rest;
        Ok(self.stale.is_none())
    }
}
