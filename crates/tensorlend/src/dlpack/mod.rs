//! Tensors to and from other libraries through DLPack, with no copy.
//!
//! ```
//! use tensorlend::{Pool, Tensor, dlpack};
//!
//! let tensor = Tensor::from_slice(&Pool::host(), &[1.0f32, 2.0], &[2])?;
//! // `exported.cast()` is the same pointer with another library's type.
//! let exported = dlpack::export(&tensor)?;
//!
//! // SAFETY: `export` made the descriptor.
//! let again = unsafe { dlpack::import(exported) }?;
//! assert_eq!(again.storage().id(), tensor.storage().id());
//! # Ok::<(), tensorlend::Error>(())
//! ```
//!
//! On a device, both directions record the default stream, which is the one that DLPack assumes.
//! Record any other stream that uses the tensor, with
//! [`Storage::record_stream`](crate::Storage::record_stream).
#![allow(unsafe_code, reason = "takes a producer's word for its addresses")]

mod descriptor;
mod exposure;
mod layout;
mod naming;

use std::ptr::NonNull;

use dlpark::{DlpackFlags, Managed, ManagedTensorBase, ffi};
use storage_core::{Error, Pool, Result, Sharing, Stream, Tensor};

/// The steps of the conversion, for the Python package, which puts its own between them.
#[doc(hidden)]
pub mod internal {
    pub use super::descriptor::{Guard, describe, layout_of};
    pub use super::exposure::{Exposure, address, find, read_note, set_note};
    pub use super::layout::{Dims, Layout, in_pairs};
    pub use super::naming::{backend_of, declared_type, from_dl_device, to_dl_device};
}

/// The struct of this name in `dlpack.h`. It is opaque here, so that this crate's API depends on no
/// binding of DLPack. Cast the pointer to the type that your library uses.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned([u8; 0]);

/// Like [`DLManagedTensorVersioned`], for DLPack before 1.0.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor([u8; 0]);

/// Describes `tensor`, and holds its storage until the descriptor's deleter is called. So give the
/// descriptor to a consumer, or back to [`import`]. A frozen tensor is marked read-only.
pub fn export(tensor: &Tensor) -> Result<NonNull<DLManagedTensorVersioned>> {
    let is_frozen = tensor.storage().sharing() == Sharing::Frozen;
    let flags = if is_frozen { DlpackFlags::READ_ONLY } else { DlpackFlags::empty() };
    export_as::<ffi::DLManagedTensorVersioned>(tensor, flags).map(NonNull::cast)
}

/// Like [`export`], for a consumer from before DLPack 1.0. That format has no read-only mark, so a
/// frozen tensor is refused with [`Error::Frozen`].
pub fn export_legacy(tensor: &Tensor) -> Result<NonNull<DLManagedTensor>> {
    match tensor.storage().sharing() {
        Sharing::Writable => {
            export_as::<ffi::DLManagedTensor>(tensor, DlpackFlags::empty()).map(NonNull::cast)
        }
        _ => Err(Error::Frozen),
    }
}

fn export_as<M: ManagedTensorBase>(tensor: &Tensor, flags: DlpackFlags) -> Result<NonNull<M>> {
    tensor.storage().record_stream(Stream::DEFAULT);
    let managed = descriptor::describe::<M>(tensor, flags, None)?.into_raw();
    // SAFETY: a `Managed` holds a pointer that is not null.
    Ok(unsafe { NonNull::new_unchecked(managed) })
}

/// Takes over another library's tensor. Its deleter is called once, even if this fails.
///
/// A view of memory that [`export`] gave out is a view of that storage again, and so is lent.
/// Other host memory is private, and a send copies it. Other device memory is adopted, if its back
/// end can do so. Both are frozen if they are marked read-only, and shared writable otherwise.
///
/// # Safety
///
/// The descriptor must be the caller's to give. It and the elements must be initialised and valid
/// until the deleter runs, which may be on any thread. Nothing may write a tensor that is marked
/// read-only.
pub unsafe fn import(managed: NonNull<DLManagedTensorVersioned>) -> Result<Tensor> {
    // SAFETY: the caller vouches for the descriptor, and both types stand for one C struct.
    unsafe { import_as::<ffi::DLManagedTensorVersioned>(managed.cast()) }
}

/// Like [`import`], for a producer from before DLPack 1.0.
///
/// # Safety
///
/// The caller must keep the rules of [`import`].
pub unsafe fn import_legacy(managed: NonNull<DLManagedTensor>) -> Result<Tensor> {
    // SAFETY: the caller vouches for the descriptor, and both types stand for one C struct.
    unsafe { import_as::<ffi::DLManagedTensor>(managed.cast()) }
}

unsafe fn import_as<M: ManagedTensorBase + 'static>(managed: NonNull<M>) -> Result<Tensor> {
    let refuse = |reason: String| Error::invalid("DLPack tensor", reason);
    // SAFETY: the caller gives up a valid descriptor.
    let managed = unsafe { Managed::from_raw(managed.as_ptr()) };
    let managed = managed.map_err(|error| refuse(error.to_string()))?;
    let view = managed.validate().map_err(|error| refuse(error.to_string()))?;
    let device = naming::from_dl_device(view.device(), naming::only_vendor())?;
    let layout = descriptor::layout_of(&view, managed.flags(), device).map_err(refuse)?;
    let is_read_only = managed.flags().contains(DlpackFlags::READ_ONLY);
    let sharing = if is_read_only { Sharing::Frozen } else { Sharing::Writable };
    let tensor = match layout.lent() {
        Some(tensor) => tensor,
        None if layout.is_empty() => {
            layout.over(Pool::default_for(device)?.allocate(0)?.share(sharing))?
        }
        // SAFETY: the caller vouches for the elements until the deleter runs, and for the sharing.
        None => layout.over(unsafe { layout.adopt(Box::new(managed)) }?.share(sharing))?,
    };
    tensor.storage().record_stream(Stream::DEFAULT);
    Ok(tensor)
}
