//! What outlives every process: the source, the target, the state and the pipeline file.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use spanferry::internal::db::embedded;
use spanferry::internal::db::target::Target;
use spanferry::internal::model::{Engine, Fault};
use spanferry::internal::ops::schema::{self, Choice};
use spanferry::internal::schema::plan::Phase;
use spanferry::internal::store::Store;
use spanferry::job::PipelineFile;

use super::reader::Reader;
use super::source::{Connection, Server};
use crate::simulation::faults::{Disk, Ending, FaultyStore, FaultyTarget, Life};

/// How the target's tables are made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Design {
    /// As `schema --phase tables` makes them, with no index or foreign key.
    Bare,
    Constrained,
    Interleaved,
}

/// The `consistency` in the pipeline file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Guarded,
    /// In some histories the operator changes it between runs.
    Ordered,
    /// Guarded, and then the way back.
    Back,
}

pub struct World {
    pub source: Arc<Server>,
    pub target: Arc<dyn Target>,
    pub disk: Arc<Mutex<Disk>>,
    pub design: Design,
    /// Someone has changed a side behind the job's back, and no repair has followed yet.
    pub is_tampered: Cell<bool>,
    /// The state was lost or replaced by an older copy at some time.
    pub lost_state: Cell<bool>,
    pub reader: Option<Arc<Reader>>,
    pub is_ordered: Cell<bool>,
    changes_modes: bool,
    /// The job calls its source as it would in another process of a cluster.
    pub hosts_shards: bool,
    /// For the guarded mode, and for the ordered one.
    files: [PipelineFile; 2],
    latency: u64,
    most_transactions: usize,
    random: RefCell<Rng>,
}

impl World {
    /// Nothing is written to `folder`, and nothing connects to the file's addresses.
    pub fn new(mut random: Rng, mode: Mode, folder: &Path) -> Self {
        let (engine, kind) = match random.u8(..3) {
            0 => (Engine::Postgres, "postgres"),
            _ => (Engine::MySql, "mysql"),
        };
        let mut settings = format!("kind = '{kind}', url = '{kind}://127.0.0.1:1/shop'");
        for (odds, setting) in [
            (2, format!("page_rows = {}", random.u8(1..=4))),
            (2, "schema_changes = 'add'".into()),
            (4, "newest_first = true".into()),
            (6, format!("copy_url = '{kind}://127.0.0.1:2/shop'")),
            (8, "verify_pages = true".into()),
            (8, "max_rows_per_second = 40".into()),
        ] {
            if random.u8(..odds) == 0 {
                settings += &format!(", {setting}");
            }
        }
        if settings.contains("page_rows") {
            settings = settings.replace("'add'", "'follow'");
        }
        let text = |consistency| {
            format!(
            "name = 'shop'
            source = {{ {settings} }}
            target = {{ kind = 'embedded', path = 'shop.db', schema = 'schema.sql', consistency = '{consistency}' }}
            state = {{ path = 'state' }}"
        )
        };
        let design = [Design::Bare, Design::Constrained, Design::Interleaved][random.usize(..3)];
        tracing::info!("{settings}; the target is {design:?}");
        // Commands and the job read each other's state, which no real store shows half written.
        let mut disk = Disk::default();
        disk.tears = "dlq/";
        let (disk, target) = (Arc::new(Mutex::new(disk)), embedded::in_memory("").unwrap());
        let source = Server::new(engine, Duration::from_millis(random.u64(..300)));
        let (is_ordered, parse) = (mode == Mode::Ordered, |it| {
            PipelineFile::parse(&text(it), folder, &|_| None).unwrap()
        });
        Self {
            reader: is_ordered
                .then(|| Reader::new(source.clone(), target.clone(), disk.clone()).into()),
            is_ordered: Cell::new(is_ordered),
            changes_modes: is_ordered && random.u8(..4) == 0,
            hosts_shards: false,
            source,
            target,
            disk,
            design,
            is_tampered: Cell::new(false),
            lost_state: Cell::new(false),
            files: ["row", "transaction"].map(parse),
            latency: [1, 2, 5][random.usize(..3)],
            most_transactions: [1, 1, 3][random.usize(..3)],
            random: RefCell::new(random),
        }
    }

    pub fn below(&self, bound: usize) -> usize {
        self.random.borrow_mut().usize(..bound)
    }

    pub fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn life(&self, ending: Option<Ending>, fault_odds: Option<u32>) -> Arc<Life> {
        let ending = ending.map(|ending| (self.below(200) as u32, ending));
        Life::new(self.random.borrow_mut().u64(..), ending, fault_odds, self.latency)
    }

    /// The pipeline file of a process that has this life.
    pub fn file(&self, life: &Arc<Life>) -> PipelineFile {
        let mut file = self.files[usize::from(self.is_ordered.get())].clone();
        let store = Store::over(Arc::new(FaultyStore(self.disk.clone(), life.clone())));
        file.stand_ins.state = Some(store.child("state"));
        file.stand_ins.hosts_shards = self.hosts_shards;
        file.stand_ins.letters = Some(store.child("dlq"));
        file.stand_ins.target = Some(Arc::new(FaultyTarget {
            inner: self.target.clone(),
            life: life.clone(),
            hides_shadows: false,
            most_transactions: self.most_transactions,
            witness: self.reader.clone().map(|it| it as _),
        }));
        let (server, life) = (self.source.clone(), life.clone());
        file.stand_ins.drivers = Some(Arc::new(move |settings| {
            let (server, life, settings) = (server.clone(), life.clone(), settings.clone());
            Arc::new(Connection { server, life, settings })
        }));
        file
    }

    pub fn choose_mode(&self) {
        if self.changes_modes && self.one_in(3) {
            self.is_ordered.set(!self.is_ordered.get());
            tracing::info!("ordered mode is set to {}", self.is_ordered.get());
        }
    }

    pub fn mislead_reader(&self) {
        self.reader.iter().for_each(|it| it.is_misled.store(true, Ordering::Relaxed));
    }

    /// The pipeline file of a process that meets no fault.
    pub fn calm_file(&self) -> PipelineFile {
        self.file(&self.life(None, None))
    }

    /// What `schema --apply --yes` does.
    pub async fn apply_schema(&self) -> Result<(), Fault> {
        let phases = Vec::from_iter((self.design == Design::Bare).then_some(Phase::Tables));
        let interleave = self.design == Design::Interleaved;
        let choice = Choice { interleave, phases, accepts_loss: true };
        let script = schema::apply(&self.calm_file(), &choice).await?;
        tracing::info!(
            "spanferry schema --apply: {:?} {:?}",
            Vec::from_iter(script.statements.iter().map(|it| &it.sql)),
            script.refusals
        );
        Ok(())
    }

    /// Whether the user runs a paused job's statements by hand.
    pub fn pastes_ddl(&self) -> bool {
        self.latency == 1
    }
}
