//! Filters and computed columns.

use spanferry::internal::model::Value::{self, Decimal, Int, Null, Text};
use spanferry::internal::model::{Change, Op, Shape, Timestamp, Type, Version};

use super::rig::{Rig, change, load, table, texts, update};
use crate::support::sample::shape;

fn orders() -> Shape {
    shape("t", &["id", "state"], &["id"])
}

fn filtered(settings: &str) -> impl FnMut(Change) -> String + use<> {
    let mut rig = Rig::new(&format!("[tables.t]\n{settings}"), vec![texts("t", &["id", "state"])]);
    move |change| rig.run(&orders(), change).replace("t(id,state) ", "")
}

const OPEN: [Value<'_>; 2] = [Int(1), Text("open")];
const VOID: [Value<'_>; 2] = [Int(1), Text("void")];

#[test]
fn a_row_that_leaves_the_filter_is_deleted() {
    let mut run = filtered("filter = \"state != 'void'\"");
    assert_eq!(run(change(Op::Insert, &OPEN)), "put 1|open");
    assert_eq!(run(change(Op::Insert, &VOID)), "filtered");
    assert_eq!(run(change(Op::Update, &VOID)), "delete 1");
    assert_eq!(run(update(&OPEN, &[Int(2), Text("void")])), "delete 1");
    assert_eq!(run(update(&VOID, &VOID)), "filtered");
    assert_eq!(run(update(&VOID, &OPEN)), "put 1|open");
    assert_eq!(
        run(Change { version: Version::reread(0, 5), ..change(Op::Insert, &VOID) }),
        "delete 1"
    );
    assert_eq!(run(change(Op::Delete, &[Int(1), Null])), "delete 1");
}

#[test]
fn a_filter_that_no_update_can_change_only_skips() {
    let mut run = filtered("filter = 'id > 5'");
    assert_eq!(run(change(Op::Update, &OPEN)), "filtered");
    assert_eq!(run(change(Op::Delete, &OPEN)), "filtered");
    assert_eq!(run(update(&[Int(9), Null], &OPEN)), "delete 9");
    let mut run = filtered("filter = \"state != 'void'\"\nfilter_is_stable = true");
    assert_eq!(run(change(Op::Update, &VOID)), "filtered");
}

#[test]
fn a_filter_that_cannot_decide_is_severe() {
    for filter in ["stat == 1", "id", "state > 3", "id / 0 == 1"] {
        assert_eq!(
            filtered(&format!("filter = '{filter}'"))(change(Op::Insert, &OPEN)),
            "mapping_failed"
        );
    }
}

#[test]
fn columns_are_computed() {
    let placed = Value::Timestamp(Timestamp::parse("2024-02-08T08:15:30Z").unwrap());
    let wide = "12345678901234567890123.45";
    for (expression, value, expected) in [
        ("v.upperAscii() + '-' + string(id)", Text("ab"), "AB-1"),
        ("row['v'] == null ? source.schema + '.' + source.table : v", Null, "shop.t"),
        ("v > 10 && v < 10.6", Decimal("10.50"), "true"),
        ("v", Decimal(wide), wide),
        ("v", Decimal("18446744073709551615"), "18446744073709551615"),
        ("v + duration('1h')", placed, "2024-02-08T09:15:30Z"),
        ("v.split(',').map(part, int(part))", Text("1,2"), "[1,2]"),
    ] {
        let settings = format!("[tables.t]\ndrop_columns = ['v']\ncomputed.out = \"{expression}\"");
        let mut rig = Rig::new(&settings, vec![texts("t", &["id", "out"])]);
        let arrived =
            rig.run(&shape("t", &["id", "v"], &["id"]), change(Op::Insert, &[Int(1), value]));
        assert_eq!(arrived, format!("t(id,out) put 1|{expected}"), "{expression}");
    }
}

#[test]
fn a_delete_computes_only_its_key() {
    let settings = "[tables.t.computed]\nbucket = 'id % 4'\nstate = 'state.upperAscii()'";
    let columns = [("bucket", Type::Int64), ("id", Type::Int64), ("state", Type::String(None))];
    let mut target = table("t", 2, &columns);
    target.columns[0].generated = Some("MOD(id, 4)".into());
    let mut rig = Rig::new(settings, vec![target]);
    let mut run = |change| rig.run(&orders(), change).replace("t(bucket,id,state) ", "");
    assert_eq!(run(change(Op::Delete, &[Int(6), Null])), "delete 2|6");
    assert_eq!(run(change(Op::Insert, &[Int(6), Null])), "mapping_failed");
    assert_eq!(run(update(&[Int(6), Null], &OPEN)), "delete 2|6, put 1|1|OPEN");
}

#[test]
fn the_deepest_expression_runs_and_a_deeper_one_is_refused() {
    let sum = |terms: usize| format!("computed.state = '{}'", vec!["1"; terms].join("+"));
    assert_eq!(filtered(&sum(40))(change(Op::Insert, &OPEN)), "put 1|40");
    let nested = format!("filter = '{}1{}'", "(".repeat(3_000), ")".repeat(3_000));
    for setting in [sum(41), sum(4_000), sum(100_000), nested] {
        assert_eq!(load(&format!("tables.t.{setting}"), &[]).unwrap_err().problems.len(), 1);
    }
}
