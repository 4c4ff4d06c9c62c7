//! The dtypes' numbers, which are those of the wire format.
#![allow(dead_code, reason = "the constants are for the header")]

use tensorlend::DType;

use crate::status::{Failure, Result};

/// The type of a tensor's elements. A later version may add types.
pub type tl_dtype = i32;

pub const TL_BOOL: tl_dtype = 0;
pub const TL_UINT8: tl_dtype = 1;
pub const TL_INT8: tl_dtype = 2;
pub const TL_UINT16: tl_dtype = 3;
pub const TL_INT16: tl_dtype = 4;
pub const TL_UINT32: tl_dtype = 5;
pub const TL_INT32: tl_dtype = 6;
pub const TL_UINT64: tl_dtype = 7;
pub const TL_INT64: tl_dtype = 8;
pub const TL_FLOAT16: tl_dtype = 9;
pub const TL_BFLOAT16: tl_dtype = 10;
pub const TL_FLOAT32: tl_dtype = 11;
pub const TL_FLOAT64: tl_dtype = 12;
pub const TL_COMPLEX64: tl_dtype = 13;
pub const TL_COMPLEX128: tl_dtype = 14;
pub const TL_FLOAT8_E4M3FN: tl_dtype = 15;
pub const TL_FLOAT8_E5M2: tl_dtype = 16;
pub const TL_FLOAT8_E4M3FNUZ: tl_dtype = 17;
pub const TL_FLOAT8_E5M2FNUZ: tl_dtype = 18;
pub const TL_FLOAT8_E8M0FNU: tl_dtype = 19;
pub const TL_FLOAT6_E2M3FN: tl_dtype = 20;
pub const TL_FLOAT6_E3M2FN: tl_dtype = 21;
pub const TL_FLOAT4_E2M1FN: tl_dtype = 22;

#[inline]
pub(crate) fn dtype_of(code: tl_dtype) -> Result<DType> {
    let dtype = u8::try_from(code).ok().and_then(DType::from_code);
    dtype.ok_or_else(|| Failure::invalid("dtype", format_args!("none has the number {code}")))
}
