//! `serve`, its API and its page.
#![cfg(feature = "server")]

mod api;
pub mod browser;
mod confinement;
mod page;
mod registry;
mod state;

use serde_json::{Value as Json, json};

use crate::support::{Process, Project, block_on, free_port, wait_for_value};

const TOKEN: &str = "a-token-for-tests";
const SCHEMA: &str = "CREATE TABLE notes (id INT64 NOT NULL, text STRING(8)) PRIMARY KEY (id)";

fn project() -> Project {
    let project = Project::new().env("SPANFERRY_API_TOKEN", TOKEN);
    project.write("schema.sql", SCHEMA);
    project
}

/// A job that reads the folder of its name.
fn pipeline(name: &str) -> String {
    format!(
        "name = '{name}'\n[source]\nkind = 'datastream'\npath = '{name}'\n\
         [target]\nkind = 'embedded'\npath = '{name}.db'\nschema = 'schema.sql'\n"
    )
}

fn deliver(project: &Project, job: &str, id: u32, text: &str) {
    project.write(&format!("{job}/{id}.jsonl"), event("notes", id, text));
}

fn event(table: &str, id: u32, text: &str) -> String {
    let event = json!({
        "uuid": id.to_string(),
        "read_timestamp": "2025-01-01T00:00:01Z",
        "source_timestamp": "2025-01-01T00:00:00Z",
        "object": format!("shop_{table}"),
        "read_method": "mysql-cdc-binlog",
        "source_metadata": {
            "table": table, "database": "shop", "primary_keys": ["id"], "is_deleted": false,
            "log_file": "binlog.000001", "log_position": id, "change_type": "INSERT",
        },
        "payload": {"id": id, "text": text},
    });
    event.to_string()
}

pub struct Server {
    pub process: Process,
    address: String,
}

impl Server {
    fn serve(project: &Project, options: &[&str]) -> Self {
        Self::start(project, &[&["serve", "--state", "registry"], options].concat())
    }

    fn start(project: &Project, command: &[&str]) -> Self {
        Self::spawn(project.command(command))
    }

    pub fn listening(mut command: std::process::Command) -> Self {
        command.env("SPANFERRY_API_TOKEN", TOKEN);
        Self::spawn(command)
    }

    /// Its page, signed in.
    pub fn page(&self, project: &Project) -> browser::Browser {
        let mut command = project.command(&["job", "page", "--server", &self.address]);
        let link = command.env("SPANFERRY_API_TOKEN", TOKEN).output().unwrap().stdout;
        browser::Browser::open(project, str::from_utf8(&link).unwrap().trim())
    }

    fn spawn(mut command: std::process::Command) -> Self {
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let process = Process::start(command.args(["--listen", &address]));
        process.wait_for_port(port);
        Self { process, address }
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> (u16, String) {
        block_on(async {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
            let request =
                client.request(method.parse().unwrap(), format!("http://{}{path}", self.address));
            let request = headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, *value));
            let reply = request.body(body).send().await.unwrap();
            (reply.status().as_u16(), reply.text().await.unwrap())
        })
    }

    /// `path` goes on from `/api/v1/jobs`.
    pub fn call(&self, method: &str, path: &str, pipeline: Option<&str>) -> (u16, Json) {
        let body = pipeline.map(|pipeline| json!({"pipeline": pipeline}).to_string());
        let headers = [("authorization", &*format!("Bearer {TOKEN}"))];
        let (status, text) =
            self.send(method, &format!("/api/v1/jobs{path}"), &headers, body.unwrap_or_default());
        (status, serde_json::from_str(&text).unwrap_or_else(|_| panic!("{status}: {text}")))
    }

    fn create(&self, project: &Project, name: &str) {
        deliver(project, name, 1, "first");
        let (status, reply) = self.call("POST", "", Some(&pipeline(name)));
        assert_eq!(status, 201, "{reply}");
    }

    /// Waits until the job has this value at that JSON pointer.
    #[track_caller]
    pub fn wait_until(&self, name: &str, pointer: &str, value: impl Into<Json>) -> Json {
        let value = value.into();
        wait_for_value(&format!("{name}{pointer} to be {value}"), || {
            Some(self.call("GET", &format!("/{name}"), None).1)
                .filter(|job| job.pointer(pointer) == Some(&value))
        })
    }
}
