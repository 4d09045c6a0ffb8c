//! What the stand-in answers to each method.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use googleapis_tonic_google_spanner_v1::google::rpc;
use prost::Message;
use proto::commit_response::MultiplexedSessionRetry;
use proto::transaction_selector::Selector;
use spanferry::internal::db::spanner::proto;
use spanferry::internal::db::spanner::wire::{Field, take_field};
use spanferry::internal::db::stream::ChangeStream;
use spanferry::internal::model::{Schema, Timestamp};
use tonic::{Code, Status};

use super::{DATABASE, Shared, StandIn, Twist, catalog, change_stream, own};

/// The published limits, stated apart from the product's own constants.
const MAX_MUTATIONS: usize = 80_000;
const MAX_BYTES: usize = 100 << 20;
const LONGEST_IDLE: Duration = Duration::from_secs(10);
const PUSHBACK_DELAY: Duration = Duration::from_millis(20);

type Answer = Result<Vec<Vec<u8>>, Status>;

/// The fields of one number, found without decoding the others, so that rows cost little.
fn fields(mut message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || take_field(&mut message)).filter_map(move |field| match field {
        (found, Field::Bytes(bytes)) if found == number => Some(bytes),
        _ => None,
    })
}

fn texts(message: &[u8], number: u64) -> impl Iterator<Item = &str> {
    fields(message, number).map(|text| std::str::from_utf8(text).unwrap())
}

fn first<M: Message + Default>(message: &[u8], number: u64) -> Option<M> {
    fields(message, number).next().map(|field| M::decode(field).unwrap())
}

fn failure(code: Code, message: &str, retry_after: Option<Duration>) -> Status {
    let info = |delay: Duration| prost_types::Any {
        type_url: "type.googleapis.com/google.rpc.RetryInfo".into(),
        value: rpc::RetryInfo { retry_delay: delay.try_into().ok() }.encode_to_vec(),
    };
    let details = retry_after.map(info).into_iter().collect();
    let status = rpc::Status { code: code as i32, message: message.into(), details };
    Status::with_details(code, message, status.encode_to_vec().into())
}

impl Shared {
    /// The messages of the reply, and how it ends.
    pub(super) async fn reply(
        &self,
        method: &str,
        routing: &str,
        request: Bytes,
    ) -> (Vec<Vec<u8>>, Status) {
        let answer = match self.admit(method, routing, &request) {
            Ok(Some(Twist::CutStream(parts))) => {
                return (
                    parts.iter().map(Message::encode_to_vec).collect(),
                    Status::unavailable("Cut"),
                );
            }
            Ok(twist) => self.answer(method, request, twist).await,
            Err(status) => Err(status),
        };
        answer.map_or_else(|status| (Vec::new(), status), |messages| (messages, Status::ok("")))
    }

    async fn answer(&self, method: &str, request: Bytes, twist: Option<Twist>) -> Answer {
        if let Some(Twist::Delay(delay)) = twist {
            tokio::time::sleep(delay).await;
        }
        let pushed_back = method == "Commit" && !self.start_commit();
        if !self.behaviour.latency.is_zero() {
            tokio::time::sleep(self.behaviour.latency).await;
        }
        match (method, twist) {
            _ if pushed_back => {
                Err(failure(Code::ResourceExhausted, "Overloaded", Some(PUSHBACK_DELAY)))
            }
            ("Commit", twist) => {
                self.commit(&request, matches!(twist, Some(Twist::AskAgain))).await
            }
            (_, Some(Twist::Stream(parts))) => {
                Ok(parts.iter().map(Message::encode_to_vec).collect())
            }
            ("CreateSession", _) => {
                let name = format!("{DATABASE}/sessions/{}", self.issue());
                self.state.lock().unwrap().sessions.push(name.clone());
                Ok(vec![
                    proto::Session { name, multiplexed: true, ..Default::default() }
                        .encode_to_vec(),
                ])
            }
            ("BeginTransaction", _) => {
                let now = self.stream.now().await.unwrap().timestamp();
                let (seconds, nanos) = (now.seconds(), now.nanos() as i32);
                let read_timestamp = Some(prost_types::Timestamp { seconds, nanos });
                Ok(vec![
                    proto::Transaction { read_timestamp, ..self.transaction() }.encode_to_vec(),
                ])
            }
            ("StreamingRead", _) => {
                let metadata = Some(catalog::metadata(texts(&request, 5)));
                let values = match texts(&request, 3).next() {
                    Some(table) if own::is_own(table) => self.read_own(&request).await?,
                    _ => Vec::new(),
                };
                let found = proto::PartialResultSet { metadata, values, ..Default::default() };
                Ok(self.results(&request, found))
            }
            ("ExecuteStreamingSql", _) => {
                let sql = texts(&request, 3).next().unwrap_or_default();
                // It has no counters.
                let found =
                    match sql.contains("information_schema") && !sql.contains("is_identity =") {
                        true if sql.contains(".change_stream") => {
                            change_stream::view(&self.stream, sql).await
                        }
                        true => catalog::view(&*self.schema().await, sql),
                        false => {
                            let selected = sql.split(" FROM ").next().unwrap_or_default();
                            // A comma inside brackets parts no columns.
                            let mut depth = 0;
                            let selected = selected.split(move |letter| {
                                depth += i32::from(letter == '(') - i32::from(letter == ')');
                                letter == ',' && depth == 0
                            });
                            proto::PartialResultSet {
                                metadata: Some(catalog::metadata(selected)),
                                ..Default::default()
                            }
                        }
                    };
                Ok(self.results(&request, found))
            }
            ("Rollback" | "GetDatabaseDdl", _) => Ok(vec![Vec::new()]),
            _ => Err(Status::unimplemented(method)),
        }
    }

    /// Records the call, checks its session and its transaction, and gives the twist that is left to
    /// apply.
    fn admit(&self, method: &str, routing: &str, request: &Bytes) -> Result<Option<Twist>, Status> {
        let mut state = self.state.lock().unwrap();
        if self.behaviour.records {
            state.requests.push((method.to_owned(), request.clone()));
        }
        if let Some(code) = state.refuser.as_ref().and_then(|refuse| refuse(method, request)) {
            return Err(Status::new(code, StandIn::REFUSAL));
        }
        let twist =
            state.twists.pop_front_if(|(twisted, _)| *twisted == method).map(|(_, twist)| twist);
        match twist {
            Some(Twist::Fail { code, message, retry_after }) => {
                return Err(failure(code, message, retry_after));
            }
            Some(Twist::LoseSessions) => state.sessions.clear(),
            _ => {}
        }
        let session = texts(request, 1).next().unwrap_or_default();
        let has_session = !matches!(method, "CreateSession" | "GetDatabaseDdl");
        if has_session && !state.sessions.iter().any(|known| known == session) {
            return Err(Status::not_found(format!("Session not found: {session}")));
        }
        let field = if has_session { "session" } else { "database" };
        if method != "GetDatabaseDdl"
            && routing != format!("{field}={}", session.replace('/', "%2F"))
        {
            return Err(Status::unimplemented(format!("The call is routed to {routing:?}")));
        }
        let id = match method {
            "Commit" | "Rollback" => fields(request, 2).next(),
            _ => fields(request, 2).next().and_then(|selector| fields(selector, 2).next()),
        };
        match id.and_then(|id| state.transactions.remove(id)) {
            Some(used) if used.elapsed() > LONGEST_IDLE => Err(Status::aborted("It was idle")),
            _ => Ok(twist),
        }
    }

    async fn schema(&self) -> Arc<Schema> {
        let mut known = self.schema.lock().await;
        if known.is_none() {
            *known = Some(Arc::new(self.tables.schema().await.unwrap()));
        }
        known.clone().unwrap()
    }

    async fn read_own(&self, request: &[u8]) -> Result<Vec<prost_types::Value>, Status> {
        let request = proto::ReadRequest::decode(request).unwrap();
        match self.schema().await.table(&request.table) {
            Some(_) => Ok(self.state.lock().unwrap().own.read(request)),
            None => Err(Status::not_found(format!("Table not found: {}", request.table))),
        }
    }

    fn keep_own(&self, schema: &Schema, request: &[u8]) {
        let upserts = fields(request, 4).filter_map(|mutation| fields(mutation, 3).next());
        for upsert in upserts.filter(|upsert| texts(upsert, 1).any(own::is_own)) {
            self.state.lock().unwrap().own.upsert(schema, Message::decode(upsert).unwrap());
        }
    }

    fn issue(&self) -> u64 {
        let mut state = self.state.lock().unwrap();
        state.issued += 1;
        state.issued
    }

    fn transaction(&self) -> proto::Transaction {
        proto::Transaction { id: self.issue().to_string().into_bytes(), ..Default::default() }
    }

    /// A token names its transaction, and later ones have higher numbers.
    fn token(&self, transaction: &[u8]) -> proto::MultiplexedSessionPrecommitToken {
        let seq_num = self.issue() as i32;
        self.state.lock().unwrap().transactions.insert(transaction.to_vec(), Instant::now());
        proto::MultiplexedSessionPrecommitToken { precommit_token: transaction.to_vec(), seq_num }
    }

    fn results(&self, request: &[u8], mut found: proto::PartialResultSet) -> Vec<Vec<u8>> {
        match first::<proto::TransactionSelector>(request, 2).and_then(|within| within.selector) {
            Some(Selector::Begin(_)) => {
                let begun = self.transaction();
                found.precommit_token = Some(self.token(&begun.id));
                found.metadata.get_or_insert_default().transaction = Some(begun);
            }
            Some(Selector::Id(id)) => found.precommit_token = Some(self.token(&id)),
            _ => {}
        }
        vec![found.encode_to_vec()]
    }

    /// Whether there is room for another.
    fn start_commit(&self) -> bool {
        let state = &mut *self.state.lock().unwrap();
        let has_room = self.behaviour.capacity.is_none_or(|capacity| state.committing < capacity);
        state.committing += usize::from(has_room);
        state.counts.pushed_back += u64::from(!has_room);
        state.counts.most_commits_at_once = state.counts.most_commits_at_once.max(state.committing);
        has_room
    }

    async fn commit(&self, request: &[u8], ask_again: bool) -> Answer {
        let schema = self.schema().await;
        self.state.lock().unwrap().committing -= 1;
        let transaction = fields(request, 2).next();
        let token = first::<proto::MultiplexedSessionPrecommitToken>(request, 9);
        if transaction != token.as_ref().map(|token| &token.precommit_token[..]) {
            return Err(Status::failed_precondition("The commit lacks its precommit token"));
        }
        let (mutations, rows) = count(&schema, request)?;
        if mutations > MAX_MUTATIONS || request.len() > MAX_BYTES {
            self.state.lock().unwrap().counts.too_large += 1;
            return Err(Status::invalid_argument("The transaction contains too many mutations"));
        }
        self.keep_own(&schema, request);
        if let Some(observer) = &self.behaviour.observer {
            fields(request, 4)
                .filter_map(|mutation| first(mutation, 3))
                .for_each(|write| observer(&write));
        }
        let mut reply = proto::CommitResponse::default();
        if let Some(transaction) = transaction.filter(|_| ask_again) {
            reply.multiplexed_session_retry =
                Some(MultiplexedSessionRetry::PrecommitToken(self.token(transaction)));
        } else {
            let now = Timestamp::now();
            reply.commit_timestamp =
                Some(prost_types::Timestamp { seconds: now.seconds(), nanos: now.nanos() as i32 });
        }
        let counts = &mut self.state.lock().unwrap().counts;
        counts.commits += u64::from(reply.commit_timestamp.is_some());
        counts.rows += rows as u64;
        counts.mutations += mutations as u64;
        Ok(vec![reply.encode_to_vec()])
    }
}

/// A commit's mutations as Spanner counts them, and its rows apart from shadow rows.
fn count(schema: &Schema, request: &[u8]) -> Result<(usize, usize), Status> {
    let (mut mutations, mut data_rows) = (0, 0);
    for mutation in fields(request, 4) {
        let upsert = fields(mutation, 3).next();
        let body = upsert.or_else(|| fields(mutation, 5).next()).unwrap_or_default();
        let name = texts(body, 1).next().unwrap_or_default();
        let table = schema
            .table(name)
            .ok_or_else(|| Status::not_found(format!("Table not found: {name}")))?;
        let (rows, each) = if upsert.is_some() {
            let entries =
                table.indexes.iter().map(|index| index.columns.len() + index.storing.len());
            (fields(body, 3).count(), fields(body, 2).count() + entries.sum::<usize>())
        } else {
            (fields(body, 2).flat_map(|keys| fields(keys, 1)).count(), 1 + table.indexes.len())
        };
        mutations += rows * each;
        data_rows += if name.starts_with("shadow_") || own::is_own(name) { 0 } else { rows };
    }
    Ok((mutations, data_rows))
}
