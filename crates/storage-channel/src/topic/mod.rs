//! Topics: one publisher, and its newest messages for every subscriber.
//!
//! A topic is a listener with a connection to each subscriber, in whose ring the publisher can take
//! a record back. Routes, leases and fallback copies are the connection's.

mod audience;
mod delivery;
mod follower;
mod publisher;
mod subscriber;
mod subscriptions;

pub use publisher::{Publisher, SubscriberReport};
pub use subscriber::Subscriber;

use crate::{Kind, Message};

/// The kind of a message whose payload tells a subscriber why it does not get what was published.
const NOTICE: Kind = Kind(255);

fn notice(reason: impl ToString) -> Message {
    Message::new(reason.to_string(), []).with_kind(NOTICE)
}
