//! The primitives of the wire format: LEB128 numbers, and bytes that follow their length.

use crate::{Error, Result};

/// The version of everything that crosses between processes: handles, ledgers, rings and frames.
pub const WIRE_VERSION: u32 = 1;

/// Appends wire primitives.
pub trait Writer {
    /// Appends a number.
    fn put(&mut self, number: u64);
    /// Appends a size or count.
    fn put_size(&mut self, size: usize);
    /// Appends bytes after their length.
    fn put_bytes(&mut self, bytes: &[u8]);
}

impl Writer for Vec<u8> {
    #[inline]
    fn put(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    #[inline]
    fn put_size(&mut self, size: usize) {
        self.put(size as u64);
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_size(bytes.len());
        self.extend_from_slice(bytes);
    }
}

/// Reads wire primitives from untrusted bytes.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    /// `what` names the bytes in errors.
    #[inline]
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    /// An error about these bytes.
    #[cold]
    pub fn malformed(&self, reason: impl ToString) -> Error {
        Error::malformed(self.what, reason)
    }

    /// Reads a number that must fit in `T`.
    #[inline]
    pub fn get<T: TryFrom<u64>>(&mut self) -> Result<T> {
        if let [byte @ 0..0x80, rest @ ..] = self.rest
            && let Ok(number) = T::try_from(u64::from(*byte))
        {
            self.rest = rest;
            return Ok(number);
        }
        let mut number = 0;
        for (index, &byte) in self.rest.iter().enumerate().take(10) {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.rest = &self.rest[index + 1..];
                let fits = T::try_from(number).ok().filter(|_| index < 9 || byte <= 1);
                return fits.ok_or_else(|| self.malformed("a number is out of range"));
            }
        }
        Err(self.malformed("it is truncated"))
    }

    /// Reads how many items follow. Each takes a byte at least, which bounds what a peer can make
    /// us allocate.
    #[inline]
    pub fn get_count(&mut self) -> Result<usize> {
        match self.get()? {
            count if count <= self.rest.len() => Ok(count),
            _ => Err(self.malformed("it is truncated")),
        }
    }

    /// Reads bytes that follow their length.
    #[inline]
    pub fn get_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.get_count()?;
        let (bytes, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(bytes)
    }

    /// Reads exactly `N` bytes that follow their length.
    pub fn get_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.get_bytes()?.try_into().map_err(|_| self.malformed("a field has the wrong length"))
    }

    /// Reads UTF-8 that follows its length.
    pub fn get_str(&mut self) -> Result<&'a str> {
        str::from_utf8(self.get_bytes()?).map_err(|_| self.malformed("a name is not UTF-8"))
    }

    /// Reads `magic` and a version, and refuses any but ours.
    pub fn expect_version(&mut self, magic: &[u8]) -> Result<()> {
        let rest = self.rest.strip_prefix(magic);
        self.rest = rest.ok_or_else(|| self.malformed("it does not come from tensorlend"))?;
        match self.get()? {
            WIRE_VERSION => Ok(()),
            theirs => Err(Error::Version { ours: WIRE_VERSION, theirs }),
        }
    }

    /// The bytes not yet read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Checks that nothing is left.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            left => Err(self.malformed(format!("{left} bytes are left over"))),
        }
    }
}
