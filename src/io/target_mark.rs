//! Proves that a pipeline's state and the target of its `WriteSpanner` belong together.
//!
//! The target's mark is raised after the commits that a checkpoint covers, and before that is saved.
//! So it is the checkpoint's, or after a crash between the two the next. A target that was restored
//! is behind that, and one whose state was restored is ahead.

use std::sync::Arc;

use async_trait::async_trait;

use crate::beam::{BoxError, Mark, Publisher};
use crate::retry::patiently;
use crate::schema::cache::SchemaCache;
use crate::sink::guarded::record::{self, Edit, Reached};

const BEHIND: &str = "the target lacks rows that the checkpoint counts on: it is another database, \
    or was restored or made anew. Use the first, or start anew with another state path";
const AHEAD: &str = "the target is ahead of the checkpoint. Unless a later run has taken over, the \
    state was restored; use the latest, or start anew with another state path";

pub struct TargetMark(pub Arc<SchemaCache>);

impl TargetMark {
    async fn has_table(&self) -> Result<bool, BoxError> {
        Ok(patiently(|| record::read(&self.0)).await?.is_some())
    }

    async fn create_table(&self) -> Result<(), BoxError> {
        if self.0.guarding.create {
            return Ok(record::create(&self.0).await?);
        }
        let ddl = record::ddl(self.0.current().whole.dialect);
        Err(format!(
            "checkpoints need a record in the target, and `create_shadow_tables` is off. Run: {ddl};"
        )
        .into())
    }

    /// Fails unless the target's mark is `saved` or the next.
    async fn check(&self, Mark { state, step, .. }: Mark<'_>, saved: u64) -> Result<(), BoxError> {
        let found = match self.has_table().await? {
            true => record::get::<Reached>(&self.0, state, step).await?,
            false => None,
        };
        Ok(judge(found.as_ref(), saved)?)
    }
}

fn judge(found: Option<&Reached>, saved: u64) -> Result<(), &'static str> {
    match found.map_or(0, |it| it.mark).checked_sub(saved) {
        None => Err(BEHIND),
        Some(0 | 1) => Ok(()),
        Some(_) => Err(AHEAD),
    }
}

#[async_trait]
impl Publisher for TargetMark {
    fn kind(&self) -> String {
        "output to a database".into()
    }

    async fn admit(&self, mark: Mark<'_>) -> Result<(), BoxError> {
        self.check(mark, mark.number).await
    }

    async fn recover(&self, mark: Mark<'_>, _: u64) -> Result<(), BoxError> {
        if !self.has_table().await? {
            self.create_table().await?;
        }
        // Even before its first write, the row keeps a migration's `cleanup` from dropping the table.
        if mark.number == 0 {
            let mut edit = Edit::default();
            edit.put(mark.state, mark.step, &Reached { mark: 0 });
            edit.commit_if::<Reached>(&self.0, mark.state, mark.step, |it| it.is_none()).await?;
        }
        Ok(())
    }

    async fn prepare(&self, mark: Mark<'_>) -> Result<(), BoxError> {
        let (mut edit, saved) = (Edit::default(), mark.number - 1);
        edit.put(mark.state, mark.step, &Reached { mark: mark.number });
        let fits = |found: Option<&Reached>| judge(found, saved).is_ok();
        while !edit.commit_if(&self.0, mark.state, mark.step, fits).await? {
            self.check(mark, saved).await?;
        }
        Ok(())
    }

    async fn publish(&self, _: Mark<'_>) -> Result<(), BoxError> {
        Ok(())
    }
}
