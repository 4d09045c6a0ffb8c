//! When a notification is acknowledged, as a subscription sees it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value as Json, json};

use super::{inserts, notes};
use crate::stores::rig::GCS;
use crate::support::{Project, block_on, sample, wait_for};

/// A call about receipts. The job gets its answer when this is dropped.
struct Call {
    method: String,
    receipts: Json,
    _answer: Sender<()>,
}

/// Pub/Sub's emulator does not tell when a call comes, so this stands in for it.
struct Subscription {
    host: String,
    backlog: Arc<Mutex<Vec<Json>>>,
    calls: Receiver<Call>,
}

impl Subscription {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (host, (sender, calls)) = (listener.local_addr().unwrap().to_string(), channel());
        let backlog = Arc::new(Mutex::default());
        let shared = Arc::clone(&backlog);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (backlog, sender) = (Arc::clone(&shared), sender.clone());
                std::thread::spawn(move || serve(&stream, &backlog, &sender));
            }
        });
        Self { host, backlog, calls }
    }

    fn notify(&self, object: &str) {
        let attributes =
            json!({"eventType": "OBJECT_FINALIZE", "bucketId": "test", "objectId": object});
        let message = json!({"ackId": object, "message": {"attributes": attributes}});
        self.backlog.lock().unwrap().push(message);
    }

    fn next_call(&self) -> Call {
        self.calls.recv_timeout(Duration::from_secs(120)).expect("the job makes no call")
    }
}

fn serve(
    mut stream: &TcpStream,
    backlog: &Mutex<Vec<Json>>,
    calls: &Sender<Call>,
) -> io::Result<()> {
    let mut request = BufReader::new(stream);
    let lines = request.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let size = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body: Json = serde_json::from_reader(request.take(size.unwrap_or(0)))?;
    let reply = match head[0].split([':', ' ']).nth(2).unwrap() {
        "pull" => json!({"receivedMessages": std::mem::take(&mut *backlog.lock().unwrap())}),
        method => {
            let (answer, answered) = channel();
            let receipts = body["ackIds"].clone();
            let _ = calls.send(Call { method: method.into(), receipts, _answer: answer });
            let _ = answered.recv();
            json!({})
        }
    };
    write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{reply}")
}

#[test]
#[ignore = "needs the GCS emulator"]
fn a_notification_is_held_until_a_checkpoint_covers_its_file() {
    let (subscription, store) = (Subscription::start(), GCS.store("held"));
    let upload = |name: &str, ids| {
        block_on(store.write(name, sample::avro(&notes(), &inserts(ids)).into())).unwrap()
    };
    let project = Project::new()
        .env("STORAGE_EMULATOR_HOST", &GCS.url)
        .env("PUBSUB_EMULATOR_HOST", &subscription.host);
    project.write("schema.sql", "CREATE TABLE notes (id INT64, text STRING(MAX)) PRIMARY KEY (id)");
    project.write(
        "job.toml",
        "name = 'test'\ntarget = { kind = 'embedded', path = 'test.db', schema = 'schema.sql' }\n\
         [source]\nkind = 'datastream'\npath = 'gs://test/held'\n\
         subscription = 'projects/test/subscriptions/files'",
    );
    let saved = || project.run(&["status", "job.toml", "--json"]).json()["applied"].clone();
    upload("listed", 0..1);
    let _job = project.start(&["run", "job.toml", "--follow"]);
    wait_for("the listed file", || saved() == 1);

    // While the target takes no commit, the job reads the file and only keeps its lease.
    let target = rusqlite::Connection::open(project.path("test.db")).unwrap();
    target.busy_timeout(Duration::from_secs(120)).unwrap();
    target.execute_batch("BEGIN IMMEDIATE").unwrap();
    upload("notified", 1..3);
    subscription.notify("held/notified");
    let Call { method, receipts, .. } = subscription.next_call();
    assert_eq!((&*method, receipts), ("modifyAckDeadline", json!(["held/notified"])));
    assert_eq!(saved(), 1);
    drop(target);

    // The job saves nothing while it waits for the answer, so this checkpoint came first.
    let mut calls = std::iter::repeat_with(|| subscription.next_call());
    let acknowledgement = calls.find(|call| call.method == "acknowledge").unwrap();
    assert_eq!((saved(), &acknowledgement.receipts), (json!(3), &json!(["held/notified"])));
}
