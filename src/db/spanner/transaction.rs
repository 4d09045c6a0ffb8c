//! Reads, alone or in a read-write transaction, and the commit.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::client::{ANY_QUERY, Client, DEADLINE, Session, Within};
use super::proto::commit_response::MultiplexedSessionRetry;
use super::proto::transaction_selector::Selector;
use super::proto::{self, MultiplexedSessionPrecommitToken, commit_request};
use super::request::{Piece, Request, range_around};
use super::results::Results;
use super::{schema, wire};
use crate::beam::lock;
use crate::db::target::{Attempts, Lookup, Read, TargetError, Transaction};
use crate::model::{Index, Mutation, Row, Timestamp};

const NOTHING_TO_RETRY: &str = "Spanner asked again for a commit that has no transaction";
/// Spanner may abort a transaction that has been idle for ten seconds.
const LONGEST_IDLE: Duration = Duration::from_secs(5);
const LARGEST_SPARE: usize = 4 << 20;

/// A transaction that its first read begins, in the same call.
pub struct ReadWrite {
    client: Arc<Client>,
    session: Option<Arc<Session>>,
    /// Set while it may hold locks.
    id: Option<Vec<u8>>,
    /// The newest that a multiplexed session has given, which the commit must hand back.
    precommit_token: Option<MultiplexedSessionPrecommitToken>,
    /// Why its locks can no longer be trusted.
    broken: Option<TargetError>,
    attempts: Attempts,
    used_at: Instant,
}

/// Runs a lookup in as many requests as it takes.
pub async fn look_up(
    client: &Arc<Client>,
    mut lookup: Lookup<'_>,
    mut transaction: Option<&mut ReadWrite>,
) -> Result<Vec<Row>, TargetError> {
    let mut rows = Vec::new();
    while let Some(piece) = Piece::take(&mut lookup) {
        let mut indexes = piece.indexes(client.service.is_emulator());
        let found = loop {
            let index = indexes.pop();
            let request = match piece.by_key() {
                Some(request) => request,
                None => piece.query(schema::dialect(client).await?, index),
            };
            let found = match &mut transaction {
                Some(transaction) => transaction.run(request).await,
                None => client.read_once(request, DEADLINE).await.map(|results| results.rows),
            };
            match (found, index) {
                // It may have been dropped since, or still be being built.
                (Err(TargetError::Refused { message, .. }), Some(Index { name, .. })) => {
                    if lock(&client.refused_indexes).insert(name.clone()) {
                        tracing::warn!(
                            "reading without the index `{name}`, as Spanner says: {message}"
                        );
                    }
                }
                (found, _) => break found?,
            }
        };
        lookup.limit = lookup.limit.map(|limit| limit.saturating_sub(found.len()));
        rows.extend(found);
    }
    Ok(rows)
}

impl ReadWrite {
    pub fn new(client: Arc<Client>) -> Self {
        Self::attempt(client, &Attempts::default())
    }

    pub fn attempt(client: Arc<Client>, attempts: &Attempts) -> Self {
        let (session, id, precommit_token, broken) = Default::default();
        let (attempts, used_at) = (attempts.clone(), Instant::now());
        Self { client, session, id, precommit_token, broken, attempts, used_at }
    }

    /// Keeps its locks while other work is done. If it loses them, its next call says so.
    pub async fn alive_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let done = CancellationToken::new();
        let working = async {
            let _done = done.drop_guard_ref();
            work.await
        };
        let keeping = async {
            while self.id.is_some()
                && tokio::time::timeout_at(self.used_at + LONGEST_IDLE, done.cancelled())
                    .await
                    .is_err()
                && self.run(Request::query(ANY_QUERY, &[])).await.is_ok()
            {}
        };
        tokio::join!(working, keeping).0
    }

    /// Those of a new transaction, which inherits from the last aborted one of its session.
    async fn options(&mut self) -> Result<proto::TransactionOptions, TargetError> {
        let attempts = self.attempts.clone();
        let session = self.session().await?;
        let aborted = lock(&attempts.0).get(&session.name).cloned();
        Ok(session.client.read_write(aborted.unwrap_or_default()))
    }

    /// A plain session passes the priority on by itself.
    fn note_abort(&self) {
        let session = self.session.as_ref().filter(|it| it.is_multiplexed());
        if let Some((session, id)) = session.zip(self.id.clone()) {
            lock(&self.attempts.0).insert(session.name.clone(), id);
        }
    }

    async fn session(&mut self) -> Result<&Arc<Session>, TargetError> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        match &mut self.session {
            Some(session) => Ok(session),
            none => Ok(none.insert(Arc::new(self.client.session().await?))),
        }
    }

    async fn run(&mut self, request: Request) -> Result<Vec<Row>, TargetError> {
        let selector = match &self.id {
            Some(id) => Selector::Id(id.clone()),
            None => Selector::Begin(self.options().await?),
        };
        let within = Within { selector, read_write: true, deadline: DEADLINE };
        let (results, ended) = self.session().await?.run(&request, within).await;
        self.absorb(results, ended)
    }

    /// Notes what a read's reply says of the transaction, and gives its rows.
    fn absorb(
        &mut self,
        results: Results,
        mut ended: Result<(), TargetError>,
    ) -> Result<Vec<Row>, TargetError> {
        self.used_at = Instant::now();
        self.id = self.id.take().or(results.transaction);
        let tokens = self.precommit_token.take().into_iter().chain(results.precommit_tokens);
        self.precommit_token = tokens.max_by_key(|token| token.seq_num);
        if ended.is_ok() && self.id.is_none() {
            let message = "Spanner answered the first read without beginning a transaction";
            ended = Err(TargetError::aborted(message));
        }
        if let Err(error @ TargetError::Aborted { .. }) = &ended {
            self.broken = Some(error.clone());
            self.note_abort();
        }
        ended.map(|()| results.rows)
    }

    async fn send_commit(
        &mut self,
        mutations: &[Mutation<'_>],
    ) -> Result<proto::CommitResponse, TargetError> {
        let transaction = match &self.id {
            Some(id) => commit_request::Transaction::TransactionId(id.clone()),
            None => commit_request::Transaction::SingleUseTransaction(self.options().await?),
        };
        let mut request = proto::CommitRequest {
            transaction: Some(transaction),
            precommit_token: self.precommit_token.clone(),
            max_commit_delay: self.client.commit_delay,
            request_options: self.client.request_options(true),
            ..Default::default()
        };
        let session = self.session().await?;
        request.session.clone_from(&session.name);
        let mut encoded = std::mem::take(&mut *lock(&session.client.spare));
        encoded.clear();
        encoded.extend(request.encode_to_vec());
        wire::mutations(&mut encoded, mutations);
        let (method, encoded) = ("/google.spanner.v1.Spanner/Commit", Bytes::from(encoded));
        let reply = session.unary(method, true, encoded.clone()).await;
        if let Ok(sent) = encoded.try_into_mut() {
            let mut spare = lock(&session.client.spare);
            if (spare.capacity()..=LARGEST_SPARE).contains(&sent.capacity()) {
                *spare = sent.into();
            }
        }
        reply
    }

    /// The call that frees its locks, if it holds any.
    fn release(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let (transaction_id, session) = (self.id.take()?, self.session.take()?);
        let request = proto::RollbackRequest { session: session.name.clone(), transaction_id };
        Some(async move {
            let method = "/google.spanner.v1.Spanner/Rollback";
            // If this fails, Spanner frees the locks of an idle transaction by itself.
            let _ = session.unary::<()>(method, true, request.encode_to_vec()).await;
        })
    }
}

#[async_trait]
impl Transaction for ReadWrite {
    async fn read(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        look_up(&self.client.clone(), lookup, Some(self)).await
    }

    /// One range costs Spanner one seek and one lock, where keys cost one each.
    async fn read_among(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        if let Some(request) = range_around(lookup) {
            let rows = self.run(request).await?;
            if rows.len() < lookup.values.len() {
                return Ok(rows);
            }
        }
        self.read(lookup).await
    }

    async fn read_beside(
        &mut self,
        small: Lookup<'_>,
        main: Read<'_>,
    ) -> Result<[Vec<Row>; 2], TargetError> {
        let mut rest = small;
        let request = Piece::take(&mut rest).and_then(Piece::by_key);
        let Some((id, request)) = self.id.clone().zip(request).filter(|_| rest.values.is_empty())
        else {
            return Ok([self.read(small).await?, main.run(self).await?]);
        };
        let within = Within { selector: Selector::Id(id), read_write: true, deadline: DEADLINE };
        let session = self.session().await?.clone();
        let ((results, ended), main) = tokio::join!(session.run(&request, within), main.run(self));
        let small = self.absorb(results, ended);
        // If either was aborted, the other may have failed only for that.
        self.broken.clone().map_or_else(|| Ok([small?, main?]), Err)
    }

    async fn commit(
        mut self: Box<Self>,
        mutations: &[Mutation<'_>],
    ) -> Result<Timestamp, TargetError> {
        // Google's own clients send no single-use commit that is empty.
        if mutations.is_empty() && self.id.is_none() {
            self.run(Request::query(ANY_QUERY, &[])).await?;
        }
        let mut reply = self.send_commit(mutations).await;
        if let Ok(proto::CommitResponse {
            multiplexed_session_retry: Some(MultiplexedSessionRetry::PrecommitToken(token)),
            ..
        }) = reply
        {
            // Spanner has kept the mutations, and wants the commit again with this token.
            self.precommit_token = Some(token);
            reply = match self.id {
                Some(_) => self.send_commit(&[]).await,
                None => Err(TargetError::aborted(NOTHING_TO_RETRY)),
            };
        }
        match reply {
            Ok(proto::CommitResponse {
                commit_timestamp: Some(at),
                multiplexed_session_retry: None,
                ..
            }) => {
                self.id = None;
                Ok(Timestamp::new(at.seconds, at.nanos.unsigned_abs()))
            }
            Ok(_) => Err(TargetError::aborted("Spanner did not complete the commit")),
            Err(error @ (TargetError::Aborted { .. } | TargetError::Refused { .. })) => {
                if matches!(error, TargetError::Aborted { .. }) {
                    self.note_abort();
                }
                self.id = None;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    async fn rollback(mut self: Box<Self>) {
        if let Some(release) = self.release() {
            release.await;
        }
    }
}

impl Drop for ReadWrite {
    fn drop(&mut self) {
        if let (Some(release), Ok(runtime)) =
            (self.release(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(release);
        }
    }
}
