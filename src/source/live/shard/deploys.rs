//! The shard's part in a deploy: what the target needs before the next row, and the rules that it
//! gets once its rows are new enough to pass them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Shard;
use crate::db::driver::{Catalog, LiveError, LogPosition};
use crate::model::{ErrorClass, Fault};
use crate::retry::Backoff;
use crate::schema::deploy::{Deploy, Standing};
use crate::source::live::deploy::{deploy, renames};

/// Between two tries of a rule that the target's rows break. Each try reads a whole table.
const RETRIES: Backoff = Backoff::between(Duration::from_secs(2), Duration::from_secs(900));

#[derive(Default)]
pub struct Deploys {
    /// The one that the job is paused for.
    paused: Option<Deploy>,
    /// Approved steps are due once the log is applied up to here.
    due: Option<LogPosition>,
    /// Takes them beside the job, since an index may take hours.
    finishing: Option<AbortOnDropHandle<Result<Vec<String>, Fault>>>,
    /// When refused ones are tried again.
    retry: Option<(Instant, Backoff)>,
    pub refusals: Vec<String>,
}

impl Deploys {
    /// Spanner goes on with DDL that nobody waits for, so the next deploy has to.
    pub fn is_altering(&self) -> bool {
        self.finishing.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.due.is_some() && self.retry.as_ref().is_none_or(|(at, _)| *at <= Instant::now())
    }
}

impl Shard {
    fn deploy_of(&self, catalog: &Arc<Catalog>) -> Deploy {
        let accepted = self.accepted_name.as_ref().map(|_| &self.accepted);
        let db = &self.db;
        deploy(db.driver.clone(), &db.settings, &db.context.state, catalog.clone(), accepted)
    }

    /// Takes up what `schema --apply` or an earlier run has done to the target.
    pub(super) async fn note_standing(&mut self, is_opening: bool) -> Result<(), Fault> {
        if self.accepted_name.is_none() || self.deploys.finishing.is_some() {
            return Ok(());
        }
        let deploy = self.deploy_of(&self.db.catalog);
        let Some(standing) = self.db.context.target.standing(&deploy).await? else { return Ok(()) };
        let is_fitted = standing.catalog == deploy.catalog.digest();
        let is_at_once = match is_fitted {
            // The target no longer takes the log's older rows as they are.
            true => !self.accepted.has_shapes_of(&deploy.catalog),
            // Nothing in the log will tell where a rule was loosened.
            false => !self.db.driver.logs_ddl(),
        };
        if is_opening && is_at_once || self.accepted.emptied_since(&standing).next().is_some() {
            self.plans.alteration.get_or_insert_default();
        }
        if is_opening && !is_fitted {
            let head = self.db.driver.head().await?;
            self.goals.push(head.clone());
            self.adopt_by = Some(head);
        }
        if standing.has_approved && self.deploys.due.is_none() {
            self.await_approved(self.db.driver.head().await?);
        }
        Ok(())
    }

    /// Gives the tables that must be copied again, and the target's standing.
    pub(super) async fn fit_target(
        &mut self,
        catalog: &Arc<Catalog>,
    ) -> Result<(Vec<String>, Standing), Fault> {
        self.deploys.retry = None;
        let is_same = |it: &Deploy| it.catalog.digest() == catalog.digest();
        let deploy = match self.deploys.paused.take().filter(is_same) {
            Some(deploy) => deploy,
            None => {
                // The server takes only one reader of the log under the job's id.
                self.scanner.close();
                let read = self.plans.alteration.as_ref().map(|it| it.statement.as_str());
                let position = &self.scanner.mark.position;
                let deploy = self.deploy_of(catalog);
                Deploy {
                    renames: renames(&deploy, &self.accepted, read, position).await?,
                    ..deploy
                }
            }
        };
        let standing = self.db.context.target.fit(&deploy).await;
        let renamed = Vec::from_iter(deploy.renames.columns.keys().map(|(table, _)| table.clone()));
        self.deploys.paused = standing.is_err().then_some(deploy);
        let standing = standing?;
        Ok((
            renamed.into_iter().chain(self.accepted.emptied_since(&standing).cloned()).collect(),
            standing,
        ))
    }

    pub(super) fn await_approved(&mut self, head: LogPosition) {
        self.goals.push(head.clone());
        self.deploys.due = Some(head);
    }

    pub(super) async fn finish_deploy(&mut self) -> Result<(), Fault> {
        if let Some(call) = self.deploys.finishing.take_if(|call| call.is_finished()) {
            let ended = call
                .await
                .map_err(|it| LiveError::Failed(format!("changing the schema failed: {it}")))?;
            self.barrier.note_deploy();
            let refusals = match ended {
                Err(fault) if fault.class() != ErrorClass::Unavailable => vec![fault.to_string()],
                ended => ended?,
            };
            let explain = |cause| format!("{cause}; the job goes on, and tries that again");
            self.deploys.refusals = refusals.iter().map(explain).collect();
            self.deploys.refusals.iter().for_each(|it| tracing::warn!("{}", self.db.name(it)));
            let mut backoff = self.deploys.retry.take().map_or(RETRIES, |(_, backoff)| backoff);
            if refusals.is_empty() || !self.db.context.follow {
                self.deploys.due = None;
            } else {
                self.deploys.retry = Some((Instant::now() + backoff.pause(), backoff));
            }
        }
        let has_passed = |due| self.db.driver.reaches(&self.reach.mark.position, due);
        if self.deploys.finishing.is_none()
            && self.deploys.is_busy()
            && self.deploys.due.as_ref().is_some_and(has_passed)
            && self.has_current_rows()
        {
            let (target, deploy) =
                (self.db.context.target.clone(), self.deploy_of(&self.db.catalog));
            let finishing = tokio::spawn(async move { target.finish(&deploy).await });
            self.deploys.finishing = Some(AbortOnDropHandle::new(finishing));
        }
        Ok(())
    }

    /// Whether the target's rows are as new as the finished part of the log. A batch run has no
    /// second try, so it waits until nothing else is left.
    fn has_current_rows(&self) -> bool {
        if !self.db.context.follow {
            return self.has_read_all() && self.flights.is_empty();
        }
        self.is_settled()
    }
}
