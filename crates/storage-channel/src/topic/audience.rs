//! What a publisher keeps under its lock: the last messages, and where each subscriber is in them.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::connection::{Feed, Turn};
use crate::{Message, SubscriberReport};

#[derive(Default)]
pub(super) struct Audience {
    pub history: History,
    /// Subscribers that keep up come first, so that those that do not cannot delay them.
    pub members: Vec<Member>,
    /// Connections whose first packet has not come.
    pub arriving: Vec<Arc<Feed>>,
    pub is_closed: bool,
}

/// The messages that a late subscriber gets.
#[derive(Default)]
pub(super) struct History {
    pub keep: u64,
    pub kept: VecDeque<Arc<Message>>,
    /// The number of the next message.
    pub published: u64,
}

impl History {
    pub fn oldest(&self) -> u64 {
        self.published.saturating_sub(self.keep)
    }

    #[inline]
    fn turn(&self, number: u64) -> Turn {
        Turn { number, oldest: (number + 1).saturating_sub(self.keep) }
    }

    pub fn get(&self, number: u64) -> Option<(&Arc<Message>, Turn)> {
        let index = usize::try_from(number.checked_sub(self.oldest())?).ok()?;
        Some((self.kept.get(index)?, self.turn(number)))
    }

    /// Returns the message that `message` supersedes.
    #[inline]
    pub fn push(&mut self, message: Message) -> Option<Arc<Message>> {
        self.published += 1;
        self.kept.push_back(Arc::new(message));
        (self.published > self.keep).then(|| self.kept.pop_front()).flatten()
    }
}

/// Who writes a subscriber's next message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writer {
    /// `publish` does, as it comes.
    Publisher,
    /// The subscriber's thread will, when it can.
    WaitingThread,
    /// The subscriber's thread is at it, without the lock.
    BusyThread,
}

pub(super) struct Member {
    pub feed: Arc<Feed>,
    pub writer: Writer,
    /// The number of the next message to write, and of the first that the subscriber could have had.
    pub next: u64,
    pub first: u64,
}

impl Audience {
    pub fn closed() -> Self {
        Self { is_closed: true, ..Self::default() }
    }

    /// Offers the next message to every subscriber, and waits for none.
    #[inline]
    pub fn offer(&mut self, message: &Message) {
        let (turn, mut last_lags) = (self.history.turn(self.history.published), false);
        for index in 0..self.members.len() {
            let lags = !self.members[index].offer(message, turn);
            if last_lags && !lags {
                self.members.swap(index - 1, index);
            }
            last_lags |= lags;
        }
    }

    pub fn reports(&self) -> Vec<SubscriberReport> {
        let report = |member: &Member| {
            let (received, missed) = member.feed.received_and_missed();
            let behind = self.history.published - received.max(member.first);
            SubscriberReport { peer: member.feed.peer(), behind, missed }
        };
        let mut members: Vec<_> = self.members.iter().filter(|it| !it.feed.is_over()).collect();
        members.sort_by_key(|member| member.feed.peer().map(|peer| peer.pid));
        members.into_iter().map(report).collect()
    }
}

impl Member {
    /// Returns whether the subscriber is keeping up.
    #[inline]
    fn offer(&mut self, message: &Message, turn: Turn) -> bool {
        if self.writer == Writer::Publisher {
            if let Some(has_taken_back) = self.feed.try_offer(message, turn) {
                self.next += 1;
                return !has_taken_back;
            }
            self.writer = Writer::WaitingThread;
            self.feed.wake();
        }
        self.feed.set_due(Some(turn.number + 1 - self.first));
        self.feed.take_back(turn.oldest);
        if self.writer == Writer::WaitingThread {
            self.skip_to(turn.oldest);
        }
        false
    }

    /// Gives up the unwritten messages before `number`.
    pub fn skip_to(&mut self, number: u64) {
        if number > self.next {
            self.feed.skip(number - mem::replace(&mut self.next, number));
        }
    }

    /// Writes the kept messages that need no waiting, and hands over to `publish` if that is all.
    pub fn catch_up(&mut self, history: &History) {
        self.skip_to(history.oldest());
        while let Some((message, turn)) = history.get(self.next)
            && self.feed.try_offer(message, turn).is_some()
        {
            self.next += 1;
        }
        let is_done = self.next == history.published;
        self.feed.set_due((!is_done).then(|| history.published - self.first));
        self.writer = if is_done { Writer::Publisher } else { Writer::WaitingThread };
    }
}
