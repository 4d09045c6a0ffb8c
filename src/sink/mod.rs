//! Where changes go.

pub mod guarded;
pub mod storage;
