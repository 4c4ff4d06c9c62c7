//! What goes in place of the tensors of one message that cannot be lent.

use std::collections::BTreeMap;
use std::sync::Arc;

use storage_core::{Device, Error as CoreError, Tensor};

use super::devices::routing::Routing;
use super::devices::staging::{Stager, Transfer};
use super::link::Link;
use crate::wait::Patience;
use crate::{Copied, Error, Message, Receipt, Result};

pub(super) enum Substitute {
    /// A copy in host memory, lent like any other.
    Host(Tensor),
    /// A copy on the peer's device, which has gone ahead.
    Staged(Transfer),
}

/// Kept from one attempt to the next, so that each tensor is copied once.
#[derive(Default)]
pub(super) struct Substitutes {
    /// Positions that the last attempt could not lend, with the reasons.
    pub wanted: Vec<(usize, String)>,
    made: BTreeMap<usize, (Substitute, Copied)>,
}

impl Substitutes {
    #[inline]
    pub fn get(&self, position: usize) -> Option<&Substitute> {
        self.made.get(&position).map(|(substitute, _)| substitute)
    }

    #[inline]
    pub fn any_staged(&self) -> bool {
        self.made.values().any(|(substitute, _)| matches!(substitute, Substitute::Staged(_)))
    }

    /// Makes the copies that are wanted. No lock is held meanwhile.
    #[cold]
    pub fn make(
        &mut self,
        link: &Arc<Link>,
        (routing, stager): (&Arc<Routing>, &Stager),
        message: &Message,
        patience: &mut Patience,
    ) -> Result<()> {
        for (position, reason) in std::mem::take(&mut self.wanted) {
            if link.options.strict {
                return Err(CoreError::not_lendable(reason).into());
            }
            let tensor = &message.tensors[position];
            let agreement = routing.agreement(tensor.device(), link)?;
            let substitute = match agreement.target()? {
                host if host == Device::CPU.backend() => {
                    Substitute::Host(tensor.copy_to(&link.pool())?)
                }
                _ if tensor.nbytes() > agreement.staging_limit => {
                    let (size, limit) = (tensor.nbytes(), agreement.staging_limit);
                    let what = "bytes in one tensor for the pool on the peer's device";
                    return Err(Error::TooLarge { what, size, limit });
                }
                target => Substitute::Staged(stager.send(link, tensor, target, patience)?),
            };
            let report =
                Copied { tensor: position, nbytes: tensor.nbytes(), reason, is_spare: false };
            self.made.insert(position, (substitute, report));
        }
        Ok(())
    }

    /// Call once the message is sent.
    #[inline]
    pub fn into_receipt(self) -> Receipt {
        let report = |(mut substitute, report)| {
            if let Substitute::Staged(transfer) = &mut substitute {
                transfer.mark_sent();
            }
            report
        };
        match self.made.is_empty() {
            true => Receipt::default(),
            false => Receipt { copies: self.made.into_values().map(report).collect() },
        }
    }
}
