use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $bits:literal;)*) => {
        /// The type of a tensor's elements: all that safetensors has, and `complex128`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant = $code,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The lower-case name, as PyTorch spells it where it has the type.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The width of one element. Some are narrower than a byte.
            #[inline]
            pub const fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }

            /// The dtype with this number in the wire format.
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

dtypes! {
    Bool = 0, "bool", 8;
    U8 = 1, "uint8", 8;
    I8 = 2, "int8", 8;
    U16 = 3, "uint16", 16;
    I16 = 4, "int16", 16;
    U32 = 5, "uint32", 32;
    I32 = 6, "int32", 32;
    U64 = 7, "uint64", 64;
    I64 = 8, "int64", 64;
    F16 = 9, "float16", 16;
    BF16 = 10, "bfloat16", 16;
    F32 = 11, "float32", 32;
    F64 = 12, "float64", 64;
    C64 = 13, "complex64", 64;
    C128 = 14, "complex128", 128;
    F8E4M3 = 15, "float8_e4m3fn", 8;
    F8E5M2 = 16, "float8_e5m2", 8;
    F8E4M3Fnuz = 17, "float8_e4m3fnuz", 8;
    F8E5M2Fnuz = 18, "float8_e5m2fnuz", 8;
    F8E8M0 = 19, "float8_e8m0fnu", 8;
    F6E2M3 = 20, "float6_e2m3fn", 6;
    F6E3M2 = 21, "float6_e3m2fn", 6;
    F4 = 22, "float4_e2m1fn", 4;
}

impl DType {
    /// The dtype's number in the wire format.
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The bytes that a contiguous tensor of `shape` takes, rounded up to a whole byte.
    pub fn size_of(self, shape: &[usize]) -> Result<usize> {
        if shape.contains(&0) {
            return Ok(0);
        }
        let bits = shape.iter().try_fold(self.bits(), |bits, &extent| bits.checked_mul(extent));
        bits.map(|bits| bits.div_ceil(8))
            .ok_or_else(|| Error::invalid("shape", format!("{shape:?} of {self} is too large")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::invalid("dtype", format!("{name:?} is not one of {}", known.join(", ")))
        })
    }
}

/// A Rust number that is the element of a [`DType`].
pub trait Element: bytemuck::Pod {
    /// The dtype with this representation.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($number:ty => $dtype:ident),*) => {
        $(impl Element for $number { const DTYPE: DType = DType::$dtype; })*
    };
}

elements!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32);
elements!(u64 => U64, i64 => I64, f32 => F32, f64 => F64);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => BF16);

#[cfg(all(test, feature = "half", not(loom)))]
mod tests {
    use half::{bf16, f16};

    use crate::{DType, Pool, Tensor};

    #[test]
    fn the_two_kinds_of_half_have_their_own_dtypes_and_bits() {
        let half = Tensor::from_slice(&Pool::host(), &[f16::ONE], &[1]).unwrap();
        let brain = Tensor::from_slice(&Pool::host(), &[bf16::ONE], &[1]).unwrap();
        assert_eq!((half.dtype(), half.as_bytes().unwrap()), (DType::F16, &[0x00, 0x3c][..]));
        assert_eq!((brain.dtype(), brain.as_bytes().unwrap()), (DType::BF16, &[0x80, 0x3f][..]));
        assert_eq!(half.as_slice::<f16>().unwrap(), [f16::ONE]);
        assert!(half.as_slice::<bf16>().is_err());
    }
}
