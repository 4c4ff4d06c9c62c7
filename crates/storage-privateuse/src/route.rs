//! A vendor's export and import as the core's [`Route`].
//!
//! An export's bytes are the allocation's size, the range's offset in it, whether it was adopted,
//! and then the vendor's own bytes.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use storage_core::backend::{Event, Exported, Memory, Route};
use storage_core::process::{Backoff, lock};
use storage_core::transport::{Reader, Writer};
use storage_core::{Device, Error, Result};

use crate::driver::Driver;
use crate::events::Signaller;
use crate::memory::{DeviceMemory, Origin, Whole};
use crate::{Hooks, Ipc};

/// Imports that several adopted ranges may share, by device and the vendor's bytes.
type SharedImports<H> = Arc<Mutex<BTreeMap<(u32, Vec<u8>), Weak<Whole<H>>>>>;

pub(crate) struct IpcRoute<H: Ipc> {
    driver: Arc<Driver<H>>,
    name: String,
    outlives_exporter: bool,
    binds_importer: bool,
    shared_imports: SharedImports<H>,
    signaller: Option<Arc<dyn Signaller>>,
}

impl<H: Ipc> IpcRoute<H> {
    pub fn new(driver: Arc<Driver<H>>, signaller: Option<Arc<dyn Signaller>>) -> Self {
        Self {
            name: format!("{}-ipc", driver.name),
            outlives_exporter: driver.hooks.outlives_exporter(),
            binds_importer: driver.hooks.binds_importer(),
            shared_imports: Arc::default(),
            driver,
            signaller,
        }
    }

    fn describe(&self, memory: &DeviceMemory<H>, importer: Option<&[u8]>) -> Result<Exported> {
        match &memory.origin {
            Origin::Own | Origin::Bound => {
                let allocation = memory.whole.allocation();
                self.driver.export("export", |hooks| hooks.export(allocation, importer))
            }
            Origin::Forwardable(arrived) => duplicate(arrived),
            Origin::Shed => Err(Error::not_lendable(
                "it arrived when descriptors were scarce, and kept none; raise `ulimit -n`",
            )),
        }
    }

    fn open(&self, device: u32, size: usize, exported: Exported) -> Result<Whole<H>> {
        let import = |hooks: &H| hooks.import(device, size, exported);
        let allocation = self.driver.call_on(device, "import", import)?;
        Ok(Whole::new(&self.driver, device, size, allocation, H::close))
    }

    /// Some drivers refuse to open an allocation twice, and adopted ranges may be parts of one.
    fn open_once(&self, device: u32, size: usize, exported: Exported) -> Result<Arc<Whole<H>>> {
        self.driver.devices()?;
        let (key, mut pauses) = ((device, exported.bytes.clone()), Backoff::default());
        loop {
            let mut imports = lock(&self.shared_imports);
            match imports.get(&key).map(Weak::upgrade) {
                Some(Some(whole)) => return Ok(whole),
                // Another thread is closing it.
                Some(None) => drop(imports),
                None => {
                    let mut whole = self.open(device, size, exported)?;
                    let entry = Entry { imports: self.shared_imports.clone(), key: key.clone() };
                    whole.companion = Some(Box::new(entry));
                    let whole = Arc::new(whole);
                    imports.insert(key, Arc::downgrade(&whole));
                    return Ok(whole);
                }
            }
            pauses.sleep(None);
        }
    }
}

/// Takes a shared import off the list once it has been closed.
struct Entry<H: Hooks> {
    imports: SharedImports<H>,
    key: (u32, Vec<u8>),
}

impl<H: Hooks> Drop for Entry<H> {
    fn drop(&mut self) {
        lock(&self.imports).remove(&self.key);
    }
}

fn duplicate(exported: &Exported) -> Result<Exported> {
    let copies: Result<_, _> = exported.descriptors.iter().map(OwnedFd::try_clone).collect();
    Ok(Exported::new(exported.bytes.clone(), copies.map_err(|cause| Error::os("dup", cause))?))
}

impl<H: Ipc> Route for IpcRoute<H> {
    fn name(&self) -> &str {
        &self.name
    }

    fn priority(&self) -> i32 {
        if self.outlives_exporter { 100 } else { 50 }
    }

    fn caveat(&self) -> Option<&str> {
        (!self.outlives_exporter).then_some("memory is lost when the process that made it ends")
    }

    fn viable(&self, device: Device) -> Result<Vec<u8>> {
        self.driver.call_on(device.index(), "identity", |hooks| hooks.identity(device.index()))
    }

    fn compatible(&self, device: Device, peer_facts: &[u8]) -> Result<()> {
        let index = device.index();
        self.driver.call_on(index, "compatible", |hooks| hooks.compatible(index, peer_facts))
    }

    fn export(&self, memory: &dyn Memory, importer: Option<&[u8]>) -> Result<Exported> {
        let Some(memory) = DeviceMemory::of(&self.driver, memory) else {
            return Err(Error::not_lendable(format!("{} did not make it", self.driver.label)));
        };
        let vendors = self.describe(memory, importer)?;
        let mut bytes = Vec::new();
        bytes.put_size(memory.whole.size);
        bytes.put_size(memory.offset);
        bytes.put(memory.is_adopted.into());
        bytes.extend(vendors.bytes);
        Ok(Exported::new(bytes, vendors.descriptors))
    }

    fn import(&self, device: Device, size: usize, exported: Exported) -> Result<Box<dyn Memory>> {
        let mut reader = Reader::new(&exported.bytes, "device memory");
        let (whole_size, offset): (usize, usize) = (reader.get()?, reader.get()?);
        let is_adopted = reader.get::<u8>()? != 0;
        let check_fit = |whole_size| {
            Error::check_bounds(offset, size, whole_size).map_err(|error| reader.malformed(error))
        };
        check_fit(whole_size)?;
        let vendors = Exported::new(reader.rest().to_vec(), exported.descriptors);
        let origin = match self.binds_importer {
            true => Origin::Bound,
            false => Origin::Forwardable(duplicate(&vendors)?),
        };
        let whole = match is_adopted && vendors.descriptors.is_empty() {
            true => self.open_once(device.index(), whole_size, vendors)?,
            false => Arc::new(self.open(device.index(), whole_size, vendors)?),
        };
        // A shared import was made for an earlier description, which may have given another size.
        check_fit(whole.size)?;
        Ok(Box::new(DeviceMemory {
            whole,
            offset,
            size,
            origin,
            is_adopted,
            is_exportable: true,
            outlives_exporter: self.outlives_exporter && !is_adopted,
        }))
    }

    fn create_event(&self, device: Device) -> Result<Option<Box<dyn Event>>> {
        self.signaller.clone().map(|signaller| signaller.create(device.index())).transpose()
    }

    fn import_event(&self, device: Device, exported: Exported) -> Result<Box<dyn Event>> {
        let missing = || Error::backend(&self.driver.label, "import_event", "it has no such hook");
        self.signaller.clone().ok_or_else(missing)?.import(device.index(), exported)
    }
}
