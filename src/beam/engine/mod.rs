//! What lies between the typed transforms and timely.
//!
//! Every stream carries untyped [`Bundle`]s and every transform is a boxed [`Operator`], so timely's
//! generic code is compiled once, whatever the pipeline. The price is one allocation and one
//! downcast for each bundle.

mod bundle;
mod host;
mod operator;
mod roster;
mod run;
pub(super) mod time;

pub(super) use bundle::{BUNDLE_ELEMENTS, Bundle};
pub(super) use host::{Backlog, Site, Stream, install};
pub use operator::WorkerContext;
pub(super) use operator::{Emitter, Factory, Operator, Step, Waker};
pub(super) use roster::Roster;
pub(super) use run::Run;
