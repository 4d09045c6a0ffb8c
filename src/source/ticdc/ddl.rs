//! Carries out a schema change.

use std::sync::Arc;

use super::TicdcError;
use super::commit::{Draft, SCHEMA_CHANGE};
use super::effect::Effect;
use super::listing::Definition;
use crate::format::ticdc::Table;
use crate::model::{Change, Fault, Op, Row, Shape, Version};
use crate::source::Mirror;

/// A schema change that is under way. Every earlier row has finished.
pub struct Barrier {
    pub definition: Arc<Definition>,
    /// Set while its table is still to be emptied.
    sweep: Option<Sweep>,
}

struct Sweep {
    shape: Arc<Shape>,
    key_shape: Arc<Shape>,
    /// `None` until the floor is raised; then where the next page starts.
    after: Option<Option<Row>>,
    deleted: u64,
}

impl Barrier {
    pub fn new(definition: Arc<Definition>, effect: Effect) -> Result<Self, TicdcError> {
        let Definition { file, table, .. } = &*definition;
        let sweep = match effect {
            Effect::None => None,
            Effect::Empties => Some(Sweep::of(table)),
            Effect::Unlisted(remedy) => {
                let statement = match &*file.query {
                    "" => "a new definition without its statement".to_owned(),
                    query => format!("`{query}`"),
                };
                let (table, version) = (format!("{}.{}", table.database, table.name), file.version);
                return Err(TicdcError::UnlistedRows { table, statement, version, remedy });
            }
        };
        Ok(Self { definition, sweep })
    }

    /// Adds the next page of deletes to the draft. Says whether nothing is left to do.
    pub async fn advance(&mut self, mirror: &dyn Mirror, draft: &mut Draft) -> Result<bool, Fault> {
        let Some(sweep) = &mut self.sweep else { return Ok(true) };
        let floor = Version::logged(0, self.definition.file.version, SCHEMA_CHANGE);
        if sweep.after.is_none() {
            mirror.raise_floor(&sweep.shape, &floor).await?;
        }
        let after = sweep.after.get_or_insert(None).clone();
        let page = mirror.keys_below(&sweep.shape, &floor, after).await?;
        let place = self.definition.path.as_str().into();
        for key in page.keys {
            sweep.deleted += 1;
            draft.add(
                &sweep.key_shape,
                &place,
                Change::new(Op::Delete, floor.clone(), key, sweep.deleted),
            );
        }
        match page.next {
            Some(next) => sweep.after = Some(Some(next)),
            None => self.sweep = None,
        }
        Ok(self.sweep.is_none())
    }
}

impl Sweep {
    fn of(table: &Table) -> Self {
        let all: Vec<_> = (0..table.columns.len()).collect();
        let (shape, key_shape) = (table.shape(&all).into(), table.shape(&table.key()).into());
        Self { shape, key_shape, after: None, deleted: 0 }
    }
}
