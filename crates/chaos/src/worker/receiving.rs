//! A worker's receiving, and its checks on delivery.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tensorlend::Connection;
use tensorlend::channel::Error;
use tensorlend::storage::process::lock;

use super::{Shared, Worker};
use crate::Fault;
use crate::board::Counter;
use crate::cargo::{Item, Label, unpack};

impl Worker {
    /// Gives each new connection a thread that blocks with no timeout, so that a missed death hangs.
    pub(super) fn accept(&mut self) -> Result<()> {
        self.readers.retain(|reader| !reader.is_finished());
        loop {
            let connection = match self.listener.accept_timeout(Duration::ZERO) {
                Err(Error::Timeout) => return Ok(()),
                outcome => outcome?,
            };
            let shared = self.shared.clone();
            self.readers.push(thread::spawn(move || {
                if let Err(error) = shared.read_to_end(&connection) {
                    shared.board.report(shared.number, &error);
                }
            }));
        }
    }

    /// False if the queue was empty.
    pub(super) fn dequeue(&mut self) -> Result<bool> {
        let Shared { number, ref board, .. } = *self.shared;
        board.set(number, Counter::InQueue, 1)?;
        let message = self.queue.1.try_recv()?;
        if message.is_some() {
            board.bump(number, Counter::Dequeued)?;
        }
        board.set(number, Counter::InQueue, 0)?;
        let Some((label, items)) = message.map(unpack).transpose()? else { return Ok(false) };
        let last = self.last_dequeued.insert(label.worker, label.position);
        ensure!(last < Some(label.position), "the queue gave {label:?} after {last:?}");
        self.shared.keep(items);
        Ok(true)
    }
}

impl Shared {
    fn read_to_end(&self, connection: &Connection) -> Result<()> {
        let mut next: Option<Label> = None;
        loop {
            let (label, items) = match connection.recv() {
                Err(Error::Closed) => break,
                message => unpack(message?)?,
            };
            let expected = next.unwrap_or(Label { position: 0, ..label });
            ensure!(label == expected, "a lost message: got {label:?}, not {expected:?}");
            next = Some(Label { position: label.position + 1, ..label });
            self.keep(items);
            let _turn = lock(&self.counting);
            self.board.bump(self.number, Counter::Received)?;
        }
        let Some(Label { worker, stream, position }) = next else { return Ok(()) };
        let received = position - u64::from(self.plant == Some(Fault::LostMessage));
        let sent = self.board.get(worker, Counter::Sent(stream))?;
        ensure!(received >= sent, "a lost message: worker {worker} sent {sent}, {received} came");
        Ok(())
    }

    fn keep(&self, items: Vec<Item>) {
        if self.plant == Some(Fault::Leak) {
            std::mem::forget(items.first().cloned());
        }
        lock(&self.held).extend(items);
    }
}
