//! Merges the records of all streams in commit order.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::{cmp::Reverse, sync::Arc};

use tokio::sync::Semaphore;

use super::listing::Listing;
use super::stream::{Access, Cursor, Item, Stream};
use crate::format::ticdc::{Encoding, Protocol, Table};
use crate::model::Fault;
use crate::store::Store;

/// The streams share about this many bytes of buffers.
const BUFFERED: u64 = 16 << 20;
const READS_AT_ONCE: usize = 32;

pub struct Merge {
    access: Access,
    /// Each with the name of its index. Of one that is read to its end, only its cursor is kept.
    streams: Vec<(String, Stream)>,
    /// The streams whose next record is known, by its commit timestamp.
    ready: BinaryHeap<Reverse<(u64, usize)>>,
    /// The streams whose next record is not.
    unread: Vec<usize>,
    /// The streams that have moved since [`Merge::confirm`].
    moved: BTreeSet<usize>,
    /// The confirmed cursors that [`Merge::moves`] has not yet collected.
    confirmed: BTreeMap<usize, Cursor>,
    cursors: BTreeMap<String, Cursor>,
}

impl Merge {
    pub fn new(store: Store, encoding: Encoding, cursors: BTreeMap<String, Cursor>) -> Self {
        let (encoding, reads) = (Arc::new(encoding), Arc::new(Semaphore::new(READS_AT_ONCE)));
        let access =
            Access { store, encoding, reads, piece: BUFFERED, is_shared: false, listing: None };
        let (streams, ready, unread, moved, confirmed) = Default::default();
        Self { access, streams, ready, unread, moved, confirmed, cursors }
    }

    /// Leaves the parsing to the workers, if there are several.
    pub fn shared_by(mut self, workers: usize) -> Self {
        self.access.is_shared = workers > 1;
        self
    }

    /// Takes up new indexes and new files. Every move must have been collected.
    pub fn adopt(&mut self, listing: &Listing) {
        self.access.encoding = Arc::new(listing.encoding.clone());
        // Only CSV can end in a value that may go on.
        let is_csv = listing.encoding.protocol == Protocol::Csv;
        self.access.listing = is_csv.then(|| Arc::new(listing.clone()));
        let mut open: BTreeMap<_, _> = self.streams.drain(..).collect();
        for (name, index) in &listing.indexes {
            let saved = self.cursors.get(name).copied().unwrap_or_default();
            let mut stream = open.remove(name).unwrap_or_else(|| Stream::new(index.clone(), saved));
            stream.follow(index, listing);
            if stream.has_files() || stream.cursor() != saved {
                self.streams.push((name.clone(), stream));
            }
        }
        // A file that was indexed once is still needed, even if its index has expired.
        self.streams.extend(open.into_iter().filter(|(_, stream)| stream.has_files()));
        self.streams.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        self.access.piece =
            (BUFFERED / (2 * self.streams.len() as u64 + 1)).clamp(16 << 10, 1 << 20);
        self.streams.iter_mut().for_each(|(_, stream)| stream.read_ahead(&self.access));
        self.ready.clear();
        self.unread = (0..self.streams.len()).collect();
    }

    /// The lowest commit timestamp of any stream's next record. It is cancel-safe.
    pub async fn peek(&mut self) -> Result<Option<u64>, Fault> {
        while let Some(&number) = self.unread.last() {
            let stream = &mut self.streams[number].1;
            match stream.peek(&self.access).await? {
                Some(commit_ts) => self.ready.push(Reverse((commit_ts, number))),
                None => _ = self.moved.insert(number),
            }
            self.unread.pop();
        }
        Ok(self.ready.peek().map(|Reverse((commit_ts, _))| *commit_ts))
    }

    /// If the next record has columns that its table had given up by then: that table, and the
    /// first commit timestamp at which they can have come back.
    pub fn reversion(&self) -> Option<(Arc<Table>, u64)> {
        let Reverse((commit_ts, number)) = self.ready.peek()?;
        let stream = &self.streams[*number].1;
        let span = stream.redefined.iter().find(|span| span.contains(commit_ts))?;
        Some((Arc::clone(&stream.index.definition.table), span.start))
    }

    /// The record that [`Merge::peek`] found.
    pub fn take(&mut self) -> Option<Item> {
        let Reverse((_, number)) = self.ready.pop()?;
        self.unread.push(number);
        self.moved.insert(number);
        self.streams[number].1.take()
    }

    /// The indexes that have been read from, in any run.
    pub fn indexes(&self) -> impl Iterator<Item = &String> {
        self.cursors.keys()
    }

    /// Notes that every record taken so far is in a slice.
    pub fn confirm(&mut self) {
        while let Some(number) = self.moved.pop_first() {
            self.confirmed.insert(number, self.streams[number].1.cursor());
        }
    }

    /// The cursors that were confirmed since the last call.
    pub fn moves(&mut self) -> Vec<(String, Cursor)> {
        let confirmed = std::mem::take(&mut self.confirmed).into_iter();
        let moves: Vec<_> =
            confirmed.map(|(number, cursor)| (self.streams[number].0.clone(), cursor)).collect();
        self.cursors.extend(moves.iter().cloned());
        moves
    }
}
