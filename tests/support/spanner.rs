//! Fresh databases, on a Spanner emulator of the test's own.
//!
//! One emulator for all tests would slow down with every database and change stream that it has had,
//! until a query took a hundred times as long.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use reqwest::Method;
use serde_json::{Value as Json, json};
use spanferry::internal::db::spanner::{self, Emulator, Settings};
use spanferry::internal::db::target::Target;
use spanferry::internal::model::{Row, Value};

use super::{Process, block_on, free_port, program, wait_for, wait_for_value};

/// The default settings for a database.
pub fn spanner_settings(database: &str, emulator: Option<Emulator>) -> Settings {
    Settings { emulator, ..toml::from_str(&format!("database = {database:?}")).unwrap() }
}

thread_local! {
    /// Each test has a thread of its own.
    static EMULATOR: Arc<(Emulator, Process)> = Arc::new(start_emulator());
}

fn start_emulator() -> (Emulator, Process) {
    let (grpc, rest) = (free_port(), free_port());
    let mut command = Command::new(program("gateway_main"));
    command.args(["-hostname", "127.0.0.1", "-grpc_binary"]).arg(program("emulator_main"));
    command.args(["-grpc_port", &grpc.to_string(), "-http_port", &rest.to_string()]);
    let process = Process::start(&command);
    process.wait_for_port(rest);
    let emulator =
        Emulator { grpc: format!("127.0.0.1:{grpc}"), rest: format!("127.0.0.1:{rest}") };
    wait_for("the emulator", || create_instance(&emulator, "test").is_ok());
    (emulator, process)
}

fn create_instance(emulator: &Emulator, name: &str) -> Result<String, String> {
    let request =
        json!({"instanceId": name, "instance": {"config": "emulator-config", "nodeCount": 1}});
    post(emulator, "projects/test/instances", &request)
        .map(|_| format!("projects/test/instances/{name}"))
}

/// Runs a future from a plain test or an asynchronous one.
fn finish<T: Send>(future: impl Future<Output = T> + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| block_on(future)).join().unwrap())
}

fn post(emulator: &Emulator, resource: &str, body: &Json) -> Result<Json, String> {
    send(Method::POST, emulator, resource, body)
}

fn send(method: Method, emulator: &Emulator, resource: &str, body: &Json) -> Result<Json, String> {
    finish(async {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.request(method, format!("http://{}/v1/{resource}", emulator.rest));
        let request = if body.is_null() { request } else { request.json(body) };
        let reply = request.send().await.map_err(|error| error.to_string())?;
        match reply.status().is_success() {
            true => Ok(reply.json().await.unwrap()),
            false => Err(reply.text().await.unwrap()),
        }
    })
}

pub struct Spanner {
    /// As a pipeline file names it.
    pub path: String,
    pub emulator: Emulator,
    /// The database may outlive the thread that made it.
    _server: Arc<(Emulator, Process)>,
}

impl Spanner {
    pub fn create(ddl: &str) -> Self {
        Self::create_in("GOOGLE_STANDARD_SQL", ddl)
    }

    pub fn create_postgresql(ddl: &str) -> Self {
        Self::create_in("POSTGRESQL", ddl)
    }

    fn create_in(dialect: &str, ddl: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let request = json!({"createStatement": format!("CREATE DATABASE {name}"), "databaseDialect": dialect});
        let _server = EMULATOR.with(Arc::clone);
        let emulator = _server.0.clone();
        let instance = create_instance(&emulator, &name).unwrap();
        post(&emulator, &format!("{instance}/databases"), &request).unwrap();
        let database = Self { path: format!("{instance}/databases/{name}"), emulator, _server };
        database.alter(ddl);
        database
    }

    /// That of the database, and of its instance too.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    pub fn settings(&self) -> Settings {
        spanner_settings(&self.path, Some(self.emulator.clone()))
    }

    pub fn target(&self) -> Arc<dyn Target> {
        finish(spanner::open(&self.settings(), "test")).unwrap()
    }

    /// Runs statements that semicolons part.
    pub fn alter(&self, ddl: &str) {
        let code: Vec<&str> = ddl.lines().filter_map(|line| line.split("--").next()).collect();
        let code = code.join("\n");
        let statements = code.split(';').map(str::trim).filter(|statement| !statement.is_empty());
        finish(self.target().alter(&statements.map(str::to_owned).collect::<Vec<_>>())).unwrap();
    }

    /// Each row as `1|text|NULL`, read through the REST gateway rather than the product's client.
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.try_rows(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// For tables that may not exist yet.
    pub fn try_rows(&self, sql: &str) -> Result<Vec<String>, String> {
        let reply = self.call("executeSql", &json!({"sql": sql}))?;
        let cell = |cell: &Json| match cell {
            Json::Null => "NULL".to_owned(),
            Json::String(text) => text.clone(),
            other => other.to_string(),
        };
        let line =
            |row: &Json| row.as_array().unwrap().iter().map(cell).collect::<Vec<_>>().join("|");
        Ok(reply["rows"].as_array().into_iter().flatten().map(line).collect())
    }

    /// Commits one DML statement, as another writer would.
    pub fn execute(&self, sql: &str) {
        self.try_execute(sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
    }

    /// For a statement that may be refused. The error is the gateway's JSON.
    pub fn try_execute(&self, sql: &str) -> Result<(), String> {
        wait_for_value(sql, || {
            let session = self.session();
            let call = |method: &str, request: Json| {
                post(&self.emulator, &format!("{session}:{method}"), &request)
            };
            let begun = call("beginTransaction", json!({"options": {"readWrite": {}}}));
            let done = begun.and_then(|begun| {
                let id = &begun["id"];
                call("executeSql", json!({"sql": sql, "transaction": {"id": id}, "seqno": 1}))
                    .and_then(|_| call("commit", json!({"transactionId": id})))
                    // The emulator runs one transaction at a time, so none may stay open.
                    .inspect_err(|_| drop(call("rollback", json!({"transactionId": id}))))
            });
            match done {
                Err(error) if error.contains("abort") => None,
                done => Some(done.map(drop)),
            }
        })
    }

    fn call(&self, method: &str, request: &Json) -> Result<Json, String> {
        post(&self.emulator, &format!("{}:{method}", self.session()), request)
    }

    fn session(&self) -> String {
        let session = post(&self.emulator, &format!("{}/sessions", self.path), &json!({})).unwrap();
        session["name"].as_str().unwrap().to_owned()
    }
}

/// A database that stays costs the emulator time, above all one with a change stream.
impl Drop for Spanner {
    fn drop(&mut self) {
        _ = send(Method::DELETE, &self.emulator, &self.path, &Json::Null);
    }
}

/// Rows of any target, as [`Spanner::rows`] shows them, but with bytes in hex.
pub fn show(rows: &[Row]) -> Vec<String> {
    let cell = |value: Value<'_>| match value {
        Value::Text(text) => text.to_owned(),
        other => other.to_string(),
    };
    rows.iter().map(|row| row.iter().map(cell).collect::<Vec<_>>().join("|")).collect()
}
