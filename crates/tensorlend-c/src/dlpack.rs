//! Tensors to and from DLPack.

use std::ptr::{self, NonNull};

use tensorlend::dlpack::{DLManagedTensor, DLManagedTensorVersioned};
use tensorlend::{Sharing, Tensor, dlpack, storage};

use crate::arguments::place;
use crate::devices::register_backends;
use crate::handle::{get_mut, give};
use crate::status::{Failure, call, tl_status};
use crate::tensor::tl_tensor;

unsafe fn export<M>(
    tensor: *mut tl_tensor,
    out: *mut *mut M,
    convert: fn(&Tensor) -> storage::Result<NonNull<M>>,
) -> tl_status {
    // SAFETY: the caller vouches for both pointers.
    call(|| unsafe {
        let out = place(out, "out")?.write(ptr::null_mut());
        let tensor = get_mut(tensor)?;
        // Sharing is for good, so a tensor that cannot be exported is refused first.
        tensor.check_address()?;
        *out = convert(tensor.share(Sharing::Writable)?)?.as_ptr();
        Ok(())
    })
}

unsafe fn import<M>(
    managed: *mut M,
    out: *mut *mut tl_tensor,
    convert: unsafe fn(NonNull<M>) -> storage::Result<Tensor>,
) -> tl_status {
    // SAFETY: the caller gives up a valid descriptor, and vouches for its elements and for `out`.
    call(|| unsafe {
        // Other failures are reported after the conversion, so that the deleter always runs.
        let out = place(out, "out").map(|out| out.write(ptr::null_mut()));
        let registered = register_backends();
        let null = || Failure::invalid("DLPack tensor", "it is NULL");
        let tensor = convert(NonNull::new(managed).ok_or_else(null)?);
        let out = registered.and(out)?;
        *out = give(tensor?.into());
        Ok(())
    })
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
    unsafe { import(managed, out, dlpack::import) }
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
    unsafe { import(managed, out, dlpack::import_legacy) }
}
