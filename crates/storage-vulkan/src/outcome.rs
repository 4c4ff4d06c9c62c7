//! Errors as the hooks want them.

/// A result whose error is a sentence.
pub(crate) type Outcome<T = ()> = Result<T, String>;

/// Names the Vulkan call in its error.
pub(crate) fn check<T>(call: &str, result: ash::prelude::VkResult<T>) -> Outcome<T> {
    result.map_err(|code| format!("{call} gave {code:?}"))
}
