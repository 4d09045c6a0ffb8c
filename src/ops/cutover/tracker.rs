//! Keeps the set of rows that may have changed since they were last compared, and compares them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::cutback::StreamListener;
use super::links::{Effect, Link, Links, MOST_VALUES, Reached};
use super::listener::{Listener, Written, schema_changed};
use crate::db::driver::{Catalog, Table, unless_refused};
use crate::db::target::Lookup;
use crate::model::{Fault, Row};
use crate::ops::verify::TableReport;
use crate::ops::verify::compare::{Candidate, keys_of, look_up, trace};
use crate::ops::verify::pair::{Origin, Pair};
use crate::ops::verify::recheck::recheck;
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::run::watch::{Touched, Watch};
use crate::sink::guarded::view::Matcher;
use crate::source::live::narrowed;

const KEEP_UP_EVERY: Duration = Duration::from_secs(10);
/// Past this many rows, a table is compared whole instead.
const MOST_ROWS: usize = 1_000_000;
const ROWS_PER_RECHECK: usize = 20_000;
const MOST_LISTED: usize = 100;
const VALUES_AT_ONCE: usize = 2_000;

/// Tables go by the target's names.
pub struct Tracker<'a> {
    sides: &'a Sides,
    links: &'a Links,
    watch: &'a Watch,
    listeners: Vec<Listener<'a>>,
    /// In a cutback.
    stream: Option<StreamListener>,
    /// Each shard's, as it was last read.
    catalogs: Vec<Catalog>,
    /// How many notes the job has left.
    pub notes: usize,

    rows: BTreeMap<String, BTreeSet<Candidate>>,
    reached: Reached,
    /// By link: the values of children that no parent has exactly; `None` if there are too many.
    variants: BTreeMap<usize, Option<BTreeSet<Row>>>,
    /// Tables whose changed rows are not known.
    pub whole: BTreeSet<String>,

    pub compared: u64,
    pub differing: BTreeMap<String, TableReport>,
    /// Their mismatches, by table and key, so that each counts once.
    counted: HashSet<(String, String)>,
}

impl<'a> Tracker<'a> {
    /// It learns of every change that a read from its return on does not show.
    pub async fn start(
        sides: &'a Sides,
        links: &'a Links,
        watch: &'a Watch,
    ) -> Result<Self, Fault> {
        let mut listeners = Vec::new();
        for shard in &sides.shards {
            listeners.push(Listener::open(sides, links, shard).await?);
        }
        for listener in &mut listeners {
            listener.writes(&mut Reached::default()).await?;
        }
        let mut tracker = Self {
            sides,
            links,
            watch,
            listeners,
            stream: match sides.way_back.as_ref().map(|it| &it.stream) {
                Some(stream) => Some(StreamListener::open(stream.clone()).await?),
                None => None,
            },
            catalogs: sides.shards.iter().map(|shard| shard.catalog.clone()).collect(),
            notes: 0,
            rows: BTreeMap::new(),
            reached: Reached::default(),
            variants: BTreeMap::new(),
            whole: BTreeSet::new(),
            compared: 0,
            differing: BTreeMap::new(),
            counted: HashSet::new(),
        };
        tracker.scan_for_variants().await?;
        Ok(tracker)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.reached.is_empty() && self.whole.is_empty()
    }

    /// Takes in what the source's log and any change stream have named, and gives the tables that it concerns.
    pub async fn read_log(&mut self) -> Result<BTreeSet<String>, Fault> {
        let (mut writes, mut tables) = (Vec::new(), BTreeSet::new());
        for listener in &mut self.listeners {
            let shard = listener.shard;
            writes.extend(
                listener.writes(&mut self.reached).await?.into_iter().map(|it| (shard, it)),
            );
        }
        for (shard, (table, written)) in writes {
            let Some((pair, index)) = self.sides.member(&shard.name, &table) else { continue };
            tables.insert(pair.table.name.clone());
            match written {
                Written::Rows { rows, .. } => self.add_logged(pair, index, Vec::from_iter(rows)),
                Written::Unknown => drop(self.whole.insert(pair.table.name.clone())),
            }
        }
        if let Some(mut stream) = self.stream.take() {
            let reading = stream.writes(self.sides, |pair, key| match key {
                Some(key) => self.add(pair, [Candidate::in_target(key)]),
                None => drop(self.whole.insert(pair.table.name.clone())),
            });
            tables.extend(reading.await?);
            self.stream = Some(stream);
        }
        Ok(tables)
    }

    /// The same for the changes that only the catalog tells of.
    pub async fn read_catalog(&mut self) -> Result<BTreeSet<String>, Fault> {
        let mut tables = BTreeSet::new();
        for (shard, known) in self.sides.shards.iter().zip(&mut self.catalogs) {
            let catalog = shard.driver.catalog().await?;
            let shapes = |of: &Catalog| Vec::from_iter(of.tables.iter().map(|it| it.shape()));
            if catalog.digest() != known.digest() || shapes(&catalog) != shapes(known) {
                return Err(schema_changed());
            }
            for (old, new) in known.tables.iter().zip(&catalog.tables) {
                if shard.driver.rewritten(old, new) {
                    let member = self.sides.member(&shard.name, &new.name);
                    tables.extend(member.map(|(pair, _)| pair.table.name.clone()));
                }
            }
            *known = catalog;
        }
        self.whole.extend(tables.iter().cloned());
        Ok(tables)
    }

    /// Takes in what the job has written.
    pub async fn read_notes(&mut self) -> Result<(), Fault> {
        let watch = self.watch;
        let notes = watch.take(|note| note.tables.into_iter().for_each(|it| self.add_noted(it)));
        let notes = notes.await?;
        self.notes += notes;
        Ok(())
    }

    /// Compares the rows that have changed so far, while the source is still being written.
    pub async fn catch_up(&mut self) -> Result<(), Fault> {
        self.read_log().await?;
        self.sides.catch_up().await?;
        self.read_notes().await?;
        self.compare_rows().await
    }

    /// Does that now and then, so that the changes of a long verification do not pile up.
    pub async fn keep_up(&mut self, until: &CancellationToken) -> Result<(), Fault> {
        while until.run_until_cancelled(tokio::time::sleep(KEEP_UP_EVERY)).await.is_some() {
            self.catch_up().await?;
        }
        Ok(())
    }

    /// `rows` are keys, or whole rows where more than the key places a row.
    fn add_logged(&mut self, pair: &Pair, index: usize, rows: Vec<Row>) {
        let (mut keys, placed): (HashSet<_>, _) = if pair.members[index].is_placed_by_key() {
            (rows.iter().cloned().collect(), pair.place(index, &rows))
        } else {
            (
                rows.iter().map(|it| pair.origin_of(index, it).key).collect(),
                pair.place_rows(index, rows),
            )
        };
        placed.iter().for_each(|it| _ = keys.remove(&it.origin.key));
        self.add(pair, placed.iter().map(|it| it.candidate()));
        // A row whose key cannot be converted is missing, if the source still has it.
        let unplaced = |key| Candidate { key: None, origin: Some(Origin { member: index, key }) };
        self.add(pair, keys.into_iter().map(unplaced));
    }

    fn add_noted(&mut self, (table, touched): (String, Touched)) {
        let Self { sides, links, watch, .. } = *self;
        let (Some(Ok(pair)), Some(held)) =
            (sides.pairs.get(&table), watch.request.tables.get(&table))
        else {
            return;
        };
        for member in pair.members.iter().filter(|_| !touched.released.is_empty()) {
            for (at, link) in links.from(&member.table.shard, &member.table.name) {
                match link.values_in(sides, held, &touched.released) {
                    Some(values) => self.reached.add(links, at, Effect::Deleted, values),
                    None => drop(self.reached.lost.insert(at)),
                }
            }
        }
        self.add(pair, touched.keys.into_iter().map(Candidate::in_target));
    }

    pub fn add(&mut self, pair: &Pair, rows: impl IntoIterator<Item = Candidate>) {
        let (name, mut rows) = (&pair.table.name, rows.into_iter().peekable());
        if rows.peek().is_none() || self.whole.contains(name) {
            return;
        }
        let known = self.rows.entry(name.clone()).or_default();
        known.extend(rows);
        if pair.is_numbered() || known.len() > MOST_ROWS {
            self.rows.remove(name);
            self.whole.insert(name.clone());
        }
    }

    /// Compares the rows that are known by key. Those that are still changing stay.
    pub async fn compare_rows(&mut self) -> Result<(), Fault> {
        self.find_children().await?;
        for (table, rows) in std::mem::take(&mut self.rows) {
            let Some(Ok(pair)) = self.sides.pairs.get(&table) else { continue };
            // A key that is known with its origin need not be compared without it too.
            let mut rows = Vec::from_iter(rows.into_iter().rev());
            rows.dedup_by(|bare, other| bare.origin.is_none() && bare.key == other.key);
            for rows in rows.chunks(ROWS_PER_RECHECK) {
                self.compare(pair, rows.to_vec()).await?;
            }
        }
        Ok(())
    }

    async fn compare(&mut self, pair: &Pair, mut rows: Vec<Candidate>) -> Result<(), Fault> {
        self.compared += rows.len() as u64;
        let (table, was_keyed) = (&pair.table.name, pair.is_keyed());
        // Such a row names only its last writer, which may have taken another row's place.
        if was_keyed && !pair.is_traced_by_key() {
            for (key, origins) in trace(pair, keys_of(&rows)).await? {
                let claim = |origin| Candidate { key: Some(key.clone()), origin: Some(origin) };
                rows.extend(origins.into_iter().map(claim));
            }
        }
        // Most agree at once, and only the others need the job to catch up again.
        let rows = look_up(pair, &rows).await?.into_iter().map(|it| it.row).collect();
        let mut found = recheck(self.sides, pair, rows).await?;
        found.confirm_extra(pair).await?;
        if pair.has_lost_keys(was_keyed) {
            self.whole.insert(table.clone());
            return Ok(());
        }
        self.add(pair, found.changing);
        for mismatch in found.mismatches {
            if self.counted.insert((table.clone(), mismatch.key.clone())) {
                let report =
                    self.differing.entry(table.clone()).or_insert_with(|| TableReport::new(table));
                report.count(&mismatch);
                report.listed.extend((report.listed.len() < MOST_LISTED).then_some(mismatch));
            }
        }
        Ok(())
    }
}

/// Follows the source's foreign keys from changed rows to all that they can reach, on both sides.
///
/// A child may match its parent only by the source's collation: `Ops` under `ops`. The target
/// compares bytes, so it does not find such a child by its parent's value, and once a cascade has
/// deleted it the source does not either. So these variants are gathered beforehand, by one scan and
/// then from the log, and are looked up whenever their link reaches any child.
impl Tracker<'_> {
    async fn scan_for_variants(&mut self) -> Result<(), Fault> {
        for (at, link) in self.links.all.iter().enumerate().filter(|(_, link)| link.is_collated) {
            let children = Table { key: Vec::new(), ..narrowed(&link.child, &link.key.columns) };
            let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<Row>>(1);
            let checking = async {
                while let Some(rows) = receiver.recv().await {
                    self.add_variants(at, BTreeSet::from_iter(rows)).await?;
                }
                Ok(())
            };
            tokio::try_join!(link.driver.read_all(&children, sender), checking)?;
        }
        Ok(())
    }

    /// Keeps those of these values of children that no parent has exactly.
    async fn add_variants(&mut self, at: usize, mut values: BTreeSet<Row>) -> Result<(), Fault> {
        let Link { driver, child, key, .. } = &self.links.all[at];
        let known = self.variants.entry(at).or_insert(Some(BTreeSet::new()));
        values.retain(|it| !it.has_null());
        let Some(variants) = known.as_mut().filter(|_| !values.is_empty()) else { return Ok(()) };
        let asked = Vec::from_iter(values.iter().cloned());
        // The user may not read a parent that is not migrated, and then any value may be a variant.
        let parents = unless_refused(patiently(|| driver.read_parents(child, key, &asked)).await)?;
        parents.iter().flatten().for_each(|parent| _ = values.remove(parent));
        variants.append(&mut values);
        known.take_if(|variants| variants.len() > MOST_VALUES);
        Ok(())
    }

    /// Turns the children that were reached into rows to compare, at any depth.
    async fn find_children(&mut self) -> Result<(), Fault> {
        let Self { sides, links, .. } = *self;
        for (link, values) in std::mem::take(&mut self.reached.spelled) {
            self.add_variants(link, values).await?;
        }
        // Foreign keys may form a cycle.
        let mut seen = HashSet::new();
        while let Some(((at, effect), mut values)) = self.reached.values.pop_first() {
            match self.variants.get(&at) {
                Some(Some(variants)) => values.extend(variants.iter().cloned()),
                Some(None) => drop(self.reached.lost.insert(at)),
                None => {}
            }
            values.retain(|values| seen.insert((at, effect as u8, values.clone())));
            for values in Vec::from_iter(values).chunks(VALUES_AT_ONCE) {
                self.visit(at, effect, values).await?;
            }
        }
        let mut given_up = BTreeSet::new();
        while let Some(at) = self.reached.lost.pop_first() {
            // A log that has its cascades names these rows itself.
            let Link { child, is_hidden: true, .. } = &links.all[at] else { continue };
            if given_up.insert(at) {
                let pair = sides.member(&child.shard, &child.name);
                self.whole.extend(pair.map(|(pair, _)| pair.table.name.clone()));
                self.reached.lost.extend(links.from(&child.shard, &child.name).map(|(at, _)| at));
            }
        }
        Ok(())
    }

    /// Notes the children that either side has under these values, and what they reach in turn.
    async fn visit(&mut self, at: usize, effect: Effect, values: &[Row]) -> Result<(), Fault> {
        let Self { sides, links, .. } = *self;
        let Link { driver, child, key, is_collated, .. } = &links.all[at];
        let found = sides.member(&child.shard, &child.name).and_then(|(pair, index)| {
            Some((pair, index, Matcher::of(&pair.members[index].plan, &key.columns).ok()?))
        });
        let Some((pair, index, matcher)) = found else {
            self.reached.lost.insert(at);
            return Ok(());
        };
        let member = &pair.members[index];
        let rows = patiently(|| driver.read_where(child, &key.columns, values)).await?;
        let held = rows_where(pair, &matcher, values).await?;

        for (next, link) in links.from(&child.shard, &child.name) {
            let referred = link.referred(member.shape()).unwrap_or_default();
            if effect == Effect::Updated && !referred.iter().any(|it| key.columns.contains(it)) {
                continue;
            }
            let in_source = rows.iter().map(|row| row.view().pick(&referred));
            self.reached.add(links, next, effect, in_source);
            // A row that the source has lost and the target never had leads nowhere.
            match link.values_in(sides, &pair.plan().layout.columns, &held) {
                Some(values) if !member.plan.projection.has_filter() => {
                    self.reached.add(links, next, effect, values);
                }
                _ => drop(self.reached.lost.insert(next)),
            }
        }
        if *is_collated {
            let spelled = self.reached.spelled.entry(at).or_default();
            spelled.extend(rows.iter().map(|row| row.view().pick(&key.columns)));
        }
        if pair.is_numbered() {
            let has_any = !(rows.is_empty() && held.is_empty());
            self.whole.extend(has_any.then(|| pair.table.name.clone()));
        } else {
            self.add(pair, pair.expect(index, rows).iter().map(|it| it.candidate()));
            self.add(pair, held.iter().map(|row| Candidate::in_target(pair.key_of(row).to_row())));
        }
        Ok(())
    }
}

/// The target's rows that have one of these values of the source.
async fn rows_where(pair: &Pair, matcher: &Matcher<'_>, values: &[Row]) -> Result<Vec<Row>, Fault> {
    let values: BTreeSet<_> = values.iter().filter_map(|row| matcher.convert(row.view())).collect();
    let values: Vec<_> = values.iter().map(Row::view).collect();
    let (table, by, columns) = (&pair.table, matcher.positions(), pair.columns());
    let lookup = Lookup { table, by: &by, values: &values, columns: &columns, limit: None };
    patiently(|| pair.target.read(lookup)).await
}
