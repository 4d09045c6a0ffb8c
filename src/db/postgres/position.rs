//! A place in the log, with what proves later that a server still has that very log.
//!
//! It is spelled `LSN#1,cluster,timeline,database,started,floor,since[,xid,time]`. A bare LSN is a
//! goal, or was saved before positions had an origin.

use super::error::PostgresError;
use crate::db::driver::LogPosition;
use crate::model::digits::push_number;
use crate::model::{lsn_text, parse_lsn};

const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub lsn: u64,
    pub origin: Option<Origin>,
    /// No transaction of the publication commits from here up to `lsn`, but for `last`.
    pub since: u64,
    /// The transaction whose commit record starts at `since`.
    pub last: Option<Transaction>,
}

/// The log that a position is in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origin {
    /// The system identifier, which `initdb` chooses.
    pub cluster: u64,
    pub timeline: u64,
    /// Its OID.
    pub database: u64,
    /// When the server was started, in microseconds.
    pub started: u64,
    /// Where the job made its slot. No crash takes the slot back beyond that.
    pub floor: u64,
}

/// What tells a transaction from another that a restored server commits at the same LSN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transaction {
    pub xid: u64,
    /// Of its commit, in the server's microseconds.
    pub time: u64,
}

impl Origin {
    /// Whether the server has been started again since the position was taken.
    pub fn is_restarted(&self, from: &Position) -> bool {
        from.origin.is_some_and(|origin| origin.started != self.started)
    }

    /// Whether another server's log, or a backup's, has been carried on in a new timeline.
    pub fn is_forked(&self, from: &Position) -> bool {
        self.is_restarted(from) && from.origin.is_some_and(|it| it.timeline != self.timeline)
    }
}

impl Position {
    pub fn bare(lsn: u64) -> Self {
        Self { lsn, since: lsn, ..Self::default() }
    }

    pub fn parse(position: &LogPosition) -> Result<Self, PostgresError> {
        let bare = Self::bare(lsn(position)?);
        let Some((_, proof)) = position.0.split_once('#') else { return Ok(bare) };
        let numbers: Option<Vec<u64>> = proof.split(',').map(|it| it.parse().ok()).collect();
        let Some(&[FORMAT, cluster, timeline, database, started, floor, since, ref last @ ..]) =
            numbers.as_deref()
        else {
            return Err(unreadable(position));
        };
        let last = match *last {
            [] => None,
            [xid, time] => Some(Transaction { xid, time }),
            _ => return Err(unreadable(position)),
        };
        let origin = Some(Origin { cluster, timeline, database, started, floor });
        Ok(Self { origin, since, last, ..bare })
    }

    pub fn spell(&self) -> LogPosition {
        let (lsn, since) = (lsn_text(self.lsn), self.since);
        let Some(Origin { cluster, timeline, database, started, floor }) = self.origin else {
            return LogPosition(lsn);
        };
        let last = self.last.into_iter().flat_map(|it| [it.xid, it.time]);
        let mut text = String::with_capacity(160) + &lsn;
        push_number(&mut text, "#", FORMAT);
        for number in [cluster, timeline, database, started, floor, since].into_iter().chain(last) {
            push_number(&mut text, ",", number);
        }
        LogPosition(text)
    }
}

pub fn lsn(position: &LogPosition) -> Result<u64, PostgresError> {
    let text = position.0.split('#').next().unwrap_or_default();
    parse_lsn(text).ok_or_else(|| unreadable(position))
}

fn unreadable(position: &LogPosition) -> PostgresError {
    PostgresError::Settings(format!(
        "this release cannot read the job's position {}. Use the release and source that wrote it",
        position.0
    ))
}
