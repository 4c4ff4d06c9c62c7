//! Stream order by cross-process events, in place of a wait on the sender's host.
//!
//! A *signal* is one recording of a pooled event, with a serial number. The sender publishes in the
//! ring how many signals have finished. That count outlives the sender, which its events do not, so
//! a receiver can tell a dead sender's finished work from work that will never run.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use storage_core::backend::{Event, Exported};
use storage_core::internal::{Reader, Writer, catch_panic};
use storage_core::{Device, Stream, Uuid};
use storage_os::{Backoff, PerProcess, lock, schedule};

use crate::connection::endpoint::Endpoint;
use crate::connection::packet::Packet;
use crate::connection::record::Signal;
use crate::{Error, Message, Result};

/// With this many events in use, a send waits on the host.
const MAX_EVENTS: usize = 64;
/// How long events outlive their connection, for a receiver that was about to wait on one.
const GRACE: Duration = Duration::from_secs(1);
/// How long closing waits for device work. A driver that has failed never says that it is done.
const LONGEST_DRAIN: Duration = Duration::from_secs(30);

/// Each sender whose signals have not all finished has a clone of this.
fn busy_senders() -> &'static Arc<()> {
    static BUSY: PerProcess<Arc<()>> = PerProcess::new();
    BUSY.get_or_init(Arc::default)
}

/// Whether a message would be lost if this process ended now.
pub fn has_unfinished_sends() -> bool {
    Arc::strong_count(busy_senders()) > 1
}

/// Waits as closing every connection would, for an exit that closes none.
pub fn finish_sends() {
    let (deadline, mut pauses) = (Instant::now() + LONGEST_DRAIN, Backoff::default());
    while has_unfinished_sends() && pauses.sleep(Some(deadline)) {}
}

struct PooledEvent {
    device: Device,
    event: Box<dyn Event>,
    /// The serial number of the event's latest recording.
    serial: u64,
}

/// The sender's events, by the numbers of the packets that took them to the peer.
#[derive(Default)]
pub(crate) struct OwnEvents {
    events: BTreeMap<u64, PooledEvent>,
    /// Signals whose work has not finished, oldest first.
    running: VecDeque<Signal>,
    last_serial: u64,
}

impl Endpoint {
    /// Records an event after the work on `stream`. `None` if the caller has to wait on the host.
    pub fn record_signal(&self, device: Device, stream: Stream) -> Result<Option<Signal>> {
        let mut own = lock(&self.own_events);
        // An event whose recording has finished can be used again. A receiver that still waits on
        // it then waits for the later recording, which is safe.
        let finished = self.out_ring.get().finished_signals();
        let idle = own.events.iter().find(|(_, it)| it.device == device && it.serial <= finished);
        let idle = idle.map(|(&number, _)| Ok(Some(number)));
        let Some(event) = idle.unwrap_or_else(|| own.add(self, device))? else { return Ok(None) };
        let signal = Signal { event, serial: own.last_serial + 1 };
        let Some(pooled) = own.events.get_mut(&event) else { return Ok(None) };
        pooled.event.record(stream)?;
        (pooled.serial, own.last_serial) = (signal.serial, signal.serial);
        own.running.push_back(signal);
        let is_polled = own.running.len() > 1;
        drop(own);
        // Work that is done already must not be lost if this process is killed right after.
        if self.publish_signals()
            && !is_polled
            && let Some(this) = self.this.upgrade()
        {
            // The task keeps the socket open, which tells the peer that the work may yet finish.
            let (mut pauses, counted) = (Backoff::default(), busy_senders().clone());
            let first_pause = pauses.step();
            let publish = move || {
                let _counted = &counted;
                this.publish_signals().then(|| pauses.step())
            };
            schedule(first_pause, publish)
                .map_err(|cause| Error::os("starting a thread", cause))?;
        }
        Ok(Some(signal))
    }

    /// Publishes which signals have finished. True while some have not.
    fn publish_signals(&self) -> bool {
        let mut own = lock(&self.own_events);
        while let Some(&Signal { event, serial }) = own.running.front()
            && own.events.get(&event).is_none_or(|pooled| pooled.event.is_done())
        {
            self.out_ring.get().finish_signals(serial);
            own.running.pop_front();
        }
        !own.running.is_empty()
    }

    /// How many of its signals the peer has published as finished.
    fn peers_finished_signals(&self) -> u64 {
        self.in_ring.get().map_or(0, |ring| ring.get().finished_signals())
    }

    /// Waits for the work behind every signal, so that an orderly exit loses no message.
    pub fn drain_signals(&self) {
        let (deadline, mut pauses) = (Instant::now() + LONGEST_DRAIN, Backoff::default());
        while self.publish_signals() && !self.is_peer_gone() && pauses.sleep(Some(deadline)) {}
    }
}

impl OwnEvents {
    /// Sends the peer a new event, and returns its number. `None` if the route has none to give.
    fn add(&mut self, endpoint: &Endpoint, device: Device) -> Result<Option<u64>> {
        let destination = endpoint.destination(device, None)?;
        let best = destination.routes.best().filter(|_| self.events.len() < MAX_EVENTS);
        let Some((route, importer)) = best else { return Ok(None) };
        let Ok(Some(event)) = route.create_event(device) else { return Ok(None) };
        let Ok(exported) = event.export(importer) else { return Ok(None) };
        let mut bytes = Vec::new();
        bytes.put_bytes(device.backend().as_bytes());
        bytes.put_bytes(&device.info()?.uuid.0);
        bytes.put_bytes(route.name().as_bytes());
        bytes.put_bytes(&exported.bytes);
        let number =
            endpoint.send_numbered(&Packet::Event { event: &bytes }, &exported.descriptors)?;
        self.events.insert(number, PooledEvent { device, event, serial: 0 });
        Ok(Some(number))
    }
}

impl Drop for OwnEvents {
    fn drop(&mut self) {
        if !self.events.is_empty() {
            let mut events = std::mem::take(&mut self.events);
            let _ = schedule(GRACE, move || {
                events.clear();
                None
            });
        }
    }
}

/// The receiver's copies of the sender's events.
#[derive(Default)]
pub(crate) struct PeerEvents {
    events: BTreeMap<u64, (Device, Box<dyn Event>)>,
    /// Some event has to be waited for on the host, or could not be opened.
    pub needs_host_wait: bool,
}

impl PeerEvents {
    /// An event that cannot be opened is left out, and its signals are waited for on the host.
    pub fn import(&mut self, number: u64, bytes: &[u8], descriptors: Vec<OwnedFd>) -> Result<()> {
        let mut reader = Reader::new(bytes, "event");
        let (backend, uuid) = (reader.get_str()?, Uuid(reader.get_array()?));
        let (route, exported) = (reader.get_str()?, reader.get_bytes()?.to_vec());
        let imported = catch_panic(backend, "importing an event", || -> Result<_> {
            let (device, exported) =
                (Device::from_uuid(backend, uuid)?, Exported::new(exported, descriptors));
            Ok((device, device.route(route)?.import_event(device, exported)?))
        });
        self.needs_host_wait |= imported.as_ref().map_or(true, |(_, event)| event.waits_on_host());
        self.events.extend(imported.ok().map(|event| (number, event)));
        Ok(())
    }

    /// Whether the work behind `signals` has finished. An event that the host waits for can say so
    /// before the sender does, who may be stopped.
    pub fn have_finished(&self, endpoint: &Endpoint, signals: &[Signal]) -> bool {
        let finished = endpoint.peers_finished_signals();
        let is_done = |(_, event): &(_, Box<dyn Event>)| event.waits_on_host() && event.is_done();
        signals
            .iter()
            .all(|it| it.serial <= finished || self.events.get(&it.event).is_some_and(is_done))
    }

    /// Orders the caller's `streams`, or the default ones, after the work behind `signals`, and
    /// records them on the message's storages. False if an event cannot be waited on here; the
    /// message is then held back until the sender's work has finished.
    #[cold]
    pub fn order(
        &self,
        endpoint: &Endpoint,
        message: &Message,
        signals: &[Signal],
        streams: &[(Device, Stream)],
    ) -> Result<bool> {
        let stream_of = |device| {
            streams.iter().find(|(of, _)| *of == device).map_or(Stream::DEFAULT, |&(_, it)| it)
        };
        for tensor in &message.tensors {
            tensor.storage().record_stream(stream_of(tensor.device()));
        }
        let order = |(device, event): &(_, Box<dyn Event>)| {
            if event.waits_on_host() {
                event.is_done()
            } else {
                event.wait(stream_of(*device)).is_ok()
            }
        };
        for signal in
            signals.iter().filter(|signal| signal.serial > endpoint.peers_finished_signals())
        {
            if endpoint.ask_if_peer_is_gone() {
                // The sender is dead, so this second look at its count is final.
                if signal.serial > endpoint.peers_finished_signals() {
                    return Err(Error::Unfinished);
                }
            } else if !self.events.get(&signal.event).is_some_and(order) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
