//! One thread that waits on the sockets of all of a process's ends.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use once_cell::sync::OnceCell;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use storage_os::{CloseOnFork, PerProcess, delay_fork, lock, spawn};

use super::endpoint::Endpoint;
use crate::{Error, Result};

pub(super) struct IoThread {
    epoll: CloseOnFork,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    endpoints: HashMap<u64, Weak<Endpoint>>,
    last_key: u64,
}

/// An endpoint's entry in the I/O thread's registry.
pub(super) struct Watch {
    thread: &'static IoThread,
    key: u64,
}

impl IoThread {
    /// This process's I/O thread, which the first call starts.
    pub fn get() -> Result<&'static Self> {
        static THREAD: PerProcess<OnceCell<Arc<IoThread>>> = PerProcess::new();
        let thread = THREAD.get_or_init(OnceCell::new).get_or_try_init(|| {
            let _guard = delay_fork();
            let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(|e| Error::os("epoll", e))?;
            let thread =
                Arc::new(Self { epoll: CloseOnFork::new(epoll), registry: Mutex::default() });
            let running = thread.clone();
            spawn("tensorlend-io", move || running.run())?;
            Ok::<_, Error>(thread)
        })?;
        Ok(thread)
    }

    pub fn watch(&'static self, endpoint: &Endpoint) -> Result<Watch> {
        let mut registry = lock(&self.registry);
        registry.last_key += 1;
        let key = registry.last_key;
        let events = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(self.epoll.fd()?, endpoint.socket.fd()?, EventData::new_u64(key), events)
            .map_err(|cause| Error::os("epoll_ctl", cause))?;
        registry.endpoints.insert(key, endpoint.this.clone());
        Ok(Watch { thread: self, key })
    }

    fn run(&self) {
        let Ok(epoll) = self.epoll.fd() else { return };
        let mut space = [MaybeUninit::uninit(); 64];
        loop {
            let events = match epoll::wait(epoll, &mut space, None) {
                Ok((events, _)) => events,
                Err(rustix::io::Errno::INTR) => continue,
                Err(_) => return,
            };
            for &mut epoll::Event { flags, data, .. } in events {
                let endpoint = lock(&self.registry).endpoints.get(&data.u64()).cloned();
                if let Some(endpoint) = endpoint.and_then(|it| it.upgrade()) {
                    endpoint.on_socket_event(flags.intersects(EventFlags::HUP | EventFlags::RDHUP));
                }
            }
        }
    }
}

impl Watch {
    pub fn stop(self, socket: BorrowedFd<'_>) {
        lock(&self.thread.registry).endpoints.remove(&self.key);
        if let Ok(epoll) = self.thread.epoll.fd() {
            let _ = epoll::delete(epoll, socket);
        }
    }
}

/// epoll reports nothing of a packet that another thread has read first.
#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Connection, Message};

    /// From now on, callers' threads always read the packets of `end` first.
    fn hide_from_io_thread(end: &Connection) {
        let endpoint = &end.halves().unwrap().0.endpoint;
        let mut registry = lock(&IoThread::get().unwrap().registry);
        registry.endpoints.retain(|_, it| !it.ptr_eq(&endpoint.this));
    }

    #[test]
    fn a_peer_hears_of_a_closed_receiver_whichever_thread_reads_its_hello() {
        let (here, there) = crate::pair().unwrap();
        hide_from_io_thread(&here);
        let (sender, _) = here.split().unwrap();
        there.send(&Message::default()).unwrap();
        sender.peer().unwrap();
        assert!(matches!(there.send(&Message::default()), Err(Error::Closed)));
    }

    #[test]
    #[cfg(feature = "tokio")]
    fn a_task_hears_of_room_whichever_thread_reads_the_packet() {
        use std::time::Duration;

        let (here, there) = crate::Options::new().capacity(1).pair().unwrap();
        let (short, long) = (Duration::from_millis(100), Duration::from_secs(20));
        there.try_recv().unwrap();
        here.wait_for_peer(long).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (here, message) = (crate::AsyncConnection::new(here).unwrap(), Message::default());
            hide_from_io_thread(here.get_ref());
            here.send(&message).await.unwrap();
            let read_the_packet = async {
                tokio::time::sleep(short).await;
                there.recv().unwrap();
                here.get_ref().wait_for_peer(long).unwrap();
                tokio::time::sleep(long).await;
            };
            // The timer comes first, so that it does not give the send another look.
            tokio::select! {
                biased;
                () = read_the_packet => panic!("the wake was lost"),
                sent = here.send(&message) => drop(sent.unwrap()),
            }
        });
    }
}
