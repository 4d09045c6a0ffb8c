//! Reads an old database's log, to notice what anyone else writes there.
//!
//! It goes on from where the way there ended, so it misses nothing while the job is down. It also
//! keeps PostgreSQL's slot moving, which would otherwise hold all that the way back writes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::beam::lock;
use crate::db::driver::{Catalog, Driver, Event, Following, LiveError, LogPosition, event_channel};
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
    /// Those whose values DDL may have changed before it.
    pub rewritten: BTreeSet<String>,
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
    let (mut backoff, mut catalog) = (Backoff::default(), Catalog::default());
    loop {
        let before = lock(&seen).position.clone();
        let mut result = read(&*driver, &mut catalog, &seen, saved.clone()).await;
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

/// Reads until the log has to be opened anew. `catalog` is the one of the last reading.
async fn read(
    driver: &dyn Driver,
    catalog: &mut Catalog,
    seen: &Mutex<Seen>,
    saved: watch::Receiver<LogPosition>,
) -> Result<(), Fault> {
    let before = std::mem::replace(catalog, driver.catalog().await?);
    let (catalog, (sender, mut events)) = (&*catalog, event_channel());
    // A table that the log lacks has a new revision after each write, the way back's own too.
    for old in before.tables.iter().filter(|old| !driver.logs_ddl() && driver.logs(old)) {
        if catalog.table(&old.name).is_some_and(|new| driver.rewritten(old, new)) {
            lock(seen).rewritten.insert(old.name.clone());
        }
    }
    let from = lock(seen).position.clone();
    let following = Following { from: &from, catalog, events: sender, saved, is_exact: false };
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
                Event::Altered { rewritten, dropped, .. } => {
                    let tables = rewritten.into_iter().chain(dropped.into_iter().map(|it| it.0));
                    lock(seen).rewritten.extend(tables.filter(|it| catalog.table(it).is_some()));
                    is_altered = true;
                }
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
