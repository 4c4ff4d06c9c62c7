//! A back end's description of itself to the suite.

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use storage_channel::{Options, STAGED_ROUTE};
use storage_core::{Device, PoolBuilder, Storage, StorageMut, Stream};

use crate::Outcome;

/// A value that adopted memory must drop when the memory is freed.
pub type Owner = Box<dyn Send + Sync>;

pub(crate) type Variable = (OsString, OsString);
pub(crate) type Adopter = Arc<dyn Fn(Device, usize, Owner) -> Outcome<StorageMut> + Send + Sync>;
type Adjust<T> = Arc<dyn Fn(T) -> T + Send + Sync>;
type Measure = Arc<dyn Fn(Device) -> Outcome<usize> + Send + Sync>;

/// How the suite queues work on a device. No method waits for the work.
pub trait Streams: Send + Sync + 'static {
    /// Creates a stream that lasts as long as the process, and if possible is not the default one.
    fn create(&self, device: Device) -> Outcome<Stream>;

    /// Holds up later work on `stream` until `wait` returns. `wait` must run on another thread.
    fn block(&self, device: Device, stream: Stream, wait: Box<dyn FnOnce() + Send>) -> Outcome;

    /// Queues work that sets every byte of `storage`, whose length is a multiple of 4, to `byte`.
    /// It must not keep a clone of the storage. The suite calls `record_stream` itself.
    fn fill(&self, storage: &Storage, stream: Stream, byte: u8) -> Outcome;
}

/// One back end in one configuration. Its closures run only in the processes that cases start.
#[derive(Clone)]
#[must_use]
pub struct Enrolment {
    pub(crate) name: String,
    pub(crate) device: String,
    pub(crate) route: String,
    pub(crate) set_up: Arc<dyn Fn() -> Outcome + Send + Sync>,
    pub(crate) command: Option<Vec<OsString>>,
    pub(crate) environment: Vec<Variable>,
    pub(crate) options: Adjust<Options>,
    pub(crate) pool: Adjust<PoolBuilder>,
    pub(crate) streams: Option<Arc<dyn Streams>>,
    pub(crate) has_device_events: bool,
    pub(crate) waits_on_host: bool,
    pub(crate) adoption: Option<Adopter>,
    pub(crate) unexportable: Option<Adopter>,
    pub(crate) second_device: Option<String>,
    pub(crate) reordering: Option<Variable>,
    pub(crate) hiding: Option<Variable>,
    pub(crate) memory_in_use: Option<Measure>,
    pub(crate) forbidden_output: Vec<String>,
    pub(crate) known_failures: Vec<(String, String)>,
    pub(crate) skipped: Vec<(String, String)>,
    pub(crate) if_absent: Option<String>,
}

impl Enrolment {
    /// Cases are called `<name>::<case>`. They run on `device`, such as `"npu:0"`, and expect its
    /// tensors to cross by `route`: [`STAGED_ROUTE`] for a back end that cannot share.
    pub fn new(name: &str, device: &str, route: &str) -> Self {
        Self {
            name: name.into(),
            device: device.into(),
            route: route.into(),
            set_up: Arc::new(|| Ok(())),
            command: None,
            environment: Vec::new(),
            options: Arc::new(|options| options),
            pool: Arc::new(|pool| pool),
            streams: None,
            has_device_events: false,
            waits_on_host: false,
            adoption: None,
            unexportable: None,
            second_device: None,
            reordering: None,
            hiding: None,
            memory_in_use: None,
            forbidden_output: Vec::new(),
            known_failures: Vec::new(),
            skipped: Vec::new(),
            if_absent: None,
        }
    }

    /// Runs first in each process, to register the back end.
    pub fn set_up(self, set_up: impl Fn() -> Outcome + Send + Sync + 'static) -> Self {
        Self { set_up: Arc::new(set_up), ..self }
    }

    /// Starts each process with this program and arguments, which must lead to
    /// [`Suite::new`](crate::Suite::new). The default is the running program with its arguments.
    pub fn command(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { command: Some(words.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets an environment variable in each process.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Adjusts the options of every connection and queue, such as to force a route.
    pub fn options(self, adjust: impl Fn(Options) -> Options + Send + Sync + 'static) -> Self {
        Self { options: Arc::new(adjust), ..self }
    }

    /// Adjusts every pool on the device, such as to allocate for a forced route.
    pub fn pool(self, adjust: impl Fn(PoolBuilder) -> PoolBuilder + Send + Sync + 'static) -> Self {
        Self { pool: Arc::new(adjust), ..self }
    }

    /// Adds the cases on stream order.
    pub fn streams(self, streams: impl Streams) -> Self {
        Self { streams: Some(Arc::new(streams)), ..self }
    }

    /// Turns `device_events` on for every connection and, given [`Enrolment::streams`], adds the
    /// cases on sends that do not wait.
    pub fn device_events(self) -> Self {
        Self { has_device_events: true, ..self }
    }

    /// [`Enrolment::device_events`], for events that the receiver's host waits for: see
    /// [`Event::waits_on_host`](storage_core::backend::Event::waits_on_host).
    pub fn device_events_waited_on_host(self) -> Self {
        Self { waits_on_host: true, ..self.device_events() }
    }

    /// Adds the cases on adoption. `adopt` takes that many bytes from the vendor's own allocator
    /// and adopts them, in such a way that the [`Owner`] is dropped when they are given back.
    pub fn adoption(
        self,
        adopt: impl Fn(Device, usize, Owner) -> Outcome<StorageMut> + Send + Sync + 'static,
    ) -> Self {
        Self { adoption: Some(Arc::new(adopt)), ..self }
    }

    /// Like [`Enrolment::adoption`], for memory that no route can export.
    pub fn unexportable(
        self,
        adopt: impl Fn(Device, usize, Owner) -> Outcome<StorageMut> + Send + Sync + 'static,
    ) -> Self {
        Self { unexportable: Some(Arc::new(adopt)), ..self }
    }

    /// Adds the cases for two devices of the back end.
    pub fn second_device(self, device: &str) -> Self {
        Self { second_device: Some(device.into()), ..self }
    }

    /// Adds the case of a process that, with this variable, has another index for the device.
    pub fn reordered_by(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        Self { reordering: Some((name.into(), value.into())), ..self }
    }

    /// Adds the case of a process that, with this variable, does not see the device.
    pub fn hidden_by(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        Self { hiding: Some((name.into(), value.into())), ..self }
    }

    /// Tells the leak checks how many bytes of the device are in use. Without it they see only a
    /// process's descriptors and resident memory. Cases run side by side, so count one process's.
    pub fn memory_in_use(
        self,
        gauge: impl Fn(Device) -> Outcome<usize> + Send + Sync + 'static,
    ) -> Self {
        Self { memory_in_use: Some(Arc::new(gauge)), ..self }
    }

    /// Fails any case in which a process prints `text`, such as a validation layer's complaint.
    pub fn forbid_output(mut self, text: &str) -> Self {
        self.forbidden_output.push(text.into());
        self
    }

    /// Declares that the case called `case` fails, and why. It is then an error if it passes.
    pub fn known_failure(mut self, case: &str, reason: &str) -> Self {
        self.known_failures.push((case.into(), reason.into()));
        self
    }

    /// Skips the case called `case`, giving `reason`.
    pub fn skip(mut self, case: &str, reason: &str) -> Self {
        self.skipped.push((case.into(), reason.into()));
        self
    }

    /// Skips the cases, giving `reason`, where the device is missing. By default they fail.
    pub fn skip_if_absent(self, reason: &str) -> Self {
        Self { if_absent: Some(reason.into()), ..self }
    }

    /// The prefix of the names of this enrolment's cases.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_host(&self) -> bool {
        self.device.split(':').next() == Some(Device::CPU.backend())
    }

    pub(crate) fn is_zero_copy(&self) -> bool {
        self.route != STAGED_ROUTE
    }
}

impl fmt::Debug for Enrolment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Enrolment({}: {} by {})", self.name, self.device, self.route)
    }
}
