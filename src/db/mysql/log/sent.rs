//! An event as the server sends it.

use crate::db::mysql::input::Input;

pub const HEADER_BYTES: usize = 19;
const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub struct Sent<'a> {
    /// Since 1970.
    pub seconds: u32,
    pub kind: u8,
    pub server_id: u32,
    /// With its header and checksum.
    pub size: u32,
    /// The offset in its file at which it ends.
    pub end: u32,
    pub flags: u16,
    pub header: &'a [u8; HEADER_BYTES],
    /// What is between its header and its checksum. Stored positions have a hash of these bytes.
    pub data: &'a [u8],
}

impl<'a> Sent<'a> {
    /// Its data are empty until [`Sent::read`] has them.
    #[inline]
    pub fn of_header(header: &'a [u8; HEADER_BYTES]) -> Option<Self> {
        let mut input = Input(header);
        Some(Self {
            seconds: input.little(4)? as u32,
            kind: input.byte()?,
            server_id: input.little(4)? as u32,
            size: input.little(4)? as u32,
            end: input.little(4)? as u32,
            flags: input.little(2)? as u16,
            header,
            data: &[],
        })
    }

    /// Its data end with any checksum.
    #[inline]
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let sent = Self::of_header(bytes.first_chunk()?)?;
        Some(Self { data: bytes.get(HEADER_BYTES..sent.size as usize)?, ..sent })
    }

    #[inline]
    pub fn without_checksum(self) -> Option<Self> {
        Some(Self { data: self.data.split_last_chunk::<CHECKSUM_BYTES>()?.0, ..self })
    }
}
