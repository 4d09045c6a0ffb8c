//! The log's parsers as `fuzz/` calls them, with no server.

use super::payload::Payload;
use super::query::Query;
use super::rows::{self, Form};
use super::statement::classify;
use super::witness::Trail;
use super::{json, stream, table_map};
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::input::Input;
use crate::db::mysql::server::Flavor;
use crate::db::mysql::types::Cells;
use crate::format::sql::Dialect;

/// Reads the bytes as a JSON value, a statement, a packet of the log and a compressed transaction,
/// and as an event's type, a table map and rows.
pub fn events(bytes: &[u8]) -> Option<()> {
    let _ = json::write(bytes, ".0", &mut String::new());
    let _ = Query::read(Input(bytes), super::code::QUERY, 0, Flavor::MySql);
    if let Some(sent) = stream::event(bytes, &mut true) {
        let _ = Trail::new(String::new()).note(&sent);
    }
    if let Ok(mut payload) = Payload::open(bytes) {
        let _ = payload.next();
    }
    let mut input = Input(bytes);
    let event_type = input.byte()?;
    let flavor = if event_type < 128 { Flavor::MySql } else { Flavor::MariaDb };
    let layout = table_map::binary_layout(Input(input.string()?), flavor)?;
    rows::decode(input, Form::of(event_type)?, &layout, true, &mut Cells::default()).map(drop)
}

pub fn text(text: &str) {
    let _ = classify(text, "shop", Dialect::default());
    let _ = Gtids::parse(text).map(|gtids| gtids.position());
}
