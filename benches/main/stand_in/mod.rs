//! A stand-in for Spanner on loopback, for what the emulator cannot show.
//!
//! It speaks the service's protocol (multiplexed sessions, precommit tokens, retry delays), runs
//! any number of transactions at once, enforces the limits on commits, DDL and idle transactions,
//! and answers after a set delay.
//! It keeps no rows of data: every read of them finds none.

mod admin;
mod calls;
mod catalog;
mod change_stream;
mod own;
mod transport;

use std::collections::{HashMap, VecDeque};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use spanferry::internal::db::embedded;
use spanferry::internal::db::spanner::{Emulator, MOST_TRANSACTIONS, Settings, proto};
use spanferry::internal::db::target::Target;
use spanferry::internal::model::Schema;

use crate::support::partitions::Partitions;

const DATABASE: &str = "projects/test/instances/test/databases/stand-in";

/// Sees each committed upsert: its table, its columns and its rows.
pub type Observer = Box<dyn Fn(&proto::mutation::Write) + Send + Sync>;

/// Gives the code that a call fails with, from its method and its request.
type Refuser = Box<dyn Fn(&str, &[u8]) -> Option<tonic::Code> + Send>;

/// The default answers at once and never pushes back: a target that discards.
#[derive(Default)]
pub struct Behaviour {
    /// Of each call.
    pub latency: Duration,
    /// Of each batch of DDL.
    pub ddl_time: Duration,
    /// Commits beyond this many at once are pushed back.
    pub capacity: Option<usize>,
    pub observer: Option<Observer>,
    /// Whether to keep every request.
    pub records: bool,
    /// One change record in this many is the last of its query.
    pub early_ends: Option<u32>,
}

/// What to do in place of the usual answer.
pub enum Twist {
    Fail {
        code: tonic::Code,
        message: &'static str,
        retry_after: Option<Duration>,
    },
    /// Forgets every session first.
    LoseSessions,
    /// Has a commit sent again with a new precommit token.
    AskAgain,
    Stream(Vec<proto::PartialResultSet>),
    /// The same, and then the connection seems lost.
    CutStream(Vec<proto::PartialResultSet>),
    /// Takes this long first.
    Delay(Duration),
    /// Runs DDL, and closes the connection.
    LoseAnswer,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub connections: u64,
    pub commits: u64,
    /// Rows written or deleted, apart from shadow rows.
    pub rows: u64,
    /// As Spanner counts them, in all tables.
    pub mutations: u64,
    pub pushed_back: u64,
    /// Commits beyond Spanner's limits.
    pub too_large: u64,
    pub most_commits_at_once: usize,
    pub ddl_batches: usize,
    /// Those that backfill or validate.
    pub slow_statements: usize,
}

#[derive(Default)]
struct State {
    counts: Counts,
    committing: usize,
    /// Sessions and transactions are numbered from one sequence.
    issued: u64,
    sessions: Vec<String>,
    /// When each open transaction was last used.
    transactions: HashMap<Vec<u8>, Instant>,
    operations: Vec<serde_json::Value>,
    refuser: Option<Refuser>,
    twists: VecDeque<(&'static str, Twist)>,
    requests: Vec<(String, Bytes)>,
    own: own::Rows,
}

struct Shared {
    behaviour: Behaviour,
    /// It holds the schema, and no rows.
    tables: Arc<dyn Target>,
    /// Kept until the next DDL, so that a commit costs the same with any number of tables.
    schema: tokio::sync::Mutex<Option<Arc<Schema>>>,
    state: Mutex<State>,
    stream: Partitions,
}

/// It stops when dropped.
pub struct StandIn {
    emulator: Emulator,
    shared: Arc<Shared>,
    _stop: tokio::sync::oneshot::Sender<()>,
}

impl StandIn {
    /// The words of a refusal, which no client knows.
    pub const REFUSAL: &str = "Condition 7 holds";

    /// Serves a database with these GoogleSQL tables, on one thread of its own.
    pub fn start(ddl: &str, behaviour: Behaviour) -> Self {
        let [grpc, rest] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let address = |listener: &TcpListener| listener.local_addr().unwrap().to_string();
        let emulator = Emulator { grpc: address(&grpc), rest: address(&rest) };
        let tables = embedded::in_memory(ddl).unwrap();
        let (stream, state) = (Partitions::new(1, behaviour.early_ends), Mutex::default());
        let shared = Arc::new(Shared { behaviour, tables, schema: None.into(), state, stream });
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let served = shared.clone();
        std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(transport::serve_grpc(grpc, served.clone()));
            runtime.spawn(transport::serve_ddl(rest, served));
            let _ = runtime.block_on(stopped);
        });
        Self { emulator, shared, _stop: stop }
    }

    /// For the binary's environment.
    pub fn environment(&self) -> [(&'static str, &str); 2] {
        let Emulator { grpc, rest } = &self.emulator;
        [("SPANNER_EMULATOR_HOST", grpc), ("SPANNER_EMULATOR_REST_HOST", rest)]
    }

    /// For a pipeline file. It gives `max_transactions` the default that it has on the service.
    pub fn target_section(&self) -> String {
        format!(
            "[target]\nkind = \"spanner\"\ndatabase = \"{DATABASE}\"\n\
             max_transactions = {MOST_TRANSACTIONS}\n"
        )
    }

    pub fn settings(&self) -> Settings {
        crate::support::spanner_settings(DATABASE, Some(self.emulator.clone()))
    }

    /// Its one change stream, which has only what is committed to this.
    pub fn stream(&self) -> &Partitions {
        &self.shared.stream
    }

    pub fn counts(&self) -> Counts {
        self.shared.state.lock().unwrap().counts
    }

    /// Twists the next call of this method, once earlier twists are used up.
    pub fn twist(&self, method: &'static str, twist: Twist) {
        self.shared.state.lock().unwrap().twists.push_back((method, twist));
    }

    /// Decides from now on which calls fail. `UpdateDdl` fails for lack of a permission.
    pub fn refuse(&self, refuser: impl Fn(&str, &[u8]) -> Option<tonic::Code> + Send + 'static) {
        self.shared.state.lock().unwrap().refuser = Some(Box::new(refuser));
    }

    /// Takes the recorded requests, each with its method.
    pub fn take_requests(&self) -> Vec<(String, Bytes)> {
        std::mem::take(&mut self.shared.state.lock().unwrap().requests)
    }
}
