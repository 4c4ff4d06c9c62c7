//! Faults that a run must catch.

use anyhow::Result;
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    /// The library reuses storage that is still lent.
    ReuseEarly,
    /// The library never releases a borrower's hold.
    NeverRelease,
    /// The library does not revoke the grants of a message that it takes back.
    NeverRevoke,
    /// A connection loses its last message.
    LoseLast,
    /// A connection loses every message.
    LoseAll,
    /// The packet queue loses messages.
    LoseQueued,
    /// A shared queue loses messages.
    LoseShared,
    /// A shared queue changes payloads.
    GarbleShared,
    /// A shared queue gives messages twice.
    RepeatShared,
    /// A shared queue lets a producer's message overtake its last.
    ReorderShared,
    /// A bounded queue has a place less than it should.
    LosePlace,
    /// A shared queue counts a message that it does not have.
    MiscountUnread,
    /// A waiting consumer never wakes.
    MissWake,
    /// A living consumer's tasks never end.
    ForgetTask,
    /// An empty queue's file keeps pages.
    KeepQueuePages,
    /// A token has a use more than it should.
    AddUse,
    /// A token has a use less than it should.
    LoseUse,
    /// A token expires before its time.
    ExpireEarly,
    /// A living exporter's tokens are orphaned.
    OrphanTokens,
    /// A topic changes payloads.
    GarbleTopic,
    /// A topic gives messages twice.
    RepeatTopic,
    /// A subscriber does not count what it has missed.
    ForgetMissed,
    /// A subscriber counts messages as missed that were never published.
    InventMissed,
    /// A subscriber has more than `keep` unread messages.
    KeepMore,
    /// A waiting subscriber never wakes.
    MissTopicWake,
    /// Pages stay in memory after their holder has let go.
    KeepPages,
    /// A receiver never sees the end of its stream.
    MissEnd,
    /// Each connection leaves a descriptor open.
    LeakDescriptor,
    /// Each connection leaves heap memory allocated.
    LeakHeap,
    /// A killed worker's memory stays open in a process that is no worker.
    LeakMemory,
}

impl Fault {
    /// Breaks the library in this process, if the fault is one of its own.
    #[cfg(feature = "fault-injection")]
    pub fn plant_in_library(self) -> Result<()> {
        use storage_os::failpoints::plant;
        match self {
            Self::ReuseEarly => plant("reuse-early"),
            Self::NeverRelease => plant("never-release"),
            Self::NeverRevoke => plant("never-revoke"),
            _ => {}
        }
        Ok(())
    }

    #[cfg(not(feature = "fault-injection"))]
    pub fn plant_in_library(self) -> Result<()> {
        anyhow::ensure!(
            !matches!(self, Self::ReuseEarly | Self::NeverRelease | Self::NeverRevoke),
            "this fault is inside the library; build with `--features fault-injection`"
        );
        Ok(())
    }
}
