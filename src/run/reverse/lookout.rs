//! Reads an old database's log, to notice what anyone else writes there.
//!
//! It goes on from where the way there ended, so it misses nothing while the job is down. It also
//! keeps PostgreSQL's slot moving, which would otherwise hold all that the way back writes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::beam::lock;
use crate::db::driver::{Driver, Event, Following, LiveError, LogPosition, event_channel};
use crate::model::Fault;
use crate::retry::Backoff;

pub struct Lookout {
    seen: Arc<Mutex<Seen>>,
    /// The position that a checkpoint has.
    pub saved: watch::Sender<LogPosition>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
pub struct Seen {
    pub position: LogPosition,
    /// The tables that others have written to before it.
    pub written: BTreeSet<String>,
    /// Why a part of the log before it was not read.
    pub gap: Option<String>,
    /// There was DDL before it.
    pub is_altered: bool,
    /// Why the log cannot be read at present.
    pub failure: Option<String>,
}

impl Lookout {
    pub fn start(driver: Arc<dyn Driver>, position: LogPosition) -> Self {
        let (saved, confirmed) = watch::channel(position.clone());
        let seen = Arc::new(Mutex::new(Seen { position, ..Seen::default() }));
        let task = tokio::spawn(keep_reading(driver, seen.clone(), confirmed));
        Self { seen, saved, _task: AbortOnDropHandle::new(task) }
    }

    /// Where it is, with what it has found since the last call.
    pub fn take(&self) -> Seen {
        let mut seen = lock(&self.seen);
        let (position, failure) = (seen.position.clone(), seen.failure.clone());
        std::mem::replace(&mut seen, Seen { position, failure, ..Seen::default() })
    }
}

async fn keep_reading(
    driver: Arc<dyn Driver>,
    seen: Arc<Mutex<Seen>>,
    saved: watch::Receiver<LogPosition>,
) {
    let mut backoff = Backoff::default();
    loop {
        let before = lock(&seen).position.clone();
        let mut result = read(&*driver, &seen, saved.clone()).await;
        if let Err(fault) = &result
            && let Some(LiveError::LogLost(cause)) = fault.downcast_ref()
        {
            let gap = Some(cause.clone());
            result = async { driver.start(&driver.catalog().await?).await }.await.map(|position| {
                let mut seen = lock(&seen);
                (seen.position, seen.gap) = (position, gap);
            });
        }
        if lock(&seen).position != before {
            backoff.reset();
        }
        // A slot stays taken for a moment after its last reader has gone.
        lock(&seen).failure =
            result.err().filter(|_| backoff.failures() > 4).map(|it| it.to_string());
        backoff.sleep().await;
    }
}

/// Reads until the log has to be opened anew.
async fn read(
    driver: &dyn Driver,
    seen: &Mutex<Seen>,
    saved: watch::Receiver<LogPosition>,
) -> Result<(), Fault> {
    let (catalog, (sender, mut events)) = (driver.catalog().await?, event_channel());
    let from = lock(seen).position.clone();
    let following =
        Following { from: &from, catalog: &catalog, events: sender, saved, is_exact: false };
    let taking = async {
        let (mut written, mut is_own, mut is_altered) = (BTreeSet::new(), false, false);
        while let Some(event) = events.next().await {
            match event {
                Event::Opened { .. } => lock(seen).failure = None,
                Event::Reversed => is_own = true,
                Event::Rows { shape, .. } if !written.contains(&shape.table) => {
                    written.insert(shape.table.clone());
                }
                Event::Truncate { table } => drop(written.insert(table)),
                Event::Unlogged { tables } => written.extend(tables),
                Event::Altered { .. } => is_altered = true,
                Event::CatalogChanged => {
                    lock(seen).is_altered = true;
                    return;
                }
                Event::Heartbeat { position } | Event::Commit { position } => {
                    let (mut seen, is_foreign) = (lock(seen), !std::mem::take(&mut is_own));
                    let tables = std::mem::take(&mut written).into_iter();
                    seen.written
                        .extend(tables.filter(|it| is_foreign && catalog.table(it).is_some()));
                    seen.position = position;
                    if is_altered {
                        seen.is_altered = true;
                        return;
                    }
                }
                _ => {}
            }
        }
        std::future::pending().await
    };
    tokio::pin!(taking);
    tokio::select! {
        () = &mut taking => Ok(()),
        result = driver.follow(following) => {
            // What the log gave before its end is still in the channel.
            futures::FutureExt::now_or_never(tokio::task::unconstrained(taking));
            result
        }
    }
}
