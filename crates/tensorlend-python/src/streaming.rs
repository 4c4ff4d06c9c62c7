//! A copy that bypasses the cache, for memory that this process will not read again.
//!
//! An ordinary store first reads its cache line, which is a third of a copy's traffic. `memcpy`
//! avoids that only above a size that can be hundreds of megabytes.

#![allow(unsafe_code, reason = "non-temporal stores are intrinsics")]

use storage_core::{Result, Storage};

/// Does what `source.read(offset, into)` does.
#[cfg(target_arch = "x86_64")]
pub fn read_past_cache(source: &Storage, offset: usize, into: &mut [u8]) -> Result<()> {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    const WORD: usize = size_of::<__m128i>();
    if !source.device().is_host() || !into.as_ptr().cast::<__m128i>().is_aligned() {
        return source.read(offset, into);
    }
    let (words, tail) = into.as_chunks_mut::<WORD>();
    // Reading the tail, even an empty one, checks the end of the range and waits for the streams.
    source.read(offset + words.len() * WORD, tail)?;
    let start = source.host_ptr()?;
    // SAFETY: the source's range ends where the tail starts, each word is aligned and ours alone,
    // and the fence comes before any other access to the words.
    unsafe {
        let from = start.add(offset).cast::<__m128i>().as_ptr();
        for (index, word) in words.iter_mut().enumerate() {
            _mm_stream_si128(word.as_mut_ptr().cast(), _mm_loadu_si128(from.add(index)));
        }
        _mm_sfence();
    }
    Ok(())
}

/// Arm's cores notice a run of whole-line stores, and skip the read by themselves.
#[cfg(not(target_arch = "x86_64"))]
pub fn read_past_cache(source: &Storage, offset: usize, into: &mut [u8]) -> Result<()> {
    source.read(offset, into)
}
