//! What the kernel, the allocator and the CUDA stand-in say that this process has.

use std::fs;

use anyhow::{Result, ensure};
use cuda_sim::Object;

use crate::queues::QUEUE_FILE;

/// A thread keeps about 300 KiB of spare storage headers, and tables the room that they once
/// needed. Over 10,000 kills, the rest allows a leak of some 15 bytes a kill.
const HEAP_ALLOWANCE: usize = 512 << 10;

/// Threads that serve one connection, exporter or topic, by the 15 bytes of their names that the
/// kernel keeps.
const CONNECTION_THREADS: [&str; 5] = [
    "tensorlend-conn\n",
    "tensorlend-devi\n",
    "tensorlend-rout\n",
    "tensorlend-toke\n",
    "tensorlend-topi\n",
];

const DEVICE_OBJECTS: [Object; 7] = [
    Object::DeviceBytes,
    Object::Allocation,
    Object::IpcMapping,
    Object::VmmHandle,
    Object::Reservation,
    Object::Mapping,
    Object::HostRegistration,
];

pub struct Footprint {
    descriptors: usize,
    shared_mappings: usize,
    /// Descriptors and mappings of segments, ledgers and rings. The memory goes with the last.
    memory_files: usize,
    connection_threads: usize,
    heap: usize,
    device_objects: Vec<(Object, u64)>,
}

impl Footprint {
    pub fn measure(is_on_stand_in: bool) -> Result<Self> {
        const OURS: &str = "/memfd:tensorlend";
        let heap = heap_in_use();
        let objects = DEVICE_OBJECTS.into_iter().filter(|_| is_on_stand_in);
        let device_objects = objects.map(|object| (object, cuda_sim::live(object))).collect();
        let names = fs::read_dir("/proc/self/task")?.flatten();
        let names = names.flat_map(|task| fs::read_to_string(task.path().join("comm")));
        let connection_threads = names.filter(|it| CONNECTION_THREADS.contains(&&**it)).count();
        let maps = fs::read_to_string("/proc/self/maps")?;
        let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|it| it.ends_with('s'));
        let files = fs::read_dir("/proc/self/fd")?.flatten();
        let files: Vec<_> = files.flat_map(|entry| fs::read_link(entry.path())).collect();
        // The queues' files are inherited, and so part of the baseline.
        let names = files.iter().map(|file| file.to_string_lossy());
        let open = names.filter(|name| name.starts_with(OURS) && name != QUEUE_FILE).count();
        Ok(Self {
            descriptors: files.len(),
            shared_mappings: maps.lines().filter(is_shared).count(),
            memory_files: open + maps.matches(OURS).count(),
            connection_threads,
            heap,
            device_objects,
        })
    }

    /// Checks that nothing is left that only a connection or a storage needs. This takes no
    /// baseline.
    pub fn check_unconnected(&self) -> Result<()> {
        let Self { memory_files: files, connection_threads: threads, .. } = *self;
        ensure!(files == 0, "a leak: {files} descriptors and mappings of shared memory");
        ensure!(threads == 0, "a leak: {threads} threads of closed connections");
        for (object, count) in &self.device_objects {
            ensure!(*count == 0, "a leak: the driver counts {count} of {object:?}");
        }
        Ok(())
    }

    pub fn check_against(&self, baseline: &Self) -> Result<()> {
        self.check_unconnected()?;
        for (what, now, before, allowance) in [
            ("descriptors", self.descriptors, baseline.descriptors, 0),
            ("shared mappings", self.shared_mappings, baseline.shared_mappings, 0),
            ("bytes of heap", self.heap, baseline.heap, HEAP_ALLOWANCE),
        ] {
            ensure!(now <= before + allowance, "a leak: {now} {what}, up from {before}");
        }
        Ok(())
    }

    pub fn heap_over(&self, baseline: &Self) -> usize {
        self.heap.saturating_sub(baseline.heap)
    }
}

/// Returns glibc's count of the heap in use, which includes a driver's allocations.
#[allow(unsafe_code, reason = "asks the C allocator")]
fn heap_in_use() -> usize {
    // SAFETY: `mallinfo2` takes no arguments and returns only integers.
    let figures = unsafe { libc::mallinfo2() };
    figures.uordblks + figures.hblkhd
}
