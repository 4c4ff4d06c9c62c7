//! One attempt to receive: control packets from the socket, then a record from the ring.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use storage_core::internal::{LeaseReceiver, Reader, received_handle};
use storage_core::{Device, Error as CoreError, Stream};
use storage_os::{CloseOnFork, ForkGuard, delay_fork, failpoint};

use super::devices::held_back::HeldBack;
use super::devices::staging::Chunk;
use super::devices::stream_order::PeerEvents;
use super::devices::worker::{Job, Worker};
use super::endpoint::Endpoint;
use super::maintenance::Thread;
use super::packet::{self, Packet};
use super::record::{FLAG_BITS, HAS_DEVICE_PART, Signal};
use super::record_decoder::RecordDecoder;
use crate::ring::{MappedRing, Overlong, Progress, Role, Waiters};
use crate::routes::Cause;
use crate::{Error, Message, Result, socket};

/// How long a driver may refuse an import before the connection ends. It may only lack memory.
const LONGEST_REFUSAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Inbound {
    pub read: Progress,
    /// In a topic: the length of the record at `read`, once it is claimed and in `record`.
    pub claimed: Option<usize>,
    /// In a topic: how many records the publisher has taken back.
    pub taken_back: u64,
    decoder: RecordDecoder,
    pub events: PeerEvents,
    pub held_back: HeldBack,
    /// How many numbered packets have been handled.
    packets_seen: u64,
    /// Since when a driver has been refusing the packet at the head of the socket.
    refused_since: Option<Instant>,
    /// Segments to forget, each with the count of records after which that is due.
    forgets: Vec<(u64, u32)>,
    pub record: Vec<u64>,
}

impl Inbound {
    /// Fills the empty `message` with the next one, if it has arrived. After a shortage, such as
    /// the descriptor limit, the message is still in the ring.
    #[inline]
    pub fn try_recv(
        &mut self,
        endpoint: &Endpoint,
        streams: &[(Device, Stream)],
        message: &mut Message,
    ) -> Result<bool> {
        // This is read before the ring, so that every record sent before the end is in view.
        let is_over = endpoint.is_input_over();
        if is_over && (endpoint.has_fault() || endpoint.receiver_closed.load(Acquire)) {
            return Err(endpoint.last_error());
        }
        if endpoint.in_ring.get().is_none() {
            self.read_packets(endpoint, Thread::Own)?;
        }
        let has_arrived = match endpoint.in_ring.get() {
            _ if self.held_back.message.is_some() => {
                let signals;
                (*message, signals) = self.held_back.message.take().unwrap_or_default();
                self.order(endpoint, message, signals, streams)?
            }
            Some(ring) => match self.take_record(endpoint, ring, message)? {
                Some(signals) if signals.is_empty() && streams.is_empty() => true,
                Some(signals) => self.order(endpoint, message, signals, streams)?,
                None => false,
            },
            None => false,
        };
        if is_over || !self.forgets.is_empty() {
            self.drop_unneeded(endpoint);
        }
        if endpoint.doorbell.get().is_some() {
            self.update_doorbell(endpoint);
        }
        if is_over && !has_arrived && self.held_back.message.is_none() {
            Err(endpoint.last_error())
        } else {
            Ok(has_arrived)
        }
    }

    /// Fills `message` from the next record, and returns its signals. `None` if there is no record.
    #[inline]
    fn take_record(
        &mut self,
        endpoint: &Endpoint,
        ring: &MappedRing,
        message: &mut Message,
    ) -> Result<Option<Vec<Signal>>> {
        let ring = ring.get();
        let record = if endpoint.is_subscriber() {
            let Some(len) = self.claim_record(endpoint, ring) else { return Ok(None) };
            &bytemuck::cast_slice(&self.record)[..len]
        } else {
            match ring.peek(self.read, &mut self.record) {
                Ok(Some(record)) => record,
                Ok(None) => return Ok(None),
                Err(Overlong(len)) => return Err(refuse_overlong(endpoint, len)),
            }
        };
        failpoint("record peeked");
        let mut reader = Reader::new(record, "message");
        let start: u64 = reader.get().map_err(|error| endpoint.fail(error.into()))?;
        let (len, rest) = (record.len(), record.len() - reader.rest().len()..record.len());
        if start >> FLAG_BITS > self.packets_seen || start & HAS_DEVICE_PART != 0 {
            self.catch_up(endpoint, start)?;
        }
        let (rest, mut signals) = (&bytemuck::cast_slice(&self.record)[rest], Vec::new());
        let decoded =
            self.decoder.decode(&endpoint.last_accepted, (start, rest), message, &mut signals);
        decoded.map_err(|error| fail_unless_shortage(endpoint, error.into()))?;
        if self.claimed.take().is_some() {
            self.move_to(endpoint, self.read.after(len));
            ring.claims().prefetch(self.read);
            return Ok(Some(signals));
        }
        self.move_to(endpoint, ring.consume(self.read, len));
        failpoint("record consumed");
        endpoint.wake_writer(ring);
        Ok(Some(signals))
    }

    /// For `poll`: holds the next message back if its device work may have to be waited for, since
    /// only its decoded signals can tell.
    pub fn look_ahead(&mut self, endpoint: &Endpoint) -> Result<()> {
        let ring = endpoint.in_ring.get().filter(|_| !endpoint.is_input_over());
        let Some(ring) = ring.filter(|_| self.held_back.message.is_none()) else { return Ok(()) };
        let Ok(Some(record)) = ring.get().peek(self.read, &mut self.record) else { return Ok(()) };
        if Reader::new(record, "message").get::<u64>()? & HAS_DEVICE_PART == 0 {
            return Ok(());
        }
        self.read_packets(endpoint, Thread::Own)?;
        let mut message = Message::default();
        if self.events.needs_host_wait
            && let Some(signals) = self.take_record(endpoint, ring, &mut message)?
        {
            let is_due = self.events.have_finished(endpoint, &signals);
            self.held_back.message = Some((message, signals));
            self.held_back.announce(endpoint, Some(is_due));
            self.update_doorbell(endpoint);
        }
        Ok(())
    }

    /// Orders the caller's streams after the sender's work, or else holds the message back.
    #[cold]
    fn order(
        &mut self,
        endpoint: &Endpoint,
        message: &mut Message,
        signals: Vec<Signal>,
        streams: &[(Device, Stream)],
    ) -> Result<bool> {
        let is_ordered = self.events.order(endpoint, message, &signals, streams);
        let must_wait = matches!(is_ordered, Ok(false));
        self.held_back.message = must_wait.then(|| (std::mem::take(message), signals));
        self.held_back.announce(endpoint, must_wait.then_some(false));
        is_ordered
    }

    /// Handles the packets that the record with `start` depends on.
    #[cold]
    fn catch_up(&mut self, endpoint: &Endpoint, start: u64) -> Result<()> {
        let packets = start >> FLAG_BITS;
        // A packet beyond those that are needed must not hold a message up.
        if self.packets_seen < packets
            && let Err(error) = self.read_packets(endpoint, Thread::Own)
            && self.packets_seen < packets
        {
            return Err(error);
        }
        let worker = self.decoder.worker.as_ref().filter(|_| start & HAS_DEVICE_PART != 0);
        worker.map_or(Ok(()), |worker| worker.catch_up(packets))?;
        // Packets and uploads are skipped once another thread has closed the receiver. The record
        // may then name what is missing, through no fault of the peer.
        if endpoint.receiver_closed.load(Acquire) { Err(endpoint.last_error()) } else { Ok(()) }
    }

    /// Handles every packet in the socket. A packet whose error may pass stays there.
    #[cold]
    fn read_packets(&mut self, endpoint: &Endpoint, thread: Thread) -> Result<()> {
        let socket = endpoint.socket.fd()?;
        if !endpoint.learn_peer(socket)? {
            return Ok(());
        }
        let mut bytes = [0; packet::MAX_LEN];
        // A socket holds far fewer packets, so only a peer that floods it is cut short.
        for _ in 0..4096 {
            if endpoint.has_fault() {
                return Err(endpoint.last_error());
            }
            if thread == Thread::Shared && endpoint.maintenance.uses_devices() {
                break;
            }
            let guard = delay_fork();
            let handled = match socket::peek(socket, &mut bytes) {
                Ok(Some((len, descriptors))) => {
                    self.handle(endpoint, &bytes[..len], guard, descriptors)
                }
                Ok(None) => return Ok(()),
                Err(Error::Closed) => {
                    endpoint.report_hang_up();
                    endpoint.mark_peer_gone();
                    endpoint.wake_local();
                    return Ok(());
                }
                Err(error) => Err(error),
            };
            match handled {
                Ok(()) => self.refused_since = None,
                Err(error)
                    if Cause::of(&error) == Cause::Driver
                        && self.refused_since.get_or_insert_with(Instant::now).elapsed()
                            < LONGEST_REFUSAL =>
                {
                    return Err(error);
                }
                Err(error) => return Err(fail_unless_shortage(endpoint, error)),
            }
            failpoint("control packet handled");
            socket::discard(socket);
            self.acknowledge_packets(endpoint);
        }
        endpoint.maintenance.request();
        Ok(())
    }

    /// Tells a publisher, which may be waiting for it, that its packets have been read. Those
    /// without a number count too, since they may be what has filled the socket.
    fn acknowledge_packets(&self, endpoint: &Endpoint) {
        if let Some(ring) = endpoint.in_ring.get().filter(|_| endpoint.is_subscriber()) {
            ring.get().claims().set_packets_read(self.packets_seen);
            endpoint.post(&Packet::Wake, Vec::new());
        }
    }

    /// `guard` keeps a child from inheriting `descriptors`, and is declared first so that it
    /// outlives them. It is dropped before any driver call.
    fn handle(
        &mut self,
        endpoint: &Endpoint,
        bytes: &[u8],
        guard: ForkGuard,
        descriptors: Vec<OwnedFd>,
    ) -> Result<()> {
        let only = |descriptors: Vec<OwnedFd>| match <[_; 1]>::try_from(descriptors) {
            Ok([fd]) => Ok(fd),
            Err(all) => Err(CoreError::malformed("packet", format!("{} descriptors", all.len()))),
        };
        match Packet::read(bytes, endpoint.in_ring.get().is_none())? {
            Some(Packet::Hello { cells, device_map }) => {
                endpoint.peer_map.read(device_map)?;
                let ring = MappedRing::open(only(descriptors)?.as_fd(), cells)?;
                let is_publishers =
                    matches!(ring.get().claims().role(), Some(Role::Publisher { .. }));
                if endpoint.is_subscriber() && !is_publishers {
                    let reason = "it listens for connections, or publishes by another version";
                    return Err(CoreError::malformed("topic", reason).into());
                }
                if is_publishers && endpoint.options.role.is_none() {
                    let reason = "it publishes a topic, so subscribe to it";
                    return Err(CoreError::malformed("connection", reason).into());
                }
                endpoint.in_ring.get_or_init(|| ring);
                self.update_doorbell(endpoint);
                if self.is_ready(endpoint) {
                    endpoint.press_doorbell();
                }
                endpoint.wake_local();
            }
            Some(Packet::Refused { user }) => return Err(Error::Refused { user, by: "listener" }),
            Some(Packet::Segment { .. } | Packet::Event { .. } | Packet::Chunk { .. })
                if endpoint.receiver_closed.load(Acquire) => {}
            Some(Packet::Segment { descriptor }) => {
                let descriptors: Vec<_> = descriptors.into_iter().map(CloseOnFork::new).collect();
                drop(guard);
                let fds = descriptors.iter().map(CloseOnFork::fd).collect::<Result<Vec<_>, _>>()?;
                self.decoder
                    .leases
                    .insert(self.packets_seen, LeaseReceiver::open(descriptor, &fds)?);
                self.packets_seen += 1;
            }
            Some(Packet::Event { event }) => {
                drop(guard);
                self.events.import(self.packets_seen, event, descriptors)?;
                self.packets_seen += 1;
            }
            Some(Packet::Chunk { chunk }) => {
                let chunk = Chunk::read(self.packets_seen, chunk, descriptors)?;
                self.submit(endpoint, Job::Upload(chunk))?;
                self.packets_seen += 1;
            }
            Some(Packet::Abort { transfer }) => self.submit(endpoint, Job::Abort { transfer })?,
            // A working peer forgets each segment once. Ignoring the excess bounds the list.
            Some(Packet::Forget { .. }) if self.forgets.len() >= self.decoder.leases.len() => {}
            Some(Packet::Forget { segment, after }) => {
                let lease =
                    self.decoder.leases.get(&segment).filter(|_| after != self.read.records);
                lease.inspect(|lease| lease.note_sender_done());
                self.forgets.push((segment, after));
            }
            Some(Packet::Doorbell) => drop(endpoint.peer_doorbell.set(only(descriptors)?)),
            Some(Packet::Propose { id, proposal }) => {
                endpoint.maintenance.note_device_use();
                self.submit(endpoint, Job::Answer { id, proposal: proposal.to_vec() })?;
            }
            Some(Packet::Probe { id, handle }) => {
                let handle = received_handle(handle, descriptors);
                self.submit(endpoint, Job::Probe { id, handle })?;
            }
            Some(Packet::Answer { id, answer }) => endpoint.deliver_answer(id, answer),
            Some(Packet::Wake) => {
                // The I/O thread hears nothing of a packet that another thread has read first.
                endpoint.wake_tasks();
                if self.is_ready(endpoint) {
                    endpoint.press_doorbell();
                }
            }
            None => {}
        }
        Ok(())
    }

    fn submit(&mut self, endpoint: &Endpoint, job: Job) -> Result<()> {
        let start = || Worker::start(endpoint.this.clone());
        let worker = self.decoder.worker.take().map_or_else(start, Ok)?;
        Ok(self.decoder.worker.insert(worker).submit(job)?)
    }

    /// Unmaps the segments in a forked child, and forgets what belongs to threads and drivers.
    pub fn reset_in_child(&mut self) {
        std::mem::forget((self.decoder.worker.take(), std::mem::take(&mut self.events)));
        *self = Self::default();
    }

    pub fn has_record(&self, endpoint: &Endpoint) -> bool {
        endpoint.in_ring.get().is_some_and(|ring| endpoint.has_record_at(ring.get(), self.read))
    }

    /// Whether `try_recv` would return at once, with a message or an error.
    pub fn is_ready(&self, endpoint: &Endpoint) -> bool {
        endpoint.is_input_over()
            || endpoint.held_back.is_due().unwrap_or_else(|| self.has_record(endpoint))
    }

    /// Lets go of the segments that no record can name any more.
    #[cold]
    fn drop_unneeded(&mut self, endpoint: &Endpoint) {
        let records = self.read.records;
        let is_due =
            |&mut (_, after): &mut (u64, u32)| records.wrapping_sub(after).cast_signed() >= 0;
        for (segment, _) in self.forgets.extract_if(.., is_due) {
            self.decoder.leases.remove(&segment);
        }
        let is_unwanted = endpoint.has_fault() || endpoint.receiver_closed.load(Acquire);
        if is_unwanted {
            self.held_back.message = None;
        }
        if is_unwanted || (endpoint.is_input_over() && !self.has_record(endpoint)) {
            self.decoder = RecordDecoder::default();
            self.events = PeerEvents::default();
            self.forgets.clear();
        }
    }

    /// Leaves the doorbell readable exactly while `try_recv` has something to say.
    #[cold]
    pub fn update_doorbell(&self, endpoint: &Endpoint) {
        let Some(doorbell) = endpoint.doorbell.get() else { return };
        if !self.is_ready(endpoint) {
            // The loop is bounded, since a broken peer could press the button for ever.
            (0..1024).take_while(|_| socket::discard(doorbell.polled.as_fd())).for_each(drop);
            if let Some(ring) = endpoint.in_ring.get() {
                ring.get().reader_event().prepare_wait(Waiters::POLLER);
            }
            if self.is_ready(endpoint) {
                endpoint.press_doorbell();
            }
        }
    }

    /// The receiving side's maintenance. Returns false if a packet has to wait.
    pub fn maintain(&mut self, endpoint: &Endpoint, thread: Thread) -> bool {
        // An error is either final and recorded, or comes again at the next `recv`.
        self.read_and_follow_up(endpoint, thread).is_ok() || endpoint.has_fault()
    }

    /// Handles the packets, and then does what they call for. Whoever reads packets outside a
    /// receive must do both, since the I/O thread hears nothing of those that have been read.
    pub fn read_and_follow_up(&mut self, endpoint: &Endpoint, thread: Thread) -> Result<()> {
        let read = self.read_packets(endpoint, thread);
        let is_stuck = read.is_err() && !endpoint.has_fault() && endpoint.in_ring.get().is_none();
        if let Some(ring) = endpoint.in_ring.get().filter(|_| endpoint.is_subscriber()) {
            self.skip_taken_back(endpoint, ring.get());
        }
        self.drop_unneeded(endpoint);
        if endpoint.is_input_over() {
            self.decoder.leases.values().for_each(LeaseReceiver::note_sender_done);
        }
        if let Some(ring) =
            endpoint.in_ring.get().filter(|_| endpoint.receiver_closed.load(Acquire))
        {
            ring.get().writer_event().close();
            failpoint("input closed");
            endpoint.wake_writer(ring.get());
        }
        self.update_doorbell(endpoint);
        if is_stuck || self.is_ready(endpoint) {
            endpoint.press_doorbell();
        }
        read
    }
}

#[cold]
pub(super) fn refuse_overlong(endpoint: &Endpoint, len: usize) -> Error {
    endpoint.fail(CoreError::malformed("ring", format!("a record of {len} bytes")).into())
}

/// A shortage in this process may pass. Any other error ends the connection.
#[cold]
fn fail_unless_shortage(endpoint: &Endpoint, error: Error) -> Error {
    if Cause::of(&error) == Cause::Shortage { error } else { endpoint.fail(error) }
}
