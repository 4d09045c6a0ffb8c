//! What the DDL leaves out or changes, grouped by cause.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    pub message: String,
    /// The source's tables, columns or other objects that it is true of.
    pub places: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Notes(pub Vec<Note>);

impl Notes {
    pub fn add(&mut self, message: impl AsRef<str>, place: impl fmt::Display) {
        let (message, place) = (message.as_ref(), place.to_string());
        match self.0.iter_mut().find(|note| note.message == message) {
            Some(note) => note.places.push(place),
            None => self.0.push(Note { message: message.to_owned(), places: vec![place] }),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.places.iter().try_for_each(|place| write!(f, "\n    {place}"))
    }
}
