//! Converts between floating-point dtypes, and rounds as PyTorch does.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use storage_core::DType;

use crate::float8::Float8;

/// The elements converted at once, which fit the first-level cache in every form.
const BLOCK: usize = 1024;

/// A change from one floating-point dtype to another.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    from: Format,
    to: Format,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    F64,
    F32,
    F16,
    BF16,
    F8(Float8),
}

impl Format {
    fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F64 => Some(Self::F64),
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            _ => Float8::of(dtype).map(Self::F8),
        }
    }

    fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::F8(_) => 1,
        }
    }
}

/// Fails unless tensors can be converted to `dtype`.
pub(crate) fn check_target(dtype: DType) -> storage_core::Result<()> {
    if Format::of(dtype).is_some() {
        return Ok(());
    }
    let known = DType::ALL.iter().filter(|&&it| Format::of(it).is_some());
    let known = Vec::from_iter(known.map(|it| it.name())).join(", ");
    let reason = format!("a load converts to one of {known}, and not to {dtype}");
    Err(storage_core::Error::invalid("dtype", reason))
}

impl Conversion {
    /// It is `None` if a tensor of `from` stays as it is.
    pub fn new(from: DType, to: DType) -> Option<Self> {
        Some(Self { from: Format::of(from)?, to: Format::of(to)? }).filter(|it| it.from != it.to)
    }

    /// The bytes of the source that make `len` bytes of the result.
    pub fn source_len(self, len: usize) -> usize {
        len / self.to.size() * self.from.size()
    }

    /// The most bytes of the result that `len` bytes of the source make.
    pub fn result_len(self, len: usize) -> usize {
        len / self.from.size() * self.to.size()
    }

    /// Converts by way of `f32`, which holds every narrower value exactly. Neither side need be
    /// aligned.
    pub fn apply(self, from: &[u8], into: &mut [u8]) {
        let (mut singles, mut aligned) = ([0f32; BLOCK], [0u64; BLOCK]);
        let blocks = from.chunks(BLOCK * self.from.size());
        for (from, into) in blocks.zip(into.chunks_mut(BLOCK * self.to.size())) {
            let singles = &mut singles[..from.len() / self.from.size()];
            self.widen(from, singles, &mut aligned);
            self.narrow(singles, into, &mut aligned);
        }
    }

    fn widen(self, from: &[u8], singles: &mut [f32], aligned: &mut [u64]) {
        match self.from {
            Format::F64 if self.to == Format::F32 => {
                map(read(from, aligned), singles, |double: f64| double as f32);
            }
            Format::F64 => map(read(from, aligned), singles, round_to_odd),
            Format::F32 => cast_slice_mut(singles).copy_from_slice(from),
            Format::F16 => read::<f16>(from, aligned).convert_to_f32_slice(singles),
            Format::BF16 => read::<bf16>(from, aligned).convert_to_f32_slice(singles),
            Format::F8(format) => map(from, singles, |byte| format.decode(byte)),
        }
    }

    fn narrow(self, singles: &[f32], into: &mut [u8], aligned: &mut [u64]) {
        match self.to {
            Format::F64 => write(into, aligned, |doubles| map(singles, doubles, f64::from)),
            Format::F32 => into.copy_from_slice(cast_slice(singles)),
            Format::F16 => write::<f16>(into, aligned, |it| it.convert_from_f32_slice(singles)),
            Format::BF16 => write::<bf16>(into, aligned, |it| it.convert_from_f32_slice(singles)),
            Format::F8(format) => map(singles, into, |single| format.encode(single)),
        }
    }
}

fn map<A: Copy, B>(from: &[A], into: &mut [B], convert: impl Fn(A) -> B) {
    into.iter_mut().zip(from).for_each(|(into, &from)| *into = convert(from));
}

fn read<'a, T: Pod>(bytes: &[u8], aligned: &'a mut [u64]) -> &'a [T] {
    let copy = &mut cast_slice_mut(aligned)[..bytes.len()];
    copy.copy_from_slice(bytes);
    cast_slice(copy)
}

fn write<T: Pod>(bytes: &mut [u8], aligned: &mut [u64], fill: impl FnOnce(&mut [T])) {
    let copy: &mut [u8] = &mut cast_slice_mut(aligned)[..bytes.len()];
    fill(cast_slice_mut(copy));
    bytes.copy_from_slice(copy);
}

/// Of the two neighbours of an inexact value, gives the one whose last bit is set. Rounding that to
/// a narrower dtype is the same as rounding `double` itself, which the nearest `f32` is not.
fn round_to_odd(double: f64) -> f32 {
    let nearest = double as f32;
    if f64::from(nearest) == double || !nearest.is_finite() {
        return nearest;
    }
    let toward_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > double.abs());
    f32::from_bits(toward_zero | 1)
}
