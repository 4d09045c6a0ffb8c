//! Settings files, as editors on any system save them.

use std::path::Path;

use super::{Boundary, Place, Store, StoreError};

/// A session file for thousands of tables stays well below this.
const LARGEST_TEXT: u64 = 64 << 20;

/// Reads the text file at `location`, which is `gs://bucket/name` or a path that starts at `base`.
pub async fn read_text(location: &str, base: &Path) -> Result<String, StoreError> {
    let (store, name) = match location.rsplit_once('/') {
        Some((folder, name)) if location.starts_with("gs://") => {
            if let Some(boundary) = Boundary::enforced() {
                boundary.check(Place::of(location, base), location)?;
            }
            (Store::open_unchecked(folder, base).await?, name)
        }
        _ => (Store::open(location, base).await?, ""),
    };
    let location = store.location(name);
    match store.impatient().read_range(name, 0..LARGEST_TEXT + 1).await? {
        None => Err(StoreError::Missing { location }),
        Some((bytes, _)) if bytes.len() as u64 > LARGEST_TEXT => {
            Err(StoreError::Invalid { location, cause: "a settings file may hold at most 64 MiB" })
        }
        Some((bytes, _)) => {
            decode_text(&bytes).map_err(|line| StoreError::NotText { location, line })
        }
    }
}

/// The text, with `\n` for every line end. It is UTF-8 unless a byte order mark says otherwise. The
/// error is the number of the first malformed line.
fn decode_text(bytes: &[u8]) -> Result<String, usize> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.find(char::REPLACEMENT_CHARACTER) {
        Some(at) if is_malformed => Err(1 + text[..at].matches('\n').count()),
        _ => Ok(text),
    }
}
