//! Connections for queries, opened on demand and kept for the next.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use mysql_common::constants::Command;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until, timeout};

use super::conn::Conn;
use crate::beam::lock;
use crate::db::mysql::error::WireError;

const IDLE_FOR: Duration = Duration::from_secs(60);
/// After so long a connection is tried before it is lent. The server's `wait_timeout` may be about
/// to end it, or a firewall may have done so in silence.
const TRUSTED_FOR: Duration = Duration::from_millis(500);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// Each with the time since which it is idle, the earliest first.
type Idle = Mutex<Vec<(Conn, Instant)>>;

pub struct Pool {
    idle: Arc<Idle>,
    room: Semaphore,
    closing: Once,
}

/// Returns to its pool when dropped, unless a reply is outstanding or a transaction open.
pub struct Lease<'a> {
    conn: Option<Conn>,
    idle: &'a Idle,
    _room: SemaphorePermit<'a>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        let room = Semaphore::new(size.min(Semaphore::MAX_PERMITS));
        Self { idle: Arc::default(), room, closing: Once::new() }
    }

    /// `opening` is awaited only if no idle connection works.
    pub async fn lease(
        &self,
        opening: impl Future<Output = Result<Conn, WireError>>,
    ) -> Result<Lease<'_>, WireError> {
        self.closing.call_once(|| drop(tokio::spawn(close_idle(Arc::downgrade(&self.idle)))));
        let room = self.room.acquire().await.map_err(std::io::Error::other)?;
        let conn = match self.take_working().await {
            Some(conn) => conn,
            None => opening.await?,
        };
        Ok(Lease { conn: Some(conn), idle: &self.idle, _room: room })
    }

    async fn take_working(&self) -> Option<Conn> {
        loop {
            let (mut conn, since) = lock(&self.idle).pop()?;
            if !conn.is_quiet() {
                continue;
            }
            if since.elapsed() < TRUSTED_FOR {
                return Some(conn);
            }
            match timeout(ANSWER_WITHIN, conn.command(&[Command::COM_PING as u8])).await {
                Ok(Ok(_)) => return Some(conn),
                Ok(Err(_)) => {}
                // The others have been idle for longer.
                Err(_) => lock(&self.idle).clear(),
            }
        }
    }
}

async fn close_idle(idle: Weak<Idle>) {
    let close = |idle: Arc<Idle>| {
        let mut idle = lock(&idle);
        idle.retain(|(_, since)| since.elapsed() < IDLE_FOR);
        idle.first().map_or_else(Instant::now, |(_, since)| *since)
    };
    while let Some(earliest) = idle.upgrade().map(close) {
        sleep_until(earliest + IDLE_FOR).await;
    }
}

impl Deref for Lease<'_> {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        self.conn.as_ref().expect("a lease holds its connection until it is dropped")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Conn {
        self.conn.as_mut().expect("a lease holds its connection until it is dropped")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(conn) = self.conn.take().filter(Conn::is_reusable) {
            lock(self.idle).push((conn, Instant::now()));
        }
    }
}
