//! Streams, the work that goes on them, and events.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUipcEventHandle};
use cudarc::driver::sys::{CUresult, CUstream, CUstream_flags};

use super::{Context, IpcHandle, Result};

/// A stream that somebody else keeps alive.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RawStream {
    pub context: Context,
    raw: CUstream,
    /// It is the legacy stream in place of some thread's own. That thread's work comes before
    /// whatever is queued here next, but a query need not see it.
    pub is_per_thread: bool,
}

// SAFETY: the driver's handles belong to the process, and its calls are thread-safe.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

impl Context {
    /// The stream `raw`, with its own context. A default stream is this context's.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream that outlives every use of the result.
    pub unsafe fn stream(self, raw: CUstream) -> Result<RawStream> {
        const PER_THREAD: usize = 2;
        // Any thread may use the result. The legacy stream is ordered with every thread's own.
        if raw.addr() <= PER_THREAD {
            let is_per_thread = raw.addr() == PER_THREAD;
            return Ok(RawStream { context: self, raw: ptr::null_mut(), is_per_thread });
        }
        let mut owner = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        self.run(|driver| unsafe { call!(driver, cuStreamGetCtx(raw, &mut owner)) })?;
        Ok(RawStream {
            context: Self { driver: self.driver, raw: owner },
            raw,
            is_per_thread: false,
        })
    }

    /// A stream that is not ordered with the legacy one.
    pub fn create_stream(self) -> Result<OwnedStream> {
        let (mut raw, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local.
        self.run(|driver| unsafe { call!(driver, cuStreamCreate(&mut raw, flags)) })?;
        Ok(OwnedStream(RawStream { context: self, raw, is_per_thread: false }))
    }

    pub fn create_event(self, is_interprocess: bool) -> Result<Event> {
        let reach = if is_interprocess { CUevent_flags::CU_EVENT_INTERPROCESS as u32 } else { 0 };
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 | reach;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.run(|driver| unsafe { call!(driver, cuEventCreate(&mut raw, flags)) })?;
        Ok(Event { context: self, raw })
    }

    pub fn open_event(self, handle: IpcHandle) -> Result<Event> {
        let handle = CUipcEventHandle { reserved: bytemuck::cast(handle) };
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        self.run(|driver| unsafe { call!(driver, cuIpcOpenEventHandle(&mut raw, handle)) })?;
        Ok(Event { context: self, raw })
    }
}

fn is_ready(query: Result<()>) -> Result<bool> {
    match query {
        Err(fault) if fault.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

type HostWork = Box<dyn FnOnce() + Send>;

impl RawStream {
    pub fn as_raw(self) -> CUstream {
        self.raw
    }

    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_ready(self.context.run(|driver| unsafe { call!(driver, cuStreamQuery(self.raw)) }))
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.run(|driver| unsafe { call!(driver, cuStreamSynchronize(self.raw)) })
    }

    pub fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        self.context
            .run(|driver| unsafe { call!(driver, cuStreamWaitEvent(self.raw, event.raw, 0)) })
    }

    /// Holds up later work until `work`, which must not call the driver, has run.
    pub fn launch(self, work: HostWork) -> Result<()> {
        unsafe extern "C" fn run(work: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this at most once.
            (unsafe { Box::from_raw(work.cast::<HostWork>()) })();
        }
        let work = Box::into_raw(Box::new(work));
        // SAFETY: the stream is alive, and `run` takes that pointer.
        let launched = self.context.run(|driver| unsafe {
            call!(driver, cuLaunchHostFunc(self.raw, Some(run), work.cast()))
        });
        // SAFETY: after an error the driver does not have the box.
        launched.inspect_err(|_| drop(unsafe { Box::from_raw(work) }))
    }

    /// # Safety
    ///
    /// Both ranges must stay valid, and otherwise untouched, until the copy has run.
    pub unsafe fn upload(self, to: u64, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.run(|driver| unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.raw))
        })
    }

    /// # Safety
    ///
    /// As for [`RawStream::upload`].
    pub unsafe fn download(self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.run(|driver| unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.raw))
        })
    }

    /// # Safety
    ///
    /// As for [`RawStream::upload`].
    pub unsafe fn copy(self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context
            .run(|driver| unsafe { call!(driver, cuMemcpyDtoDAsync_v2(to, from, len, self.raw)) })
    }

    /// # Safety
    ///
    /// The range must stay valid until the fill has run.
    pub unsafe fn fill(self, to: u64, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context
            .run(|driver| unsafe { call!(driver, cuMemsetD8Async(to, byte, len, self.raw)) })
    }
}

pub(crate) struct OwnedStream(RawStream);

impl Deref for OwnedStream {
    type Target = RawStream;

    fn deref(&self) -> &RawStream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: we own the stream. Its queued work still runs.
        let _ = self.context.run(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.raw)) });
    }
}

pub(crate) struct Event {
    pub context: Context,
    raw: CUevent,
}

// SAFETY: the driver's handles belong to the process, and its calls are thread-safe.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// The stream must be of the event's context.
    pub fn record(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        self.context.run(|driver| unsafe { call!(driver, cuEventRecord(self.raw, stream.raw)) })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        is_ready(self.context.run(|driver| unsafe { call!(driver, cuEventQuery(self.raw)) }))
    }

    pub fn export(&self) -> Result<IpcHandle> {
        let mut handle = CUipcEventHandle { reserved: [0; 64] };
        let Self { context, raw } = *self;
        // SAFETY: the event is alive, and the pointer is to a local.
        context.run(|driver| unsafe { call!(driver, cuIpcGetEventHandle(&mut handle, raw)) })?;
        Ok(bytemuck::cast(handle.reserved))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event. A recording that is still pending completes all the same.
        let _ = self.context.run(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.raw)) });
    }
}
