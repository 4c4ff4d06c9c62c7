//! Listeners, connections and subscribers for the tokio runtime.

mod readiness;

use std::io;
use std::time::Duration;

use readiness::Registered;
use storage_core::{Storage, Tensor};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::connection::{Room, Wait};
use crate::{Connection, Error, Listener, Message, Receipt, Result, Subscriber};

/// A [`Listener`] for tokio.
#[derive(Debug)]
pub struct AsyncListener(Registered<Listener>);

impl AsyncListener {
    /// Registers `listener` with the current runtime. As tokio's own sockets do, this panics outside
    /// a runtime that has I/O enabled.
    pub fn new(listener: Listener) -> Result<Self> {
        Registered::new(listener).map(Self)
    }

    /// Waits for a connection. Cancelling this loses none.
    pub async fn accept(&self) -> Result<AsyncConnection> {
        let attempt = |listener: &Listener| match listener.accept_timeout(Duration::ZERO) {
            Err(Error::Timeout) => Ok(None),
            outcome => outcome.map(Some),
        };
        AsyncConnection::new(self.0.next(attempt).await?)
    }

    /// The listener, for its path.
    pub fn get_ref(&self) -> &Listener {
        self.0.end()
    }
}

/// A [`Connection`] for tokio. Any number of tasks may use it at once, and its peer may be of any
/// kind.
///
/// ```
/// use storage_channel::{AsyncConnection, Message};
///
/// #[tokio::main(flavor = "current_thread")]
/// async fn main() -> storage_channel::Result<()> {
///     let (here, there) = storage_channel::pair()?;
///     let (here, there) = (AsyncConnection::new(here)?, AsyncConnection::new(there)?);
///     here.send(&Message::new("hello", [])).await?;
///     assert_eq!(there.recv().await?.payload, b"hello");
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct AsyncConnection {
    registered: Registered<Connection>,
    /// Sends take turns, so that they keep their order and only one waits for room.
    turn: Mutex<()>,
}

impl AsyncConnection {
    /// Registers `connection` with the current runtime, which counts as its first use. As tokio's own
    /// sockets do, this panics outside a runtime that has I/O enabled.
    pub fn new(connection: Connection) -> Result<Self> {
        Ok(Self { registered: Registered::new(connection)?, turn: Mutex::default() })
    }

    /// Like [`Connection::send`]. If this is cancelled, nothing has been sent.
    ///
    /// A full connection is waited for without a thread, unless the peer runs release 0.1.0. A thread
    /// of tokio's blocking pool waits for the tensors' streams and for the byte capacity. A tensor
    /// that cannot be lent is copied on the calling thread.
    pub async fn send(&self, message: &Message) -> Result<Receipt> {
        let _turn = self.turn.lock().await;
        let mut room = Room::of(self.get_ref())?;
        let is_busy =
            |it: &&Storage| !it.device().is_host() && it.streams().is_ok_and(|it| !it.is_empty());
        let busy: Vec<_> =
            message.tensors.iter().map(Tensor::storage).filter(is_busy).cloned().collect();
        if !busy.is_empty() && room.waits_for_streams() {
            on_a_thread(move || busy.iter().try_for_each(Storage::synchronize)).await??;
        }
        loop {
            let wakeup = room.start_attempt();
            let limit = match self.get_ref().try_send(message) {
                Err(Error::Full(limit)) => limit,
                outcome => return outcome,
            };
            match room.wait_for(limit) {
                None => {}
                Some(Wait::Wakeup) => wakeup.await,
                Some(Wait::Sleep(sleep)) => on_a_thread(sleep).await?,
            }
        }
    }

    /// Like [`Connection::recv`]. Cancelling this loses no message.
    pub async fn recv(&self) -> Result<Message> {
        self.registered.next(Connection::try_recv).await
    }

    /// The connection, for calls such as `peer`, `try_send` and `close`.
    pub fn get_ref(&self) -> &Connection {
        self.registered.end()
    }
}

/// A [`Subscriber`] for tokio. Any number of tasks may use it at once.
#[derive(Debug)]
pub struct AsyncSubscriber(Registered<Subscriber>);

impl AsyncSubscriber {
    /// Registers `subscriber` with the current runtime. As tokio's own sockets do, this panics
    /// outside a runtime that has I/O enabled.
    pub fn new(subscriber: Subscriber) -> Result<Self> {
        Registered::new(subscriber).map(Self)
    }

    /// Like [`Subscriber::recv`]. Cancelling this loses no message.
    pub async fn recv(&self) -> Result<Message> {
        self.0.next(Subscriber::try_recv).await
    }

    /// The subscriber, for calls such as `missed` and `close`.
    pub fn get_ref(&self) -> &Subscriber {
        self.0.end()
    }
}

async fn on_a_thread<T: Send + 'static>(wait: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    spawn_blocking(wait)
        .await
        .map_err(|cause| Error::os("waiting in tokio", io::Error::from(cause)))
}
