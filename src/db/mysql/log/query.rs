//! The event that holds a statement.

use std::borrow::Cow;

use super::{code, rows};
use crate::db::mysql::charset::{Charset, Charsets};
use crate::db::mysql::input::Input;
use crate::db::mysql::server::Flavor;
use crate::format::sql::Dialect;
use crate::model::Fault;

#[derive(Default)]
pub struct Query<'a> {
    /// The default database of the session that ran it.
    pub database: Cow<'a, str>,
    pub sql: Cow<'a, [u8]>,
    pub dialect: Dialect,
    /// The collation id of its client's character set.
    pub collation: Option<u16>,
    /// MySQL lists the database of every table that it opened, through triggers, functions and
    /// views too, unless there are many or a foreign key refers to one.
    pub opened: Option<Vec<String>>,
    /// It failed part of the way, or it may be about a temporary table.
    pub is_uncertain: bool,
}

impl<'a> Query<'a> {
    /// `flags` are those of the event's header.
    pub fn read(mut input: Input<'a>, kind: u8, flags: u16, flavor: Flavor) -> Option<Self> {
        const USES_TEMPORARY_TABLE: u16 = 4;
        let mut query = Self::default();
        input.take(8)?;
        let name_size = input.byte()?.into();
        query.is_uncertain = input.little(2)? != 0 || flags & USES_TEMPORARY_TABLE != 0;
        let variables_size = input.little(2)? as usize;
        input.take(if kind == code::EXECUTE_LOAD { 13 } else { 0 })?;
        let mut variables = Input(input.take(variables_size)?);
        while query.read_variable(&mut variables).is_some() {}
        query.dialect.is_mysql = flavor == Flavor::MySql;
        query.database = String::from_utf8_lossy(input.take(name_size)?);
        input.take(1)?;
        query.sql = match kind {
            code::COMPRESSED_QUERY => rows::inflate(input)?.into(),
            _ => input.0.into(),
        };
        Some(query)
    }

    /// Reads one status variable. Gives `None` at the end or at an unknown one; those that matter
    /// here come first.
    fn read_variable(&mut self, input: &mut Input<'_>) -> Option<()> {
        const MOST_LISTED: u8 = 16;
        match input.byte()? {
            1 => {
                let mode = input.little(8)?;
                self.dialect.ansi_quotes = mode & 1 << 2 != 0;
                self.dialect.no_backslash_escapes = mode & 1 << 20 != 0;
            }
            4 => self.collation = Some(input.little(6)? as u16),
            12 => {
                let count = input.byte().filter(|count| (1..=MOST_LISTED).contains(count))?;
                let names = input.0.split(|&byte| byte == 0).take(count.into());
                self.opened =
                    Some(names.map(|it| String::from_utf8_lossy(it).into_owned()).collect());
                return None;
            }
            0 | 3 | 10 => _ = input.take(4)?,
            5 | 6 => _ = input.counted(1)?,
            7 | 8 => _ = input.take(2)?,
            9 => _ = input.take(8)?,
            11 => _ = input.counted(1).and(input.counted(1))?,
            _ => return None,
        }
        Some(())
    }

    pub async fn decode(&self, charsets: &Charsets) -> Result<Cow<'_, str>, Fault> {
        Ok(match self.collation.filter(|_| !self.sql.is_ascii()) {
            Some(collation) => self.text(&*charsets.get(collation).await?),
            None => self.text(&Charset::Utf8),
        })
    }

    /// Its text, given its client's character set. The server writes some statements anew in UTF-8
    /// and does not say so. Where the two differ, each letter beyond ASCII is therefore garbled.
    fn text(&self, charset: &Charset) -> Cow<'_, str> {
        if self.sql.is_ascii() || matches!(charset, Charset::Utf8 | Charset::Binary) {
            return String::from_utf8_lossy(&self.sql);
        }
        // The second byte of a character may look like a quote or a backslash.
        let (mut room, lossy) = (String::new(), String::from_utf8_lossy(&self.sql));
        let text = match &lossy {
            Cow::Borrowed(text) => text,
            Cow::Owned(text) => charset.decode(&self.sql, &mut room).unwrap_or(text),
        };
        text.replace(|it: char| !it.is_ascii(), "\u{fffd}").into()
    }
}
