//! The container file: a header, then blocks that each end in the header's marker.

use std::io::{self, Read};

use bytes::Bytes;

use super::AvroError::{self, Invalid};
use super::Input;
use crate::format::LARGEST_RECORD;

pub const MAGIC: &[u8] = b"Obj\x01";
pub type Marker = [u8; 16];

pub struct Header<'a> {
    pub schema: &'a str,
    pub codec: Codec,
    pub marker: Marker,
    /// Its own size in bytes.
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Null,
    Deflate,
    Snappy,
    Zstandard,
    Bzip2,
    Xz,
}

impl<'a> Header<'a> {
    /// Reads the start of a file that begins with [`MAGIC`].
    pub fn parse(bytes: &'a [u8]) -> Result<Self, AvroError> {
        let mut input = Input(bytes);
        input.take(MAGIC.len())?;
        let (mut schema, mut codec) = (None, Codec::Null);
        while let count @ 1.. = input.items()? {
            for _ in 0..count {
                match input.bytes()? {
                    b"avro.schema" => schema = Some(input.string()?),
                    b"avro.codec" => codec = Codec::named(input.bytes()?)?,
                    _ => drop(input.bytes()?),
                }
            }
        }
        let marker = input.fixed()?;
        let schema = schema.ok_or(Invalid("it has no schema"))?;
        Ok(Self { schema, codec, marker, size: bytes.len() - input.0.len() })
    }
}

impl Codec {
    fn named(name: &[u8]) -> Result<Self, AvroError> {
        Ok(match name {
            b"null" | b"" => Self::Null,
            b"deflate" => Self::Deflate,
            b"snappy" => Self::Snappy,
            b"zstandard" => Self::Zstandard,
            b"bzip2" => Self::Bzip2,
            b"xz" => Self::Xz,
            _ => return Err(Invalid("its codec is not deflate, snappy, zstandard, bzip2 or xz")),
        })
    }

    pub fn decompress(self, block: &Bytes) -> io::Result<Bytes> {
        let packed = &block[..];
        let reader: Box<dyn Read> = match self {
            Self::Null => return Ok(block.clone()),
            Self::Snappy => return unsnap(packed),
            Self::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(packed)),
            Self::Zstandard => Box::new(zstd::Decoder::with_buffer(packed)?),
            Self::Bzip2 => Box::new(bzip2::bufread::BzDecoder::new(packed)),
            Self::Xz => {
                let stream = liblzma::stream::Stream::new_stream_decoder(LARGEST_RECORD as u64, 0)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(packed, stream))
            }
        };
        let (mut reader, mut bytes) = (reader.take(LARGEST_RECORD as u64), Vec::new());
        reader.read_to_end(&mut bytes)?;
        match reader.into_inner().read(&mut [0])? {
            0 => Ok(bytes.into()),
            _ => Err(too_large()),
        }
    }
}

fn unsnap(block: &[u8]) -> io::Result<Bytes> {
    let (packed, checksum) = block.split_last_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
    if snap::raw::decompress_len(packed)? > LARGEST_RECORD {
        return Err(too_large());
    }
    let bytes = snap::raw::Decoder::new().decompress_vec(packed)?;
    match crc32fast::hash(&bytes) == u32::from_be_bytes(*checksum) {
        true => Ok(bytes.into()),
        false => Err(io::Error::other("its checksum is wrong")),
    }
}

fn too_large() -> io::Error {
    io::Error::other("it passes the limit of 128 MiB")
}
