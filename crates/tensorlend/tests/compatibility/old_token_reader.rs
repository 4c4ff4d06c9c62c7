//! A reader of token format version 1, written from docs/wire-format.md and sharing no code with the
//! product. It panics at whatever does not have that layout.

use crate::capture::Packet;
use crate::old_reader::Cursor;

#[derive(Debug, PartialEq)]
pub struct Token {
    pub exporter: [u8; 16],
    pub serial: u64,
    pub secret: [u8; 16],
    pub folder: String,
}

#[derive(Debug, PartialEq)]
pub enum Reply {
    Granted { copies: Vec<u64>, payload: Vec<u8> },
    Refused { reason: &'static str, detail: String },
}

pub const REASONS: [&str; 7] =
    ["spent", "expired", "revoked", "forgotten", "forged", "undelivered", "orphaned"];

pub fn crc32(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    let add = |crc, &byte: &u8| (0..8).fold(crc ^ u32::from(byte), shift);
    (!bytes.iter().fold(u32::MAX, add)).to_le_bytes()
}

impl Token {
    pub fn read(bytes: &[u8]) -> Self {
        let (fields, checksum) = bytes.split_last_chunk().unwrap();
        assert!(bytes.len() <= 256);
        assert_eq!((&fields[..8], *checksum), (&b"tltoken\x01"[..], crc32(fields)));
        Self {
            exporter: fields[8..24].try_into().unwrap(),
            serial: u64::from_le_bytes(fields[24..32].try_into().unwrap()),
            secret: fields[32..48].try_into().unwrap(),
            folder: String::from_utf8(fields[48..].to_vec()).unwrap(),
        }
    }

    pub fn socket_name(&self) -> String {
        format!("tensorlend-{}.sock", self.exporter.map(|byte| format!("{byte:02x}")).concat())
    }
}

fn packet(payload: &[u8]) -> Packet {
    Packet { bytes: payload.to_vec(), descriptors: Vec::new() }
}

/// The verb and the token.
pub fn request(payload: &[u8]) -> (u64, Token) {
    let packet = packet(payload);
    let mut cursor = Cursor::of(&packet);
    (cursor.number(), Token::read(cursor.bytes))
}

pub fn reply(payload: &[u8]) -> Reply {
    let packet = packet(payload);
    let mut cursor = Cursor::of(&packet);
    match cursor.number() as usize {
        0 => {
            let copies = (0..cursor.number()).map(|_| cursor.number()).collect();
            Reply::Granted { copies, payload: cursor.bytes.to_vec() }
        }
        code => {
            let detail = cursor.string().to_owned();
            assert!(cursor.bytes.is_empty(), "bytes follow a refusal");
            Reply::Refused { reason: REASONS[code - 1], detail }
        }
    }
}
