//! A change stream of a Spanner database: its DDL and its queries.

mod emulator;
mod records;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use prost::Message;
use tonic::Status;

use self::records::Parser;
use super::channel::Reply;
use super::client::{Client, DEADLINE, Session, read_only};
use super::proto::transaction_options::read_only::TimestampBound;
use super::request::Request;
use super::service::Service;
use super::settings::Settings;
use super::status::malformed;
use super::{admin, proto, schema};
use crate::db::stream::{ChangeStream, CommitTime, Definition, Record};
use crate::db::target::TargetError;
use crate::model::{Dialect, Row, Value};

/// A query is made anew after so long.
const QUERY_DEADLINE: Duration = Duration::from_secs(3_600);
/// A query that has sent no heartbeat for so long counts as lost.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// The shortest that each takes.
const HEARTBEAT_MILLIS: i64 = 1_000;
const EMULATOR_HEARTBEAT_MILLIS: i64 = 100;
const DEFAULT_RETENTION_SECONDS: u32 = 86_400;
/// Any of these options leaves changes out.
const EXCLUSIONS: [&str; 5] = [
    "exclude_insert",
    "exclude_update",
    "exclude_delete",
    "exclude_ttl_deletes",
    "allow_txn_exclusion",
];

struct Stream {
    client: Arc<Client>,
    name: String,
}

/// The stream of a job's way back. It makes no call.
pub fn change_stream(settings: &Settings, job: &str) -> Result<Arc<dyn ChangeStream>, TargetError> {
    settings.validate()?;
    let service = Arc::new(Service::for_partitions(settings)?);
    let client = Arc::new(Client::new(service, &settings.database, settings, job));
    // With `read_json_` before it, the name must fit the PostgreSQL dialect's 63 letters.
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let short: String = job.to_lowercase().chars().take(20).map(plain).collect();
    let name = format!("spanferry_back_{short}_{:08x}", crc32fast::hash(job.as_bytes()));
    Ok(Arc::new(Stream { client, name }))
}

impl Stream {
    /// These columns of its rows in a view of `information_schema`.
    async fn view(&self, view: &str, columns: &str) -> Result<Vec<Row>, TargetError> {
        let sql = format!(
            "SELECT {columns} FROM information_schema.{view} WHERE change_stream_name = '{}'",
            self.name
        );
        Ok(self.client.read_once(Request::query(&sql, &[]), DEADLINE).await?.rows)
    }
}

#[async_trait]
impl ChangeStream for Stream {
    fn name(&self) -> &str {
        &self.name
    }

    async fn describe(&self) -> Result<Option<Definition>, TargetError> {
        if self.view("change_streams", "change_stream_name").await?.is_empty() {
            return Ok(None);
        }
        let options = self.view("change_stream_options", "option_name, option_value").await?;
        let option = |name: &str| {
            let row = options.iter().find(|row| text(row, 0) == name);
            row.map_or("", |row| text(row, 1).trim_matches('\''))
        };
        let capture = option("value_capture_type");
        let is_whole = capture.starts_with("NEW_ROW")
            && !EXCLUSIONS.iter().any(|it| option(it).eq_ignore_ascii_case("true"));
        let tables = self.view("change_stream_tables", "table_schema, table_name, all_columns");
        let name = |row: &Row| {
            let has_all = matches!(row.view().get(2), Value::Bool(true) | Value::Text("YES"));
            (is_whole && has_all).then(|| match (text(row, 0), text(row, 1)) {
                ("" | "public", table) => table.to_owned(),
                (_, table) if table.contains('.') => table.to_owned(),
                (schema, table) => format!("{schema}.{table}"),
            })
        };
        Ok(Some(Definition {
            tables: tables.await?.iter().filter_map(name).collect(),
            has_old_values: capture == "NEW_ROW_AND_OLD_VALUES",
            retention_seconds: seconds(option("retention_period"))
                .unwrap_or(DEFAULT_RETENTION_SECONDS),
        }))
    }

    async fn create(&self, definition: &Definition) -> Result<(), TargetError> {
        let dialect = schema::dialect(&self.client).await?;
        let tables = Vec::from_iter(definition.tables.iter().map(|it| dialect.quote_table(it)));
        let capture = if definition.has_old_values { "NEW_ROW_AND_OLD_VALUES" } else { "NEW_ROW" };
        let sql = format!(
            "CREATE CHANGE STREAM {} FOR {} {} (value_capture_type = '{capture}', \
             retention_period = '{}h')",
            self.name,
            tables.join(", "),
            if dialect == Dialect::GoogleSql { "OPTIONS" } else { "WITH" },
            definition.retention_seconds / 3_600,
        );
        admin::alter(&self.client, &[sql]).await
    }

    async fn remove(&self) -> Result<(), TargetError> {
        admin::alter(&self.client, &[format!("DROP CHANGE STREAM {}", self.name)]).await
    }

    async fn now(&self) -> Result<CommitTime, TargetError> {
        let session = self.client.session().await?;
        let begin = proto::BeginTransactionRequest {
            session: session.name.clone(),
            options: Some(read_only(TimestampBound::Strong(true), true)),
            ..Default::default()
        };
        let method = "/google.spanner.v1.Spanner/BeginTransaction";
        let begun = session.unary(method, false, begin.encode_to_vec()).await;
        let begun: proto::Transaction = begun.map_err(TargetError::blaming_the_database)?;
        let at =
            begun.read_timestamp.ok_or_else(|| session.failed(&malformed("it has no time")))?;
        Ok(CommitTime::of(crate::model::Timestamp::new(at.seconds, at.nanos.unsigned_abs())))
    }

    fn read(
        &self,
        token: Option<String>,
        from: CommitTime,
    ) -> BoxStream<'static, Result<Record, TargetError>> {
        let query = Query::start(self.client.clone(), self.name.clone(), token, from);
        let records = |query| {
            stream::try_unfold(query, |mut query: Query| async move {
                Ok(query.next().await?.map(|record| (record, query)))
            })
        };
        stream::once(query).map_ok(records).try_flatten().boxed()
    }
}

/// The query of one partition. Its resume tokens are not used: the reader resumes from a time.
struct Query {
    session: Session,
    reply: Reply,
    parser: Parser,
    ready: VecDeque<Record>,
}

impl Query {
    async fn start(
        client: Arc<Client>,
        name: String,
        token: Option<String>,
        from: CommitTime,
    ) -> Result<Self, TargetError> {
        let dialect = schema::dialect(&client).await?;
        let heartbeat =
            if client.service.is_emulator() { EMULATOR_HEARTBEAT_MILLIS } else { HEARTBEAT_MILLIS };
        let request =
            Request::change_records(dialect, &name, token.as_deref(), from.timestamp(), heartbeat);
        let session = client.session().await?;
        let opening = tokio::time::timeout(LONGEST_SILENCE, session.open(&request, QUERY_DEADLINE));
        let reply = opening.await.unwrap_or_else(|_| Err(silent()));
        let reply = reply.map_err(|status| session.failed(&status))?;
        Ok(Self { session, reply, parser: Parser::default(), ready: VecDeque::new() })
    }

    async fn next(&mut self) -> Result<Option<Record>, TargetError> {
        while self.ready.is_empty() {
            let message = tokio::time::timeout(LONGEST_SILENCE, self.reply.next()).await;
            let received = match message.unwrap_or_else(|_| Err(silent())) {
                Ok(Some(message)) => self.parser.receive(&message, &mut self.ready),
                Ok(None) => return Ok(None),
                Err(status) => Err(status),
            };
            received.map_err(|status| self.session.failed(&status))?;
        }
        let mut record = self.ready.pop_front();
        if let Some(Record::Data(data)) = &mut record
            && self.session.client.service.is_emulator()
        {
            emulator::correct(&self.session.client, &self.parser, data).await?;
        }
        Ok(record)
    }
}

fn silent() -> Status {
    Status::unavailable("a query of the change stream sends no heartbeat")
}

fn text(row: &Row, column: usize) -> &str {
    if let Value::Text(text) = row.view().get(column) { text } else { "" }
}

/// A period such as `7d` or `36h`.
fn seconds(period: &str) -> Option<u32> {
    let units = [('d', 86_400), ('h', 3_600), ('m', 60), ('s', 1)];
    units
        .into_iter()
        .find_map(|(unit, size)| period.strip_suffix(unit)?.parse::<u32>().ok()?.checked_mul(size))
}
