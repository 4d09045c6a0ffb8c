//! The real job over a model of its source, with faults, for one history after another.

mod faults;
mod files;
mod live;

use std::ops::Range;

/// `SPANFERRY_HISTORIES` of them, or the usual number, starting at `SPANFERRY_SEED`.
fn seeds(usual: u64) -> Range<u64> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("SPANFERRY_SEED", 1);
    first..first + number("SPANFERRY_HISTORIES", usual)
}
