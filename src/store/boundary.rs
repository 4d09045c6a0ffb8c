//! The places that a process may use on behalf of others.
//!
//! A path is judged by where it leads once `..` and links are followed. Once a boundary is
//! enforced, every store that is opened later asks it at each call and at each link that a listing
//! meets. So a link that appears after a job was admitted leads nowhere either.

use std::{
    path::{Component, Path, PathBuf},
    sync::OnceLock,
};

use serde::{Deserialize, Serialize};

use super::StoreError;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

static ENFORCED: OnceLock<Boundary> = OnceLock::new();

/// A place in a form that can be compared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// Absolute, and without links.
    Local(PathBuf),
    /// The bucket, and the folders within it.
    Bucket(Vec<String>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Boundary {
    /// What may be used, with all that it holds.
    pub allowed: Vec<Place>,
    /// What may not, even there. Nor may a folder that holds it.
    pub reserved: Vec<Place>,
}

impl Place {
    /// Where [`Store::open`](super::Store::open) leads. `None` if that cannot be told.
    pub fn of(location: &str, base: &Path) -> Option<Self> {
        match location.split_once("://") {
            Some(("gs", path)) => {
                let parts = path.trim_end_matches('/').split('/').map(str::to_owned);
                let parts: Vec<_> = parts.collect();
                let is_plain = parts.iter().all(|part| !matches!(&**part, "" | "." | ".."));
                is_plain.then_some(Self::Bucket(parts))
            }
            Some(("file", path)) => Self::local(&base.join(path)),
            Some(_) => None,
            None => Self::local(&base.join(location)),
        }
    }

    /// The path need not exist.
    pub fn local(path: &Path) -> Option<Self> {
        let mut reached = PathBuf::new();
        follow(&std::path::absolute(path).ok()?, &mut reached, &mut 0)?;
        Some(Self::Local(reached))
    }

    /// Whether `other` is this place, or lies within it.
    pub fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Local(own), Self::Local(other)) => other.starts_with(own),
            (Self::Bucket(own), Self::Bucket(other)) => other.starts_with(own),
            _ => false,
        }
    }
}

fn follow(path: &Path, reached: &mut PathBuf, links: &mut usize) -> Option<()> {
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if reached.is_dir() => _ = reached.pop(),
            // A write would make the missing folder on its way, wherever that is.
            Component::ParentDir => return None,
            part => {
                reached.push(part);
                if let Ok(target) = reached.read_link() {
                    *links += 1;
                    (*links <= MOST_LINKS && reached.pop()).then_some(())?;
                    follow(&target, reached, links)?;
                }
            }
        }
    }
    Some(())
}

impl Boundary {
    /// Holds every store that this process opens from now on.
    pub fn enforce(self) {
        ENFORCED.get_or_init(|| self);
    }

    pub(super) fn enforced() -> Option<&'static Self> {
        ENFORCED.get()
    }

    /// The error is the cause, with its remedy.
    pub fn admit(&self, place: Option<Place>) -> Result<(), &'static str> {
        let place = place.ok_or("where it leads cannot be told; write it without `..`")?;
        if !self.allowed.iter().any(|allowed| allowed.holds(&place)) {
            return Err("it leads out of the server's folder; keep it inside, or name its place \
                in `serve --allow-path`");
        }
        if self.reserved.iter().any(|reserved| reserved.holds(&place) || place.holds(reserved)) {
            return Err("it reaches the server's registry, token or processes; give the job a \
                folder of its own");
        }
        Ok(())
    }

    pub(super) fn check(&self, place: Option<Place>, location: &str) -> Result<(), StoreError> {
        self.admit(place).map_err(|cause| StoreError::Invalid { location: location.into(), cause })
    }
}
