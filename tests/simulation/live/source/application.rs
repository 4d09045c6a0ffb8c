//! Writes to the source. What it does depends on the seed alone, and never on the job.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use spanferry::internal::db::driver::{Column, Kind, Table as Definition};
use spanferry::internal::model::{Engine, Value};
use tokio::time::{Instant, sleep};

use super::database::{Cause, Cells, Database, Transaction, pick, weight};
use super::ddl;
use super::server::{Entry, Image, Server};

/// Keys are few, so that they are often used again.
const NUMBERS: i64 = 7;
const TEXTS: [&str; 12] = ["a", "A", "a ", "b", "B", "c", "C ", "d", "e", "f", "é", "é "];

/// What a burst of writes may hold.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Mix {
    Rows,
    /// Also truncations, failovers, and DDL that drops nothing.
    Additions,
    /// Also DDL that drops, restores and purges.
    Everything,
}

pub struct Application {
    server: Arc<Server>,
    random: Rng,
    /// Numbers rows, values and tables.
    serial: u64,
    /// The tables whose rows may spell their parent otherwise than it does.
    loose: Vec<String>,
    /// How much the log has of a row, in some transactions.
    image: Image,
    /// Commits that the source can be restored to.
    backups: Vec<usize>,
    committed_at: Instant,
}

impl Application {
    /// Makes the first tables and rows. A target with foreign keys would refuse loose spellings.
    pub fn install(server: Arc<Server>, seed: u64, spells_loosely: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let image = match (server.engine, random.u8(..8)) {
            (Engine::Postgres, 0..=4) | (_, 0) => Image::Key,
            (Engine::MySql, 1) => Image::NoBlob,
            _ => Image::Full,
        };
        let (loose, backups, committed_at) = (Vec::new(), Vec::new(), Instant::now());
        let mut this = Self { server, random, serial: 0, loose, image, backups, committed_at };
        (0..this.random.u8(2..=5)).for_each(|_| this.create_table());
        this.loose.extend(this.server.database().tables.into_keys().filter(|_| spells_loosely));
        let mut transaction = Transaction::begin(this.server.database());
        for name in this.server.database().tables.keys() {
            for _ in 0..this.random.u8(..9) {
                let mut trial = transaction.clone();
                if this.insert(&mut trial, name).is_some() {
                    transaction = trial;
                }
            }
        }
        this.commit(transaction);
        this
    }

    pub async fn work(&mut self, mix: Mix) {
        let longest_pause = [0, 4, 30, 150][self.random.usize(..4)];
        for _ in 0..self.random.u8(3..30) {
            self.backups.push(self.server.state().head().commit);
            if self.random.bool() {
                sleep(Duration::from_millis(self.random.u64(..=longest_pause))).await;
            }
            match self.random.u8(..100) {
                0..=2 => self.reload().await,
                3..=5 if mix >= Mix::Additions => self.truncate(),
                6 | 7 if mix >= Mix::Additions => self.server.fail_over(),
                8..=15 if mix >= Mix::Additions => self.alter(mix == Mix::Everything),
                16 if mix >= Mix::Additions => self.create_table(),
                17 if mix == Mix::Everything => self.restore(),
                18 if mix == Mix::Everything => self.server.purge(),
                _ => {
                    let transaction = self.transaction();
                    self.commit(transaction);
                }
            }
        }
    }

    pub fn move_to(&mut self, server: Arc<Server>) {
        self.server = server;
    }

    /// Writes on into a cutover, and stops for good before it has been silent for `silence`. Its
    /// last transaction may stay open for long.
    pub async fn wind_down(&mut self, silence: Duration) {
        self.trail_off(silence, true).await;
    }

    /// The same, with no transaction left open.
    pub async fn write_on(&mut self, silence: Duration) {
        self.trail_off(silence, false).await;
    }

    async fn trail_off(&mut self, silence: Duration, may_linger: bool) {
        self.committed_at = Instant::now();
        for _ in 0..self.random.u8(..25) {
            sleep(silence.mul_f64(self.random.f64() / 3.0)).await;
            if self.committed_at.elapsed() > silence {
                return;
            }
            let transaction = self.transaction();
            if self.random.u8(..25) == 0 && may_linger && !transaction.changes.is_empty() {
                let tables = transaction.changes.iter().map(|change| change.table.name.clone());
                self.server.state().open = tables.collect();
                tracing::info!("a transaction stays open");
                sleep(silence * self.random.u32(4..16)).await;
                self.server.state().open.clear();
            }
            self.commit(transaction);
        }
    }

    /// Changes a value behind the log's back, as `sql_log_bin = 0` does.
    pub fn write_unlogged(&mut self) {
        let mut database = self.server.database();
        let (name, value) = (self.any_table(&database), Value::Int(self.next() as i64));
        let table = database.table_mut(&name);
        if let Some(cells) = self.random.choice(table.rows.values_mut()) {
            cells[table.definition.position("v").unwrap()] = value;
            tracing::info!("a row of {name} gets the value {value}, unlogged");
        }
        self.server.commit(database, Vec::new());
    }

    fn next(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn any_table(&mut self, database: &Database) -> String {
        self.random.choice(database.catalog().tables).unwrap().name.clone()
    }

    fn any_row(&mut self, database: &Database, name: &str) -> Option<(u64, Cells)> {
        self.random.choice(&database.tables[name].rows).map(|(&id, cells)| (id, cells.clone()))
    }

    fn commit(&mut self, Transaction { database, changes }: Transaction) {
        let is_usual = self.server.engine == Engine::MySql && self.random.bool();
        let image = if is_usual { Image::Full } else { self.image };
        if !changes.is_empty() {
            self.committed_at = Instant::now();
            let entries = changes.into_iter().map(|change| Entry::Row(change, image));
            self.server.commit(database, entries.collect());
        }
    }

    /// A few statements, without those that a constraint has refused.
    fn transaction(&mut self) -> Transaction {
        let mut transaction = Transaction::begin(self.server.database());
        for _ in 0..[1, 2, 3, 6][self.random.usize(..4)] {
            let mut trial = transaction.clone();
            if self.statement(&mut trial).is_some() {
                transaction = trial;
            }
        }
        transaction
    }

    fn statement(&mut self, transaction: &mut Transaction) -> Option<()> {
        let name = &self.any_table(&transaction.database);
        let table = transaction.database.tables[name].definition.clone();
        let kind = self.random.u8(..20);
        let Some((id, mut cells)) = self.any_row(&transaction.database, name).filter(|_| kind < 13)
        else {
            return self.insert(transaction, name);
        };
        let other = self.new_row(&transaction.database, &table);
        let second = self.any_row(&transaction.database, name);
        let mut write = |id, cells| transaction.write(name, id, cells, Cause::Statement);
        match kind {
            0 | 1 => write(id, None),
            2 => {
                // The same key comes back, without the children that it had.
                write(id, None)?;
                let at = table.position("v")?;
                cells[at] = other[at];
                write(self.next(), Some(cells))
            }
            3 => {
                // Two rows swap a unique value, by way of a third.
                let at = table.indexes.first()?.parts[0].column;
                let (second, mut theirs) = second.filter(|(second, _)| *second != id)?;
                let (one, two) = (cells[at], theirs[at]);
                cells[at] = other[at];
                write(id, Some(cells.clone()))?;
                (cells[at], theirs[at]) = (two, one);
                write(second, Some(theirs))?;
                write(id, Some(cells))
            }
            _ => {
                let at = self.random.usize(..cells.len());
                let key = table.foreign_keys.iter().find(|key| key.columns.contains(&at));
                for &at in key.map_or(&[at][..], |key| &key.columns) {
                    cells[at] = other[at];
                }
                write(id, Some(cells))
            }
        }
    }

    fn insert(&mut self, transaction: &mut Transaction, name: &str) -> Option<()> {
        let database = &transaction.database;
        let table = &database.tables[name].definition;
        let is_twin = table.key.is_empty() && self.random.bool();
        let twin = is_twin.then(|| self.any_row(database, name)).flatten();
        let cells = twin.map_or_else(|| self.new_row(database, table), |(_, cells)| cells);
        transaction.write(name, self.next(), Some(cells), Cause::Statement)
    }

    fn new_row(&mut self, database: &Database, table: &Definition) -> Cells {
        let serial = self.next() as i64;
        let value = |(at, column): (usize, &Column)| match () {
            _ if column.nullable && self.random.u8(..8) == 0 => Value::Null,
            _ if Some(at) >= table.position("v") => Value::Int(serial),
            _ if column.kind == Kind::Int => Value::Int(self.random.i64(0..NUMBERS)),
            _ => Value::Text(TEXTS[self.random.usize(..TEXTS.len())]),
        };
        let mut cells: Cells = table.columns.iter().enumerate().map(value).collect();
        for key in &table.foreign_keys {
            let is_orphan = table.columns[key.columns[0]].nullable && self.random.u8(..6) == 0;
            let values = match self.any_row(database, &key.parent).filter(|_| !is_orphan) {
                Some((_, row)) => pick(&row, &database.tables[&key.parent].referenced(key)),
                None => vec![Value::Null; key.columns.len()],
            };
            for (&at, value) in key.columns.iter().zip(values) {
                let is_loose =
                    self.loose.contains(&table.name) && table.columns[at].collation.is_some();
                cells[at] = match value {
                    Value::Text(text) if is_loose => {
                        let alike = TEXTS.into_iter().filter(|it| weight(it).eq(weight(text)));
                        Value::Text(self.random.choice(Vec::from_iter(alike)).unwrap())
                    }
                    value => value,
                };
            }
        }
        cells
    }

    /// Deletes a row with foreign key checks off, and puts it back a little later.
    async fn reload(&mut self) {
        let name = self.any_table(&self.server.database());
        let Some((id, cells)) = self.any_row(&self.server.database(), &name) else { return };
        for cells in [None, Some(cells)] {
            sleep(Duration::from_millis(self.random.u64(..200))).await;
            let mut transaction = Transaction::begin(self.server.database());
            transaction.write(&name, id, cells, Cause::Unchecked).unwrap();
            self.commit(transaction);
        }
    }

    /// Empties a table and all below it. MySQL takes a transaction for each.
    fn truncate(&mut self) {
        let mut database = self.server.database();
        let mut names = vec![self.any_table(&database)];
        let mut at = 0;
        while let Some(parent) = names.get(at).cloned() {
            let children = database.references(&parent).into_iter().map(|(child, _)| child);
            names.extend(children.filter(|child| *child != parent));
            at += 1;
        }
        // A parent is older than its children, so its number is lower.
        names.sort_by_key(|name| (name.len(), name.clone()));
        names.dedup();
        let at_once = if self.server.engine == Engine::MySql { 1 } else { names.len() };
        for names in names.rchunks(at_once) {
            names.iter().for_each(|name| database.table_mut(name).rows.clear());
            let entries = names.iter().cloned().map(Entry::Truncate).collect();
            self.server.commit(database.clone(), entries);
        }
    }

    fn create_table(&mut self) {
        let (mut database, serial) = (self.server.database(), self.next());
        let ddl = ddl::create_table(&mut self.random, self.server.engine, &mut database, serial);
        self.server.commit(database, vec![Entry::Ddl(ddl)]);
    }

    fn alter(&mut self, may_drop: bool) {
        let (mut database, serial) = (self.server.database(), self.next());
        let name = self.any_table(&database);
        if let Some(ddl) = ddl::alter(&mut self.random, &mut database, &name, serial, may_drop) {
            self.server.commit(database, vec![Entry::Ddl(ddl)]);
        }
    }

    fn restore(&mut self) {
        let at = self.random.usize(..self.backups.len());
        self.server.restore(self.backups[at]);
        self.backups.truncate(at);
    }
}
