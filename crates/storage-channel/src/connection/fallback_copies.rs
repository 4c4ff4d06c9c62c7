//! The copies that go in place of one message's tensors that cannot be lent.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use storage_core::internal::is_copied_on_device;
use storage_core::{Device, Tensor};

use super::devices::staging::Transfer;
use super::endpoint::Endpoint;
use crate::routes::{needs_every_route, permit_copy};
use crate::wait::Deadline;
use crate::{Copied, Error, Message, Receipt, Result};

pub(super) enum FallbackCopy<'a> {
    /// A copy on the host or on the tensor's own device, which is lent like any other tensor.
    Lent(Tensor),
    /// A copy on the peer's device, whose chunks have been sent ahead of the message.
    Staged(Transfer<'a>),
}

/// The copies last from one attempt to the next, so that each tensor is copied once.
#[derive(Default)]
pub(super) struct FallbackCopies<'a> {
    /// The positions of the tensors that the last attempt could not lend, with the reasons.
    pub wanted: Vec<(usize, String)>,
    /// This send has negotiated routes, so their verdicts are fresh.
    pub has_negotiated: bool,
    made: BTreeMap<usize, (FallbackCopy<'a>, Copied)>,
}

impl<'a> FallbackCopies<'a> {
    #[inline]
    pub fn get(&self, position: usize) -> Option<&FallbackCopy<'a>> {
        self.made.get(&position).map(|(copy, _)| copy)
    }

    #[inline]
    pub fn any_staged(&self) -> bool {
        self.made.values().any(|(copy, _)| matches!(copy, FallbackCopy::Staged(_)))
    }

    /// The ids of the staged copies.
    pub fn transfers(&self) -> Vec<u64> {
        let id = |(copy, _): &(_, _)| match copy {
            FallbackCopy::Staged(transfer) => Some(transfer.id),
            FallbackCopy::Lent(_) => None,
        };
        self.made.values().filter_map(id).collect()
    }

    /// Makes the copies that are wanted, unless a rejected route deserves another attempt first.
    /// The caller holds no lock.
    #[cold]
    pub fn make(
        &mut self,
        endpoint: &'a Endpoint,
        message: &Message,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let wanted = mem::take(&mut self.wanted);
        if !mem::replace(&mut self.has_negotiated, true) {
            let storages = wanted.iter().map(|(position, _)| message.tensors[*position].storage());
            let needs: BTreeSet<_> =
                storages.map(|it| (it.device(), needs_every_route(it))).collect();
            let mut has_news = false;
            for (device, every_route) in needs {
                has_news |= endpoint.retry_routes(device, every_route, deadline)?;
            }
            if has_news {
                return Ok(());
            }
        }
        for (position, mut reason) in wanted {
            let tensor = &message.tensors[position];
            let copy = self.copy(endpoint, tensor, &reason, deadline)?;
            if matches!(copy, FallbackCopy::Staged(_)) && is_copied_on_device(tensor) {
                reason.push_str("; it went through the host");
            }
            self.made.insert(position, (copy, Copied::new(position, tensor, reason)));
        }
        Ok(())
    }

    fn copy(
        &self,
        endpoint: &'a Endpoint,
        tensor: &Tensor,
        reason: &str,
        deadline: &mut Deadline,
    ) -> Result<FallbackCopy<'a>> {
        let host_copy = || Ok(FallbackCopy::Lent(tensor.copy_to(&endpoint.pool())?));
        if tensor.device().is_host() && !endpoint.moves_host() {
            return permit_copy(&endpoint.options, None, reason).and_then(|()| host_copy());
        }
        let destination = endpoint.destination(tensor.device(), None);
        let known = destination.as_ref().ok();
        known.map(|it| it.peer_device()).transpose()?;
        permit_copy(&endpoint.options, known.map(|it| &it.routes), reason)?;
        let destination = destination?;
        if let Some(copy) = endpoint.device_copies.copy(tensor, &destination.routes, false)? {
            return Ok(FallbackCopy::Lent(copy));
        }
        match (destination.peer_device()?, tensor.nbytes(), destination.staging_limit) {
            (target, ..) if target == Device::CPU.backend() => host_copy(),
            (_, size, limit) if size > limit => {
                let what = "bytes in one tensor for the pool on the peer's device";
                Err(Error::TooLarge { what, size, limit })
            }
            (target, ..) => endpoint
                .stage(tensor, target, self.any_staged(), deadline)
                .map(FallbackCopy::Staged),
        }
    }

    /// Call this once the message is sent.
    #[inline]
    pub fn into_receipt(self) -> Receipt {
        let report = |(mut copy, report)| {
            if let FallbackCopy::Staged(transfer) = &mut copy {
                transfer.is_in_message = true;
            }
            report
        };
        match self.made.is_empty() {
            true => Receipt::default(),
            false => Receipt { copies: self.made.into_values().map(report).collect() },
        }
    }
}
