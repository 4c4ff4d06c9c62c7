//! The storages whose addresses other libraries have.
//!
//! Any view that another library derives from one is recognised by its address, and so is lent
//! without a copy.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;
use std::sync::Mutex;

use storage_core::{Device, Error, Result, Storage};
use storage_os::{delay_fork, lock};

type Key = (Device, usize);
type Note = Box<dyn Any + Send>;

struct Exposed {
    storage: Storage,
    count: usize,
    /// What a binding keeps with the storage, such as torch's object for it.
    note: Option<Note>,
}

/// DLPack deleters run on any thread without the GIL, so this is locked only under `delay_fork`.
static EXPOSED: Mutex<BTreeMap<Key, Exposed>> = Mutex::new(BTreeMap::new());

/// The notes of removed entries. A deleter cannot drop them, since they may be Python's objects and
/// torch has released the GIL without PyO3's knowledge. This is locked only while `EXPOSED` is.
static UNWANTED: Mutex<Vec<Note>> = Mutex::new(Vec::new());

fn with_table<T>(use_table: impl FnOnce(&mut BTreeMap<Key, Exposed>) -> T) -> T {
    let _guard = delay_fork();
    use_table(&mut lock(&EXPOSED))
}

/// Where other libraries see the first byte of `storage`.
#[inline]
pub fn address(storage: &Storage) -> Result<usize> {
    let device = storage.device();
    if device.is_host() {
        return Ok(storage.host_ptr()?.as_ptr().expose_provenance());
    }
    let address = storage.device_address()?.map(|address| address as usize);
    // Memory of no length need not come from the device.
    let address = address.or(storage.is_empty().then_some(0));
    address.ok_or_else(|| {
        Error::unavailable("a pointer", format!("memory on {device} has no addresses"))
    })
}

/// Keeps a storage alive, and findable by address.
pub struct Exposure {
    key: Key,
    /// False for an empty storage, whose address may be another's, and for private host memory,
    /// which must not be mistaken for lent memory.
    is_listed: bool,
    /// Holds the storage if the table may not: adopted device storages can have the same address.
    _kept: Option<Storage>,
}

impl Exposure {
    /// Lists `storage` until the last of its exposures is dropped.
    pub fn new(storage: &Storage) -> Result<Self> {
        let key = (storage.device(), address(storage)?);
        let is_listed = !storage.is_empty() && !is_private_to_the_host(storage);
        if is_listed {
            let new = || Exposed { storage: storage.clone(), count: 0, note: None };
            with_table(|table| table.entry(key).or_insert_with(new).count += 1);
        }
        let _kept = (!is_listed || !key.0.is_host()).then(|| storage.clone());
        Ok(Self { key, is_listed, _kept })
    }

    /// Where other libraries see the first byte.
    pub fn address(&self) -> usize {
        self.key.1
    }
}

#[allow(unsafe_code, reason = "asks what kind of memory it is")]
fn is_private_to_the_host(storage: &Storage) -> bool {
    // SAFETY: no byte is touched.
    let memory = unsafe { storage.memory() };
    storage.device().is_host() && memory.is_ok_and(|(memory, _)| memory.shared_memory().is_none())
}

impl Drop for Exposure {
    fn drop(&mut self) {
        // The entry is dropped after the lock and the fork guard: an adopted storage's owner may be
        // another exposure, or may wait for the GIL of a thread that is forking.
        let _last = with_table(|table| match table.entry(self.key) {
            Entry::Occupied(mut entry) if self.is_listed => {
                entry.get_mut().count -= 1;
                let mut last = (entry.get().count == 0).then(|| entry.remove())?;
                lock(&UNWANTED).extend(last.note.take());
                Some(last)
            }
            _ => None,
        });
    }
}

/// The exposed storage around `address`, and the byte offset of `address` in it.
pub fn find(device: Device, address: usize) -> Option<(Storage, usize)> {
    with_table(|table| {
        let (&(_, start), exposed) = table.range((device, 0)..=(device, address)).next_back()?;
        let offset = address - start;
        (offset < exposed.storage.len()).then(|| (exposed.storage.clone(), offset))
    })
}

/// Calls `read` on the note of the storage that starts at `address`, with the table locked.
pub fn read_note<N: Any, T>(
    device: Device,
    address: usize,
    read: impl FnOnce(&N) -> T,
) -> Option<T> {
    with_table(|table| table.get(&(device, address))?.note.as_ref()?.downcast_ref().map(read))
}

/// Keeps `note` with the storage that starts at `address`. Only this call drops notes.
pub fn set_note(device: Device, address: usize, note: impl Any + Send) {
    let note: Note = Box::new(note);
    let _unwanted = with_table(|table| {
        let previous = table.get_mut(&(device, address)).map(|it| it.note.replace(note));
        (previous, mem::take(&mut *lock(&UNWANTED)))
    });
}
