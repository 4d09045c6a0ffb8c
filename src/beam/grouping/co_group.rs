//! Gathering the values of each key from several collections.

use super::Groupable;
use super::group::{group, spell_out};
use crate::beam::{Flatten, Key, PCollection, PTransform, Portable};

/// Gathers the values of each key from two to six collections: a full outer join.
///
/// ```
/// # use spanferry::beam::*;
/// let expected = [(1, (vec!['a'], vec![true], vec![7])), (2, (vec!['b'], vec![], vec![]))];
/// TestPipeline::assert_elements(expected, |pipeline| {
///     let names = pipeline.apply("names", Create::of([(1, 'a'), (2, 'b')]));
///     let flags = pipeline.apply("flags", Create::of([(1, true)]));
///     let sizes = pipeline.apply("sizes", Create::of([(1, 7)]));
///     names.apply("join", CoGroupByKey::with(flags).and(sizes))
/// });
/// ```
pub struct CoGroupByKey<R>(R);

/// Made by [`CoGroupByKey::and`].
pub struct CoGroupAll<Others>(Others);

impl<R> CoGroupByKey<R> {
    /// A transform that joins its input with `right`, which must have windows of the same kind.
    pub fn with(right: R) -> Self {
        Self(right)
    }

    /// Joins one more collection, whose values come after the others'.
    pub fn and<N>(self, next: N) -> CoGroupAll<(R, N)> {
        CoGroupAll((self.0, next))
    }
}

impl<L, R, K: Key, A: Portable, B: Portable> PTransform<L> for CoGroupByKey<R>
where
    L: Groupable<Element = (K, A)>,
    R: Groupable<Element = (K, B)>,
{
    type Output = PCollection<L::InWindow<(K, (Vec<A>, Vec<B>))>>;

    fn expand(self, left: L) -> Self::Output {
        CoGroupAll((self.0,)).expand(left)
    }
}

/// Each value travels in a tuple that has a place for every input, and fills only its own.
macro_rules! co_group {
    ($(($Input:ident, $Value:ident, $other:tt, $place:tt)),+) => {
        impl<L, K: Key, A: Portable, $($Input, $Value: Portable),+> PTransform<L> for CoGroupAll<($($Input,)+)>
        where
            L: Groupable<Element = (K, A)>,
            $($Input: Groupable<Element = (K, $Value)>,)+
        {
            type Output = PCollection<L::InWindow<(K, (Vec<A>, $(Vec<$Value>),+))>>;

            fn expand(self, first: L) -> Self::Output {
                let blank = <(Option<A>, $(Option<$Value>),+)>::default;
                let (first, windows) = spell_out(first, |value| (Some(value), $(None::<$Value>),+));
                let (pipeline, mut all) = (first.pipeline().clone(), vec![first]);
                $(
                    let (other, its_windows) = spell_out(self.0.$other, move |value| {
                        let mut places = blank();
                        places.$place = Some(value);
                        places
                    });
                    if its_windows != windows {
                        pipeline.reject("its inputs have windows of different kinds");
                    }
                    all.push(other);
                )+
                group(Flatten::of(all).expand(pipeline), windows, |window, pane, key, values| {
                    let mut lists = <(Vec<A>, $(Vec<$Value>),+)>::default();
                    for places in values {
                        lists.0.extend(places.0);
                        $(lists.$place.extend(places.$place);)+
                    }
                    L::wrap(window, pane, (key, lists))
                })
            }
        }
    };
}

co_group!((I1, V1, 0, 1));
co_group!((I1, V1, 0, 1), (I2, V2, 1, 2));
co_group!((I1, V1, 0, 1), (I2, V2, 1, 2), (I3, V3, 2, 3));
co_group!((I1, V1, 0, 1), (I2, V2, 1, 2), (I3, V3, 2, 3), (I4, V4, 3, 4));
co_group!((I1, V1, 0, 1), (I2, V2, 1, 2), (I3, V3, 2, 3), (I4, V4, 3, 4), (I5, V5, 4, 5));

macro_rules! and {
    ($($Input:ident $other:tt),+) => {
        impl<$($Input),+> CoGroupAll<($($Input),+)> {
            /// Joins one more collection, whose values come after the others'.
            pub fn and<N>(self, next: N) -> CoGroupAll<($($Input,)+ N)> {
                CoGroupAll(($(self.0.$other,)+ next))
            }
        }
    };
}

and!(I1 0, I2 1);
and!(I1 0, I2 1, I3 2);
and!(I1 0, I2 1, I3 2, I4 3);
