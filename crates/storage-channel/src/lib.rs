//! Messages of tensors between processes on one Linux host, without a copy.
//!
//! A [`Connection`] comes from [`pair`], or from [`listen`] and [`connect`]. Once `send` has
//! returned, the [`Message`] arrives whole and in order, even if the sender is killed at once.
//! A [`shared_queue`] does the same for many producers and consumers. A [`Token`], from [`export`],
//! stands for a message on a carrier that is not ours. A [`Publisher`] gives its newest messages to
//! every [`Subscriber`].
//!
//! ```
//! use storage_channel::Message;
//! use storage_core::{Pool, Tensor};
//!
//! let (here, there) = storage_channel::pair()?;
//! let tensor = Tensor::from_slice(&Pool::host(), &[1.0f32, 2.0, 3.0], &[3])?;
//! here.send(&Message::new("step 1", [tensor]))?;
//!
//! let message = there.recv()?;
//! assert_eq!(message.payload, b"step 1");
//! assert_eq!(message.tensors[0].as_slice::<f32>()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), storage_channel::Error>(())
//! ```

#[cfg(feature = "tokio")]
mod asynchronous;
mod codec;
mod connection;
mod contents;
mod envelope;
mod error;
mod event;
mod listener;
mod message;
pub mod object;
mod options;
mod packet_queue;
mod peer;
mod queue;
mod report;
mod ring;
mod routes;
mod shared_file;
mod socket;
mod socket_file;
mod spin;
mod takeover;
mod token;
mod topic;
mod wait;

#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncConnection, AsyncListener, AsyncSubscriber};
pub use connection::{Connection, Receiver, Sender, pair};
pub use error::{Error, Limit, Result};
pub use listener::{Listener, connect, listen};
pub use message::{Kind, Message};
pub use options::Options;
pub use packet_queue::{QueueReceiver, QueueSender, queue};
pub use peer::Peer;
pub use queue::{Consumer, Producer, shared_queue};
pub use report::{Copied, Receipt, RouteReport};
pub use routes::STAGED_ROUTE;
pub use token::{Exporter, Redeemer, Terms, Token, TokenFault, export, redeem, revoke};
pub use topic::{Publisher, Subscriber, SubscriberReport};

/// What the Python binding uses beyond the public API. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::connection::{finish_sends, has_unfinished_sends};
    pub use crate::event::Event;
    pub use crate::queue::{DuplexEnd, Gauge, duplex, open_duplex, recycle, spare_buffer};
    pub use crate::routes::reporting_shortages;
}
