//! Agreeing on the routes for one device.
//!
//! The sender proposes the routes that are viable for it, and the receiver answers with its own
//! verdicts. A route that both accept then has to carry a probe, because drivers claim routes that
//! fail at the open, or that silently give zeros.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};

use storage_core::backend::Route;
use storage_core::transport::{Reader, Writer};
use storage_core::{Device, Error as CoreError, Handle, Pool, Uuid};

use super::routing::{Agreement, Verdict};
use crate::connection::end::End;
use crate::connection::packet::Packet;
use crate::{Error, Options, Result};

/// Facts and reasons are cut to this, so that a proposal fits in a packet.
const MAX_FIELD: usize = 1024;
const PROBE_LEN: usize = 64;

pub(super) struct Proposer<'a> {
    pub end: &'a Weak<End>,
    pub id: u32,
    pub inbox: Receiver<Vec<u8>>,
    pub options: &'a Options,
}

impl Proposer<'_> {
    pub fn agree(&self, device: Device, mapped: Option<&str>) -> Result<Agreement> {
        let mut routes = self.own_verdicts(device)?;
        let mut proposal = Vec::new();
        proposal.put_bytes(device.backend().as_bytes());
        proposal.put_bytes(&device.info()?.uuid.0);
        proposal.put_bytes(mapped.unwrap_or_default().as_bytes());
        proposal.put_size(routes.len());
        for (route, verdict) in &routes {
            proposal.put_bytes(route.name().as_bytes());
            write_verdict(verdict, &mut proposal);
        }
        let answer = self.ask(&Packet::Propose { id: self.id, proposal: &proposal }, Vec::new())?;
        let mut reader = Reader::new(&answer, "answer");
        let target = read_verdict(&mut reader)?.map(|name| String::from_utf8_lossy(&name).into());
        for (route, verdict) in &mut routes {
            let theirs = read_verdict(&mut reader)?;
            if verdict.is_ok() {
                *verdict = self.confirm(device, &**route, theirs)?;
            }
        }
        Ok(Agreement { device, target, routes })
    }

    fn own_verdicts(&self, device: Device) -> Result<Vec<(Arc<dyn Route>, Verdict)>> {
        let judge = |route: Arc<dyn Route>| {
            let verdict = match &self.options.route {
                Some(forced) if forced != route.name() => Err(format!("{forced} is forced")),
                _ => as_verdict(route.viable(device)),
            };
            (route, verdict)
        };
        Ok(device.routes()?.into_iter().map(judge).collect())
    }

    /// The last word on a route that is viable here.
    fn confirm(&self, device: Device, route: &dyn Route, theirs: Verdict) -> Result<Verdict> {
        let facts = match theirs {
            Ok(facts) => facts,
            Err(reason) => return Ok(Err(format!("at the peer, {reason}"))),
        };
        let keys = RandomState::new();
        let pattern: Vec<_> = (0..PROBE_LEN).map(|at| keys.hash_one(at) as u8 | 1).collect();
        let export = route.compatible(device, &facts).and_then(|()| {
            let pool = Pool::builder(device).route(route.name()).idle_timeout(None).build()?;
            // The first block of a segment would not show an importer that ignores offsets.
            let (_first, mut probe) = (pool.allocate(PROBE_LEN)?, pool.allocate(PROBE_LEN)?);
            probe.write(0, &pattern)?;
            Handle::export_by([&probe.freeze()], route, &facts)
        });
        let (handle, descriptors) = match export {
            Ok(handle) => handle.into_parts(),
            // Running short says nothing about the route.
            Err(error @ CoreError::DescriptorLimit { .. }) => return Err(error.into()),
            Err(error) => return Ok(as_verdict(Err(error))),
        };
        let answer = self.ask(&Packet::Probe { id: self.id, handle: &handle }, descriptors)?;
        Ok(match read_verdict(&mut Reader::new(&answer, "answer"))? {
            Ok(seen) if seen == pattern => Ok(facts),
            Ok(_) => Err("the peer opened a probe buffer and read the wrong bytes".into()),
            Err(reason) => Err(format!("the peer could not open a probe buffer: {reason}")),
        })
    }

    fn ask(&self, question: &Packet<'_>, descriptors: Vec<OwnedFd>) -> Result<Vec<u8>> {
        self.end.upgrade().ok_or(Error::Closed)?.post(question, descriptors);
        self.inbox.recv().map_err(|_| Error::Closed)
    }
}

/// The receiver's answer to a proposal.
pub(super) fn answer(proposal: &[u8]) -> Result<Vec<u8>, CoreError> {
    let mut reader = Reader::new(proposal, "proposal");
    let (backend, uuid) = (reader.get_str()?, Uuid(reader.get_array()?));
    let same = Device::from_uuid(backend, uuid).map_err(|error| error.to_string());
    let target = match reader.get_str()? {
        "" => same.clone(),
        mapped => find(mapped).map_err(|error| error.to_string()),
    };
    let mut answer = Vec::new();
    write_verdict(&target.clone().map(|device| device.to_string().into()), &mut answer);
    for _ in 0..reader.get_count()? {
        let (name, theirs) = (reader.get_str()?, read_verdict(&mut reader)?);
        let verdict = target.clone().and_then(|device| match same == Ok(device) {
            true => as_verdict(judge_offer(device, name, &theirs?)),
            false => Err(format!("storage is mapped to {device}, which is another device")),
        });
        write_verdict(&verdict, &mut answer);
    }
    Ok(answer)
}

fn find(name: &str) -> Result<Device, CoreError> {
    let device: Device = name.parse()?;
    device.info().map(|_| device)
}

fn judge_offer(device: Device, name: &str, peer_facts: &[u8]) -> Result<Vec<u8>, CoreError> {
    let route = device.route(name)?;
    let facts = route.viable(device)?;
    route.compatible(device, peer_facts)?;
    Ok(facts)
}

/// The receiver's answer to a probe: the bytes that it sees.
pub(super) fn read_probe(handle: &Handle) -> Vec<u8> {
    let seen = handle.open().and_then(|storages| {
        let mut bytes = vec![0; PROBE_LEN];
        storages.iter().try_for_each(|storage| storage.read(0, &mut bytes)).map(|()| bytes)
    });
    let mut answer = Vec::new();
    write_verdict(&as_verdict(seen), &mut answer);
    answer
}

fn as_verdict(outcome: Result<Vec<u8>, CoreError>) -> Verdict {
    outcome.map_err(|error| match error {
        CoreError::NotLendable { reason } | CoreError::Unavailable { reason, .. } => reason,
        other => other.to_string(),
    })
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
