//! Tensors: allocating, describing, freezing and copying.

use std::ffi::{c_char, c_void};
use std::{mem, ptr, slice};

use smallvec::SmallVec;
use tensorlend::storage::internal::is_plain_bytes;
use tensorlend::{DType, Device, Sharing, StorageMut, Stream, Tensor};

use crate::arguments::{array, check, place, without_nul};
use crate::devices::tl_pool;
use crate::dtype::{dtype_of, tl_dtype};
use crate::handle::{get, get_mut, make};
use crate::status::{Failure, Result, TL_DEVICE, call, tl_status};

/// One hold on a tensor. Its memory stays valid while any process has a hold.
pub struct tl_tensor {
    state: State,
    dtype: DType,
    /// The shape and then the strides, which never move, so that a description stays valid.
    dims: SmallVec<[i64; 8]>,
    /// The device's name with its NUL, or nothing for the host.
    device: String,
}

enum State {
    /// Nobody else can see the storage, so it can still be frozen.
    New(StorageMut),
    Shared(Tensor),
    /// Sharing panicked.
    Lost,
}

/// What tl_tensor_describe gives. The pointers are valid until the tensor's handle is freed.
#[repr(C)]
pub struct tl_tensor_info {
    /// The first element, as an address on `device`. It is NULL where there is no such address, as
    /// on Vulkan. Never write through it once the tensor is frozen.
    pub data: *mut c_void,
    /// A name such as "cpu" or "cuda:0".
    pub device: *const c_char,
    pub shape: *const i64,
    /// Strides count elements, and are never negative.
    pub strides: *const i64,
    pub ndim: usize,
    /// The size that the elements have when they are contiguous.
    pub nbytes: usize,
    pub dtype: tl_dtype,
    pub is_frozen: bool,
    /// Whether the elements lie in row-major order with no gaps.
    pub is_contiguous: bool,
    /// These are zero. A later version may give them a meaning.
    pub reserved: [u64; 4],
}

/// Evaluates `$body` on the tensor's storage, which has the same methods in either state.
macro_rules! with_storage {
    ($tensor:expr, |$storage:ident| $body:expr) => {
        match &$tensor.state {
            State::New($storage) => $body,
            State::Shared(tensor) => {
                let $storage = tensor.storage();
                $body
            }
            State::Lost => return Err(lost()),
        }
    };
}

fn lost() -> Failure {
    Failure::invalid("tl_tensor", "an earlier call on it hit a bug")
}

#[inline]
fn name_of(device: Device) -> String {
    if device.is_host() { String::new() } else { format!("{device}\0") }
}

#[inline]
fn unsigned(shape: &[i64]) -> &[usize] {
    bytemuck::cast_slice(shape)
}

impl From<Tensor> for tl_tensor {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        // Only an empty tensor, or a dimension of one element, can have a number beyond `i64`.
        let mut dims = SmallVec::new();
        let mut push = |&dim: &usize| dims.push(i64::try_from(dim).unwrap_or(i64::MAX));
        tensor.shape().iter().for_each(&mut push);
        tensor.strides().iter().for_each(&mut push);
        let (dtype, device) = (tensor.dtype(), name_of(tensor.device()));
        Self { state: State::Shared(tensor), dtype, dims, device }
    }
}

impl tl_tensor {
    #[inline]
    fn shape(&self) -> &[i64] {
        &self.dims[..self.dims.len() / 2]
    }

    /// The tensor, which is shared in the given way if it is still new.
    #[inline]
    pub(crate) fn share(&mut self, sharing: Sharing) -> Result<&Tensor> {
        if matches!(self.state, State::New(_))
            && let State::New(storage) = mem::replace(&mut self.state, State::Lost)
        {
            let shape = unsigned(self.shape());
            self.state = State::Shared(Tensor::new(storage.share(sharing), self.dtype, shape)?);
        }
        match &self.state {
            State::Shared(tensor) => Ok(tensor),
            _ => Err(lost()),
        }
    }

    /// The address of the storage's first byte.
    #[inline]
    fn start(&self) -> Result<Option<*mut u8>> {
        with_storage!(self, |storage| {
            if storage.device().is_host() {
                return Ok(Some(storage.host_ptr()?.as_ptr()));
            }
            let address = storage.device_address()?;
            // Whoever has the address may queue work on the default stream.
            let address = address.inspect(|_| storage.record_stream(Stream::DEFAULT));
            Ok(address.map(|address| ptr::with_exposed_provenance_mut(address as usize)))
        })
    }

    /// Fails if the tensor has elements and no address.
    pub(crate) fn check_address(&self) -> Result {
        if self.start()?.is_some() || self.nbytes()? == 0 {
            return Ok(());
        }
        let device = without_nul(&self.device);
        Err(Failure::new(TL_DEVICE, format_args!("memory on {device} has no addresses")))
    }

    #[inline]
    fn nbytes(&self) -> Result<usize> {
        match &self.state {
            State::Shared(tensor) => Ok(tensor.nbytes()),
            State::New(storage) => Ok(storage.len()),
            State::Lost => Err(lost()),
        }
    }

    #[inline]
    fn describe(&self) -> Result<tl_tensor_info> {
        let (first_bit, is_frozen, is_contiguous) = match &self.state {
            State::Shared(it) => {
                let is_frozen = it.storage().sharing() == Sharing::Frozen;
                (it.offset().wrapping_mul(it.dtype().bits()), is_frozen, it.is_contiguous())
            }
            _ => (0, false, true),
        };
        let start = self.start()?.filter(|_| first_bit.is_multiple_of(8));
        let (shape, strides) = self.dims.split_at(self.dims.len() / 2);
        Ok(tl_tensor_info {
            data: start.map_or(ptr::null_mut(), |start| start.wrapping_add(first_bit / 8).cast()),
            device: if self.device.is_empty() { "cpu\0" } else { &self.device }.as_ptr().cast(),
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            ndim: shape.len(),
            nbytes: self.nbytes()?,
            dtype: self.dtype.code().into(),
            is_frozen,
            is_contiguous,
            reserved: [0; _],
        })
    }

    /// Checks a caller's buffer for all the elements, and gives a pointer that is never null.
    fn check_buffer(&self, buffer: *const c_void, len: usize) -> Result<*mut u8> {
        match self.nbytes()? {
            nbytes if nbytes != len => Err(Failure::invalid(
                "buffer",
                format_args!("it has {len} bytes and the tensor {nbytes}"),
            )),
            0 => Ok(ptr::dangling_mut()),
            _ => check(buffer, "buffer").map(|()| buffer.cast_mut().cast()),
        }
    }
}

/// Allocates a contiguous tensor, whose bytes are whatever the pool's memory last held.
///
/// Fill it and then call tl_tensor_freeze, or leave it writable. It is writable for good, in every
/// process, once it has been put in a message or exported to DLPack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_new(
    pool: *const tl_pool,
    dtype: tl_dtype,
    shape: *const i64,
    ndim: usize,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || {
            allocate(get(pool)?, dtype_of(dtype)?, array(shape, ndim, Tensor::MAX_RANK, "shape")?)
        })
    }
}

#[inline]
fn allocate(pool: &tl_pool, dtype: DType, shape: &[i64]) -> Result<tl_tensor> {
    if shape.iter().any(|&extent| extent < 0) {
        return Err(Failure::invalid("shape", format_args!("{shape:?} has a negative extent")));
    }
    // For a few numbers, pushing is faster than the calls of `memcpy` that extending makes.
    let mut dims = SmallVec::<[i64; 8]>::new();
    (0..2).for_each(|_| shape.iter().for_each(|&extent| dims.push(extent)));
    let too_large = || Failure::invalid("shape", format_args!("{shape:?} is too large"));
    let mut stride = 1i64;
    for dim in dims[shape.len()..].iter_mut().rev() {
        let outer = stride.checked_mul((*dim).max(1));
        *dim = stride;
        stride = outer.ok_or_else(too_large)?;
    }
    // `Tensor` has this limit even with no elements, and `share` must not fail on it later.
    stride.checked_mul(dtype.bits() as i64).ok_or_else(too_large)?;
    let storage = pool.0.allocate(dtype.size_of(unsigned(shape))?)?;
    let device = name_of(storage.device());
    Ok(tl_tensor { state: State::New(storage), dtype, dims, device })
}

/// Gives a tensor's address, device, shape and dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_describe(
    tensor: *const tl_tensor,
    out: *mut tl_tensor_info,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        unsafe { place(out, "out")?.write(get(tensor)?.describe()?) };
        Ok(())
    })
}

/// Makes a new tensor read-only for good. Nothing may write it afterwards, in any process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_freeze(tensor: *mut tl_tensor) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| match unsafe { get_mut(tensor) }?.share(Sharing::Frozen)?.storage().sharing() {
        Sharing::Frozen => Ok(()),
        _ => Err(Failure::invalid(
            "tl_tensor",
            "it is already shared writable; freeze a tensor before it goes into a message or to DLPack",
        )),
    })
}

/// Copies the elements to host memory in row-major order, from any device. `len` must be the
/// tensor's `nbytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_read(
    tensor: *const tl_tensor,
    buffer: *mut c_void,
    len: usize,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let tensor = unsafe { get(tensor) }?;
        // SAFETY: the caller vouches for `len` bytes, which are only written.
        let into = unsafe { slice::from_raw_parts_mut(tensor.check_buffer(buffer, len)?, len) };
        match &tensor.state {
            State::Shared(tensor) => Ok(tensor.read(into)?),
            State::New(storage) => Ok(storage.read(0, into)?),
            State::Lost => Err(lost()),
        }
    })
}

/// Copies host memory into a contiguous tensor that is not frozen, on any device. `len` must be the
/// tensor's `nbytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_write(
    tensor: *mut tl_tensor,
    buffer: *const c_void,
    len: usize,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let tensor = unsafe { get_mut(tensor) }?;
        // SAFETY: the caller vouches for `len` bytes.
        let from = unsafe { slice::from_raw_parts(tensor.check_buffer(buffer, len)?, len) };
        match &mut tensor.state {
            State::Shared(it) if is_plain_bytes(it) => {
                Ok(it.storage().write(it.span().start, from)?)
            }
            State::Shared(_) => Err(Failure::invalid("tl_tensor", "it is not contiguous")),
            State::New(storage) => Ok(storage.write(0, from)?),
            State::Lost => Err(lost()),
        }
    })
}

/// Notes that a stream, such as a `cudaStream_t`, has work on the tensor, now or later. Sends,
/// copies and reuse of the memory then come after that work. The default stream needs no note.
/// The stream must outlive every hold on the tensor in this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_tensor_record_stream(
    tensor: *const tl_tensor,
    stream: *mut c_void,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules, and vouches for the stream.
        let (tensor, stream) =
            unsafe { (get(tensor)?, Stream::from_raw(stream.expose_provenance() as u64)) };
        with_storage!(tensor, |storage| storage.record_stream(stream));
        Ok(())
    })
}
