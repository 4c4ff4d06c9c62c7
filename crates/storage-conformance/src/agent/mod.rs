//! A process that a case has started: it does what it is asked, and answers.

mod fork;
mod pattern;
mod probes;
mod solo;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use serde_json::{Value, json};
use storage_channel::{Connection, Message, Options, QueueReceiver, QueueSender, STAGED_ROUTE};
use storage_core::backend::backend;
use storage_core::{DType, Device, Handle, Pool, Sharing, StorageMut, Stream, Tensor};

use crate::enrolment::Adopter;
use crate::protocol::{
    self, Batch, Contents, Copied, Link, LinkOptions, Recipe, Reply, Request, Source,
};
use crate::scene::BARE_VARIABLE;
use crate::{Enrolment, Outcome, Streams};
use pattern::{compare, pattern};

/// Shorter than the case's own limit, so that the product's error is what gets reported.
const PATIENCE: Duration = Duration::from_secs(100);
const STRIDED_OFFSET: usize = 3;

/// Answers requests on standard input until the case ends.
pub(crate) fn serve(enrolment: Option<&Enrolment>) -> ! {
    if let Err(error) = answer_all(enrolment) {
        eprintln!("{error}");
    }
    std::process::exit(1)
}

fn answer_all(enrolment: Option<&Enrolment>) -> Outcome {
    let reply = |outcome: Outcome<Value>, fds: &[OwnedFd]| {
        let reply: Reply = outcome.map_err(|error| error.to_string());
        protocol::send(io::stdin(), &reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    };
    let enrolment = enrolment.ok_or("this process was not given the same enrolments")?;
    let is_bare = env::var_os(BARE_VARIABLE).is_some();
    let set_up = if is_bare { Ok(()) } else { (enrolment.set_up)() };
    reply(set_up.map(|()| Value::Null), &[])?;
    let mut agent = Agent::new(enrolment, is_bare);
    while let Some((request, mut fds)) = protocol::receive(io::stdin())? {
        let outcome = agent.obey(request, &mut fds);
        reply(outcome, &fds)?;
    }
    Ok(())
}

enum End {
    Connection(Box<Connection>),
    Producer(QueueSender),
    Consumer(QueueReceiver),
}

struct Agent<'a> {
    enrolment: &'a Enrolment,
    is_bare: bool,
    pool: Option<Pool>,
    host_pool: Pool,
    stream: Option<Stream>,
    ends: BTreeMap<Link, End>,
    batches: BTreeMap<Batch, Vec<Tensor>>,
    /// Each adopted memory keeps a clone.
    owner: Arc<()>,
}

impl<'a> Agent<'a> {
    fn new(enrolment: &'a Enrolment, is_bare: bool) -> Self {
        Self {
            enrolment,
            is_bare,
            pool: None,
            host_pool: Pool::host(),
            stream: None,
            ends: BTreeMap::new(),
            batches: BTreeMap::new(),
            owner: Arc::new(()),
        }
    }

    /// `fds` has those of the request, and is left with those of the answer.
    fn obey(&mut self, request: Request, fds: &mut Vec<OwnedFd>) -> Outcome<Value> {
        let mut descriptor = || fds.pop().ok_or("the request lacks its descriptor");
        match request {
            Request::Connect(link, options) => {
                let connection = self.options(options)?.open_fd(descriptor()?)?;
                connection.wait_for_peer(PATIENCE)?;
                self.ends.insert(link, End::Connection(Box::new(connection)));
            }
            Request::OpenQueue { link, is_sender } => {
                let options = self.options(LinkOptions::default())?;
                let end = match is_sender {
                    true => End::Producer(options.open_queue_sender(descriptor()?)?),
                    false => End::Consumer(options.open_queue_receiver(descriptor()?)?),
                };
                self.ends.insert(link, end);
            }
            Request::Disconnect(link) => drop(self.ends.remove(&link)),
            Request::Routes(link) => return Ok(json!(self.routing(link)?)),
            Request::Make(batch, recipe) => self.make(batch, &recipe)?,
            Request::Write(batch, like) => {
                for (index, tensor) in self.batch(batch)?.iter().enumerate() {
                    tensor.storage().write(0, &pattern(like.0, index, tensor.nbytes()))?;
                }
            }
            Request::Check(batch, contents) => self.check(batch, contents)?,
            Request::Drop(batch) => drop(self.batches.remove(&batch).ok_or("no such batch")?),
            Request::Send(link, batch) => return Ok(json!(self.send(link, batch)?)),
            Request::Receive(link, batch) => {
                let message = self.receive(link)?;
                let arrivals = probes::arrivals(&message)?;
                self.batches.insert(batch, message.tensors);
                return Ok(json!(arrivals));
            }
            Request::Export(batch) => {
                let bytes;
                (bytes, *fds) =
                    Handle::export(self.batch(batch)?.iter().map(Tensor::storage))?.into_parts();
                return Ok(json!(bytes));
            }
            Request::Open(batch, bytes) => {
                let storages = Handle::from_parts(bytes, std::mem::take(fds)).open()?;
                self.batches.insert(batch, storages.into_iter().map(Tensor::from).collect());
            }
            Request::Block => {
                let mut gate = File::from(descriptor()?);
                let wait = Box::new(move || drop(io::copy(&mut gate, &mut io::sink())));
                self.streams()?.block(self.device()?, self.stream()?, wait)?;
            }
            Request::Fill(batch, byte) => {
                let stream = self.stream()?;
                for tensor in self.batch(batch)? {
                    self.streams()?.fill(tensor.storage(), stream, byte)?;
                    tensor.storage().record_stream(stream);
                }
            }
            Request::Synchronize => {
                let device = self.device()?;
                backend(device.backend())?.synchronize(device, self.stream()?)?;
            }
            Request::Trim => self.pool()?.trim(),
            Request::DropPool => self.pool = None,
            Request::IsPresent => return Ok(json!(self.device()?.info().is_ok())),
            Request::Describe => return Ok(json!(self.describe()?)),
            Request::Usage => return Ok(json!(self.usage()?)),
            Request::Run(check) => solo::run(check, &self.pool()?)?,
        }
        Ok(Value::Null)
    }

    fn device(&self) -> Outcome<Device> {
        Ok(self.enrolment.device.parse()?)
    }

    fn new_pool(&self) -> Outcome<Pool> {
        // With no timer, memory goes back only when a case asks.
        Ok((self.enrolment.pool)(Pool::builder(self.device()?).idle_timeout(None)).build()?)
    }

    fn pool(&mut self) -> Outcome<Pool> {
        let pool = self.pool.take().map_or_else(|| self.new_pool(), Ok)?;
        Ok(self.pool.insert(pool).clone())
    }

    fn streams(&self) -> Outcome<&'a dyn Streams> {
        Ok(self.enrolment.streams.as_deref().ok_or("the enrolment has no streams")?)
    }

    fn stream(&mut self) -> Outcome<Stream> {
        let stream = self.stream.map_or_else(|| self.streams()?.create(self.device()?), Ok)?;
        Ok(*self.stream.insert(stream))
    }

    fn batch(&self, batch: Batch) -> Outcome<&[Tensor]> {
        Ok(self.batches.get(&batch).ok_or("no such batch")?)
    }

    fn options(&self, wanted: LinkOptions) -> Outcome<Options> {
        let mut options = Options::new().device_events(self.enrolment.has_device_events);
        if !self.is_bare {
            options = (self.enrolment.options)(options);
        }
        if wanted.is_staged {
            options = options.route(STAGED_ROUTE);
        }
        if let Some(there) = wanted.map_to {
            options = options.map_device(self.device()?, there);
        }
        Ok(options.strict(wanted.is_strict))
    }

    fn allocate(&mut self, source: Source, len: usize) -> Outcome<StorageMut> {
        let adopt = |adopter: &Option<Adopter>| {
            let adopter = adopter.as_ref().ok_or("the enrolment has no such memory")?;
            let storage = adopter(self.device()?, len, Box::new(self.owner.clone()))?;
            ensure!(storage.len() == len, "adopted {} bytes in place of {len}", storage.len());
            Ok(storage)
        };
        match source {
            Source::Adopted => adopt(&self.enrolment.adoption),
            Source::Unexportable => adopt(&self.enrolment.unexportable),
            Source::Host => Ok(self.host_pool.allocate(len)?),
            Source::Pool => Ok(self.pool()?.allocate(len)?),
        }
    }

    fn make(&mut self, batch: Batch, recipe: &Recipe) -> Outcome {
        let sharing = if recipe.is_writable { Sharing::Writable } else { Sharing::Frozen };
        let (offset, stride) = if recipe.is_strided { (STRIDED_OFFSET, 2) } else { (0, 1) };
        let mut tensors = Vec::new();
        for (index, &(source, len)) in recipe.tensors.iter().enumerate() {
            let mut bytes = pattern(batch.0, index, len);
            if recipe.is_strided {
                bytes = bytes.into_iter().flat_map(|byte| [byte, !byte]).collect();
            }
            let mut storage = self.allocate(source, offset + bytes.len())?;
            storage.write(offset, &bytes)?;
            tensors.push(Tensor::strided(
                storage.share(sharing),
                DType::U8,
                &[len],
                &[stride],
                offset,
            )?);
        }
        self.batches.insert(batch, tensors);
        Ok(())
    }

    fn check(&self, batch: Batch, contents: Contents) -> Outcome {
        for (index, tensor) in self.batch(batch)?.iter().enumerate() {
            let expected = match contents {
                Contents::Of(like) => pattern(like.0, index, tensor.nbytes()),
                Contents::All(byte) => vec![byte; tensor.nbytes()],
            };
            compare(&tensor.to_vec()?, &expected)
                .map_err(|why| format!("tensor {index} has {why}"))?;
        }
        Ok(())
    }

    fn send(&self, link: Link, batch: Batch) -> Outcome<Vec<Copied>> {
        let message = Message::new([], self.batch(batch)?);
        let receipt = match self.ends.get(&link) {
            Some(End::Connection(connection)) => connection.send_timeout(&message, PATIENCE)?,
            Some(End::Producer(queue)) => queue.send_timeout(&message, PATIENCE)?,
            _ => return Err("no such end".into()),
        };
        let copies = receipt.copies.into_iter();
        Ok(copies.map(|copy| Copied { reason: copy.reason, is_spare: copy.is_spare }).collect())
    }

    fn receive(&mut self, link: Link) -> Outcome<Message> {
        let mut streams = Vec::new();
        if self.enrolment.streams.is_some() && self.device().is_ok_and(|it| it.info().is_ok()) {
            streams.push((self.device()?, self.stream()?));
        }
        match self.ends.get(&link) {
            Some(End::Connection(connection)) => Ok(connection.recv_on(&streams, PATIENCE)?),
            Some(End::Consumer(queue)) => Ok(queue.recv_timeout(PATIENCE)?),
            _ => Err("no such end".into()),
        }
    }
}
