//! Text in a column's character set.
//!
//! The server is asked how it converts each character, since its tables differ from the web's.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::server::{Flavor, Server};
use super::types::Cells;
use crate::db::driver::LiveError;
use crate::model::{Cell, Fault, Value};

const BINARY: u16 = 63;
/// The commonest collations of UTF-8, which need no connection to look them up.
const USUAL_UTF8: [u16; 6] = [33, 45, 46, 83, 224, 255];
/// The character sets that have several codes for some character.
pub const AMBIGUOUS: [&str; 7] = ["armscii8", "big5", "cp932", "eucjpms", "sjis", "tis620", "ujis"];
/// A text that can be written in more ways than this is not looked up.
const MOST_SPELLINGS: usize = 4_096;

pub enum Charset {
    Binary,
    Utf8,
    /// UTF-16 or GB18030.
    Standard(&'static encoding_rs::Encoding),
    Utf32,
    /// ASCII, and characters of up to three bytes by those bytes as a number.
    Table {
        characters: HashMap<u32, char, foldhash::fast::RandomState>,
        has_ascii: bool,
    },
}

/// Every code of each character. The server converts a character to only one of them.
pub struct Spellings {
    charset: String,
    codes: HashMap<char, Vec<u32>>,
}

impl Spellings {
    /// A literal for each way to write `text`, unless there are too many.
    pub fn literals(&self, text: &str) -> Option<Vec<String>> {
        let mut ways = vec![String::new()];
        for letter in text.chars() {
            // No row holds a character that the set lacks.
            let Some(codes) = self.codes.get(&letter) else { return Some(vec!["NULL".to_owned()]) };
            (ways.len() * codes.len() <= MOST_SPELLINGS).then_some(())?;
            let longer =
                |way: &String| Vec::from_iter(codes.iter().map(|it| format!("{way}{it:02x}")));
            ways = ways.iter().flat_map(longer).collect();
        }
        Some(ways.iter().map(|way| format!("_{} X'{way}'", self.charset)).collect())
    }
}

/// The character sets met so far, by collation id.
pub struct Charsets {
    known: Mutex<HashMap<u16, Arc<Charset>>>,
    /// By the character set's name.
    spellings: Mutex<HashMap<String, Arc<Spellings>>>,
    /// It has a pool of its own. Callers hold connections of the main pool, and could deadlock
    /// waiting for another.
    server: Server,
}

impl Charsets {
    pub fn new(server: Server) -> Self {
        Self { known: Mutex::default(), spellings: Mutex::default(), server }
    }

    /// `name` is one of [`AMBIGUOUS`].
    pub async fn spellings(&self, name: &str) -> Result<Arc<Spellings>, Fault> {
        let mut known = self.spellings.lock().await;
        if let Some(spellings) = known.get(name) {
            return Ok(spellings.clone());
        }
        let mut codes = HashMap::<_, Vec<_>>::new();
        if let Charset::Table { characters, .. } = table(&self.server, name).await? {
            // MySQL also converts a character that half of another follows.
            let is_whole = |code: u32| code < 256 || !characters.contains_key(&(code >> 8));
            for (&code, &letter) in characters.iter().filter(|(code, _)| is_whole(**code)) {
                codes.entry(letter).or_default().push(code);
            }
        }
        let spellings = Arc::new(Spellings { charset: name.to_owned(), codes });
        known.insert(name.to_owned(), spellings.clone());
        Ok(spellings)
    }

    pub async fn get(&self, collation: u16) -> Result<Arc<Charset>, Fault> {
        let mut known = self.known.lock().await;
        if let Some(charset) = known.get(&collation) {
            return Ok(charset.clone());
        }
        let charset = Arc::new(load(&self.server, collation).await?);
        known.insert(collation, charset.clone());
        Ok(charset)
    }
}

async fn load(server: &Server, collation: u16) -> Result<Charset, Fault> {
    if collation == BINARY {
        return Ok(Charset::Binary);
    } else if USUAL_UTF8.contains(&collation) {
        return Ok(Charset::Utf8);
    }
    let from = |table| {
        format!("SELECT character_set_name FROM information_schema.{table} WHERE id = {collation}")
    };
    let mut name = server.value(&from("collations")).await?;
    if name.is_empty() && server.flavor().await? == Flavor::MariaDb {
        name = server.value(&from("collation_character_set_applicability")).await?;
    }
    Ok(match name.as_str() {
        "utf8" | "utf8mb3" | "utf8mb4" => Charset::Utf8,
        "ucs2" | "utf16" => Charset::Standard(encoding_rs::UTF_16BE),
        "utf16le" => Charset::Standard(encoding_rs::UTF_16LE),
        "utf32" => Charset::Utf32,
        "gb18030" => Charset::Standard(encoding_rs::GB18030),
        _ if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            table(server, &name).await?
        }
        _ => {
            let message = format!("{} does not list its collation {collation}", server.url);
            return Err(LiveError::Failed(message).into());
        }
    })
}

async fn table(server: &Server, name: &str) -> Result<Charset, Fault> {
    let widest = format!(
        "SELECT maxlen FROM information_schema.character_sets WHERE character_set_name = '{name}'"
    );
    let widest = server.value(&widest).await?.parse().unwrap_or(1);
    let sequences = [
        "SELECT CHAR(a.n) AS code FROM bytes a",
        "SELECT CHAR(a.n, b.n) FROM bytes a, bytes b WHERE a.n > 127",
        "SELECT CHAR(143, a.n, b.n) FROM bytes a, bytes b WHERE a.n > 160 AND b.n > 160",
    ];
    let sequences = sequences.into_iter().take(widest).collect::<Vec<_>>().join(" UNION ALL ");
    // MySQL 5.7 has no `WITH`.
    let digits = Vec::from_iter((0..16).map(|digit| format!("SELECT {digit} AS d")));
    let digits = digits.join(" UNION ALL ");
    let bytes = format!("(SELECT 16 * high.d + low.d AS n FROM ({digits}) high, ({digits}) low)");
    let sql = format!(
        "SELECT HEX(code), CONVERT(CONVERT(code USING {name}) USING utf8mb4) FROM ({}) codes",
        sequences.replace("bytes", &bytes)
    );
    let character = |[code, text]: [String; 2]| {
        let (code, mut letters) = (u32::from_str_radix(&code, 16).ok()?, text.chars());
        let letter = letters.next().filter(|_| letters.next().is_none())?;
        // The server writes `?` for what it cannot convert.
        (letter != '?' || code == u32::from('?')).then_some((code, letter))
    };
    let characters: HashMap<_, _, _> =
        server.table(&sql).await?.into_iter().filter_map(character).collect();
    let has_ascii = (0..128).all(|code| characters.get(&code).copied() == char::from_u32(code));
    Ok(Charset::Table { characters, has_ascii })
}

impl Charset {
    /// The text that `bytes` are, if they are valid. It may be built in `room`.
    pub fn decode<'a>(&self, bytes: &'a [u8], room: &'a mut String) -> Option<&'a str> {
        room.clear();
        match self {
            Self::Binary | Self::Utf8 => return std::str::from_utf8(bytes).ok(),
            Self::Table { has_ascii: true, .. } if bytes.is_ascii() => {
                return std::str::from_utf8(bytes).ok();
            }
            Self::Table { characters, .. } => {
                let mut bytes = bytes.iter();
                while bytes.len() > 0 {
                    let mut code = 0;
                    room.push(bytes.by_ref().take(3).find_map(|&byte| {
                        code = code << 8 | u32::from(byte);
                        characters.get(&code).copied()
                    })?);
                }
            }
            Self::Utf32 => {
                let (units, []) = bytes.as_chunks() else { return None };
                for &unit in units {
                    room.push(char::from_u32(u32::from_be_bytes(unit))?);
                }
            }
            Self::Standard(charset) => {
                room.push_str(&charset.decode_without_bom_handling_and_without_replacement(bytes)?);
            }
        }
        Some(room)
    }

    /// Adds a value of a string column. What is not valid text stays bytes, and is refused later.
    #[inline]
    pub fn push(&self, bytes: &[u8], is_json: bool, cells: &mut Cells) {
        if matches!(self, Self::Utf8 | Self::Table { has_ascii: true, .. }) && bytes.is_ascii() {
            return cells.row.push_cell(if is_json {
                Cell::Json(bytes)
            } else {
                Cell::Text(bytes)
            });
        }
        let is_text = is_json || !matches!(self, Self::Binary);
        cells.row.push(match is_text.then(|| self.decode(bytes, &mut cells.text)).flatten() {
            Some(text) if is_json => Value::Json(text),
            Some(text) => Value::Text(text),
            None => Value::Bytes(bytes),
        });
    }
}
