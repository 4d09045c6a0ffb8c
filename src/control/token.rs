//! The API's token: the given one, or one that a server makes and keeps for its user's clients.
//!
//! A made token is new at each start and is kept under its server's address. So a client shows it
//! to that address alone, and whoever takes the port once the server has gone learns nothing of use.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::error::ControlError;
use crate::store::Store;

pub const TOKEN_VARIABLE: &str = "SPANFERRY_API_TOKEN";

pub fn given() -> Option<String> {
    std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty())
}

/// Where made tokens are kept. The current folder serves a user who has no home to write in.
pub fn folders() -> Vec<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let usual = || Some(std::env::home_dir()?.join(".local/state"));
    let home = named.filter(|folder| folder.is_absolute()).or_else(usual);
    let own = home.map(|folder| folder.join("spanferry/tokens"));
    own.into_iter().chain([".spanferry-tokens".into()]).collect()
}

pub async fn make(address: SocketAddr) -> Result<String, ControlError> {
    let mut random = [0; 32];
    aws_lc_rs::rand::fill(&mut random)
        .map_err(|_| ControlError::Failed("the system gives no random numbers".into()))?;
    let (token, name, mut causes) = (hex::encode(random), address.to_string(), Vec::new());
    for folder in folders() {
        let store = Store::local(&folder).impatient();
        match store.write(&name, token.clone().into()).await {
            Ok(()) => {
                tracing::info!(
                    "its token is in {}; `spanferry job page --server {address}` prints a link \
                     that signs in",
                    store.location(&name)
                );
                return Ok(token);
            }
            Err(error) => causes.push(error.to_string()),
        }
    }
    Err(ControlError::Usage(format!(
        "cannot keep a token ({}); set {TOKEN_VARIABLE}",
        causes.join("; ")
    )))
}

/// The token that this user's server on `address` made.
pub fn made_for(address: SocketAddr) -> Option<String> {
    let read = |folder: &PathBuf| std::fs::read_to_string(folder.join(address.to_string())).ok();
    folders().iter().find_map(read)
}
