//! The steps of the migration, a file each. Their logic is plain functions that test alone.

pub mod apply;
mod attempt;
pub mod catalog;
mod collapse;
mod commit;
pub mod committer;
pub mod convert;
mod entry;
mod exchange;
pub mod filing;
pub mod map;
mod order;
pub mod pace;
mod plan;
mod prepare;
pub mod read;
mod refusal;
pub mod relations;
pub mod repair;
pub mod shadow;
pub mod split;
