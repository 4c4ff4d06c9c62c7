//! Tensors to and from DLPack.

use tensorlend::dlpack::dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use tensorlend::dlpack::dlpark::{Managed, ManagedTensorBase};
use tensorlend::{Sharing, Tensor, dlpack, storage};

use crate::arguments::place;
use crate::devices::register_backends;
use crate::handle::{get_mut, make};
use crate::status::{Failure, call, tl_status};
use crate::tensor::tl_tensor;

unsafe fn export<M: ManagedTensorBase>(
    tensor: *mut tl_tensor,
    out: *mut *mut M,
    convert: fn(&Tensor) -> storage::Result<Managed<M>>,
) -> tl_status {
    // SAFETY: the caller vouches for both pointers.
    call(|| unsafe {
        let out = place(out, "out")?.write(std::ptr::null_mut());
        let tensor = get_mut(tensor)?;
        // Sharing is for good, so a tensor that cannot be exported is refused first.
        tensor.check_address()?;
        *out = convert(tensor.share(Sharing::Writable)?)?.into_raw();
        Ok(())
    })
}

unsafe fn import<M: ManagedTensorBase + 'static>(
    managed: *mut M,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller gives up a valid descriptor, and vouches for its elements and for `out`.
    unsafe {
        // The descriptor is owned before anything can fail, so that its deleter always runs.
        let managed = Managed::from_raw(managed);
        make(out, || {
            let managed = managed.map_err(|error| Failure::invalid("DLPack tensor", error))?;
            register_backends()?;
            Ok(dlpack::import(managed)?.into())
        })
    }
}

/// Describes a tensor for another library, with no copy. The descriptor is a hold of its own, until
/// its deleter is called. A frozen tensor is marked read-only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_to_dlpack(
    tensor: *mut tl_tensor,
    out: *mut *mut DLManagedTensorVersioned,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { export(tensor, out, dlpack::export) }
}

/// Takes over another library's tensor. Its deleter is called once, on any thread, even if this call
/// fails. A view of memory that tl_tensor_to_dlpack gave out is lent again. Other host memory is
/// private, so a send copies it, and other device memory is adopted. Nothing may write a tensor that
/// is marked read-only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_from_dlpack(
    managed: *mut DLManagedTensorVersioned,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { import(managed, out) }
}

/// tl_tensor_to_dlpack for DLPack before 1.0, which has no read-only mark. A frozen tensor is
/// TL_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_to_legacy_dlpack(
    tensor: *mut tl_tensor,
    out: *mut *mut DLManagedTensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { export(tensor, out, dlpack::export_legacy) }
}

/// tl_tensor_from_dlpack for DLPack before 1.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_from_legacy_dlpack(
    managed: *mut DLManagedTensor,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { import(managed, out) }
}
