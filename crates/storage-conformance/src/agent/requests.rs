//! What each request does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use serde_json::{Value, json};
use storage_core::backend::backend;
use storage_core::{Handle, Tensor};

use super::pattern::pattern;
use super::state::{Agent, End, PATIENCE};
use super::{probes, solo};
use crate::Outcome;
use crate::protocol::{LinkOptions, Request};

impl Agent<'_> {
    /// `fds` has those of the request, and is left with those of the answer.
    pub(super) fn obey(&mut self, request: Request, fds: &mut Vec<OwnedFd>) -> Outcome<Value> {
        let mut descriptor = || fds.pop().ok_or("the request lacks its descriptor");
        match request {
            Request::Connect(link, options) => {
                let connection = self.options(options)?.open_connection(descriptor()?)?;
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
}
