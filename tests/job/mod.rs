//! The job as a whole: the apply protocol, checkpoints and dead letters.

mod binding;
mod binding_live;
mod letters;
mod ordered;
mod protocol;
pub mod rig;
mod running;
mod saving;
mod shadow_names;
mod takeover;
