//! Objects in a GCS bucket, all over the JSON API.
//!
//! Google's client reads and writes. It would list and delete over gRPC, which no emulator serves
//! and which it sends through no proxy, so those two calls are made here.

use std::{fmt::Display, ops::Range, str::FromStr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use google_cloud_gax::{error::Error, retry_policy::NeverRetry};
use google_cloud_storage::{
    client::Storage, model_ext::ReadRange, read_resume_policy::NeverResume,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::{Deserialize, Deserializer, de};

use super::rest::{Api, cause, lacks_credentials, within};
use super::{Backend, Condition, Contents, Generation, Object, Result, StoreError};
use crate::model::Timestamp;

const SERVICE: &str = "https://storage.googleapis.com";
/// A call that is silent for this long is given up, and made again.
const PATIENCE: Duration = Duration::from_secs(60);
/// An upload gets a second more for each of these bytes.
const SLOWEST_UPLOAD: usize = 256 << 10;
const LISTED_FIELDS: &str = "kind,nextPageToken,items(name,size,generation,updated)";

pub struct Bucket {
    name: String,
    /// `projects/_/buckets/NAME`.
    resource: String,
    data: Storage,
    api: Api,
}

/// One page of a listing. A reply of another form must not pass for an empty folder or file.
#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Listing {
    #[serde(rename = "storage#objects", rename_all = "camelCase")]
    Page {
        #[serde(default)]
        items: Vec<Item>,
        #[serde(default)]
        next_page_token: String,
    },
}

#[derive(Deserialize)]
struct Item {
    name: String,
    #[serde(deserialize_with = "number")]
    size: u64,
    #[serde(deserialize_with = "number")]
    generation: i64,
    #[serde(deserialize_with = "instant")]
    updated: Timestamp,
}

/// The API writes 64-bit numbers as text.
fn number<'de, D: Deserializer<'de>, N: FromStr<Err: Display>>(from: D) -> Result<N, D::Error> {
    String::deserialize(from)?.parse().map_err(de::Error::custom)
}

fn instant<'de, D: Deserializer<'de>>(from: D) -> Result<Timestamp, D::Error> {
    let text = String::deserialize(from)?;
    Timestamp::parse(&text).ok_or_else(|| de::Error::custom(format!("`{text}` is no time")))
}

impl Bucket {
    pub async fn connect(name: &str, emulator: Option<String>) -> Result<Self> {
        let refused = |cause| StoreError::Denied { location: format!("gs://{name}"), cause };
        let api = Api::new(SERVICE, emulator).map_err(refused)?;
        let data = Storage::builder()
            .with_endpoint(&api.url)
            .with_credentials(api.credentials.clone())
            // `Store` does the retrying, as it must know when a write may have landed twice.
            .with_retry_policy(NeverRetry)
            // A resumed read asks for its generation, so a replaced object would seem to be gone.
            .with_read_resume_policy(NeverResume)
            // Without retries, a resumable upload gains nothing.
            .with_resumable_upload_threshold(usize::MAX);
        let data = data.build().await.map_err(|error| refused(cause(&error)))?;
        let resource = format!("projects/_/buckets/{name}");
        Ok(Self { name: name.into(), resource, data, api })
    }

    fn error(&self, name: &str, error: &Error) -> StoreError {
        let (location, cause) = (self.location(name), cause(error));
        match error.http_status_code() {
            Some(404) => StoreError::Missing { location: self.location("") },
            Some(412) => StoreError::Conflict { location },
            Some(401 | 403) => StoreError::Denied { location, cause },
            Some(408 | 409 | 429 | 499..) => StoreError::Unavailable { location, cause },
            None if lacks_credentials(error) => StoreError::Denied { location, cause },
            None if !error.is_binding() && !error.is_serialization() => {
                StoreError::Unavailable { location, cause }
            }
            _ => StoreError::Failed { location, cause },
        }
    }

    fn objects(&self) -> String {
        format!("/storage/v1/b/{}/o", self.name)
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
        super::all_pages(self, prefix).await
    }

    async fn list_pages(&self, prefix: &str, pages: super::Pages) -> Result<()> {
        let mut token = String::new();
        loop {
            let mut query = vec![("prefix", prefix), ("pageToken", &token)];
            query.retain(|(_, value)| !value.is_empty());
            query.push(("fields", LISTED_FIELDS));
            let request = self.api.request(Method::GET, &self.objects()).query(&query);
            let page = self.api.json(request, PATIENCE).await;
            let Listing::Page { items, next_page_token } =
                page.map_err(|error| self.error(prefix, &error))?;
            let objects = items.into_iter().map(|Item { name, size, generation, updated }| {
                Object { name, size, generation: Generation(generation), modified: updated }
            });
            pages(objects.collect());
            // A page may be empty and still not be the last.
            token = next_page_token;
            if token.is_empty() {
                return Ok(());
            }
        }
    }

    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Contents>> {
        let most = range.as_ref().map_or(u64::MAX, |range| range.end - range.start);
        match self.download(name, range).await {
            Ok((bytes, _)) if bytes.len() as u64 > most => Err(StoreError::Failed {
                location: self.location(name),
                cause: "GCS sent the whole object when asked for a part, as it does for some that \
                        have `Content-Encoding: gzip`; clear that metadata"
                    .into(),
            }),
            Ok(found) => Ok(Some(found)),
            Err(error) if error.http_status_code() == Some(404) => Ok(None),
            // The range starts past the end, and the refusal does not tell the generation.
            Err(error) if error.http_status_code() == Some(416) => {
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
        let path = format!("{}/{}", self.objects(), utf8_percent_encode(name, NON_ALPHANUMERIC));
        match self.api.send(self.api.request(Method::DELETE, &path), PATIENCE).await {
            Err(error) if error.http_status_code() != Some(404) => Err(self.error(name, &error)),
            _ => Ok(()),
        }
    }
}
