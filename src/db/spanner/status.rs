//! What a failed call means for its caller.

use std::error::Error;
use std::time::Duration;

use googleapis_tonic_google_spanner_v1::google::rpc;
use prost::Message;
use tonic::{Code, Status};

use crate::db::target::{RefusalCode, TargetError};

/// A lost transaction shares `NOT_FOUND` and `FAILED_PRECONDITION` with refused rows, so only its
/// text tells it apart. Only the start of a text is matched, since the rest may quote a row.
const LOST_TRANSACTION: [&str; 10] = [
    "Transaction not found",
    "Transaction has already been closed",
    "Transaction is closed",
    "Transaction was aborted",
    "Transaction was started in a different session",
    "This transaction has been invalidated",
    "Invalid transaction ID",
    "Cannot commit a transaction",
    "Cannot read or query using a transaction",
    "Cannot read or query within a transaction",
];

/// Whether the server no longer has the session that the call named.
pub fn session_is_lost(status: &Status) -> bool {
    status.code() == Code::NotFound && is_about(status, "Session")
}

pub fn classify(status: &Status, database: &str) -> TargetError {
    let text = status.message();
    let aborted =
        || TargetError::Aborted { message: text.to_owned(), retry_after: retry_delay(status) };
    let refused = |code| TargetError::Refused { code, message: text.to_owned() };
    let lost = session_is_lost(status)
        || LOST_TRANSACTION.iter().any(|start| text.starts_with(start))
        || (text.starts_with("Transaction ") && text.ends_with(" is not active."));
    match status.code() {
        Code::Aborted => aborted(),
        Code::NotFound | Code::FailedPrecondition | Code::InvalidArgument if lost => aborted(),
        Code::NotFound if is_about(status, "Database") || is_about(status, "Instance") => {
            missing_database(database, text)
        }
        Code::NotFound => refused(RefusalCode::NotFound),
        Code::AlreadyExists => refused(RefusalCode::AlreadyExists),
        Code::FailedPrecondition => refused(RefusalCode::FailedPrecondition),
        Code::OutOfRange => refused(RefusalCode::OutOfRange),
        Code::InvalidArgument => refused(RefusalCode::InvalidArgument),
        // Too large to be received, which waiting does not mend.
        Code::ResourceExhausted if text.contains("message larger than max") => {
            refused(RefusalCode::InvalidArgument)
        }
        Code::Unauthenticated | Code::PermissionDenied => denied(database, text),
        Code::Unimplemented | Code::DataLoss => {
            TargetError::Failed(format!("Spanner failed a call to {database}: {text}"))
        }
        Code::DeadlineExceeded | Code::Internal | Code::Unknown => {
            TargetError::Broke(text.to_owned())
        }
        _ => {
            TargetError::Unavailable { message: text.to_owned(), retry_after: retry_delay(status) }
        }
    }
}

pub fn missing_database(database: &str, text: &str) -> TargetError {
    TargetError::Failed(format!(
        "Spanner has no database {database} ({text}); create it, or mend its name under [target]"
    ))
}

pub fn denied(database: &str, text: &str) -> TargetError {
    TargetError::Failed(format!(
        "Spanner refused access to {database} ({text}); sign in with `gcloud auth \
         application-default login` or set GOOGLE_APPLICATION_CREDENTIALS, and grant that account \
         roles/spanner.databaseUser"
    ))
}

/// Transport errors say what happened only at the end of their chain.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// The reply broke the protocol.
pub fn malformed(what: impl std::fmt::Display) -> Status {
    Status::data_loss(format!("its reply cannot be read: {what}"))
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<prost_types::Duration>,
}

#[derive(Message)]
struct ResourceInfo {
    #[prost(string, tag = "1")]
    resource_type: String,
}

fn retry_delay(status: &Status) -> Option<Duration> {
    let info = RetryInfo::decode(&detail(status, "google.rpc.RetryInfo")?[..]).ok()?;
    info.retry_delay?.try_into().ok()
}

fn is_about(status: &Status, resource: &str) -> bool {
    let named = detail(status, "google.rpc.ResourceInfo")
        .and_then(|info| ResourceInfo::decode(&info[..]).ok())
        .is_some_and(|info| info.resource_type.rsplit('.').next() == Some(resource));
    named || status.message().starts_with(&format!("{resource} not found"))
}

/// Spanner sends a detail inside the status, as a trailer of its own, or both.
fn detail(status: &Status, name: &str) -> Option<Vec<u8>> {
    let inside = rpc::Status::decode(status.details()).unwrap_or_default().details;
    let inside = inside.into_iter().find(|detail| detail.type_url.ends_with(name));
    inside.map(|detail| detail.value).or_else(|| {
        let trailer = status.metadata().get_bin(format!("{}-bin", name.to_lowercase()))?;
        Some(trailer.to_bytes().ok()?.to_vec())
    })
}
