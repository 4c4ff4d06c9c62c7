//! The types of `include/tensorlend_plugin.h`, which documents them.

use std::ffi::{c_char, c_void};

use crate::HookResult;

pub const OK: i32 = 0;
pub const NOT_EXPORTABLE: i32 = -1000;
pub const OUTLIVES_EXPORTER: u32 = 1;
pub const BINDS_IMPORTER: u32 = 2;
pub const MAX_BYTES: usize = 1024;
pub const MAX_FDS: usize = 7;

pub type Opaque = *mut c_void;
pub type ErrorText = [u8; 256];
type Error = *mut ErrorText;

#[repr(C)]
pub struct DeviceInfo {
    pub name: [u8; 128],
    pub uuid: [u8; 16],
    pub memory: u64,
    pub granularity: u64,
}

#[repr(C)]
pub struct Bytes {
    len: u32,
    data: [u8; MAX_BYTES],
}

impl Bytes {
    pub const EMPTY: Self = Self { len: 0, data: [0; MAX_BYTES] };

    pub fn new(bytes: &[u8]) -> HookResult<Self> {
        let mut new = Self { len: bytes.len() as u32, ..Self::EMPTY };
        new.data
            .get_mut(..bytes.len())
            .ok_or_else(|| too_long(bytes.len()))?
            .copy_from_slice(bytes);
        Ok(new)
    }

    pub fn to_vec(&self) -> HookResult<Vec<u8>> {
        let len = self.len as usize;
        Ok(self.data.get(..len).ok_or_else(|| too_long(len))?.to_vec())
    }
}

fn too_long(len: usize) -> String {
    format!("{len} bytes are over TL_MAX_BYTES")
}

#[repr(C)]
pub struct Export {
    pub bytes: Bytes,
    pub fd_count: u32,
    pub fds: [i32; MAX_FDS],
}

/// A C string in a buffer that may lack its terminator.
pub fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

macro_rules! hook {
    ($($argument:ty),* => $result:ty) => { Option<unsafe extern "C" fn($($argument),*) -> $result> };
    ($($argument:ty),*) => { hook!($($argument,)* Error => i32) };
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Table {
    pub abi_version: u32,
    pub flags: u32,
    pub name: *const c_char,
    pub dead_holder_delay_ms: u64,

    pub device_count: hook!(*mut u32),
    pub device_info: hook!(u32, *mut DeviceInfo),
    pub allocate: hook!(u32, usize, *mut Opaque),
    pub free: hook!(u32, Opaque => ()),
    pub read: hook!(Opaque, usize, *mut u8, usize),
    pub write: hook!(Opaque, usize, *const u8, usize),
    pub synchronize: hook!(u32, u64),

    pub device_address: hook!(Opaque => u64),

    pub export_memory: hook!(Opaque, *const Bytes, *mut Export),
    pub import_memory: hook!(u32, usize, *const Export, *mut Opaque),
    pub close_memory: hook!(u32, Opaque => ()),
    pub identity: hook!(u32, *mut Bytes),
    pub compatible: hook!(u32, *const Bytes),

    pub adopt: hook!(u32, u64, usize, *mut Opaque, *mut usize, *mut usize),
    pub disown: hook!(u32, Opaque => ()),

    pub create_event: hook!(u32, *mut Opaque),
    pub destroy_event: hook!(u32, Opaque => ()),
    pub record_event: hook!(Opaque, u64),
    pub query_event: hook!(Opaque, *mut i32),

    pub export_event: hook!(Opaque, *const Bytes, *mut Export),
    pub import_event: hook!(u32, *const Export, *mut Opaque),
    pub wait_event: hook!(Opaque, u64),
}
