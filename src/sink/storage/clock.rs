//! Commit timestamps, made from a change's place in its log so that a replay gives the same ones.
//!
//! One is the time at which its lineage began, plus its transaction's number, plus a tick. Both of
//! the first two only ever rise. So timestamps order changes, but do not tell when they were made.

use super::StorageError;
use crate::format::ticdc::layout::LOGICAL_BITS;
use crate::model::Fault;

/// A lineage counts the seconds since this one.
const LINEAGE_EPOCH: u64 = 1_735_689_600;
const TICK_BITS: u32 = 12;

/// The ticks of one transaction, in order. A copy takes the first two of the transaction that was
/// the newest when its lineage began: no logged change has those.
pub mod tick {
    /// A table is introduced, or emptied for a copy.
    pub const FLOOR: u64 = 0;
    pub const COPY: u64 = 1;
    /// The pieces of a transaction have odd ticks from here on. A `TRUNCATE` has the one between.
    pub const FIRST_PIECE: u64 = 3;
    /// Schema changes after the transaction, from here on.
    pub const SCHEMA: u64 = 4_032;
    /// Rows that were read again after the transaction.
    pub const REREAD: u64 = 4_095;
}

pub fn commit_ts(lineage: u32, transaction: u64, tick: u64) -> Result<u64, Fault> {
    let began = ((LINEAGE_EPOCH + u64::from(lineage)) * 1_000) << LOGICAL_BITS;
    let sum = u128::from(began) + (u128::from(transaction) << TICK_BITS) + u128::from(tick);
    let too_far = StorageError::OutOfTimestamps("the source's log is past its first petabyte");
    i64::try_from(sum).map(i64::cast_unsigned).map_err(|_| too_far.into())
}
