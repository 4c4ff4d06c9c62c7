//! Messages, as a payload and tensors or as a dict. Each form is made from the other on demand.

use std::ffi::c_void;
use std::sync::OnceLock;

use tensorlend::{Kind, Message, Sharing};

use crate::arguments::{array, place};
use crate::dict::Dict;
use crate::handle::{get, get_mut, make};
use crate::status::{Failure, Result, TL_LIMIT, call, tl_status};
use crate::tensor::tl_tensor;

/// A payload with no meaning to the library. Kinds from 256 up are free for applications.
pub const TL_KIND_RAW: u32 = 0;
/// A payload in the object encoding, which is what Python sends and what a dict becomes.
pub const TL_KIND_OBJECT: u32 = 1;

const _: () = assert!(TL_KIND_RAW == Kind::RAW.0 && TL_KIND_OBJECT == Kind::OBJECT.0);

/// A dict, or else a payload and a list of tensors. It holds its tensors until it is cleared,
/// received into or freed, and can be sent any number of times.
pub struct tl_message {
    /// At least one of the two is set.
    encoded: OnceLock<Message>,
    dict: OnceLock<Dict>,
}

/// What tl_message_describe gives. `payload` is valid until the message changes.
#[repr(C)]
pub struct tl_message_info {
    pub payload: *const c_void,
    pub payload_len: usize,
    pub tensor_count: usize,
    /// In a received message, how many of the tensors the sender had to copy.
    pub copied_count: usize,
    pub kind: u32,
    /// These are zero. A later version may give them a meaning.
    pub reserved: [u64; 4],
}

impl tl_message {
    pub(crate) fn of(encoded: Message) -> Self {
        Self { encoded: encoded.into(), dict: OnceLock::new() }
    }

    pub(crate) fn of_dict(dict: Dict) -> Self {
        Self { encoded: OnceLock::new(), dict: dict.into() }
    }

    #[inline]
    pub(crate) fn encoded(&self) -> Result<&Message> {
        if let Some(encoded) = self.encoded.get() {
            return Ok(encoded);
        }
        let encoded = self.dict.get_or_init(Dict::default).encode()?;
        Ok(self.encoded.get_or_init(|| encoded))
    }

    pub(crate) fn dict(&self) -> Result<&Dict> {
        if let Some(dict) = self.dict.get() {
            return Ok(dict);
        }
        let dict = Dict::decode(self.encoded.get_or_init(Message::default))?;
        Ok(self.dict.get_or_init(|| dict))
    }

    pub(crate) fn dict_mut(&mut self) -> Result<&mut Dict> {
        self.dict()?;
        self.encoded.take();
        Ok(self.dict.get_mut().expect("`dict` has set it"))
    }

    /// Empties the message, and keeps its buffers.
    #[inline]
    pub(crate) fn clear(&mut self) -> &mut Message {
        self.dict.take();
        self.encoded.get_or_init(Message::default);
        let encoded = self.encoded.get_mut().expect("it has just been set");
        encoded.clear();
        encoded
    }

    #[inline]
    fn raw_mut(&mut self) -> Result<&mut Message> {
        let Some(raw) = self.encoded.get_mut().filter(|it| it.kind != Kind::OBJECT) else {
            return Err(Failure::invalid("tl_message", "it holds an object; clear it first"));
        };
        // An empty message may have been read as an empty dict.
        self.dict.take();
        Ok(raw)
    }
}

/// A copy of a caller's bytes replaces those in `into`, which is unchanged on failure.
pub(crate) unsafe fn copy_bytes(into: &mut Vec<u8>, start: *const c_void, len: usize) -> Result {
    // SAFETY: the caller vouches for `len` bytes.
    let bytes = unsafe { array(start.cast::<u8>(), len, Message::MAX_PAYLOAD, "data") }?;
    if len <= into.len() {
        // The bytes may be part of `into`, since `tl_message_describe` gives its address.
        // SAFETY: both ranges have `len` bytes, and `copy` lets them overlap.
        unsafe { std::ptr::copy(bytes.as_ptr(), into.as_mut_ptr(), len) };
        into.truncate(len);
        return Ok(());
    }
    into.try_reserve(len - into.len()).map_err(|error| Failure::new(TL_LIMIT, error))?;
    into.clear();
    into.extend_from_slice(bytes);
    Ok(())
}

/// Makes an empty message, to fill or to receive into.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_new(out: *mut *mut tl_message) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { make(out, || Ok(tl_message::of(Message::default()))) }
}

/// Empties a message, which ends its holds on its tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_clear(message: *mut tl_message) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        unsafe { get_mut(message) }?.clear();
        Ok(())
    })
}

/// Gives a message's kind, its payload and the number of its tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_describe(
    message: *const tl_message,
    out: *mut tl_message_info,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let (message, out) = unsafe { (get(message)?.encoded()?, place(out, "out")?) };
        out.write(tl_message_info {
            payload: message.payload.as_ptr().cast(),
            payload_len: message.payload.len(),
            tensor_count: message.tensors.len(),
            copied_count: message.copied.len(),
            kind: message.kind.0,
            reserved: [0; _],
        });
        Ok(())
    })
}

/// Sets the kind and copies the payload of a message that does not hold an object.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_set_payload(
    message: *mut tl_message,
    kind: u32,
    data: *const c_void,
    len: usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let message = get_mut(message)?.raw_mut()?;
        copy_bytes(&mut message.payload, data, len)?;
        message.kind = Kind(kind);
        Ok(())
    })
}

/// Appends a tensor to a message that does not hold an object. The caller keeps its own handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_add_tensor(
    message: *mut tl_message,
    tensor: *mut tl_tensor,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let (message, tensor) = unsafe { (get_mut(message)?.raw_mut()?, get_mut(tensor)?) };
        message.tensors.push(tensor.share(Sharing::Writable)?.clone());
        Ok(())
    })
}

/// Gives a new hold on the tensor at `index`. This reaches the tensors of any object too, such as a
/// bare tensor or a list from Python, in which a repeated tensor counts once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_message_tensor_at(
    message: *const tl_message,
    index: usize,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || {
            let tensors = &get(message)?.encoded()?.tensors;
            Ok(tensors.get(index).ok_or_else(|| past_the_end(index, tensors.len()))?.clone().into())
        })
    }
}

#[cold]
pub(crate) fn past_the_end(index: usize, count: usize) -> Failure {
    Failure::invalid("index", format_args!("it is {index}, and the count is {count}"))
}
