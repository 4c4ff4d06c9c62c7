//! Host or device memory from one process to another.
//!
//! | Module | Job |
//! |---|---|
//! | `run` | The processes of one run |
//! | `drive` | The loops, which are the same for every transport |
//! | `links` | The transports |
//! | `syscalls` | Counting system calls |

mod drive;
mod links;
mod run;
mod syscalls;

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::report::Target::{self, OursAtMost, SlowdownAtMost, SpeedupAtLeast};
use crate::suite::{Case, Measure, Reading, Suite, Unit};
use crate::{Group, worker};
use links::Transport::{self, Bare, Iceoryx2, IpcChannel, Socket, Tensorlend, Topic};

pub const GROUP: Group = Group { name: "handoff", run: cases, work: run::work };

const PAGE: usize = 4096;
const MICROSECONDS: Unit = Unit::Cost("µs");
const MESSAGES_PER_SECOND: Unit = Unit::Rate("messages/s");
const SIZES: [(&str, usize); 3] = [("4 KiB", 4 << 10), ("1 MiB", 1 << 20), ("64 MiB", 64 << 20)];

/// How both ends wait.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Wait {
    Spin,
    Park,
    /// Both ends wait as the transport does by default.
    Default,
}

/// Where tensorlend's tensors are, and how they cross.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Memory {
    Host,
    Vulkan,
    VulkanStaged,
}

/// What every side of a case does.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Work {
    wait: Wait,
    /// The size of each tensor.
    bytes: usize,
    /// The number of tensors in each message.
    tensors: usize,
    /// Whether tensorlend lends the same tensors each time, and allocates none.
    resends: bool,
    /// Each consumer gets every message, and acknowledges it.
    consumers: usize,
    filled: bool,
    in_flight: usize,
    on_one_core: bool,
    /// Whether an unread message gives way to a newer one.
    is_topic: bool,
    /// A topic's idle peers are subscribers that are stopped.
    idle_peers: usize,
    /// Whether each idle peer keeps the tensor that it was lent.
    idle_peers_hold: bool,
    counts_syscalls: bool,
    memory: Memory,
}

const SPINNING: Work = Work {
    wait: Wait::Spin,
    bytes: 4 << 10,
    tensors: 1,
    resends: false,
    consumers: 1,
    filled: false,
    in_flight: 1,
    on_one_core: false,
    is_topic: false,
    idle_peers: 0,
    idle_peers_hold: false,
    counts_syscalls: false,
    memory: Memory::Host,
};

impl Work {
    fn over(self, transport: Transport) -> impl Measure {
        move || run::measure(transport, self)
    }

    fn unit(self) -> Unit {
        match self {
            Self { counts_syscalls: true, .. } => syscalls::UNIT,
            Self { in_flight: 2.., .. } => MESSAGES_PER_SECOND,
            Self { tensors: 2.., .. } => Unit::Cost("ns/tensor"),
            _ => MICROSECONDS,
        }
    }

    fn case(self, name: &str) -> Case<'static> {
        let has_two_cores = worker::cores().is_ok_and(|cores| cores.len() > 1);
        Case::new(name, self.unit(), self.over(if self.is_topic { Topic } else { Tensorlend }))
            .needs("two cores", has_two_cores || self.on_one_core)
    }

    fn beside_iceoryx2(self, name: &str, target: Option<Target>) -> Case<'static> {
        let peer = if self.wait == Wait::Park { "iceoryx2 blocking" } else { "iceoryx2 polling" };
        self.case(name).peer(peer, target, self.over(Iceoryx2))
    }
}

fn cases(suite: &mut Suite) -> Result<()> {
    let at_least = |speedup| Some(SpeedupAtLeast(speedup));
    let parked = Work { wait: Wait::Park, ..SPINNING };
    let streaming = |work| Work { in_flight: 4, ..work };

    for (name, work, target) in [
        ("round trip, spinning", SPINNING, at_least(3.0)),
        ("round trip, parked", parked, at_least(2.0)),
        ("streaming, spinning", streaming(SPINNING), at_least(2.0)),
        ("streaming, parked", streaming(parked), None),
    ] {
        let case = work.beside_iceoryx2(name, target);
        suite.run(match work.wait {
            Wait::Park => case.floor("futex", work.over(Bare)).floor("socket", work.over(Socket)),
            _ => case.floor("cache line", work.over(Bare)),
        });
    }
    let untuned = Work { wait: Wait::Default, ..SPINNING };
    suite.run(untuned.beside_iceoryx2("round trip, default options", None));

    // The ends park, since the consumers share a core.
    for consumers in [2, 8] {
        let name = |how| format!("{how} to {consumers} consumers, parked");
        let work = Work { consumers, ..parked };
        suite.run(work.beside_iceoryx2(&name("round trip"), None));
        suite.run(streaming(work).beside_iceoryx2(&name("streaming"), None));
    }

    for (size, bytes) in SIZES {
        let filled = |work| Work { bytes, filled: true, ..work };
        let name = |how| format!("filled {size}, {how}");
        let case = filled(SPINNING).beside_iceoryx2(&name("spinning round trip"), None);
        let case = case.floor("memset", move || Ok(in_one_process(bytes, |to, _| to.fill(1))));
        suite.run(case.floor("memcpy", move || Ok(in_one_process(bytes, <[u8]>::copy_from_slice))));
        for (how, work) in [("parked round trip", parked), ("parked streaming", streaming(parked))]
        {
            let case = filled(work).beside_iceoryx2(&name(how), None);
            suite.run(case.peer("ipc-channel", None, filled(work).over(IpcChannel)));
        }
    }

    for (name, idle_peers_hold) in [("256 idle peers", false), ("256 idle peers, holding", true)] {
        let case = Work { idle_peers: 256, idle_peers_hold, ..SPINNING }.case(name);
        let target = Some(SlowdownAtMost(1.5));
        suite.run(case.peer("tensorlend, no idle peers", target, SPINNING.over(Tensorlend)));
    }

    let case = Work { bytes: 1 << 30, ..SPINNING }.case("1 GiB round trip");
    suite.run(case.peer("tensorlend, 4 KiB", Some(SlowdownAtMost(1.2)), SPINNING.over(Tensorlend)));

    let counted = Work { counts_syscalls: true, ..SPINNING };
    let case = counted.beside_iceoryx2("system calls, spinning", Some(OursAtMost(0.0)));
    suite.run(case.needs("strace", syscalls::can_count()));

    let crowded = Work { on_one_core: true, ..untuned };
    for (name, work) in
        [("round trip, one core", crowded), ("streaming, one core", streaming(crowded))]
    {
        suite.run(work.case(name).peer("socket", Some(SlowdownAtMost(2.0)), work.over(Socket)));
    }

    for (name, resends) in
        [("message of 1,000 tensors", false), ("message of 1,000 tensors, lent again", true)]
    {
        let work = Work { tensors: 1000, resends, ..SPINNING };
        suite.run(work.beside_iceoryx2(name, Some(OursAtMost(50.0))));
    }
    topic_cases(suite);
    c_cases(suite);
    device_cases(suite);
    Ok(())
}

fn topic_cases(suite: &mut Suite) {
    let spinning = Work { is_topic: true, ..SPINNING };
    let parked = Work { wait: Wait::Park, consumers: 8, ..spinning };
    for (how, work, speedup) in [("1 spinning", spinning, 2.0), ("8 parked", parked, 1.0)] {
        let name = format!("topic to {how}");
        suite.run(work.beside_iceoryx2(&name, Some(SpeedupAtLeast(speedup))));
        let case = Work { idle_peers: 1, ..work }.case(&format!("{name} and 1 stopped"));
        suite.run(case.peer("none stopped", Some(SlowdownAtMost(1.1)), work.over(Topic)));
    }
}

fn c_cases(suite: &mut Suite) {
    let has_two_cores = worker::cores().is_ok_and(|cores| cores.len() > 1);
    for (how, wait) in [("spinning", Wait::Spin), ("parked", Wait::Park)] {
        let work = Work { wait, ..SPINNING };
        let case = Case::new(format!("C round trip, {how}"), work.unit(), work.over(Transport::C))
            .peer("tensorlend from Rust", Some(SlowdownAtMost(1.2)), work.over(Tensorlend))
            .needs("two cores", has_two_cores);
        suite.run(case.needs("TENSORLEND_BENCH_C_SDK", links::C::sdk().is_some()));
    }
}

fn device_cases(suite: &mut Suite) {
    // The ends park, because a software driver's queue thread shares each end's core.
    let smallest = Work { memory: Memory::Vulkan, wait: Wait::Park, ..SPINNING };
    let has_device = links::vulkan_device().is_ok();
    for (size, bytes) in SIZES {
        let lent = Work { bytes, ..smallest };
        let staged = Work { memory: Memory::VulkanStaged, ..lent };
        let mut case = lent.case(&format!("vulkan {size} round trip"));
        case = case.peer("staged copy", None, staged.over(Tensorlend));
        if bytes > smallest.bytes {
            case = case.peer("vulkan 4 KiB", Some(SlowdownAtMost(1.2)), smallest.over(Tensorlend));
        }
        suite.run(case.needs("a Vulkan driver", has_device));
    }
}

/// Microseconds for one `write` between warm, page-aligned buffers.
fn in_one_process(bytes: usize, write: fn(&mut [u8], &[u8])) -> Reading {
    let mut memory = vec![1u8; 2 * bytes + PAGE];
    let start = memory.as_ptr().align_offset(PAGE);
    let (to, from) = memory[start..][..2 * bytes].split_at_mut(bytes);
    let writes = ((64 << 20) / bytes).max(3);
    let started = Instant::now();
    for _ in 0..writes {
        write(black_box(&mut *to), black_box(from));
    }
    (started.elapsed().as_secs_f64() * 1e6 / writes as f64).into()
}
