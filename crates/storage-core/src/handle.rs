//! Storages as plain bytes and descriptors, for any transport.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use crate::backend::{Exported, Route};
use crate::faults::Step;
use crate::lease::{Lease, Seat};
use crate::ledger::{LedgerId, OWNER_COLUMN, Phase};
use crate::process::{ForkHook, Generation, PerProcess, Registration};
use crate::process::{delay_fork, lock, on_fork, schedule, try_lock};
use crate::segment::Segment;
use crate::transport::{Loan, Reader, Ticket, WIRE_VERSION, Writer, held_in};
use crate::{Device, Error, Result, Storage};

const MAGIC: &[u8] = b"tlhandle";

/// Storages on their way to another process: bytes, and descriptors to pass with `SCM_RIGHTS`.
///
/// A handle holds its storages until it is opened, for as long as any copy of its descriptors
/// exists, in a process or in a socket. It does not need its exporter alive, and opens once.
pub struct Handle {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Handle {
    /// Exports `storages`, after the work on their streams, by the best route that works in this
    /// process; no importer confirms it. For host memory this takes two
    /// descriptors per segment, however many storages there are.
    pub fn export<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Result<Self> {
        Self::export_where(storages, |device, route| match device.is_host() {
            true => Ok(()),
            false => route.viable(device).map(drop),
        })
    }

    /// Like [`Handle::export`], by the best route against which `allow` gives no reason.
    #[doc(hidden)]
    pub fn export_where<'a>(
        storages: impl IntoIterator<Item = &'a Storage>,
        allow: impl Fn(Device, &dyn Route) -> Result<()>,
    ) -> Result<Self> {
        Self::export_with(storages, |segment| export_by_best_route(segment, &allow))
    }

    /// Like [`Handle::export`], by one route and for a process whose identity for it is `importer`.
    #[doc(hidden)]
    pub fn export_by<'a>(
        storages: impl IntoIterator<Item = &'a Storage>,
        route: &dyn Route,
        importer: Option<&[u8]>,
    ) -> Result<Self> {
        let export = |segment: &Segment| Ticket::export(segment, route, importer);
        Self::export_with(storages, |segment| Ok((route, export(segment)?)))
    }

    fn export_with<'a, 'r, R: Deref<Target = dyn Route + 'r>>(
        storages: impl IntoIterator<Item = &'a Storage>,
        export: impl Fn(&Segment) -> Result<(R, Exported)>,
    ) -> Result<Self> {
        let storages: Vec<_> = storages.into_iter().collect();
        storages.iter().try_for_each(|storage| storage.synchronize())?;
        let (mut tickets, mut loans, mut descriptors) = (Vec::new(), Vec::new(), Vec::new());
        let _delay = delay_fork();
        let mut offers = BTreeMap::new();
        for storage in &storages {
            let (segment, slot) = held_in(storage)?;
            let next = offers.len();
            let (index, offer) = match offers.entry(segment.ledger.id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let (route, exported) = export(segment)?;
                    let (offer, claim) = segment.offers.open(&segment.ledger)?;
                    Ticket::write(
                        segment,
                        claim,
                        (&*route, exported),
                        (&mut tickets, &mut descriptors),
                    );
                    new.insert((next, offer))
                }
            };
            offer.grant(slot);
            loans.put_size(*index);
            Loan::of(storage, slot).write(&mut loans);
        }
        let mut bytes = MAGIC.to_vec();
        bytes.put(WIRE_VERSION.into());
        bytes.put_size(offers.len());
        bytes.extend(tickets);
        bytes.put_size(storages.len());
        bytes.extend(loans);
        Step::HandleExported.reached();
        Ok(Self { bytes, descriptors })
    }

    /// A handle from the parts that arrived. They are checked when it is opened.
    pub fn from_parts(bytes: Vec<u8>, descriptors: Vec<OwnedFd>) -> Self {
        Self { bytes, descriptors }
    }

    /// The parts to send. Close the descriptors once they are sent.
    pub fn into_parts(self) -> (Vec<u8>, Vec<OwnedFd>) {
        (self.bytes, self.descriptors)
    }

    /// The storages, in the order of their export. An error leaves the handle as it was.
    pub fn open(&self) -> Result<Vec<Storage>> {
        Ok(self.open_leases()?.1)
    }

    fn open_leases(&self) -> Result<(Vec<Arc<Lease>>, Vec<Storage>)> {
        let mut reader = Reader::new(&self.bytes, "handle");
        reader.expect_version(MAGIC)?;
        let mut descriptors = self.descriptors.as_slice();
        let tickets = (0..reader.get_count()?).map(|_| Ticket::read(&mut reader, &mut descriptors));
        let tickets: Vec<_> = tickets.collect::<Result<_>>()?;
        let leases: Vec<_> = tickets.iter().map(own_lease).collect::<Result<_>>()?;

        let mut storages = Vec::new();
        for _ in 0..reader.get_count()? {
            let lease = leases.get(reader.get::<usize>()?);
            let lease = lease.ok_or_else(|| reader.malformed("a loan names no segment"))?;
            let loan = Loan::read(&mut reader)?;
            loan.check(&lease.segment)?;
            lease.hold_moved(loan.slot);
            storages.push(loan.into_storage(lease.clone(), Generation::current()));
        }
        reader.finish()?;
        Step::HoldsCounted.reached();
        // If the offers still stand, they kept the bytes until our own holds were counted.
        for (ticket, lease) in tickets.iter().zip(&leases) {
            if !lease.ledger().state(ticket.column).advance(ticket.tenure, Phase::Free) {
                return Err(Error::invalid("handle", "it has been opened before"));
            }
            Step::OfferFreed.reached();
        }
        Ok((leases, storages))
    }
}

fn export_by_best_route(
    segment: &Segment,
    allow: impl Fn(Device, &dyn Route) -> Result<()>,
) -> Result<(Arc<dyn Route>, Exported)> {
    let mut reasons = Vec::new();
    let device = segment.backing.device;
    for route in device.routes()? {
        match allow(device, &*route).and_then(|()| Ticket::export(segment, &*route, None)) {
            Ok(exported) => return Ok((route, exported)),
            Err(error @ Error::DescriptorLimit { .. }) => return Err(error),
            Err(Error::NotLendable { reason }) => {
                reasons.push(format!("{}: {reason}", route.name()))
            }
            Err(error) => reasons.push(format!("{}: {error}", route.name())),
        }
    }
    if reasons.is_empty() {
        reasons.push(format!("{device} has no route"));
    }
    Err(Error::not_lendable(reasons.join("; ")))
}

/// The one lease to which this process moves the holds of every handle into a segment. Keeping
/// each handle's own would cost a mapping and a column per handle.
fn own_lease(ticket: &Ticket<'_>) -> Result<Arc<Lease>> {
    static LEASES: PerProcess<Mutex<BTreeMap<LedgerId, Weak<Lease>>>> = PerProcess::new();
    let leases = LEASES.get_or_init(Mutex::default);
    let id = LedgerId::of(ticket.lease)?;
    if let Some(lease) = lock(leases).get(&id).and_then(Weak::upgrade) {
        return Ok(lease);
    }
    let _delay = delay_fork();
    let segment = ticket.segment()?;
    let seat = Seat::claim(&segment.ledger, ticket.lease)?;
    let lease = Lease::new(segment, seat, ticket.from_owner);
    let mut leases = lock(leases);
    if leases.len().is_power_of_two() {
        leases.retain(|_, lease| lease.strong_count() > 0);
    }
    leases.insert(id, Arc::downgrade(&lease));
    Ok(lease)
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({} bytes, {} descriptors)", self.bytes.len(), self.descriptors.len())
    }
}

/// Opens handles and keeps their segments mapped for the next, which then costs no page faults.
///
/// A segment is let go soon after its owner retires it or dies, or after 5 s without a handle.
#[derive(Default)]
pub struct ImportCache(PerProcess<Arc<Cached>>);

struct Cached {
    /// Not empty while, and only while, the timer runs.
    leases: Mutex<BTreeMap<LedgerId, (Arc<Lease>, Instant)>>,
    _registration: Registration,
}

impl ImportCache {
    const CHECK_EVERY: Duration = Duration::from_millis(100);
    const KEEP_FOR: Duration = Duration::from_secs(5);

    /// Like [`Handle::open`].
    pub fn open(&self, handle: &Handle) -> Result<Vec<Storage>> {
        let (leases, storages) = handle.open_leases()?;
        let cached = self.0.get_or_init(|| {
            Arc::new_cyclic(|this: &Weak<Cached>| Cached {
                leases: Mutex::default(),
                _registration: on_fork(this.clone()),
            })
        });
        let mut kept = lock(&cached.leases);
        let was_empty = kept.is_empty();
        let now = Instant::now();
        kept.extend(leases.into_iter().map(|lease| (lease.ledger().id, (lease, now))));
        if was_empty && !kept.is_empty() {
            let cached = Arc::downgrade(cached);
            // On an error the segments stay mapped until the cache is dropped.
            let _ = schedule(Self::CHECK_EVERY, move || cached.upgrade()?.evict());
        }
        Ok(storages)
    }
}

impl Cached {
    fn evict(&self) -> Option<Duration> {
        let mut leases = lock(&self.leases);
        leases.retain(|_, (lease, used)| {
            let ledger = lease.ledger();
            used.elapsed() < ImportCache::KEEP_FOR
                && ledger.state(OWNER_COLUMN).get().phase() != Phase::Free
                && ledger.is_leased(OWNER_COLUMN)
        });
        (!leases.is_empty()).then_some(ImportCache::CHECK_EVERY)
    }
}

impl ForkHook for Cached {
    fn in_child(&self) {
        drop(try_lock(&self.leases).map(|mut leases| mem::take(&mut *leases)));
    }
}

impl fmt::Debug for ImportCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ImportCache")
    }
}
