//! Objects in a GCS bucket, through Google's client.

use std::{error::Error as _, ops::Range, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use google_cloud_auth::credentials::anonymous;
use google_cloud_gax::{
    error::{Error, rpc::Code},
    options::RequestOptions,
    response::Response,
    retry_policy::NeverRetry,
};
use google_cloud_storage::{
    client::{Storage, StorageControl},
    model::{self, DeleteObjectRequest, ListObjectsRequest, ListObjectsResponse},
    model_ext::ReadRange,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Backend, Condition, Contents, Generation, Object, Result, StoreError};
use crate::model::Timestamp;

/// A call that is silent for this long is given up, and made again.
const PATIENCE: Duration = Duration::from_secs(60);
/// An upload gets a second more for each of these bytes.
const SLOWEST_UPLOAD: usize = 256 << 10;

pub struct Bucket {
    name: String,
    /// `projects/_/buckets/NAME`.
    resource: String,
    data: Storage,
    control: StorageControl,
}

/// The URL of the emulator that the environment's `variable` names, with or without a scheme.
pub fn emulator_url(variable: &str) -> Option<String> {
    let host = std::env::var(variable).ok().filter(|host| !host.is_empty())?;
    let host = host.trim_end_matches('/');
    Some(if host.contains("://") { host.to_owned() } else { format!("http://{host}") })
}

impl Bucket {
    pub async fn connect(name: &str, emulator: Option<String>) -> Result<Self> {
        let refused = |error: &dyn std::fmt::Display| StoreError::Denied {
            location: format!("gs://{name}"),
            cause: error.to_string(),
        };
        // `Store` does the retrying, as it must know when a write may have landed twice.
        let data = Storage::builder().with_retry_policy(NeverRetry);
        let (data, control) = match emulator {
            Some(url) => {
                let http = reqwest::Client::builder().no_proxy().build();
                let objects = format!("{url}/storage/v1/b/{name}/o");
                let stub = JsonControl { http: http.map_err(|error| refused(&error))?, objects };
                // An emulator would send a resumable upload to port 80.
                let data = data
                    .with_endpoint(url)
                    .with_credentials(anonymous::Builder::new().build())
                    .with_resumable_upload_threshold(usize::MAX);
                (data, StorageControl::from_stub(stub))
            }
            None => {
                let control = StorageControl::builder().with_retry_policy(NeverRetry).build();
                (data, control.await.map_err(|error| refused(&error))?)
            }
        };
        let data = data.build().await.map_err(|error| refused(&error))?;
        let resource = format!("projects/_/buckets/{name}");
        Ok(Self { name: name.into(), resource, data, control })
    }

    fn error(&self, name: &str, error: &Error) -> StoreError {
        let location = self.location(name);
        let mut cause = error.to_string();
        if let Some(root) = std::iter::successors(error.source(), |&error| error.source()).last() {
            cause = format!("{cause} ({root})");
        }
        match status(error) {
            Some(404) => StoreError::Missing { location: self.location("") },
            Some(412) => StoreError::Conflict { location },
            Some(401 | 403) => StoreError::Denied { location, cause },
            Some(408 | 409 | 429 | 499..) => StoreError::Unavailable { location, cause },
            None if error.is_authentication() && !error.is_transient_and_before_rpc() => {
                StoreError::Denied { location, cause }
            }
            None if !error.is_binding() && !error.is_serialization() => {
                StoreError::Unavailable { location, cause }
            }
            _ => StoreError::Failed { location, cause },
        }
    }

    async fn download(&self, name: &str, range: Option<Range<u64>>) -> Result<Contents, Error> {
        let range = range.map_or(ReadRange::all(), |range| {
            ReadRange::segment(range.start, range.end - range.start)
        });
        let request = self.data.read_object(&self.resource, name).set_read_range(range);
        let mut response = within(PATIENCE, Box::pin(request.send())).await?;
        let mut bytes = Vec::new();
        while let Some(piece) =
            within(PATIENCE, async { response.next().await.transpose() }).await?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes.into(), Generation(response.object().generation)))
    }
}

#[async_trait]
impl Backend for Bucket {
    fn location(&self, name: &str) -> String {
        format!("gs://{}/{name}", self.name)
    }

    fn is_bucket(&self) -> bool {
        true
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        let (mut objects, mut token) = (Vec::new(), String::new());
        loop {
            let request = self.control.list_objects().set_parent(&self.resource);
            let page = within(PATIENCE, request.set_prefix(prefix).set_page_token(token).send());
            let page = page.await.map_err(|error| self.error(prefix, &error))?;
            objects.extend(page.objects.into_iter().map(|object| Object {
                size: object.size as u64,
                generation: Generation(object.generation),
                modified: object.update_time.map_or_else(Timestamp::now, |time| {
                    Timestamp::new(time.seconds(), time.nanos() as u32)
                }),
                name: object.name,
            }));
            token = page.next_page_token;
            if token.is_empty() {
                return Ok(objects);
            }
        }
    }

    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Contents>> {
        match self.download(name, range).await {
            Ok(found) => Ok(Some(found)),
            Err(error) if status(&error) == Some(404) => Ok(None),
            // The range starts past the end, and the refusal does not tell the generation.
            Err(error) if status(&error) == Some(416) => {
                let found = self.list(name).await?.into_iter().find(|object| object.name == name);
                Ok(found.map(|object| (Bytes::new(), object.generation)))
            }
            Err(error) => Err(self.error(name, &error)),
        }
    }

    async fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Generation> {
        let limit = PATIENCE + Duration::from_secs((bytes.len() / SLOWEST_UPLOAD) as u64);
        let request = self.data.write_object(&self.resource, name, bytes);
        let request = match condition {
            Condition::Always => request,
            Condition::Absent => request.set_if_generation_match(0),
            Condition::Matches(generation) => request.set_if_generation_match(generation.0),
        };
        let object = within(limit, Box::pin(request.send_unbuffered())).await;
        object.map(|object| Generation(object.generation)).map_err(|error| self.error(name, &error))
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let request = self.control.delete_object().set_bucket(&self.resource).set_object(name);
        match within(PATIENCE, request.send()).await {
            Err(error) if status(&error) != Some(404) => Err(self.error(name, &error)),
            _ => Ok(()),
        }
    }
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|elapsed| Err(Error::timeout(elapsed)))
}

/// The HTTP status of a reply, whether it came over HTTP or gRPC.
fn status(error: &Error) -> Option<u16> {
    error.http_status_code().filter(|&code| code >= 400).or_else(|| {
        Some(match error.status()?.code {
            Code::NotFound => 404,
            Code::Unauthenticated | Code::PermissionDenied => 403,
            Code::InvalidArgument | Code::FailedPrecondition | Code::Unimplemented => 400,
            _ => 503,
        })
    })
}

/// Lists and deletes over the JSON API. Google's client uses gRPC for these, which emulators lack.
#[derive(Debug)]
struct JsonControl {
    http: reqwest::Client,
    objects: String,
}

impl JsonControl {
    async fn send(request: reqwest::RequestBuilder) -> Result<Bytes, Error> {
        let reply = request.send().await.map_err(Error::io)?;
        let (status, headers) = (reply.status(), reply.headers().clone());
        let body = reply.bytes().await.map_err(Error::io)?;
        if status.is_success() { Ok(body) } else { Err(Error::http(status.into(), headers, body)) }
    }
}

impl google_cloud_storage::stub::StorageControl for JsonControl {
    async fn list_objects(
        &self,
        request: ListObjectsRequest,
        _: RequestOptions,
    ) -> Result<Response<ListObjectsResponse>, Error> {
        let query = [("prefix", request.prefix), ("pageToken", request.page_token)];
        let query: Vec<_> = query.iter().filter(|(_, value)| !value.is_empty()).collect();
        let body = Self::send(self.http.get(&self.objects).query(&query)).await?;
        let page: serde_json::Value = serde_json::from_slice(&body).map_err(Error::deser)?;
        let objects = page["items"].as_array().into_iter().flatten().map(|item| {
            let text = |key: &str| item[key].as_str().unwrap_or_default();
            let mut object = model::Object::new().set_name(text("name"));
            object.size = text("size").parse().unwrap_or_default();
            object.generation = text("generation").parse().unwrap_or_default();
            object.update_time = text("updated").try_into().ok();
            object
        });
        let token = page["nextPageToken"].as_str().unwrap_or_default();
        let page = ListObjectsResponse::new().set_objects(objects).set_next_page_token(token);
        Ok(Response::from(page))
    }

    async fn delete_object(
        &self,
        request: DeleteObjectRequest,
        _: RequestOptions,
    ) -> Result<Response<()>, Error> {
        let name = utf8_percent_encode(&request.object, NON_ALPHANUMERIC);
        Self::send(self.http.delete(format!("{}/{name}", self.objects))).await?;
        Ok(Response::from(()))
    }
}
