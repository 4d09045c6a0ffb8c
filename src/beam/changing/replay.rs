//! Checkpoints of differential's operators.
//!
//! Their state follows from the sum of their input, so that is what is saved. A later run feeds it
//! to them at time 0, and drops what they make of it, since an earlier run passed that on. Cuts here
//! fall between whole times, so a run with anything to replay starts after time 0.

use serde_bytes::{ByteBuf, Bytes};

use super::differential::{Row, Rows};
use crate::beam::Portable;
use crate::beam::checkpoint::{Changes, Entry, Saved, SavedType, decode};
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;

/// Saves the input of an operator, and for a reduction the type of its results.
pub fn remember<K: Portable, V: Portable>(rows: &Rows, result: Option<SavedType>) -> Rows {
    let logging = factory(|worker| {
        Ok(Logging {
            unsaved: worker.has_checkpoints().then(Changes::default),
            replayed: Vec::new(),
        })
    });
    let saved = Saved::anywhere("a changing collection").of::<K>().of::<V>().with(result);
    rows.feed(logging).saves(saved).output(None)
}

/// Drops the results of what `remember` replayed.
pub fn only_new(rows: &Rows) -> Rows {
    rows.feed(factory(|_| Ok(OnlyFrom(0)))).output(None)
}

struct Logging {
    unsaved: Option<Changes>,
    replayed: Vec<(Row, i64)>,
}

impl Operator for Logging {
    fn receive(&mut self, _: usize, time: Time, mut bundle: Bundle, out: &mut Emitter) -> Step {
        if let Some(unsaved) = &mut self.unsaved {
            let rows = bundle.into_vec::<(Row, i64)>();
            for ((key, value), diff) in &rows {
                unsaved.add(&(Bytes::new(key), Bytes::new(value)), *diff)?;
            }
            bundle = Bundle::of(rows);
        }
        out.bundle(0, time, bundle);
        Ok(())
    }

    fn advance(&mut self, _: &[Frontier], out: &mut Emitter) -> Step {
        if !self.replayed.is_empty() {
            out.elements(0, std::mem::take(&mut self.replayed).into_iter());
        }
        Ok(())
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let (key, value): (ByteBuf, ByteBuf) = decode(entry.key)?;
        self.replayed.push(((key.into_vec(), value.into_vec()), decode(entry.value)?));
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        changes.append(self.unsaved.replace(Changes::default()).unwrap_or_default());
        Ok(())
    }
}

struct OnlyFrom(Time);

impl Operator for OnlyFrom {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        if time >= self.0 {
            out.bundle(0, time, bundle);
        }
        Ok(())
    }

    fn resume(&mut self, time: Time) -> Step {
        self.0 = time;
        Ok(())
    }
}
