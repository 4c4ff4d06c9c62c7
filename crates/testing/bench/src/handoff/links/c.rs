//! tensorlend from C: `c.c`, compiled against the SDK's shared library and loaded into the worker.
#![allow(unsafe_code, reason = "calls the functions of c.c")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, slice};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

use super::{Job, Link, Role, Seen};
use crate::handoff::Wait;
use crate::worker::TIMEOUT;

/// Null, or why a call failed.
type Outcome = *const c_char;
type Look = unsafe extern "C" fn(*mut c_void, *const u8, usize);

pub struct C {
    send: extern "C" fn(i64, c_int) -> Outcome,
    receive: unsafe extern "C" fn(Look, *mut c_void) -> Outcome,
    ack: extern "C" fn() -> Outcome,
    await_ack: extern "C" fn() -> Outcome,
}

impl C {
    /// The folder that `cargo xtask c-sdk` wrote, which `cargo xtask bench` names.
    pub fn sdk() -> Option<PathBuf> {
        env::var_os("TENSORLEND_BENCH_C_SDK").map(Into::into)
    }

    fn compile(folder: &Path) -> Result<PathBuf> {
        let (sdk, source) = (Self::sdk().context("no SDK is named")?, folder.join("link.c"));
        fs::write(&source, include_str!("c.c"))?;
        let (library, mut cc) = (folder.join("link.so"), Command::new("cc"));
        cc.args(["-O2", "-shared", "-fPIC", "-o"]).args([&library, &source]);
        cc.arg("-I").arg(sdk.join("include")).arg(sdk.join("lib/libtensorlend.so"));
        cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(sdk.join("lib"));
        ensure!(cc.status().context("starting cc")?.success(), "{cc:?} failed");
        Ok(library)
    }
}

#[inline]
fn check(outcome: Outcome) -> Result<()> {
    if !outcome.is_null() {
        // SAFETY: the text is `tl_last_error`'s, which ends in NUL.
        bail!("{}", unsafe { CStr::from_ptr(outcome) }.to_string_lossy());
    }
    Ok(())
}

impl Link for C {
    fn open(job: &Job) -> Result<Self> {
        let spin_us = match job.work.wait {
            Wait::Spin => TIMEOUT.as_micros() as i64,
            Wait::Park => 0,
            Wait::Default => -1,
        };
        let path = CString::new(job.directory.join("socket").into_os_string().into_vec())?;
        // The job's directory is in /dev/shm, which may forbid running code.
        let folder = tempfile::tempdir()?;
        // SAFETY: the library is c.c, whose functions have these types, and it is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(Library::new(Self::compile(folder.path())?)?);
            let open: unsafe extern "C" fn(*const c_char, bool, i64, i64) -> Outcome =
                *library.get("link_open")?;
            let listens = job.role == Role::Producer;
            check(open(path.as_ptr(), listens, spin_us, TIMEOUT.as_millis() as i64))?;
            Ok(Self {
                send: *library.get("link_send")?,
                receive: *library.get("link_receive")?,
                ack: *library.get("link_ack")?,
                await_ack: *library.get("link_await_ack")?,
            })
        }
    }

    #[inline]
    fn send(&mut self, len: usize, fill: Option<u8>) -> Result<()> {
        check((self.send)(len as i64, fill.map_or(-1, c_int::from)))
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        fn caller_of<F: FnMut(Seen<'_>)>(_: &F) -> Look {
            call::<F>
        }
        unsafe extern "C" fn call<F>(look: *mut c_void, bytes: *const u8, len: usize)
        where
            F: FnMut(Seen<'_>),
        {
            // SAFETY: c.c passes on the closure's address, with the bytes of a tensor that it holds.
            unsafe { (*look.cast::<F>())(slice::from_raw_parts(bytes, len).into()) }
        }
        // SAFETY: the function is the one for this closure, which outlives the call.
        check(unsafe { (self.receive)(caller_of(&look), (&raw mut look).cast()) })
    }

    #[inline]
    fn ack(&mut self) -> Result<()> {
        check((self.ack)())
    }

    #[inline]
    fn await_ack(&mut self) -> Result<()> {
        check((self.await_ack)())
    }
}
