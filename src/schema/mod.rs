//! The target's schema: what it is, and what the source and the mapping want it to be.

pub mod cache;
pub mod ddl;
pub mod relations;
pub mod shadow;
pub mod wanted;
