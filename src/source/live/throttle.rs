//! What holds the copy back, to spare the source.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::database::Database;
use crate::db::driver::{Connect, Driver, LiveError, SecretUrl, Settings};
use crate::model::{ErrorClass, Fault};

const POLL: Duration = Duration::from_secs(1);

type Replica = (SecretUrl, Arc<dyn Driver>);

pub struct Throttle {
    rate: Option<f64>,
    /// When the rows granted so far have been earned.
    earned: Instant,
    replicas: Vec<Replica>,
    next_poll: Instant,
    /// Why the copy waits, other than for its rate.
    pub cause: Option<String>,
}

/// Those whose lag is watched.
pub fn replicas(settings: &Settings, connect: Connect<'_>) -> Result<Vec<Replica>, Fault> {
    let watched = settings.replicas.iter().chain(&settings.copy_url);
    let watched = watched.filter(|_| settings.max_replica_lag_seconds.is_some()).map(|url| {
        let replica = Settings { url: url.clone(), copy_url: None, ..settings.clone() };
        Ok((url.clone(), connect(&replica)?))
    });
    watched.collect()
}

impl Throttle {
    pub fn new(settings: &Settings, connect: Connect<'_>) -> Result<Self, Fault> {
        Ok(Self {
            rate: settings.max_rows_per_second.map(|rate| f64::from(rate.get())),
            earned: Instant::now(),
            replicas: replicas(settings, connect)?,
            next_poll: Instant::now(),
            cause: None,
        })
    }

    /// The most rows that a page should have, so that the rate is even.
    pub fn page_rows(&self) -> usize {
        self.rate.map_or(usize::MAX, |rate| (rate / 4.0).ceil() as usize)
    }

    pub fn spend(&mut self, rows: usize) {
        if let Some(rate) = self.rate {
            self.earned =
                self.earned.max(Instant::now()) + Duration::from_secs_f64(rows as f64 / rate);
        }
    }

    pub async fn allows(&mut self, db: &Database) -> Result<bool, Fault> {
        if Instant::now() >= self.next_poll {
            let cause = self.poll(db).await?;
            if let (None, Some(cause)) = (&self.cause, &cause) {
                tracing::info!("{}", db.name(cause));
            }
            (self.cause, self.next_poll) = (cause, Instant::now() + POLL);
        }
        Ok(self.cause.is_none() && Instant::now() >= self.earned)
    }

    async fn poll(&self, db: &Database) -> Result<Option<String>, Fault> {
        let most = db.settings.max_replica_lag_seconds.unwrap_or(f64::MAX);
        for (url, replica) in &self.replicas {
            let cause = match replica.replica_lag().await {
                Ok(Some(lag)) if lag <= most => continue,
                Ok(Some(lag)) => format!("is {lag:.0} s behind"),
                Ok(None) => "is not replicating".to_owned(),
                Err(fault) if fault.class() == ErrorClass::Unavailable => {
                    "is unreachable".to_owned()
                }
                Err(fault) => return Err(fault),
            };
            return Ok(Some(format!("the copy waits while the replica {url} {cause}")));
        }
        let answer = db.driver.throttle_value().await.map_err(|fault| match fault.class() {
            ErrorClass::Unavailable => fault,
            _ => LiveError::Settings(format!("[source] `throttle_query` fails: {fault}")).into(),
        })?;
        let is_false = |text: &str| matches!(text, "f" | "false") || text.parse() == Ok(0.0);
        Ok((!answer.as_deref().is_none_or(is_false))
            .then(|| "the copy waits until `throttle_query` gives 0".to_owned()))
    }
}
