//! DDL, through the admin API's REST form.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::{Method, StatusCode};
use serde_json::{Value as Json, json};

use super::client::{Client, DEADLINE};
use super::status::{classify, denied, missing_database, root_cause};
use crate::db::target::TargetError;
use crate::retry::Backoff;

/// The emulator refuses DDL while a transaction is open. One that a killed process left behind is
/// dropped after a few refusals.
const BUSY: &str = "concurrent schema change operation or read-write transaction";
const BUSY_PATIENCE: Duration = Duration::from_secs(60);

pub async fn alter(client: &Arc<Client>, statements: &[String]) -> Result<(), TargetError> {
    if statements.is_empty() {
        return Ok(());
    }
    // Opening a session reports a missing database clearly. The emulator's REST gateway garbles
    // that error.
    client.session().await?;
    let admin = Admin::new(client)?;
    let started = Instant::now();
    let mut backoff = Backoff::between(Duration::from_millis(10), Duration::from_millis(50));
    loop {
        match admin.update_ddl(statements).await {
            Err(TargetError::Settings(message)) if message.contains(BUSY) => {
                if started.elapsed() > BUSY_PATIENCE {
                    return Err(TargetError::unavailable(message));
                }
                backoff.sleep().await;
            }
            ended => return ended,
        }
    }
}

struct Admin<'a> {
    client: &'a Client,
    http: reqwest::Client,
}

impl<'a> Admin<'a> {
    fn new(client: &'a Client) -> Result<Self, TargetError> {
        let mut builder = reqwest::Client::builder().timeout(DEADLINE);
        if client.service.is_emulator() {
            builder = builder.no_proxy().tls_certs_only([]);
        }
        let http = builder.build().map_err(|error| {
            TargetError::Failed(format!("cannot set up HTTPS for Spanner: {}", root_cause(&error)))
        })?;
        Ok(Self { client, http })
    }

    async fn update_ddl(&self, statements: &[String]) -> Result<(), TargetError> {
        let resource = format!("{}/ddl", self.client.database);
        let body = json!({ "statements": statements });
        let mut operation = self.call(Method::PATCH, &resource, Some(&body)).await?;
        let mut backoff = Backoff::between(Duration::from_millis(20), Duration::from_secs(2));
        while operation["done"] != true {
            backoff.sleep().await;
            let name = operation["name"].as_str().ok_or_else(|| {
                TargetError::Failed("Spanner's admin API named no operation for the DDL".into())
            })?;
            match self.call(Method::GET, name, None).await {
                Ok(latest) => operation = latest,
                // The change goes on, and sending it again would fail.
                Err(TargetError::Unavailable { message, .. }) => {
                    tracing::warn!("still waiting for a schema change: {message}");
                }
                Err(error) => return Err(error),
            }
        }
        match operation["error"]["message"].as_str() {
            Some(message) => Err(self.refused(message)),
            None => Ok(()),
        }
    }

    async fn call(
        &self,
        method: Method,
        resource: &str,
        body: Option<&Json>,
    ) -> Result<Json, TargetError> {
        let Client { service, database, .. } = self.client;
        let url = format!("{}/v1/{resource}", service.rest_url);
        let headers =
            service.authorization().await.map_err(|status| classify(&status, database))?;
        let mut request = self.http.request(method, &url).headers(headers);
        if let Some(body) = body {
            request = request.json(body);
        }
        let unavailable = |cause: String| {
            let hint = match service.is_emulator() {
                true => "; SPANNER_EMULATOR_REST_HOST names the emulator's REST port",
                false => "",
            };
            TargetError::unavailable(format!("{url}: {cause}{hint}"))
        };
        let reply = request.send().await.map_err(|error| unavailable(root_cause(&error)))?;
        let status = reply.status();
        let text = reply.text().await.map_err(|error| unavailable(root_cause(&error)))?;
        let reply: Json = serde_json::from_str(&text).unwrap_or_default();
        let message = [&reply["error"]["message"], &reply["message"], &reply["error"]];
        let message = message.into_iter().find_map(Json::as_str).unwrap_or(&text);
        match status {
            StatusCode::OK => Ok(reply),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(denied(database, message)),
            StatusCode::NOT_FOUND if message.starts_with("Database not found") => {
                Err(missing_database(database, message))
            }
            StatusCode::TOO_MANY_REQUESTS => Err(unavailable(message.to_owned())),
            StatusCode::NOT_IMPLEMENTED => Err(self.refused(message)),
            _ if message == "failed to marshal error message" => {
                Err(self.refused("it names a table, column or index that does not exist"))
            }
            _ if status.is_server_error() => Err(unavailable(message.to_owned())),
            _ => Err(self.refused(message)),
        }
    }

    fn refused(&self, message: &str) -> TargetError {
        let database = &self.client.database;
        TargetError::Settings(format!("Spanner refused DDL for {database}: {message}"))
    }
}
