//! The numbers of event types, apart from those that hold rows.

pub const QUERY: u8 = 2;
pub const ROTATE: u8 = 4;
/// The format description, which starts each file.
pub const FORMAT: u8 = 15;
pub const XID: u8 = 16;
pub const EXECUTE_LOAD: u8 = 18;
pub const TABLE_MAP: u8 = 19;
pub const HEARTBEATS: [u8; 2] = [27, 41];
pub const GTID: u8 = 33;
pub const TAGGED_GTID: u8 = 42;
pub const GTIDS: [u8; 2] = [GTID, TAGGED_GTID];
pub const XA_PREPARE: u8 = 38;
/// A compressed transaction. Its events come after it.
pub const PAYLOAD: u8 = 40;
pub const MARIADB_GTID: u8 = 162;
pub const COMPRESSED_QUERY: u8 = 165;
/// Events that frame the log, and belong to no transaction.
pub const FRAMING: [u8; 9] = [3, ROTATE, FORMAT, 27, 35, 41, 161, 163, 164];
/// Events that change nothing themselves, and only give context for those that follow.
pub const WITHOUT_CHANGES: [u8; 12] = [5, 9, 11, 13, 14, 17, 28, 29, 36, 37, PAYLOAD, 160];
