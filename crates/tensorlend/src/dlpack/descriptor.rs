//! Writing and reading DLPack's descriptors.
#![allow(unsafe_code, reason = "vouches for the descriptors that it exports")]

use std::ptr;

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use dlpark::metadata::Dynamic;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, TensorRef};
use storage_core::{DType, Device, Error, Result, Tensor};

use super::exposure::Exposure;
use super::layout::{Dims, Layout, in_pairs};
use super::naming::to_dl_device;

fn code_of(dtype: DType) -> Option<DLDataTypeCode> {
    use DType::*;
    Some(match dtype {
        Bool => DLDataTypeCode::BOOL,
        U8 | U16 | U32 | U64 => DLDataTypeCode::UINT,
        I8 | I16 | I32 | I64 => DLDataTypeCode::INT,
        F16 | F32 | F64 => DLDataTypeCode::FLOAT,
        BF16 => DLDataTypeCode::BFLOAT,
        C64 | C128 => DLDataTypeCode::COMPLEX,
        F8E4M3 => DLDataTypeCode::FLOAT8_E4M3FN,
        F8E5M2 => DLDataTypeCode::FLOAT8_E5M2,
        F8E4M3Fnuz => DLDataTypeCode::FLOAT8_E4M3FNUZ,
        F8E5M2Fnuz => DLDataTypeCode::FLOAT8_E5M2FNUZ,
        F8E8M0 => DLDataTypeCode::FLOAT8_E8M0FNU,
        F6E2M3 => DLDataTypeCode::FLOAT6_E2M3FN,
        F6E3M2 => DLDataTypeCode::FLOAT6_E3M2FN,
        F4 => DLDataTypeCode::FLOAT4_E2M1FN,
        _ => return None,
    })
}

/// What a deleter drops before it lets go of the storage.
pub type Guard = Option<Box<dyn Send + Sync>>;

/// A descriptor that aliases `tensor`. Set `IS_COPIED` only on a copy that nothing else views.
pub fn describe<M: ManagedTensorBase>(
    tensor: &Tensor,
    flags: DlpackFlags,
    guard: Guard,
) -> Result<Managed<M>> {
    let refuse = || Error::invalid("tensor", format!("DLPack cannot describe {tensor:?}"));
    let (dtype, device) = (tensor.dtype(), to_dl_device(tensor.device()));
    let pairs = (dtype == DType::F4).then(|| in_pairs(tensor)).flatten();
    let (shape, strides, lanes) = match &pairs {
        Some((shape, strides, _)) => (shape.as_slice(), strides.as_slice(), 2),
        None => (tensor.shape(), tensor.strides(), 1),
    };
    let code = code_of(dtype).filter(|_| (tensor.offset() * dtype.bits()).is_multiple_of(8));
    let dtype = DLDataType { code: code.ok_or_else(refuse)?, bits: dtype.bits() as u8, lanes };
    let exposure = Exposure::new(tensor.storage())?;
    let data = ptr::with_exposed_provenance_mut(exposure.address() + tensor.span().start);
    let managed = Dynamic::new(shape, strides).initialize_as::<M>(Box::new((guard, exposure)));
    let mut managed = managed.map_err(|_| refuse())?;
    managed.set_data(data).set_device(device).set_dtype(dtype);
    // SAFETY: every element of a `Tensor` lies in its storage, which the exposure keeps alive until
    // the deleter runs. `IS_COPIED` is set only on a copy that nothing else views.
    unsafe {
        managed.set_flags_unchecked(flags);
        Ok(managed.finish())
    }
}

/// Where the elements of `view` are, or the reason why no tensor can have them.
pub fn layout_of(view: &TensorRef, flags: DlpackFlags, device: Device) -> Result<Layout, String> {
    let DLDataType { code, bits, lanes } = view.dtype();
    let is_it = |dtype: &DType| code_of(*dtype) == Some(code) && dtype.bits() == usize::from(bits);
    let dtype = DType::ALL.iter().copied().find(is_it);
    let is_padded = flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED);
    let dtype = dtype
        .filter(|&dtype| !is_padded && (lanes == 1 || (dtype, lanes) == (DType::F4, 2)))
        .ok_or_else(|| format!("{:?} is not supported", view.dtype()))?;
    let unsigned = |dims: &[i64]| {
        let dims = dims.iter().map(|&dim| usize::try_from(dim)).collect::<Result<Dims, _>>();
        dims.map_err(|_| "it has a negative stride")
    };
    let data = view.data_ptr().expose_provenance();
    let mut layout = Layout {
        device,
        // An offset must not make a null pointer look like an address.
        address: if data == 0 { 0 } else { data.wrapping_add(view.byte_offset() as usize) },
        dtype,
        shape: unsigned(view.shape())?,
        strides: unsigned(&view.strides_or_compact().map_err(|error| error.to_string())?)?,
    };
    if lanes == 2 {
        layout.unpack_pairs()?;
    }
    Ok(layout)
}
