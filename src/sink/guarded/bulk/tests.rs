//! Inserts in bulk must end just as the same inserts do one by one.

use super::*;
use crate::db::embedded;
use crate::db::target::Scan;
use crate::model::{Change, Feed, Layout, Mutation, Op, Position, Row, Shape, Uniqueness, Value};
use crate::schema::cache::{Guarding, SchemaCache};
use crate::schema::shadow::floor_key;
use crate::sink::guarded::attempt::Checks;
use crate::sink::guarded::collapse::{Collapsed, List, collapse_share};
use crate::sink::guarded::committer::Committer;
use crate::sink::guarded::outcome::{Committed, Outcome};
use crate::sink::guarded::pace::Pace;
use crate::sink::guarded::plan::{Planned, plan};

const DDL: &str = "CREATE TABLE owners (id INT64) PRIMARY KEY (id);
    CREATE TABLE t (id INT64, n INT64, CONSTRAINT small CHECK (n < 1000000)) PRIMARY KEY (id);
    CREATE TABLE plain (id INT64, n INT64) PRIMARY KEY (id);
    CREATE UNIQUE INDEX by_n ON t (n);
    CREATE TABLE owned (id INT64, n INT64, FOREIGN KEY (n) REFERENCES owners (id)) PRIMARY KEY (id);
    CREATE TABLE tree (id INT64, n INT64, FOREIGN KEY (n) REFERENCES tree (id)) PRIMARY KEY (id)";

/// Each change is its `op`, its version, its key and its other value.
fn batch(table: &str, changes: impl IntoIterator<Item = (Op, Version, i64, i64)>) -> Arc<Writes> {
    let layout = Arc::new(Layout { table: table.into(), columns: vec!["id".into(), "n".into()] });
    let shape = Arc::new(Shape { table: "source".into(), feed: Feed::Live, ..Shape::default() });
    let header = WriteHeader { layout, shape, place: "".into(), identity: Identity::default() };
    let change =
        |(op, version, id, n)| Change::new(op, version, Row::of([id, n].map(Value::Int)), 1);
    let changes = Vec::from_iter(changes.into_iter().map(change));
    let mut writes = Writes::new(header, changes.clone().into());
    for (index, Change { op, row, .. }) in changes.iter().enumerate() {
        let key = row.view().split_at(1).0;
        let (kind, row) = if *op == Op::Delete {
            (WriteKind::Delete, key)
        } else {
            (WriteKind::Upsert, row.view())
        };
        writes.push(index, kind, Part::Whole, row, key.packed().len());
    }
    Arc::new(writes)
}

fn inserts(table: &str, keys: Range<i64>, version: &Version) -> Arc<Writes> {
    batch(table, keys.map(|id| (Op::Insert, version.clone(), id, id)))
}

fn list(writes: &Arc<Writes>, may_be_plain: bool) -> List {
    let span = Span { writes: writes.clone(), range: 0..writes.len() };
    match may_be_plain && is_plain(writes) {
        true => List::Plain(vec![span]),
        false => List::Any(span.entries().map(Into::into).collect()),
    }
}

async fn committer(unlogged_cascades: Vec<String>) -> Committer {
    let target = embedded::in_memory(DDL).unwrap();
    let guarding = Guarding {
        prefix: "shadow_".into(),
        create: true,
        unlogged_cascades,
        ..Guarding::default()
    };
    let catalog = SchemaCache::new(target.clone(), target.schema().await.unwrap(), guarding);
    let committer = Committer::new(catalog, Pace::new(1, None));
    committer.fence.set(None).unwrap();
    committer
}

fn planned(committer: &Committer, batches: &[Arc<Writes>], in_bulk: bool) -> Vec<Planned> {
    let share = collapse_share(batches.iter().map(|writes| list(writes, in_bulk)).collect());
    plan(share, &committer.catalog.current(), 700)
}

/// The changes that were applied and superseded, and the keys and reasons of the others.
async fn commit(committer: &Committer, planned: Vec<Planned>) -> ([u64; 2], Vec<String>) {
    let (mut counts, mut others) = ([0; 2], Vec::new());
    for planned in planned {
        let Committed { successes, resolutions } = match planned {
            Planned::Bulk { bulk, .. } => committer.insert(bulk).await.unwrap(),
            Planned::Commit(commit) => committer.commit(commit, Checks::default()).await.unwrap(),
        };
        for own in successes.iter().filter_map(|it| it.tally.tables.get("source")) {
            counts = [counts[0] + own.applied, counts[1] + own.superseded];
        }
        others.extend(resolutions.iter().map(|it| match &it.outcome {
            Outcome::Blocked(block) => format!("{} {:?}", it.entry.key(), block.refusal.reason),
            Outcome::Severe(refusal) => format!("{} {:?}", it.entry.key(), refusal.reason),
            outcome => panic!("{outcome:?} needs no resolution"),
        }));
    }
    others.sort();
    (counts, others)
}

async fn contents(committer: &Committer) -> Vec<Vec<Row>> {
    let (tables, mut all) = (committer.catalog.current(), Vec::new());
    for table in tables.whole.tables() {
        let columns = &Vec::from_iter(0..table.columns.len());
        let scan = Scan { table, columns, after: None, limit: 100_000 };
        all.push(committer.catalog.target.scan(scan).await.unwrap());
    }
    all
}

#[tokio::test(start_paused = true)]
async fn the_outcomes_rows_and_shadow_rows_are_those_of_ordinary_commits() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let version = |time: i64, row: i64| match seed % 4 {
            0 if time == 50 => Version::copied(1),
            1 if time == 50 => Version::recopied(2),
            1 => Version::logged(1 + u32::from(time > 50), time as u64, row as u64),
            0 | 2 => Version::logged(1, time as u64, row as u64),
            _ => Version::at(Position::Postgres { seconds: time, lsn: (time << 20 | row) as u64 }),
        };
        let (table, mut earlier) = (if seed < 8 { "plain" } else { "t" }, Vec::new());
        for n in 0..[0, 30, 30][seed as usize / 4] {
            let (op, time) =
                ([Op::Insert, Op::Delete][random.usize(..2)], [10, 90][random.usize(..2)]);
            earlier.push((op, version(time, 1), random.i64(0..3_100), -1 - n));
        }
        let mut row = |id: i64| {
            // Now and then a value breaks the check, or the unique index against an earlier row.
            let is_bad = seed >= 8 && random.u32(..500) == 0;
            let n = if is_bad { [1_000_000 + id, -1 - id % 30][random.usize(..2)] } else { id };
            (Op::Insert, version(50, id), id, n)
        };
        let batches =
            [1_500..3_000, 0..1_500].map(|keys| batch(table, keys.step_by(2).map(&mut row)));

        let mut ends = Vec::new();
        for in_bulk in [true, false] {
            let committer = committer(Vec::new()).await;
            let kind = version(50, 1).kind();
            let tables = committer.catalog.guarded(kind).await.unwrap();
            if let Some(floors) =
                tables.shadows(kind).unwrap().floors.as_ref().filter(|_| seed == 6)
            {
                let row = floors.row(floor_key(table, None).view(), Some(&version(50, 900)), None);
                let (table, columns, rows) = (&floors.table, &floors.names[..], vec![row.view()]);
                let floor = [Mutation::Upsert { table, columns, rows }];
                committer.catalog.target.begin().commit(&floor).await.unwrap();
            }
            commit(&committer, planned(&committer, &[batch(table, earlier.clone())], false)).await;
            let planned = planned(&committer, &batches, in_bulk);
            assert!(planned.iter().all(|it| matches!(it, Planned::Bulk { .. }) == in_bulk));
            ends.push((commit(&committer, planned).await, contents(&committer).await));
        }
        assert_eq!(ends[0].0, ends[1].0, "seed {seed}");
        assert!(ends[0].1 == ends[1].1, "seed {seed}");
        let ([applied, superseded], others) = &ends[0].0;
        assert_eq!(applied + superseded + others.len() as u64, 1_500, "seed {seed}");
        assert_eq!((*superseded > 0, !others.is_empty()), (seed >= 4, seed >= 8), "seed {seed}");
    }
}

#[test]
fn only_many_plain_inserts_under_keys_of_their_own_stay_in_bulk() {
    let (logged, copied) = (Version::logged(1, 5, 1), Version::copied(1));
    let is_bulk = |batches: &[Arc<Writes>]| {
        let share = collapse_share(batches.iter().map(|writes| list(writes, true)).collect());
        matches!(share[0], Collapsed::Bulk(_))
    };
    let (many, more) = (inserts("t", 0..1_000, &logged), inserts("t", 1_000..1_002, &logged));
    assert!(is_bulk(&[
        more.clone(),
        many.clone(),
        batch("u", [(Op::Delete, logged.clone(), 0, 0)])
    ]));
    assert!(!is_bulk(&[inserts("t", 1..1_000, &logged)]));

    let edited = |edit: fn(&mut WriteHeader)| {
        let mut writes = Writes::clone(&more);
        edit(&mut writes.header);
        Arc::new(writes)
    };
    let pair = |second| batch("t", [(Op::Insert, logged.clone(), 2_000, 0), second]);
    for (case, other) in [
        inserts("t", 999..1_001, &logged),
        inserts("t", 1_000..1_002, &copied),
        pair((Op::Insert, logged.clone(), 2_000, 1)),
        pair((Op::Insert, logged.clone(), 1_999, 1)),
        pair((Op::Insert, copied.clone(), 2_001, 1)),
        pair((Op::Update, logged.clone(), 2_001, 1)),
        pair((Op::Delete, logged.clone(), 2_001, 1)),
        edited(|it| it.identity.uniqueness = Uniqueness::Keyless),
        edited(|it| it.identity.stable_columns.push(0)),
        edited(|it| Arc::make_mut(&mut it.shape).shard = Some("b".into())),
        edited(|it| Arc::make_mut(&mut it.layout).columns.reverse()),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(!is_bulk(&[many.clone(), other]), "case {case}");
    }
}

#[tokio::test]
async fn rows_whose_parents_matter_to_the_guard_or_share_their_wave_go_the_ordinary_way() {
    let logged = Version::logged(1, 5, 1);
    let from_mysql = Version::at(Position::MySql { seconds: 1, file: "b.1".into(), offset: 4 });
    for (table, version, is_unlogged, is_bulk) in [
        ("owned", &logged, false, true),
        ("owned", &logged, true, false),
        ("owned", &from_mysql, false, false),
        ("t", &from_mysql, false, true),
        ("tree", &logged, false, false),
        ("gone", &logged, false, false),
    ] {
        let committer = committer(Vec::from_iter(is_unlogged.then(|| table.to_owned()))).await;
        let planned = planned(&committer, &[inserts(table, 0..1_000, version)], true);
        assert_eq!(planned.len(), 2);
        assert_eq!(matches!(planned[0], Planned::Bulk { .. }), is_bulk, "{table} {version:?}");
    }
}

#[test]
fn a_cut_keeps_every_write_once_and_leaves_no_piece_empty() {
    let (writes, mut random) =
        (inserts("t", 0..1_200, &Version::copied(0)), fastrand::Rng::with_seed(1));
    let span = |range| Span { writes: writes.clone(), range };
    let bulk = Bulk::of([0..1, 1..600, 700..1_200].map(span).into()).unwrap();
    for one_in in [1, 2, 300, 100_000] {
        let mut starts = vec![0];
        let pieces = bulk.cut(|write, _| {
            let (Value::Int(id), cuts) = (write.key().get(0), random.u32(..one_in) == 0) else {
                panic!()
            };
            starts.extend((cuts && id > 0).then_some(id as usize));
            cuts
        });
        let indexes = |bulk: &Bulk| Vec::from_iter(bulk.entries().map(|it| it.index()));
        assert_eq!(Vec::from_iter(pieces.iter().map(|it| indexes(it)[0])), starts);
        assert_eq!(Vec::from_iter(pieces.iter().flat_map(indexes)), indexes(&bulk));
        assert!(pieces.iter().flat_map(|it| &it.0).all(|span| !span.range.is_empty()));
    }
}
