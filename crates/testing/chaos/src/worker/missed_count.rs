//! The range in which a subscriber's count of missed messages must lie.
//!
//! The count may run ahead of the reading: a message that its publisher gives up, or leaves unwritten
//! at its death, counts at once, even while an earlier message is still unread.

use anyhow::{Result, ensure};

/// What is known just after a message has been received.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub missed: u64,
    /// How many later messages `missed` may include. `None` once there is a later publisher.
    pub later: Option<u64>,
}

/// The least and the most messages that can have been missed before the last one received.
#[derive(Clone, Copy, Debug)]
pub(super) struct MissedCount {
    least: u64,
    most: u64,
}

impl MissedCount {
    pub const UNKNOWN: Self = Self { least: 0, most: u64::MAX };

    /// Checks `reading`, whose message came `gap` after the last of the same publisher.
    pub fn after_gap(self, gap: u64, reading: Reading) -> Result<Self> {
        Self { least: self.least + gap, most: self.most.saturating_add(gap) }.narrow(gap, reading)
    }

    /// Checks `reading`, whose message is the first from a new publisher. The last publisher had
    /// `gap` more, and how many of the new one's were missed is not known.
    pub fn after_restart(self, gap: u64, reading: Reading) -> Result<Self> {
        Self { least: self.least + gap, most: u64::MAX }.narrow(gap, reading)
    }

    fn narrow(self, gap: u64, reading: Reading) -> Result<Self> {
        let Reading { missed, later } = reading;
        let least = later.map_or(0, |later| missed.saturating_sub(later));
        ensure!(
            missed >= self.least,
            "a lost message: {gap} went by, with {self:?} and {reading:?}"
        );
        ensure!(
            least <= self.most,
            "a wrong count of missed messages: {gap} went by, with {self:?} and {reading:?}"
        );
        Ok(Self { least: self.least.max(least), most: self.most.min(missed) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(missed: u64, later: u64) -> Reading {
        Reading { missed, later: Some(later) }
    }

    fn first(missed: u64, later: u64) -> MissedCount {
        MissedCount::UNKNOWN.after_restart(0, reading(missed, later)).unwrap()
    }

    #[test]
    fn a_dead_publishers_unwritten_messages_may_count_before_its_written_ones_are_read() {
        let second = first(0, 4).after_gap(0, reading(3, 3)).unwrap();
        second.after_restart(3, reading(3, 0)).unwrap();
        let error = second.after_restart(3, reading(2, 0)).unwrap_err();
        assert!(error.to_string().starts_with("a lost message"), "{error}");
    }

    #[test]
    fn the_count_is_exact_for_a_subscriber_that_has_caught_up() {
        let accepted = (0..10).filter(|&it| first(5, 0).after_gap(2, reading(it, 0)).is_ok());
        assert_eq!(accepted.collect::<Vec<_>>(), [7]);
    }

    #[test]
    fn a_count_that_ran_ahead_must_be_made_good() {
        let ahead = first(0, 0).after_gap(0, reading(1, 1)).unwrap();
        ahead.after_gap(1, reading(1, 0)).unwrap();
        let error = ahead.after_gap(0, reading(1, 0)).unwrap_err();
        assert!(error.to_string().starts_with("a wrong count"), "{error}");
    }
}
