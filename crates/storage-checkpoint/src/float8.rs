//! The signed 8-bit floating-point formats.

use storage_core::DType;

const SIGN: u8 = 0x80;
const F32_FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const F32_BIAS: u32 = 127;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Float8 {
    fraction_bits: u32,
    bias: u32,
    /// The code of the largest finite value.
    largest: u8,
    /// The code that a larger value gets. As in PyTorch, that depends on the format.
    overflow: u8,
    /// Where this is the sign bit alone, the format has no negative zero.
    nan: u8,
}

impl Float8 {
    pub fn of(dtype: DType) -> Option<Self> {
        let (fraction_bits, bias, largest, overflow, nan) = match dtype {
            DType::F8E4M3 => (3, 7, 0x7e, 0x7e, 0x7f),
            DType::F8E5M2 => (2, 15, 0x7b, 0x7c, 0x7f),
            DType::F8E4M3Fnuz => (3, 8, 0x7f, SIGN, SIGN),
            DType::F8E5M2Fnuz => (2, 16, 0x7f, SIGN, SIGN),
            _ => return None,
        };
        Some(Self { fraction_bits, bias, largest, overflow, nan })
    }

    /// The distance between two subnormal values.
    fn unit(self) -> f32 {
        f32::from_bits((F32_BIAS + 1 - self.bias - self.fraction_bits) << F32_FRACTION_BITS)
    }

    /// What an `f32`'s bits exceed those of the same normal value by, once the fractions line up.
    fn rebias(self) -> u32 {
        (F32_BIAS - self.bias) << F32_FRACTION_BITS
    }

    pub fn decode(self, byte: u8) -> f32 {
        let code = byte & !SIGN;
        let magnitude = match code {
            _ if byte == self.nan => f32::NAN,
            _ if code > self.largest && code == self.overflow => f32::INFINITY,
            _ if code > self.largest => f32::NAN,
            _ if code >> self.fraction_bits == 0 => f32::from(code) * self.unit(),
            _ => f32::from_bits(
                (u32::from(code) << (F32_FRACTION_BITS - self.fraction_bits)) + self.rebias(),
            ),
        };
        if byte & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest value, and a tie to the even one.
    pub fn encode(self, value: f32) -> u8 {
        let (bits, dropped) = (value.abs().to_bits(), F32_FRACTION_BITS - self.fraction_bits);
        let rounded = if bits < self.rebias() + (1 << F32_FRACTION_BITS) {
            (value.abs() / self.unit()).round_ties_even() as u32
        } else {
            let below_half = (1 << (dropped - 1)) - 1;
            (bits - self.rebias() + below_half + (bits >> dropped & 1)) >> dropped
        };
        let code = match rounded {
            _ if value.is_nan() => self.nan,
            _ if rounded > self.largest.into() => self.overflow,
            0 if self.nan == SIGN => return 0,
            _ => rounded as u8,
        };
        if value.is_sign_negative() { code | SIGN } else { code }
    }
}
