//! The part of the object encoding that C reaches by name: a dict with string keys.

use std::ffi::{c_char, c_void};

use indexmap::IndexMap;
use tensorlend::object::Value;
use tensorlend::{Kind, Message, Sharing};

use crate::arguments::{place, terminated, without_nul, write_if_wanted};
use crate::handle::{get, get_mut, make};
use crate::message::{copy_bytes, past_the_end, tl_message};
use crate::status::{Failure, Result, TL_NOT_FOUND, call, tl_status};
use crate::tensor::tl_tensor;

/// The type of a dict's value.
pub type tl_type = i32;

/// A value that C cannot read, such as a list. It is kept when the message is sent on.
pub const TL_TYPE_OTHER: tl_type = 0;
pub const TL_TYPE_NONE: tl_type = 1;
pub const TL_TYPE_BOOL: tl_type = 2;
pub const TL_TYPE_INT: tl_type = 3;
pub const TL_TYPE_FLOAT: tl_type = 4;
pub const TL_TYPE_STRING: tl_type = 5;
pub const TL_TYPE_BYTES: tl_type = 6;
pub const TL_TYPE_TENSOR: tl_type = 7;

/// Each key, and each value that is a string, ends in a NUL, so that C can be given its address.
#[derive(Default)]
pub(crate) struct Dict(IndexMap<String, Value>);

impl FromIterator<(String, Value)> for Dict {
    fn from_iter<I: IntoIterator<Item = (String, Value)>>(entries: I) -> Self {
        let terminate = |(key, value): (String, Value)| match value {
            Value::Str(text) => (key + "\0", Value::Str(text + "\0")),
            value => (key + "\0", value),
        };
        Self(entries.into_iter().map(terminate).collect())
    }
}

impl Dict {
    /// An empty message counts as an empty dict.
    pub fn decode(message: &Message) -> Result<Self> {
        if message.kind == Kind::RAW && message.payload.is_empty() && message.tensors.is_empty() {
            return Ok(Self::default());
        }
        let refuse = |what, value: &Value| {
            Failure::invalid("tl_message", format_args!("{what} {}", type_of(value).1))
        };
        let entries = match Value::from_message(message)? {
            Value::Dict(entries) => entries,
            other => return Err(refuse("it holds no dict, but", &other)),
        };
        let named = entries.into_iter().map(|(key, value)| match key {
            Value::Str(key) => Ok((key, value)),
            other => Err(refuse("its dict has a key that is no string, but", &other)),
        });
        named.collect()
    }

    pub fn encode(&self) -> Result<Message> {
        let entries = self.0.iter().map(|(key, value)| match value {
            Value::Str(text) => (without_nul(key), without_nul(text).into()),
            value => (without_nul(key), value.clone()),
        });
        Ok(Value::dict(entries).to_message()?)
    }
}

fn type_of(value: &Value) -> (tl_type, &'static str) {
    match value {
        Value::None => (TL_TYPE_NONE, "None"),
        Value::Bool(_) => (TL_TYPE_BOOL, "a bool"),
        Value::Int(_) => (TL_TYPE_INT, "an int"),
        Value::Float(_) => (TL_TYPE_FLOAT, "a float"),
        Value::Str(_) => (TL_TYPE_STRING, "a string"),
        Value::Bytes(_) => (TL_TYPE_BYTES, "bytes"),
        Value::Tensor(..) => (TL_TYPE_TENSOR, "a tensor"),
        Value::BigInt(_) => (TL_TYPE_OTHER, "an int of over 64 bits"),
        Value::Complex(..) => (TL_TYPE_OTHER, "a complex number"),
        _ => (TL_TYPE_OTHER, "a container"),
    }
}

/// The body of a setter. `value` runs once the other arguments are known to be good.
unsafe fn set(
    message: *mut tl_message,
    key: *const c_char,
    value: impl FnOnce() -> Result<Value>,
) -> tl_status {
    call(|| {
        // SAFETY: the caller vouches for both pointers. The key is copied, since it may be the dict's.
        let (key, message) = unsafe { (terminated(key, "key")?.to_owned(), get_mut(message)?) };
        message.dict()?;
        let value = value()?;
        message.dict_mut()?.0.insert(key, value);
        Ok(())
    })
}

/// The value of `key`, which `pick` must accept as `wanted`.
unsafe fn look_up<'a, T>(
    message: *const tl_message,
    key: *const c_char,
    wanted: &str,
    pick: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<T> {
    // SAFETY: the caller vouches for both pointers.
    let (dict, key) = unsafe { (get(message)?.dict()?, terminated(key, "key")?) };
    let name = without_nul(key);
    let missing = || Failure::new(TL_NOT_FOUND, format_args!("the dict has no key {name:?}"));
    let value = dict.0.get(key).ok_or_else(missing)?;
    pick(value).ok_or_else(|| {
        Failure::invalid("type", format_args!("{name:?} is {}, not {wanted}", type_of(value).1))
    })
}

/// The body of a getter that writes one value.
unsafe fn read<T>(
    message: *const tl_message,
    key: *const c_char,
    out: *mut T,
    wanted: &str,
    pick: impl FnOnce(&Value) -> Option<T>,
) -> tl_status {
    call(|| {
        // SAFETY: the caller vouches for the pointers.
        unsafe { place(out, "out")?.write(look_up(message, key, wanted, pick)?) };
        Ok(())
    })
}

/// The setters add or replace a key, in a message that is empty or holds a dict with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_bool(
    message: *mut tl_message,
    key: *const c_char,
    value: bool,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { set(message, key, || Ok(value.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_int(
    message: *mut tl_message,
    key: *const c_char,
    value: i64,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { set(message, key, || Ok(value.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_float(
    message: *mut tl_message,
    key: *const c_char,
    value: f64,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { set(message, key, || Ok(value.into())) }
}

/// Copies `len` bytes of UTF-8, which need not end in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_string(
    message: *mut tl_message,
    key: *const c_char,
    text: *const c_char,
    len: usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        set(message, key, || {
            let text = String::from_utf8(copied(text.cast(), len)?);
            Ok((text.map_err(|_| Failure::invalid("text", "it is not UTF-8"))? + "\0").into())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_bytes(
    message: *mut tl_message,
    key: *const c_char,
    data: *const c_void,
    len: usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { set(message, key, || copied(data, len).map(Value::Bytes)) }
}

unsafe fn copied(data: *const c_void, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // SAFETY: the caller vouches for `len` bytes.
    unsafe { copy_bytes(&mut bytes, data, len) }.map(|()| bytes)
}

/// The caller keeps its own handle. Python receives a tensorlend.Tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_set_tensor(
    message: *mut tl_message,
    key: *const c_char,
    tensor: *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { set(message, key, || Ok(get_mut(tensor)?.share(Sharing::Writable)?.clone().into())) }
}

/// The getters give TL_NOT_FOUND for a missing key, and TL_INVALID for a value of another type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_bool(
    message: *const tl_message,
    key: *const c_char,
    out: *mut bool,
) -> tl_status {
    let pick = |value: &Value| if let Value::Bool(truth) = value { Some(*truth) } else { None };
    // SAFETY: the caller keeps the header's rules.
    unsafe { read(message, key, out, "a bool", pick) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_int(
    message: *const tl_message,
    key: *const c_char,
    out: *mut i64,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { read(message, key, out, "an int of 64 bits", Value::as_int) }
}

/// Takes an int too, as Python's functions do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_float(
    message: *const tl_message,
    key: *const c_char,
    out: *mut f64,
) -> tl_status {
    let pick = |value: &Value| value.as_float().or_else(|| Some(value.as_int()? as f64));
    // SAFETY: the caller keeps the header's rules.
    unsafe { read(message, key, out, "a float", pick) }
}

/// The text ends in NUL, and is valid until the message changes. `len` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_string(
    message: *const tl_message,
    key: *const c_char,
    out: *mut *const c_char,
    len: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let text = look_up(message, key, "a string", Value::as_str)?;
        place(out, "out")?.write(text.as_ptr().cast());
        write_if_wanted(len, text.len() - 1);
        Ok(())
    })
}

/// The bytes are valid until the message changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_bytes(
    message: *const tl_message,
    key: *const c_char,
    out: *mut *const c_void,
    len: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let bytes = look_up(message, key, "bytes", |value| match value {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        })?;
        place(len, "len")?.write(bytes.len());
        place(out, "out")?.write(bytes.as_ptr().cast());
        Ok(())
    })
}

/// Gives a new hold on the tensor, which outlives the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_get_tensor(
    message: *const tl_message,
    key: *const c_char,
    out: *mut *mut tl_tensor,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { make(out, || Ok(look_up(message, key, "a tensor", Value::as_tensor)?.clone().into())) }
}

/// Gives the number of keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_len(message: *const tl_message, out: *mut usize) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        unsafe { place(out, "out")?.write(get(message)?.dict()?.0.len()) };
        Ok(())
    })
}

/// Gives the key at `index`, which is valid until the message changes, and the type of its value.
/// `value_type` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_dict_key_at(
    message: *const tl_message,
    index: usize,
    out: *mut *const c_char,
    value_type: *mut tl_type,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let Dict(entries) = get(message)?.dict()?;
        let (key, value) =
            entries.get_index(index).ok_or_else(|| past_the_end(index, entries.len()))?;
        if without_nul(key).contains('\0') {
            let reason = format_args!("the key {:?} has a NUL in it", without_nul(key));
            return Err(Failure::invalid("tl_message", reason));
        }
        place(out, "out")?.write(key.as_ptr().cast());
        write_if_wanted(value_type, type_of(value).0);
        Ok(())
    })
}
