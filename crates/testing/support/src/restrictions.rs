//! Runs a whole suite under the restrictions that `TENSORLEND_TEST_RESTRICTIONS` lists.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, io};

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};
use tempfile::TempDir;

use crate::os::{self, Resource};
use crate::{kernels, role};

const VARIABLE: &str = "TENSORLEND_TEST_RESTRICTIONS";
const DESCRIPTORS: u64 = 256;
const ADDRESS_SPACE: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Restriction {
    /// Tests do not run as root. Only then does the kernel limit the descriptors in flight.
    Unprivileged,
    /// Soft limits of [`DESCRIPTORS`] and [`ADDRESS_SPACE`].
    LowLimits,
    /// `MADV_COLLAPSE` fails as it does before Linux 6.1.
    NoHugePages,
    /// Each process from [`spawn`](crate::spawn) is in namespaces of its own.
    Namespaces,
    /// The kernel lacks what gVisor lacks.
    Gvisor,
    /// The kernel lacks what came after Linux 5.10.
    Linux5_10,
}

const NAMES: [(&str, Restriction); 6] = [
    ("unprivileged", Restriction::Unprivileged),
    ("low-limits", Restriction::LowLimits),
    ("no-huge-pages", Restriction::NoHugePages),
    ("namespaces", Restriction::Namespaces),
    ("gvisor", Restriction::Gvisor),
    ("linux-5.10", Restriction::Linux5_10),
];

fn listed() -> Vec<(&'static str, Restriction)> {
    let find = |name: &str| {
        let known = NAMES.into_iter().find(|(known, _)| *known == name);
        known.unwrap_or_else(|| panic!("{VARIABLE}: {name:?} is not in {:?}", NAMES.map(|it| it.0)))
    };
    env::var(VARIABLE).unwrap_or_default().split_terminator(',').map(find).collect()
}

impl Restriction {
    pub(crate) fn applies(self) -> bool {
        listed().iter().any(|&(_, listed)| listed == self)
    }
}

/// Applies the restrictions that a test's process must apply itself, and checks that all hold.
pub(crate) fn enter() {
    if Restriction::Unprivileged.applies() {
        let exempting = CapabilitySet::SYS_RESOURCE | CapabilitySet::SYS_ADMIN;
        assert!(!capabilities(None).unwrap().effective.intersects(exempting), "it has privilege");
    }
    if Restriction::LowLimits.applies() {
        os::set_limit(Resource::Nofile, DESCRIPTORS);
        os::set_limit(Resource::As, ADDRESS_SPACE);
    }
    if Restriction::NoHugePages.applies() {
        os::refuse_huge_pages();
    }
    if Restriction::Gvisor.applies() {
        kernels::imitate_gvisor();
    }
    if Restriction::Linux5_10.applies() {
        kernels::imitate_linux_5_10();
    }
}

/// Whether the tests count against one limit on descriptors in flight, and so must take turns.
pub(crate) fn tests_share_a_user() -> bool {
    !geteuid().is_root()
}

/// Runs this binary for a test that changes user itself, which a user namespace would prevent.
pub(crate) fn as_root() -> Command {
    let mut command = role::this_binary(&[]);
    let is_kept = |it| !matches!(it, Restriction::Unprivileged | Restriction::Namespaces);
    let kept: Vec<_> = listed().into_iter().filter(|it| is_kept(it.1)).map(|it| it.0).collect();
    command.env(VARIABLE, kept.join(","));
    command
}

/// Lets root start tests as other users, who may be unable to read the checkout.
pub(crate) struct Demoter {
    /// The folder holds a copy of this binary.
    folder: TempDir,
    users: AtomicU32,
}

impl Demoter {
    /// Returns `None` if tests are to run as the current user.
    pub fn new() -> Option<Self> {
        (Restriction::Unprivileged.applies() && geteuid().is_root()).then(|| {
            let folder = tempfile::tempdir().unwrap();
            let copy = folder.path().join("suite");
            fs::copy(env::current_exe().unwrap(), &copy).unwrap();
            [folder.path(), &copy].into_iter().for_each(|path| open_to_all(path).unwrap());
            Self { folder, users: process::id().wrapping_mul(97).into() }
        })
    }

    /// Returns a command that runs this binary as a user who owns both folders. Each test gets a
    /// different user, so that none can use up another's limit on descriptors in flight.
    pub fn command(&self, scratch: &Path, home: &Path) -> io::Result<Command> {
        // Distributions give none of these numbers to an account.
        let user = 65_000 + self.users.fetch_add(1, Relaxed) % 500;
        [scratch, home].into_iter().try_for_each(|path| chown(path, Some(user), Some(user)))?;
        let mut command = role::binary(&[], &self.folder.path().join("suite"));
        command.uid(user).gid(user).env("TMPDIR", scratch);
        Ok(command)
    }
}

fn open_to_all(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))
}
