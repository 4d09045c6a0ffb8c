//! Between a table's changes, which replace rows by key, and a changing collection.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{ChangingCollection, Update, Updates};
use crate::beam::checkpoint::{Changes, Entry, Saved, Tracked, decode};
use crate::beam::engine::time::{self, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::transforms::hash_of;
use crate::beam::{Epoch, Exchange, Key, PCollection, PTransform, PerEpoch, Portable};

/// A row's new value, or its deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Upsert<K, V, Version = u64> {
    /// Which row.
    pub key: K,
    /// Of two upserts of one key, the greater version wins.
    pub version: Version,
    /// None deletes the row.
    pub value: Option<V>,
}

/// Makes a changing collection of each key's newest value from upserts that come in any order and
/// any number of times. It remembers every key, deleted ones too, so that an old upsert changes nothing.
///
/// ```
/// # use spanferry::beam::*;
/// let upsert = |version, value| Upsert { key: 1, version, value };
/// let update = |time, diff| Update { time, value: (1, 'b'), diff };
/// TestPipeline::assert_elements([update(0, 1), update(1, -1)], |pipeline| {
///     let changes = TestStream::new()
///         .emit([upsert(2, Some('b')), upsert(1, Some('a'))])
///         .advance_to(1)
///         .emit([upsert(3, None)]);
///     pipeline.apply("changes", changes).apply("table", LatestPerKey).apply("updates", Updates)
/// });
/// ```
pub struct LatestPerKey;

impl<K: Key, V: Portable, N: Portable + PartialOrd> PTransform<PCollection<Upsert<K, V, N>>>
    for LatestPerKey
{
    type Output = ChangingCollection<(K, V)>;

    fn expand(self, input: PCollection<Upsert<K, V, N>>) -> Self::Output {
        let by_key = Exchange::by(|upsert: &Upsert<K, V, N>| hash_of(&upsert.key)).expand(input);
        let replacing =
            factory(|worker| Ok(Replacing::<K, V, N>(Tracked::new(worker.has_checkpoints()))));
        let saved = Saved::by_key::<K>("the latest rows").of::<N>().of::<V>();
        ChangingCollection {
            updates: PerEpoch.expand(by_key).feed(replacing).saves(saved).output(None),
        }
    }
}

struct Replacing<K, V, N>(Tracked<K, (N, Option<V>)>);

impl<K: Key, V: Portable, N: Portable + PartialOrd> Operator for Replacing<K, V, N> {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        let mut updates = Vec::new();
        let epochs = bundle.into_vec::<Epoch<Upsert<K, V, N>>>();
        for Upsert { key, version, value } in epochs.into_iter().flat_map(|epoch| epoch.elements) {
            if self.0.get(&key).is_some_and(|(newest, _)| *newest >= version) {
                continue;
            }
            let row = self.0.get_or_insert(key.clone(), |_| (version.clone(), None));
            if let (_, Some(old)) = std::mem::replace(row, (version, value.clone())) {
                updates.push(((key.clone(), old), -1_i64));
            }
            updates.extend(value.map(|value| ((key, value), 1)));
        }
        out.elements(time, updates.into_iter());
        Ok(())
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        self.0.restore(decode(entry.key)?, decode(entry.value)?);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        self.0.save_whole(changes)
    }
}

/// Gives one upsert for each key whose value changed at a time, with that time as its version:
/// what a table needs to follow the collection. A key must have at most one value, as it does after
/// [`Reduce`](super::Reduce); two that appear together end the run.
///
/// ```
/// # use spanferry::beam::*;
/// let upsert = |version, value| Upsert { key: 'a', version, value };
/// TestPipeline::assert_elements([upsert(0, Some(2)), upsert(1, None)], |pipeline| {
///     let changes = TestStream::new().emit([('a', 2)]).advance_to(1).emit([('a', -2)]);
///     let letters = pipeline.apply("changes", changes).apply("letters", Accumulate);
///     letters.apply("count", Count::per_element()).apply("upserts", Upserts)
/// });
/// ```
pub struct Upserts;

impl<K: Key, V: Portable> PTransform<ChangingCollection<(K, V)>> for Upserts {
    type Output = PCollection<Upsert<K, V>>;

    fn expand(self, input: ChangingCollection<(K, V)>) -> Self::Output {
        let by_key = Exchange::by(|update: &Update<(K, V)>| hash_of(&update.value.0));
        let epochs = PerEpoch.expand(by_key.expand(Updates.expand(input)));
        let upserts = epochs.per_bundle(|time, epochs, out| {
            let mut newest = HashMap::<K, Option<V>>::default();
            for Update { value: (key, value), diff, .. } in
                epochs.into_iter().flat_map(|epoch| epoch.elements)
            {
                let slot = newest.entry(key).or_default();
                if diff > 0 && slot.replace(value).is_some() {
                    return Err("a key has two values; reduce them to one first".into());
                }
            }
            let version = time::public(time);
            out.elements(
                time,
                newest.into_iter().map(|(key, value)| Upsert { key, version, value }),
            );
            Ok(())
        });
        upserts.output(None)
    }
}
