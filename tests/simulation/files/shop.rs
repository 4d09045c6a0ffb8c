//! A model of the source: a shop whose random history is valid at every step.

use std::collections::BTreeMap;

use spanferry::internal::model::{Op, Row, Value};

pub const DDL: &str = "
CREATE TABLE customers (id INT64 NOT NULL, email INT64 NOT NULL, balance INT64,
  CONSTRAINT solvent CHECK (balance >= 0)) PRIMARY KEY (id);
CREATE UNIQUE INDEX customers_email ON customers (email);
CREATE TABLE addresses (id INT64 NOT NULL, slot INT64 NOT NULL, city INT64)
  PRIMARY KEY (id, slot), INTERLEAVE IN PARENT customers ON DELETE CASCADE;
CREATE TABLE bells (id INT64 NOT NULL, slot INT64 NOT NULL, bell INT64 NOT NULL, label INT64)
  PRIMARY KEY (id, slot, bell), INTERLEAVE IN PARENT addresses ON DELETE CASCADE;
CREATE TABLE cards (card INT64 NOT NULL, customer INT64 NOT NULL,
  FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE) PRIMARY KEY (card);
CREATE TABLE orders (number INT64 NOT NULL, customer INT64 NOT NULL,
  FOREIGN KEY (customer) REFERENCES customers (id)) PRIMARY KEY (number);
CREATE TABLE items (number INT64 NOT NULL, line INT64 NOT NULL, quantity INT64)
  PRIMARY KEY (number, line), INTERLEAVE IN PARENT orders ON DELETE NO ACTION;
";

/// Each table's name, columns and how many of them are its key.
pub const TABLES: [(&str, &[&str], usize); 6] = [
    ("customers", &["id", "email", "balance"], 1),
    ("addresses", &["id", "slot", "city"], 2),
    ("bells", &["id", "slot", "bell", "label"], 3),
    ("cards", &["card", "customer"], 1),
    ("orders", &["number", "customer"], 1),
    ("items", &["number", "line", "quantity"], 2),
];
const CUSTOMERS: usize = 0;
const ADDRESSES: usize = 1;
const BELLS: usize = 2;
const CARDS: usize = 3;
const ORDERS: usize = 4;
const ITEMS: usize = 5;

/// Few enough that keys and emails are often used again.
const KEYS: i64 = 7;

#[derive(Clone, Debug)]
pub struct Event {
    pub table: usize,
    pub op: Op,
    pub row: Row,
    pub position: u64,
    /// The target's CHECK refuses it.
    pub is_poison: bool,
}

pub struct Shop {
    random: fastrand::Rng,
    logs_cascades: bool,
    /// By key, as the target should end up: without what it refuses.
    tables: [BTreeMap<Vec<i64>, Vec<i64>>; 6],
    pub events: Vec<Event>,
}

impl Shop {
    pub fn with_history(seed: u64, steps: usize, logs_cascades: bool) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let mut shop =
            Self { random, logs_cascades, tables: Default::default(), events: Vec::new() };
        for _ in 0..steps {
            shop.step();
        }
        shop
    }

    pub fn rows(&self, table: usize) -> Vec<Row> {
        self.tables[table].values().map(|row| packed(row)).collect()
    }

    fn step(&mut self) -> Option<()> {
        let (key, slot, value) =
            (self.random.i64(0..KEYS), self.random.i64(0..2), self.random.i64(0..1_000));
        match self.random.u8(0..14) {
            0..=2 => {
                let email = self.free_email();
                self.put(CUSTOMERS, vec![key, email, value]);
            }
            3 => {
                let (one, other) = (self.pick(CUSTOMERS)?, self.pick(CUSTOMERS)?);
                self.put(CUSTOMERS, vec![one[0], -1, one[2]]);
                self.put(CUSTOMERS, vec![other[0], one[1], other[2]]);
                self.put(CUSTOMERS, vec![one[0], other[1], one[2]]);
            }
            4 => {
                let customer = self.pick(CUSTOMERS)?;
                self.log(CUSTOMERS, Op::Update, &[customer[0], customer[1], -1]);
                self.events.last_mut()?.is_poison = true;
            }
            5 | 6 => {
                let customer = self.pick(CUSTOMERS)?[0];
                self.put(ADDRESSES, vec![customer, slot, value]);
                self.put(BELLS, vec![customer, slot, value % 2, value]);
            }
            7 => {
                let address = self.pick(ADDRESSES)?;
                self.remove(ADDRESSES, &address, true);
            }
            8 => {
                let customer = self.pick(CUSTOMERS)?[0];
                self.put(CARDS, vec![key, customer]);
            }
            9 | 10 => {
                let customer = self.pick(CUSTOMERS)?[0];
                self.put(ORDERS, vec![key, customer]);
                self.put(ITEMS, vec![key, slot, value]);
            }
            11 => {
                let order = self.pick(ORDERS)?;
                self.remove(ORDERS, &order, true);
            }
            _ => {
                let customer = self.pick(CUSTOMERS)?;
                self.remove(CUSTOMERS, &customer, true);
            }
        }
        Some(())
    }

    fn pick(&mut self, table: usize) -> Option<Vec<i64>> {
        self.random.choice(self.tables[table].values()).cloned()
    }

    fn free_email(&mut self) -> i64 {
        let is_free =
            |email: &i64| self.tables[CUSTOMERS].values().all(|customer| customer[1] != *email);
        let free: Vec<i64> = (0..KEYS + 2).filter(is_free).collect();
        free[self.random.usize(..free.len())]
    }

    fn put(&mut self, table: usize, row: Vec<i64>) {
        let old = self.tables[table].insert(row[..TABLES[table].2].to_vec(), row.clone());
        self.log(table, if old.is_some() { Op::Update } else { Op::Insert }, &row);
    }

    fn remove(&mut self, table: usize, row: &[i64], is_logged: bool) {
        // Each child table, where its parent's key starts in its rows, and whether it cascades.
        let children: &[(usize, usize, bool)] = match table {
            CUSTOMERS => &[(ORDERS, 1, false), (ADDRESSES, 0, true), (CARDS, 1, true)],
            ADDRESSES => &[(BELLS, 0, true)],
            ORDERS => &[(ITEMS, 0, false)],
            _ => &[],
        };
        let key = &row[..TABLES[table].2];
        for &(child, start, cascades) in children {
            let own = self.tables[child].values().filter(|row| row[start..].starts_with(key));
            for row in own.cloned().collect::<Vec<_>>() {
                self.remove(child, &row, !cascades || self.logs_cascades);
            }
        }
        self.tables[table].remove(key);
        if is_logged {
            self.log(table, Op::Delete, row);
        }
    }

    fn log(&mut self, table: usize, op: Op, row: &[i64]) {
        let position = self.events.len() as u64 + 1;
        self.events.push(Event { table, op, row: packed(row), position, is_poison: false });
    }
}

fn packed(row: &[i64]) -> Row {
    Row::of(row.iter().copied().map(Value::Int))
}
