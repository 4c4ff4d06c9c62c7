//! Where each device's storage goes, and by which routes.
//!
//! Ends agree at the first send from a device and not at the handshake, which would start every
//! driver in every process. The host's one route needs no agreement, so a host send never waits.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use storage_core::backend::Route;
use storage_core::process::{lock, try_lock};
use storage_core::transport::{Reader, Writer};
use storage_core::{Device, Error as CoreError, host};

use super::{STAGED_ROUTE, talks};
use crate::connection::end::End;
use crate::{Error, Limit, Options, Result, RouteReport};

/// A route's facts, or why it cannot be used.
pub(super) type Verdict = Result<Vec<u8>, String>;

pub(crate) struct Agreement {
    pub(super) device: Device,
    /// The peer's name for the device where storage arrives, or why there is none.
    pub(super) target: Result<String, String>,
    /// The largest tensor that the peer could ever take by a staged copy.
    pub staging_limit: usize,
    /// Best first, with the peer's facts.
    pub(super) routes: Vec<(Arc<dyn Route>, Verdict)>,
}

impl Agreement {
    /// The peer's name for the device where storage arrives.
    pub fn target(&self) -> Result<&str, CoreError> {
        self.target.as_deref().map_err(|reason| CoreError::NoDevice {
            name: format!("at the peer for {}", self.device),
            reason: format!("{reason}; say where it should arrive with a device map"),
        })
    }

    /// The routes that passed, best first, each with the peer's facts.
    pub fn usable(&self) -> impl Iterator<Item = (&dyn Route, &[u8])> {
        self.routes.iter().filter_map(|(route, verdict)| Some((&**route, verdict.as_deref().ok()?)))
    }

    /// Calls `open` on each usable route, until one takes the memory.
    pub fn first_that_works<T>(
        &self,
        mut open: impl FnMut(&dyn Route, &[u8]) -> Result<T, CoreError>,
    ) -> Result<T, CoreError> {
        let target = self.target()?;
        let mut reasons = Vec::new();
        for (route, verdict) in &self.routes {
            let reason = match verdict.as_ref().map(|facts| open(&**route, facts)) {
                Ok(Err(CoreError::NotLendable { reason })) => reason,
                Ok(outcome) => return outcome,
                Err(reason) => reason.clone(),
            };
            reasons.push(format!("{}: {reason}", route.name()));
        }
        if reasons.is_empty() {
            reasons.push(format!("{} has no route to {target}", self.device));
        }
        Err(CoreError::not_lendable(reasons.join("; ")))
    }

    fn report(&self) -> RouteReport {
        let best = self.usable().next().map(|(route, _)| route.name());
        let failed = |(route, verdict): &(Arc<dyn Route>, Verdict)| {
            Some((route.name().to_owned(), verdict.clone().err()?))
        };
        let mut passed_over: Vec<_> = self.routes.iter().filter_map(failed).collect();
        passed_over.extend(self.target.clone().err().map(|reason| (STAGED_ROUTE.into(), reason)));
        RouteReport {
            device: self.device,
            peer_device: self.target.clone().ok(),
            route: best.or(self.target.is_ok().then_some(STAGED_ROUTE)).map(String::from),
            passed_over,
        }
    }
}

enum Stage {
    /// A thread is at it, and waits for the peer's answers.
    Talking(Sender<Vec<u8>>),
    Agreed(Arc<Agreement>),
    /// To be reported once, and then tried again.
    Failed(Error),
}

/// A device here, and the peer's name for where it is mapped to.
type Pairing = (Device, Option<String>);

#[derive(Default)]
pub(crate) struct Routing {
    /// With the number that the talks go by.
    stages: Mutex<BTreeMap<Pairing, (u32, Stage)>>,
    /// The peer's map, from its names to ours.
    peer_map: OnceLock<Vec<(String, String)>>,
    has_peer_map: AtomicBool,
}

impl Routing {
    /// The map as it goes in the handshake.
    pub fn write_map(options: &Options) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (here, there) in &options.device_map {
            bytes.put_bytes(here.to_string().as_bytes());
            bytes.put_bytes(there.as_bytes());
        }
        bytes
    }

    pub fn read_peer_map(&self, bytes: &[u8]) -> Result<(), CoreError> {
        let mut reader = Reader::new(bytes, "handshake");
        let mut map = Vec::new();
        while !reader.rest().is_empty() {
            map.push((reader.get_str()?.to_owned(), reader.get_str()?.to_owned()));
        }
        let is_mapped = !self.peer_map.get_or_init(|| map).is_empty();
        self.has_peer_map.store(is_mapped, Relaxed);
        Ok(())
    }

    /// Whether host storage is mapped to another device.
    #[inline]
    pub fn moves_host(&self, options: &Options) -> bool {
        (!options.device_map.is_empty() || self.has_peer_map.load(Relaxed))
            && self.mapped_target(Device::CPU, options).is_some()
    }

    /// Our own map comes first, then the inverse of the peer's.
    fn mapped_target(&self, device: Device, options: &Options) -> Option<String> {
        let inverse = || {
            let is_ours = |(_, ours): &&(String, String)| ours.parse().ok() == Some(device);
            self.peer_map.get()?.iter().find(is_ours).map(|(theirs, _)| theirs)
        };
        let target = options.device_map.get(&device).or_else(inverse);
        target.filter(|name| !device.is_host() || name.parse().ok() != Some(Device::CPU)).cloned()
    }

    /// The agreement for the host's own route, which the handshake's version stands for.
    pub fn host() -> Result<Arc<Agreement>> {
        let routes = Device::CPU.routes()?.into_iter().map(|route| (route, Ok(Vec::new())));
        let target = Ok(Device::CPU.to_string());
        Ok(Arc::new(Agreement {
            device: Device::CPU,
            target,
            staging_limit: 0,
            routes: routes.collect(),
        }))
    }

    /// The agreement for `device`. Until there is one this fails with `Full`, having begun talks.
    pub fn agreement(&self, device: Device, end: &Arc<End>) -> Result<Arc<Agreement>> {
        let mapped = self.mapped_target(device, &end.options);
        if device.is_host() && mapped.is_none() {
            return Self::host();
        }
        if self.peer_map.get().is_none() {
            return Err(Error::Full(Limit::Handshake));
        }
        let pairing = (device, mapped);
        let mut stages = lock(&self.stages);
        match stages.get(&pairing) {
            Some((_, Stage::Agreed(agreement))) => return Ok(agreement.clone()),
            Some((_, Stage::Talking(_))) => return Err(Error::Full(Limit::Handshake)),
            _ => {}
        }
        if let Some((_, Stage::Failed(error))) = stages.remove(&pairing) {
            return Err(error);
        }
        let id = stages.values().map(|(id, _)| id + 1).max().unwrap_or(0);
        let (answers, inbox) = mpsc::channel();
        let (end, options, key) = (Arc::downgrade(end), end.options.clone(), pairing.clone());
        let talk = move || {
            let proposer = talks::Proposer { end: &end, id, inbox, options: &options };
            let outcome = proposer.agree(key.0, key.1.as_deref());
            if let Some(end) = end.upgrade() {
                let stage = outcome.map_or_else(Stage::Failed, |it| Stage::Agreed(Arc::new(it)));
                lock(&end.routing.stages).insert(key, (id, stage));
                end.wake_local();
            }
        };
        let thread = thread::Builder::new().name("tensorlend-route".into());
        thread.spawn(talk).map_err(|cause| Error::os("starting a thread", cause))?;
        stages.insert(pairing, (id, Stage::Talking(answers)));
        Err(Error::Full(Limit::Handshake))
    }

    /// Passes the peer's answer to the talks that wait for it.
    pub fn deliver(&self, id: u32, answer: &[u8]) {
        for (talks, stage) in lock(&self.stages).values() {
            if let (true, Stage::Talking(answers)) = (*talks == id, stage) {
                let _ = answers.send(answer.to_vec());
            }
        }
    }

    /// In a forked child: the channels belong to threads that are not there.
    pub fn disown(&self) {
        std::mem::forget(try_lock(&self.stages).map(|mut stages| std::mem::take(&mut *stages)));
    }

    pub fn reports(&self, options: &Options) -> Vec<RouteReport> {
        let host = (!self.moves_host(options)).then(|| RouteReport {
            device: Device::CPU,
            peer_device: Some(Device::CPU.to_string()),
            route: Some(host::ROUTE.into()),
            passed_over: Vec::new(),
        });
        let stages = lock(&self.stages);
        let agreed = stages.values().filter_map(|(_, stage)| match stage {
            Stage::Agreed(agreement) => Some(agreement.report()),
            _ => None,
        });
        host.into_iter().chain(agreed).collect()
    }
}
