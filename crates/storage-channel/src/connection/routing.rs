//! Agreeing with the peer on the routes for a device.
//!
//! This happens at the first send from the device and not at the handshake, which would start every
//! driver in every process. The host's one route needs no agreement, so a host send never waits.

use std::sync::{Arc, Mutex};
use std::thread;

use storage_core::backend::Route;
use storage_core::process::lock;
use storage_core::transport::{Reader, Writer};
use storage_core::{Device, Error as CoreError, Uuid, host};

use super::packet::Packet;
use crate::{Error, Limit, Result, RouteReport};

/// Facts and reasons are cut to this, so that a proposal fits in a packet.
const MAX_FIELD: usize = 1024;

/// A route's facts, or why it cannot be used.
type Verdict = Result<Vec<u8>, String>;

/// The routes of one device, best first, each with the peer's facts or the reason against it.
pub(super) struct Agreement {
    device: Device,
    peer_device: Option<String>,
    routes: Vec<(Arc<dyn Route>, Verdict)>,
}

impl Agreement {
    /// Calls `open` on each agreed route, until one takes the memory.
    pub fn first_that_works<T>(
        &self,
        mut open: impl FnMut(&dyn Route, Option<&[u8]>) -> Result<T, CoreError>,
    ) -> Result<T, CoreError> {
        let mut reasons = Vec::new();
        for (route, verdict) in &self.routes {
            let reason = match verdict.as_ref().map(|facts| open(&**route, Some(facts))) {
                Ok(Err(CoreError::NotLendable { reason })) => reason,
                Ok(outcome) => return outcome,
                Err(reason) => reason.clone(),
            };
            reasons.push(format!("{}: {reason}", route.name()));
        }
        if reasons.is_empty() {
            reasons.push(format!("{} has no route", self.device));
        }
        Err(CoreError::not_lendable(reasons.join("; ")))
    }

    fn report(&self) -> RouteReport {
        let named =
            || self.routes.iter().map(|(route, verdict)| (route.name().to_owned(), verdict));
        RouteReport {
            device: self.device,
            peer_device: self.peer_device.clone(),
            route: named().find(|(_, verdict)| verdict.is_ok()).map(|(name, _)| name),
            passed_over: named()
                .filter_map(|(name, verdict)| Some((name, verdict.clone().err()?)))
                .collect(),
        }
    }
}

enum Talks {
    /// The verdicts are this end's own so far.
    Proposed(Agreement),
    Agreed(Arc<Agreement>),
}

/// One entry per device; its position is the proposal's id.
#[derive(Default)]
pub(super) struct Routing(Mutex<Vec<Talks>>);

impl Routing {
    /// The agreement for `device`. Until there is one this fails with `Full`, having proposed it.
    pub fn agreement(&self, device: Device, post: impl Fn(&Packet<'_>)) -> Result<Arc<Agreement>> {
        if device.is_host() {
            let routes = device.routes()?.into_iter().map(|route| (route, Ok(Vec::new())));
            return Ok(Arc::new(Agreement { device, peer_device: None, routes: routes.collect() }));
        }
        for talks in lock(&self.0).iter() {
            match talks {
                Talks::Agreed(agreed) if agreed.device == device => return Ok(agreed.clone()),
                Talks::Proposed(ours) if ours.device == device => {
                    return Err(Error::Full(Limit::Handshake));
                }
                _ => {}
            }
        }
        let judge = |route: Arc<dyn Route>| {
            let verdict = route.viable(device).map_err(|error| error.to_string());
            (route, verdict)
        };
        let routes: Vec<_> = device.routes()?.into_iter().map(judge).collect();
        let mut proposal = Vec::new();
        proposal.put_bytes(device.backend().as_bytes());
        proposal.put_bytes(&device.info()?.uuid.0);
        proposal.put_size(routes.len());
        for (route, verdict) in &routes {
            proposal.put_bytes(route.name().as_bytes());
            write_verdict(verdict, &mut proposal);
        }
        let mut all = lock(&self.0);
        all.push(Talks::Proposed(Agreement { device, peer_device: None, routes }));
        post(&Packet::Propose { id: all.len() as u32 - 1, proposal: &proposal });
        Err(Error::Full(Limit::Handshake))
    }

    /// Takes the peer's answer to proposal `id`.
    pub fn settle(&self, id: u32, answer: &[u8]) -> Result<(), CoreError> {
        let mut reader = Reader::new(answer, "answer");
        let mut all = lock(&self.0);
        let Some(Talks::Proposed(ours)) = all.get(id as usize) else {
            return Err(reader.malformed("nothing was proposed"));
        };
        let peer_device = Some(reader.get_str()?.to_owned()).filter(|name| !name.is_empty());
        let mut routes = Vec::new();
        for (route, own) in &ours.routes {
            let theirs =
                read_verdict(&mut reader)?.map_err(|reason| format!("at the peer, {reason}"));
            let both = own.clone().and(theirs).and_then(|facts| {
                route.compatible(ours.device, &facts).map(|()| facts).map_err(|e| e.to_string())
            });
            routes.push((route.clone(), both));
        }
        all[id as usize] =
            Talks::Agreed(Arc::new(Agreement { device: ours.device, peer_device, routes }));
        Ok(())
    }

    pub fn reports(&self) -> Vec<RouteReport> {
        let host = RouteReport {
            device: Device::CPU,
            peer_device: Some(Device::CPU.to_string()),
            route: Some(host::ROUTE.into()),
            passed_over: Vec::new(),
        };
        let all = lock(&self.0);
        let agreed = all.iter().filter_map(|talks| match talks {
            Talks::Agreed(agreed) => Some(agreed.report()),
            Talks::Proposed(_) => None,
        });
        [host].into_iter().chain(agreed).collect()
    }
}

/// Answers a proposal on a thread of its own, since starting a driver can take seconds.
pub(super) fn answer(
    proposal: &[u8],
    reply: impl FnOnce(&[u8]) + Send + 'static,
) -> Result<(), CoreError> {
    let mut reader = Reader::new(proposal, "proposal");
    let (backend, uuid) = (reader.get_str()?.to_owned(), Uuid(reader.get_array()?));
    let offers = (0..reader.get_count()?)
        .map(|_| Ok((reader.get_str()?.to_owned(), read_verdict(&mut reader)?)))
        .collect::<Result<Vec<_>, CoreError>>()?;
    let work = move || {
        let device = Device::from_uuid(&backend, uuid).map_err(|error| error.to_string());
        let mut answer = Vec::new();
        answer.put_bytes(device.as_ref().map(Device::to_string).unwrap_or_default().as_bytes());
        for (name, theirs) in offers {
            let verdict = device.clone().and_then(|device| {
                judge_offer(device, &name, &theirs?).map_err(|error| error.to_string())
            });
            write_verdict(&verdict, &mut answer);
        }
        reply(&answer);
    };
    let thread = thread::Builder::new().name("tensorlend-route".into()).spawn(work);
    thread.map(drop).map_err(|cause| CoreError::os("starting a thread", cause))
}

fn judge_offer(device: Device, name: &str, peer_facts: &[u8]) -> Result<Vec<u8>, CoreError> {
    let route = device.routes()?.into_iter().find(|route| route.name() == name);
    let route = route.ok_or_else(|| CoreError::unavailable(name, "there is no such route"))?;
    let facts = route.viable(device)?;
    route.compatible(device, peer_facts)?;
    Ok(facts)
}

fn write_verdict(verdict: &Verdict, bytes: &mut Vec<u8>) {
    let (works, field) = match verdict {
        Ok(facts) if facts.len() <= MAX_FIELD => (true, facts.as_slice()),
        Ok(_) => (false, &b"the route's facts are over 1024 bytes"[..]),
        Err(reason) => (false, &reason.as_bytes()[..reason.len().min(MAX_FIELD)]),
    };
    bytes.put(works.into());
    bytes.put_bytes(field);
}

fn read_verdict(reader: &mut Reader<'_>) -> Result<Verdict, CoreError> {
    let (works, field) = (reader.get::<u8>()? != 0, reader.get_bytes()?);
    Ok(if works { Ok(field.to_vec()) } else { Err(String::from_utf8_lossy(field).into_owned()) })
}
