//! iceoryx2 at its fastest: the single-threaded service, one port each way, no history, no more
//! samples than are in flight, and overflow only beside a topic.
//!
//! When polling, an acknowledgement is a one-byte sample. When blocking, it is the bare event.

#![allow(unsafe_code, reason = "iceoryx2 has no safe way to send a sample without writing it")]

use std::hint::spin_loop;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use iceoryx2::port::listener::Listener;
use iceoryx2::port::notifier::Notifier;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;

use super::{Job, Link, Role, Seen, eventually};
use crate::handoff::Wait;
use crate::worker::TIMEOUT;

pub struct Iceoryx2 {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    events: Option<(Notifier<ipc::Service>, Listener<ipc::Service>)>,
    /// The acknowledgements from each consumer that have not been counted yet.
    acks: Vec<u64>,
    tensors: usize,
    _node: Node<ipc::Service>,
}

impl Link for Iceoryx2 {
    fn open(job: &Job) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        config.global.set_root_path(&Path::new(job.directory.as_os_str().as_bytes())?);
        config.global.prefix =
            FileName::new(job.directory.file_name().context("no name")?.as_bytes())?;
        // Both workers create the services, and one may be held up halfway.
        config.global.creation_timeout = TIMEOUT;
        let node = NodeBuilder::new().config(&config).create::<ipc::Service>()?;

        let samples = job.work.in_flight * job.work.tensors;
        let service = |name: &str| anyhow::Ok(node.service_builder(&name.try_into()?));
        let consumers = job.work.consumers;
        let ends = |name| if name == "data" { (1, consumers) } else { (consumers, 1) };
        let topic = |name| {
            let (writers, readers) = ends(name);
            let builder = service(name)?.publish_subscribe::<[u8]>();
            let builder = builder.max_publishers(writers).max_subscribers(readers).history_size(0);
            let builder =
                builder.enable_safe_overflow(job.work.is_topic).subscriber_max_buffer_size(samples);
            let builder = builder.payload_alignment(Alignment::new(64).context("alignment")?);
            anyhow::Ok(builder.subscriber_max_borrowed_samples(1).open_or_create()?)
        };
        let event = |name| {
            let (writers, readers) = ends(name);
            let builder = service(name)?.event().max_notifiers(writers).max_listeners(readers);
            anyhow::Ok(builder.event_id_max_value(consumers).open_or_create()?)
        };
        let (outward, inward, longest) = match job.role {
            Role::Producer => ("data", "acks", job.work.bytes),
            _ => ("acks", "data", 1),
        };

        // The subscriber comes last, so the other end's listener exists once it is seen.
        let mut events = None;
        if job.work.wait == Wait::Park {
            let notifier = event(outward)?
                .notifier_builder()
                .default_event_id(EventId::new(job.index))
                .create()?;
            events = Some((notifier, event(inward)?.listener_builder().create()?));
        }
        let (readers, outward) = (ends(outward).1, topic(outward)?);
        let publisher = outward.publisher_builder().initial_max_slice_len(longest);
        let publisher = publisher.override_sample_preallocation(move |_| samples + 1);
        let publisher = publisher.max_loaned_samples(1).create()?;
        let subscriber = topic(inward)?.subscriber_builder().create()?;
        eventually(|| (outward.dynamic_config().number_of_subscribers() == readers).then_some(()))?;
        Ok(Self {
            publisher,
            subscriber,
            events,
            acks: vec![0; consumers],
            tensors: job.work.tensors,
            _node: node,
        })
    }

    #[inline]
    fn send(&mut self, len: usize, fill: Option<u8>) -> Result<()> {
        (0..self.tensors).try_for_each(|_| self.publish(len, fill))?;
        if let Some((notifier, _)) = &self.events {
            notifier.notify()?;
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        (0..self.tensors).try_for_each(|_| self.take(&mut look))
    }

    #[inline]
    fn ack(&mut self) -> Result<()> {
        match &self.events {
            Some((notifier, _)) => Ok(notifier.notify().map(drop)?),
            None => self.publish(1, None),
        }
    }

    #[inline]
    fn await_ack(&mut self) -> Result<()> {
        let Some((_, listener)) = &self.events else { return self.take(|_| {}) };
        while self.acks.contains(&0) {
            listener.blocking_wait(|event| self.acks[event.id.as_value()] += event.count)?;
        }
        self.acks.iter_mut().for_each(|acks| *acks -= 1);
        Ok(())
    }
}

impl Iceoryx2 {
    #[inline]
    fn publish(&self, len: usize, fill: Option<u8>) -> Result<()> {
        let mut sample = self.publisher.loan_slice_uninit(len)?;
        if let Some(byte) = fill {
            sample.payload_mut().fill(MaybeUninit::new(byte));
        }
        // SAFETY: the payload is shared memory, which the kernel zeroed, and any byte is a `u8`.
        unsafe { sample.assume_init() }.send()?;
        Ok(())
    }

    #[inline]
    fn take(&self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                look(sample.payload().into());
                return Ok(());
            }
            match &self.events {
                Some((_, listener)) => drop(listener.blocking_wait(|_| {})?),
                None => spin_loop(),
            }
        }
    }
}
