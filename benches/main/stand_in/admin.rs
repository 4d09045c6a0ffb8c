//! The admin API: DDL as operations that take their time, with the service's limit on a batch.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{DATABASE, Shared, change_stream};

/// The published limit, stated apart from the product's own constant.
const MOST_SLOW: usize = 10;

/// An HTTP status and a body; `None` to close the connection without one.
type Reply = Option<(u16, Json)>;

fn error(code: u16, status: &str, message: &str) -> Reply {
    Some((code, json!({"error": {"code": code, "status": status, "message": message}})))
}

/// How many statements backfill or validate. An index that directly follows its own new table does
/// neither, until another statement has.
fn count_slow(batch: &[String]) -> usize {
    let (mut slow, mut new_table) = (0, None);
    for sql in batch.iter().map(|sql| sql.replace('`', "")) {
        let name_after = |word| Some(sql.split_once(word)?.1.split([' ', '(']).next()?.to_owned());
        if sql.starts_with("CREATE TABLE ") && !sql.contains("REFERENCES") {
            new_table = name_after("TABLE ");
        } else if sql.starts_with("CREATE") && sql.contains(" INDEX ") {
            slow += usize::from(slow > 0 || new_table != name_after(" ON "));
        } else {
            new_table = None;
            let validates = ["REFERENCES", "CHECK", "STORED", "NOT NULL"];
            slow += usize::from(validates.iter().any(|word| sql.contains(word)));
        }
    }
    slow
}

impl Shared {
    pub(super) async fn administer(
        self: &Arc<Self>,
        method: &str,
        path: &str,
        body: &[u8],
    ) -> Reply {
        if method == "PATCH" {
            return self.update_ddl(body).await;
        }
        let operations = &self.state.lock().unwrap().operations;
        match operations.iter().find(|it| it["name"] == path.trim_start_matches("/v1/")) {
            Some(operation) => Some((200, operation.clone())),
            None if path.ends_with("/operations") => Some((200, json!({"operations": operations}))),
            None => error(404, "NOT_FOUND", "No such operation"),
        }
    }

    async fn update_ddl(self: &Arc<Self>, body: &[u8]) -> Reply {
        let request: Json = serde_json::from_slice(body).unwrap();
        let batch: Vec<String> = serde_json::from_value(request["statements"].clone()).unwrap();
        let name =
            format!("{DATABASE}/operations/{}", request["operationId"].as_str().unwrap_or("_"));
        let operation = json!({"name": name, "metadata": {"statements": batch}});
        let (at, is_answered) = {
            let state = &mut *self.state.lock().unwrap();
            if state.refuser.as_ref().is_some_and(|refuse| refuse("UpdateDdl", body).is_some()) {
                return error(403, "PERMISSION_DENIED", "Caller is missing IAM permission");
            } else if state.operations.iter().any(|it| it["name"] == name) {
                return error(409, "ALREADY_EXISTS", "The operation exists");
            } else if state.operations.iter().any(|it| it["done"] != true) {
                return error(400, "FAILED_PRECONDITION", "Another change is in the way");
            } else if count_slow(&batch) > MOST_SLOW {
                return error(400, "INVALID_ARGUMENT", "Too many statements backfill or validate");
            }
            state.counts.ddl_batches += 1;
            state.counts.slow_statements += count_slow(&batch);
            state.operations.push(operation);
            let twist = state.twists.pop_front_if(|(method, _)| *method == "UpdateDdl");
            (state.operations.len() - 1, twist.is_none())
        };
        let shared = self.clone();
        let running = tokio::spawn(async move {
            tokio::time::sleep(shared.behaviour.ddl_time).await;
            let mut altered = match change_stream::alter(&shared.stream, &batch[0]).await {
                true => Ok(()),
                false => shared.tables.alter(&batch).await,
            };
            let mut times = Vec::new();
            // Those before the one that fails take effect.
            for sql in batch.chunks(1).take(if altered.is_ok() { 0 } else { batch.len() }) {
                altered = shared.tables.alter(sql).await;
                if altered.is_err() {
                    break;
                }
                times.push("2027-01-01T00:00:00Z");
            }
            *shared.schema.lock().await = None;
            let operation = &mut shared.state.lock().unwrap().operations[at];
            operation["done"] = true.into();
            operation["metadata"]["commitTimestamps"] = json!(times);
            if let Err(error) = altered {
                operation["error"] = json!({"code": 9, "message": error.to_string()});
            }
        });
        if self.behaviour.ddl_time.is_zero() {
            running.await.unwrap();
        }
        is_answered.then(|| (200, self.state.lock().unwrap().operations[at].clone()))
    }
}
