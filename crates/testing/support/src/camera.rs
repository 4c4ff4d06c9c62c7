//! A stand-in for a camera's driver, whose buffers are real DMA-BUFs where the kernel can make them.
#![allow(unsafe_code, reason = "makes an ioctl")]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::ioctl::opcode;
use storage_core::host::SharedMemory;
use storage_core::{BufferSet, Device};

/// The kernel's `struct udmabuf_create`.
#[repr(C)]
struct UdmabufCreate {
    memfd: i32,
    flags: u32,
    offset: u64,
    size: u64,
}

/// Buffers of one length, which it fills without a mapping, as a device does.
#[derive(Debug)]
pub struct Camera {
    /// Each buffer's pages, and the descriptor that the driver exports for them.
    buffers: Vec<(File, OwnedFd)>,
    len: usize,
    /// Whether the exported descriptors are udmabufs, and not memfds.
    pub has_dma_bufs: bool,
}

impl Camera {
    /// Makes `count` buffers of `len` bytes, a multiple of the page size.
    pub fn new(count: usize, len: usize) -> Self {
        let device = File::options().read(true).write(true).open("/dev/udmabuf").ok();
        let buffer = |_| {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let pages = File::from(memfd_create("camera", flags).unwrap());
            pages.set_len(len as u64).unwrap();
            fcntl_add_seals(&pages, SealFlags::SHRINK).unwrap();
            let exported = match &device {
                Some(device) => udmabuf(device, &pages, len),
                None => pages.try_clone().unwrap().into(),
            };
            (pages, exported)
        };
        Self { buffers: (0..count).map(buffer).collect(), len, has_dma_bufs: device.is_some() }
    }

    /// A new mapping of buffer `index`.
    pub fn memory(&self, index: usize) -> SharedMemory {
        SharedMemory::from_fd(self.buffers[index].1.try_clone().unwrap(), self.len).unwrap()
    }

    /// All the buffers as a set.
    pub fn adopt(&self) -> storage_core::Result<BufferSet> {
        BufferSet::adopt((0..self.buffers.len()).map(|index| self.memory(index)), Device::CPU)
    }

    /// Writes `frame` to the start of buffer `index`.
    pub fn capture(&self, index: usize, frame: &[u8]) {
        self.buffers[index].0.write_all_at(frame, 0).unwrap();
    }
}

fn udmabuf(device: &File, pages: &File, len: usize) -> OwnedFd {
    const CLOEXEC: u32 = 1;
    let request = opcode::write::<UdmabufCreate>(b'u', 0x42);
    let create =
        UdmabufCreate { memfd: pages.as_raw_fd(), flags: CLOEXEC, offset: 0, size: len as u64 };
    // SAFETY: the request only reads `create`.
    let fd = unsafe { libc::ioctl(device.as_raw_fd(), request.into(), &raw const create) };
    assert!(fd >= 0, "UDMABUF_CREATE: {}", std::io::Error::last_os_error());
    // SAFETY: the call returned a new descriptor.
    unsafe { OwnedFd::from_raw_fd(fd) }
}
