//! A floor: one shared cache line each way, spun on or slept on, and no tensor.

#![allow(unsafe_code, reason = "views a shared mapping as atomics")]

use std::fs::File;
use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use anyhow::Result;
use memmap2::MmapRaw;
use rustix::thread::futex;

use super::{Job, Link, Role, Seen};
use crate::handoff::Wait;

#[repr(C, align(128))]
struct Line {
    sent: AtomicU32,
    has_sleeper: AtomicBool,
    len: AtomicUsize,
}

pub struct Bare {
    mapping: MmapRaw,
    outward: usize,
    parks: bool,
    sent: u32,
    received: u32,
}

impl Bare {
    fn line(&self, index: usize) -> &Line {
        // SAFETY: the mapping is page-aligned, holds two lines and outlives the borrow. It began
        // as zeroes, which are valid atomics, and both ends write it only through this view.
        let lines = unsafe { &*self.mapping.as_ptr().cast::<[Line; 2]>() };
        &lines[index]
    }
}

impl Link for Bare {
    fn open(job: &Job) -> Result<Self> {
        let path = job.directory.join("lines");
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(size_of::<[Line; 2]>() as u64)?;
        let (outward, parks) =
            (usize::from(job.role == Role::Producer), job.work.wait == Wait::Park);
        Ok(Self { mapping: MmapRaw::map_raw(&file)?, outward, parks, sent: 0, received: 0 })
    }

    #[inline]
    fn send(&mut self, len: usize, _: Option<u8>) -> Result<()> {
        self.sent += 1;
        let line = self.line(self.outward);
        line.len.store(len, Relaxed);
        line.sent.store(self.sent, if self.parks { SeqCst } else { Release });
        if self.parks && line.has_sleeper.swap(false, SeqCst) {
            futex::wake(&line.sent, futex::Flags::empty(), 1)?;
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        let line = self.line(1 - self.outward);
        while line.sent.load(SeqCst) == self.received {
            if self.parks {
                line.has_sleeper.store(true, SeqCst);
                let _ = futex::wait(&line.sent, futex::Flags::empty(), self.received, None);
            } else {
                spin_loop();
            }
        }
        look(Seen { len: line.len.load(Relaxed), bytes: &[] });
        self.received += 1;
        Ok(())
    }

    fn ack(&mut self) -> Result<()> {
        self.send(0, None)
    }

    fn await_ack(&mut self) -> Result<()> {
        self.receive(|_| {})
    }
}
