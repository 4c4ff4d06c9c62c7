//! A harness and helpers for tests that use real processes.
//!
//! A test binary sets `harness = false` and calls [`run`]. Each test then gets a fresh process, a
//! deadline and an empty working directory. It starts others with [`spawn`] or [`fork`], and
//! whatever it leaves running is killed. The helpers panic where a product would return an error.
//!
//! Under an emulator, set `TENSORLEND_TEST_RUNNER` to the words that go before the binary's path.
//! `TENSORLEND_TEST_RESTRICTIONS` puts every test under any of `unprivileged`, `low-limits`,
//! `no-huge-pages`, `namespaces`, `gvisor` and `linux-5.10`, joined by commas.

mod camera;
pub mod census;
mod child;
mod container;
mod data;
mod harness;
pub mod kernels;
mod link;
pub mod mounts;
pub mod os;
mod resident;
mod restrictions;
mod role;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use camera::Camera;
pub use child::{Child, fork, spawn, spawn_in_namespaces};
pub use data::{KIB, MIB, address, assert_filled, assert_pinned, fill, filled, pool_of, scribble};
pub use harness::{Test, report, run, skip, skip_without_namespaces};
pub use link::Link;
pub use resident::{resident_segment_bytes, wait_until_resident};

/// A timeout that only a bug can reach, however busy the machine.
pub const LONG: Duration = Duration::from_secs(90);
/// A timeout that is meant to expire.
pub const SHORT: Duration = Duration::from_millis(50);

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + LONG / 3;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(2));
    }
}

/// Asserts that a result is an error that matches a pattern, and whose message has some words.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(, $words:expr)* $(,)?) => {
        match $result {
            Err(error) => {
                assert!(matches!(error, $pattern), "not {}: {error:?}", stringify!($pattern));
                $(assert!(error.to_string().contains($words), "no {:?} in: {error}", $words);)*
            }
            Ok(_) => panic!("{} succeeded", stringify!($result)),
        }
    };
}

/// Lists a module's test functions as `TESTS`, for [`run`].
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] =
            &[$($crate::Test { path: concat!(module_path!(), "::", stringify!($test)), body: $test }),*];
    };
}
