//! Moving elements between workers.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use super::elementwise::Stateless;
use crate::beam::engine::time::Time;
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::recipe::Kind;
use crate::beam::{PCollection, PTransform, Portable};

/// Sends each element to a worker of the user's choice. Within a process, elements are moved and
/// not serialised.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([1, 2, 3], |pipeline| {
///     pipeline.apply("numbers", Create::of(1..=3)).apply("to worker 0", Exchange::by(|_: &i32| 0))
/// });
/// ```
pub struct Exchange<F>(F);

impl<F> Exchange<F> {
    /// A transform that sends each element to worker `key(element) % peers`.
    pub fn by<T>(key: F) -> Self
    where
        F: Fn(&T) -> u64,
    {
        Self(key)
    }
}

impl<T: Portable, F: Fn(&T) -> u64 + Send + Sync + 'static> PTransform<PCollection<T>>
    for Exchange<F>
{
    type Output = PCollection<T>;

    fn expand(self, input: PCollection<T>) -> PCollection<T> {
        route(&input, move |elements, post| {
            let peers = post.peers;
            if peers == 1 {
                return post.send(0, elements);
            }
            let share = elements.len().div_ceil(peers);
            let mut parts: Vec<Vec<T>> = vec![Vec::new(); peers];
            for element in elements {
                let part = &mut parts[(self.0(&element) % peers as u64) as usize];
                if part.is_empty() {
                    part.reserve_exact(share + share / 4);
                }
                part.push(element);
            }
            parts.into_iter().enumerate().try_for_each(|(worker, part)| post.send(worker, part))
        })
    }
}

/// Spreads elements evenly over all workers. Few elements are dealt one at a time, so each may
/// stand for much work; many are dealt in runs.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([1, 2, 3], |pipeline| {
///     pipeline.apply("numbers", Create::of(1..=3)).apply("spread", Reshuffle)
/// });
/// ```
pub struct Reshuffle;

/// The most pieces that [`Reshuffle`] cuts a bundle into.
const MAX_PIECES: usize = 64;

impl<T: Portable> PTransform<PCollection<T>> for Reshuffle {
    type Output = PCollection<T>;

    fn expand(self, input: PCollection<T>) -> PCollection<T> {
        route(&input, |elements, post| post.deal(elements, 0..post.peers))
    }
}

/// Like [`Reshuffle`], but among the workers of the process that has the element.
pub(crate) struct WithinProcess;

impl<T: Portable> PTransform<PCollection<T>> for WithinProcess {
    type Output = PCollection<T>;

    fn expand(self, input: PCollection<T>) -> PCollection<T> {
        route(&input, |elements, post| post.deal(elements, post.local.clone()))
    }
}

/// The same in every process of one build.
pub fn hash_of(key: &impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

/// Sends the elements of each bundle wherever `deal` posts them.
pub(super) fn route<T: Portable>(
    input: &PCollection<T>,
    deal: impl Fn(Vec<T>, &mut Post) -> Step + Send + Sync + 'static,
) -> PCollection<T> {
    let deal: Arc<Deal> = Arc::new(move |bundle, post| deal(bundle.into_vec(), post));
    let addressed = address(input, deal);
    let decoding = Stateless::new(|time, bundle, out| {
        out.bundle(0, time, bundle.decode::<T>()?);
        Ok(())
    });
    input.pipeline().add(&[&addressed.edge], Kind::Routed(decoding.factory())).output(None)
}

fn address<T>(input: &PCollection<T>, deal: Arc<Deal>) -> PCollection<T> {
    let ports = input.feed(factory(move |worker| {
        let first = worker.process() * worker.run.workers;
        let local = first..first + worker.run.workers;
        Ok(Addressing { deal: deal.clone(), peers: worker.peers(), local, turn: worker.index() })
    }));
    ports.output(None)
}

type Deal = dyn Fn(Bundle, &mut Post) -> Step + Send + Sync;

pub(super) struct Post<'a> {
    pub peers: usize,
    /// The worker that was last dealt to in turn.
    turn: &'a mut usize,
    local: &'a Range<usize>,
    time: Time,
    out: &'a mut Emitter,
}

impl Post<'_> {
    fn deal<T: Portable>(&mut self, elements: Vec<T>, workers: Range<usize>) -> Step {
        let piece = elements.len().div_ceil(MAX_PIECES);
        let mut elements = elements.into_iter();
        while elements.len() > 0 {
            *self.turn = (*self.turn + 1) % workers.len();
            self.send(workers.start + *self.turn, elements.by_ref().take(piece).collect())?;
        }
        Ok(())
    }

    pub fn send<T: Portable>(&mut self, worker: usize, elements: Vec<T>) -> Step {
        if !elements.is_empty() {
            let is_local = self.local.contains(&worker);
            let mut bundle =
                if is_local { Bundle::of(elements) } else { Bundle::encode(&elements)? };
            bundle.to = worker;
            self.out.bundle(0, self.time, bundle);
        }
        Ok(())
    }
}

struct Addressing {
    deal: Arc<Deal>,
    peers: usize,
    /// The workers of this process.
    local: Range<usize>,
    turn: usize,
}

impl Operator for Addressing {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        let Self { deal, peers, local, turn } = self;
        deal(bundle, &mut Post { peers: *peers, turn, local, time, out })
    }
}
