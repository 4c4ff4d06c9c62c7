//! Fallback copies that stay on their device, in memory that a route can lend.

use std::collections::BTreeMap;
use std::sync::Mutex;

use storage_core::internal::is_copied_on_device;
use storage_core::{Device, Error, Pool, Result, Tensor};
use storage_os::lock;

use super::RouteTable;
use super::making_room::reports_shortages;

/// One sender's pools for such copies, by device and route. They are not the default pools, whose
/// other storages the receiver could then reach.
#[derive(Default)]
pub(crate) struct DeviceCopies(Mutex<BTreeMap<(Device, String), Pool>>);

impl DeviceCopies {
    /// A copy of `tensor` for a route of `table`, or `None` if it has to go through the host, as when
    /// the device is full.
    pub fn copy(
        &self,
        tensor: &Tensor,
        table: &RouteTable,
        allows_unconfirmed: bool,
    ) -> Result<Option<Tensor>> {
        let route = table.lasting_route(allows_unconfirmed).filter(|_| is_copied_on_device(tensor));
        let Some(route) = route else { return Ok(None) };
        let key = (table.device, route.to_owned());
        let known = lock(&self.0).get(&key).cloned();
        let new = || Pool::builder(table.device).name("copies").route(route).build();
        let pool = known.map_or_else(new, Ok)?;
        let pool = lock(&self.0).entry(key).or_insert(pool).clone();
        match tensor.copy_to(&pool) {
            Err(Error::Budget { .. }) => Ok(None),
            Err(error) if error.is_out_of_memory() && !reports_shortages() => Ok(None),
            copy => copy.map(Some),
        }
    }

    pub fn drop_pools(&self) {
        let _pools = std::mem::take(&mut *lock(&self.0));
    }
}
