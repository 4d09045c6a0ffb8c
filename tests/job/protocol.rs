//! Histories that chance seldom makes, and the limits of the protocol.

use super::rig::{Rig, deliver, letters};
use crate::support::block_on;

const CUSTOMERS: &str = "
CREATE TABLE customers (id INT64 NOT NULL, email STRING(9), balance INT64, CHECK (balance >= 0)) PRIMARY KEY (id);
CREATE UNIQUE NULL_FILTERED INDEX by_email ON customers (email);
CREATE TABLE addresses (id INT64 NOT NULL, slot INT64 NOT NULL)
  PRIMARY KEY (id, slot), INTERLEAVE IN PARENT customers ON DELETE CASCADE;
CREATE TABLE orders (number INT64 NOT NULL, customer INT64,
  FOREIGN KEY (customer) REFERENCES customers (id)) PRIMARY KEY (number);";
const CUSTOMER: &str = "customers(id|email|balance)";
const ORDER: &str = "orders(number|customer)";

#[test]
fn a_good_insert_stays_when_its_update_turns_severe() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        deliver(&rig.project, CUSTOMER, [(3, "1|a|-5"), (1, "1|a|1"), (2, "1|a|2"), (4, "2|b|7")]);
        let ledger = rig.run().await;
        assert_eq!(rig.rows("customers").await, ["1|a|2", "2|b|7"]);
        assert_eq!(letters(&ledger), ["1 severe check_violated customers"]);
        assert_eq!((ledger.totals.applied, ledger.totals.superseded), (2, 1));
    });
}

#[test]
fn a_good_insert_is_applied_while_its_update_waits() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        deliver(&rig.project, CUSTOMER, [(1, "1|a|1")]);
        deliver(&rig.project, ORDER, [(2, "7|1"), (3, "7|99")]);
        assert_eq!(letters(&rig.run().await), ["1 retry missing_parent orders"]);
        assert_eq!(rig.rows("orders").await, ["7|1"]);
    });
}

#[test]
fn the_halves_of_a_swap_meet_across_runs_and_a_poisoned_half_is_named() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        deliver(&rig.project, CUSTOMER, [(1, "1|a|0"), (2, "2|b|0"), (3, "3|c|0"), (4, "4|d|0")]);
        rig.run().await;
        deliver(&rig.project, CUSTOMER, [(5, "1|b|0"), (6, "3|d|0")]);
        assert_eq!(letters(&rig.run().await), ["2 retry unique_held customers"]);
        deliver(&rig.project, CUSTOMER, [(7, "2|a|0"), (8, "4|c|-1")]);
        assert_eq!(
            letters(&rig.run().await),
            ["1 retry unique_held customers", "1 severe check_violated customers"]
        );
        assert_eq!(rig.rows("customers").await, ["1|b|0", "2|a|0", "3|c|0", "4|d|0"]);
    });
}

#[test]
fn of_two_claims_to_one_unique_value_the_newer_goes() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        // A parent's key decides its worker, so both wait for the holder, and meet in repair.
        deliver(&rig.project, CUSTOMER, [(1, "9|a|0")]);
        rig.run().await;
        deliver(&rig.project, CUSTOMER, [(5, "1|a|0"), (3, "2|a|0"), (-2, "9|a|0")]);
        assert_eq!(letters(&rig.run().await), ["1 retry unique_held customers"]);
        assert_eq!(rig.rows("customers").await, ["1|a|0"]);
    });
}

#[test]
fn a_foreign_key_cycle_shares_a_commit() {
    let ddl = "CREATE TABLE stores (id INT64 NOT NULL, manager INT64 NOT NULL) PRIMARY KEY (id);
        CREATE TABLE staff (id INT64 NOT NULL, store INT64 NOT NULL, FOREIGN KEY (store) REFERENCES stores (id)) PRIMARY KEY (id);
        ALTER TABLE stores ADD FOREIGN KEY (manager) REFERENCES staff (id);";
    block_on(async {
        let rig = Rig::new(ddl, "").await;
        // More pairs than one commit holds, each far apart in key order.
        deliver(
            &rig.project,
            "stores(id|manager)",
            (1..=1_200).map(|id| (id, format!("{id}|{}", 5_000 - id))),
        );
        deliver(
            &rig.project,
            "staff(id|store)",
            (1..=1_200).map(|id| (id, format!("{}|{id}", 5_000 - id))),
        );
        let ledger = rig.run().await;
        assert_eq!((ledger.totals.applied, letters(&ledger)), (2_400, vec![]));
    });
}

#[test]
fn a_delete_takes_older_children_once_settled_and_never_a_newer_one() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        deliver(&rig.project, CUSTOMER, [(1, "1|a|0"), (2, "2|b|0")]);
        deliver(&rig.project, "addresses(id,slot)", [(3, "1|0"), (20, "2|0")]);
        rig.run().await;
        deliver(&rig.project, CUSTOMER, [(-10, "1|a|0"), (-11, "2|b|0")]);
        assert_eq!(letters(&rig.run().await), ["1 retry cascade_waits customers"]);
        assert_eq!(rig.rows("addresses").await, ["2|0"]);
        deliver(&rig.project, CUSTOMER, [(12, "2|back|0")]);
        assert_eq!(letters(&rig.run().await), [""; 0]);
        assert_eq!(
            (rig.rows("customers").await, rig.rows("addresses").await),
            (vec!["2|back|0".into()], vec!["2|0".into()])
        );
    });
}

#[test]
fn changes_with_different_columns_merge_column_by_column() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "").await;
        deliver(&rig.project, CUSTOMER, [(1, "1|a|5")]);
        deliver(&rig.project, "customers(id|email)", [(2, "1|b")]);
        rig.run().await;
        assert_eq!(rig.rows("customers").await, ["1|b|5"]);
    });
}

#[test]
fn waiting_changes_spill_past_the_budget_and_still_resolve() {
    block_on(async {
        let rig = Rig::new(CUSTOMERS, "run = { memory_mib = 1 }").await;
        deliver(
            &rig.project,
            ORDER,
            (1..=2_000).map(|number| (number, format!("{number}|{}", number % 2))),
        );
        assert_eq!(letters(&rig.run().await), ["2000 retry missing_parent orders"]);
        deliver(&rig.project, CUSTOMER, [(1, "0|a|0")]);
        let ledger = rig.run().await;
        assert_eq!(
            (ledger.totals.read, letters(&ledger)),
            (2_001, vec!["1000 retry missing_parent orders".into()])
        );
        assert_eq!(rig.scan("orders").await.len(), 1_000);
    });
}

#[test]
fn wide_rows_with_many_indexes_keep_within_the_limits_of_a_commit() {
    let columns: Vec<String> = (0..150).map(|column| format!("c{column}")).collect();
    let indexes: String = columns[..30]
        .iter()
        .map(|name| format!("CREATE INDEX by_{name} ON wide ({name});"))
        .collect();
    let ddl = format!(
        "CREATE TABLE wide (id INT64 NOT NULL, {} INT64) PRIMARY KEY (id); {indexes}",
        columns.join(" INT64, ")
    );
    block_on(async {
        let rig = Rig::new(&ddl, "").await;
        let rows = (1..=1_000).map(|id| (id, format!("{id}{}", "|1".repeat(150))));
        deliver(&rig.project, &format!("wide(id|{})", columns.join("|")), rows);
        let ledger = rig.run().await;
        assert_eq!((ledger.totals.applied, letters(&ledger)), (1_000, vec![]));
        assert!(ledger.commits >= 3, "185,000 mutations went in {} commits", ledger.commits);
    });
}

#[test]
fn a_letter_that_has_waited_three_days_turns_severe() {
    let waiting = include_str!("../golden/letters-1.json").lines().next().unwrap();
    let ddl = "CREATE TABLE orders (order_id INT64 NOT NULL) PRIMARY KEY (order_id);
        CREATE TABLE items (order_id INT64 NOT NULL, line INT64 NOT NULL) PRIMARY KEY (order_id, line), INTERLEAVE IN PARENT orders;";
    block_on(async {
        let rig = Rig::new(ddl, "").await;
        rig.project.write("shop-dlq/retry/2025/01/01/00/00/old.json", waiting);
        assert_eq!(letters(&rig.run().await), ["1 severe missing_parent items"]);
    });
}

const MOVERS: &str = "
CREATE TABLE customers (id INT64 NOT NULL) PRIMARY KEY (id);
CREATE TABLE orders (number INT64 NOT NULL, customer INT64,
  FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE) PRIMARY KEY (number);
CREATE TABLE items (number INT64 NOT NULL, line INT64 NOT NULL)
  PRIMARY KEY (number, line), INTERLEAVE IN PARENT orders ON DELETE CASCADE;";
const UNLOGGED: &str = "mapping = { unlogged_cascades = ['orders', 'items'] }";

#[test]
fn a_cascade_spares_the_children_of_a_row_whose_move_is_late_or_waits() {
    for (mapping, move_comes_first) in [("", false), (UNLOGGED, true)] {
        block_on(async {
            let rig = Rig::new(MOVERS, mapping).await;
            deliver(&rig.project, "customers(id)", [(1, "1")]);
            deliver(&rig.project, ORDER, [(2, "7|1")]);
            deliver(&rig.project, "items(number,line)", [(3, "7|1")]);
            rig.run().await;
            deliver(&rig.project, ORDER, move_comes_first.then_some((5, "7|2")));
            deliver(&rig.project, "customers(id)", [(-6, "1")]);
            assert!(letters(&rig.run().await).contains(&"1 retry cascade_waits customers".into()));
            deliver(&rig.project, ORDER, [(5, "7|2")]);
            deliver(&rig.project, "customers(id)", [(4, "2")]);
            assert_eq!(letters(&rig.run().await), [""; 0]);
            assert_eq!(
                [rig.rows("customers").await, rig.rows("orders").await, rig.rows("items").await],
                [["2"], ["7|2"], ["7|1"]]
            );
        });
    }
}

#[test]
fn a_row_that_moved_away_before_an_unlogged_cascade_keeps_its_late_children() {
    block_on(async {
        let rig = Rig::new(MOVERS, UNLOGGED).await;
        deliver(&rig.project, "customers(id)", [(1, "1"), (2, "2")]);
        deliver(&rig.project, ORDER, [(3, "7|1"), (4, "8|1")]);
        rig.run().await;
        for (table, position, cells) in [
            ("customers(id)", -9, "1"),
            (ORDER, 7, "7|2"),
            ("items(number,line)", 5, "7|1"),
            ("items(number,line)", 6, "8|1"),
        ] {
            deliver(&rig.project, table, [(position, cells)]);
            assert_eq!(letters(&rig.run().await), [""; 0]);
        }
        assert_eq!([rig.rows("orders").await, rig.rows("items").await], [["7|2"], ["7|1"]]);
    });
}

#[test]
fn an_update_and_a_delete_of_one_version_are_a_letter_in_either_order() {
    for (positions, rows) in [([-5, 5], &[][..]), ([5, -5], &["1|a|0"])] {
        block_on(async {
            let rig = Rig::new(CUSTOMERS, "").await;
            deliver(&rig.project, CUSTOMER, [(positions[0], "1|a|0")]);
            rig.run().await;
            deliver(&rig.project, CUSTOMER, [(positions[1], "1|a|0")]);
            assert_eq!(letters(&rig.run().await), ["1 severe order_unknown customers"]);
            assert_eq!(rig.rows("customers").await, rows);
        });
    }
}

#[test]
fn a_referenced_value_passes_from_a_deleted_row_to_another() {
    let ddl = "CREATE TABLE codes (id INT64 NOT NULL, code INT64) PRIMARY KEY (id);
        CREATE UNIQUE INDEX by_code ON codes (code);
        CREATE TABLE uses (id INT64 NOT NULL, code INT64, FOREIGN KEY (code) REFERENCES codes (code)) PRIMARY KEY (id);";
    block_on(async {
        let rig = Rig::new(ddl, "").await;
        deliver(&rig.project, "codes(id|code)", [(1, "6|40"), (2, "3|30")]);
        deliver(&rig.project, "uses(id|code)", [(3, "1|40")]);
        rig.run().await;
        deliver(&rig.project, "codes(id|code)", [(-4, "6|40"), (5, "3|40")]);
        assert_eq!(letters(&rig.run().await), [""; 0]);
        assert_eq!(rig.rows("codes").await, ["3|40"]);
    });
}

#[test]
fn a_referenced_value_changes_together_with_its_children() {
    let ddl = "CREATE TABLE codes (id INT64 NOT NULL, code INT64) PRIMARY KEY (id);
        CREATE UNIQUE INDEX by_code ON codes (code);
        CREATE TABLE uses (id INT64 NOT NULL, code INT64,
          FOREIGN KEY (code) REFERENCES codes (code) ON DELETE CASCADE) PRIMARY KEY (id);";
    block_on(async {
        let rig = Rig::new(ddl, "").await;
        deliver(&rig.project, "codes(id|code)", [(1, "1|10"), (2, "2|20")]);
        deliver(&rig.project, "uses(id|code)", [(3, "1|10"), (4, "2|10"), (5, "3|20")]);
        rig.run().await;
        deliver(&rig.project, "codes(id|code)", [(6, "1|11")]);
        deliver(&rig.project, "uses(id|code)", [(7, "1|11")]);
        assert_eq!(rig.run().await.totals.retry, 2);
        deliver(&rig.project, "uses(id|code)", [(8, "2|11")]);
        assert_eq!(letters(&rig.run().await), [""; 0]);
        assert_eq!(rig.rows("uses").await, ["1|11", "2|11", "3|20"]);

        // One value moves on, and another row takes it over with its own children.
        deliver(&rig.project, "codes(id|code)", [(9, "1|12"), (12, "2|11")]);
        deliver(&rig.project, "uses(id|code)", [(10, "1|12"), (11, "2|12"), (13, "3|11")]);
        assert_eq!(letters(&rig.run().await), [""; 0]);
        assert_eq!(rig.rows("codes").await, ["1|12", "2|11"]);
        assert_eq!(rig.rows("uses").await, ["1|12", "2|12", "3|11"]);
    });
}
