//! What a client and a server say: one request, and its reply, as JSON payloads.
//!
//! A field that is added here, or to `Status`, needs `#[serde(default)]` for older peers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use storage_channel::Message;
use storage_core::Tensor;

use super::Status;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// All the tensors, or the named ones.
    Attach {
        names: Option<Vec<String>>,
    },
    Status {},
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    /// Names the message's tensors. If any was copied, `Copied` follows.
    Weights {
        names: Vec<String>,
        metadata: BTreeMap<String, String>,
    },
    Copied {
        reason: String,
    },
    Status(Status),
    Error(Refusal),
}

/// Why a request was not granted.
#[derive(Serialize, Deserialize)]
pub(super) struct Refusal {
    pub reason: String,
    /// The tensor that was asked for and is not there, if that is why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing: Option<String>,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self { reason, missing: None }
    }
}

impl From<storage_channel::Error> for Refusal {
    fn from(cause: storage_channel::Error) -> Self {
        cause.to_string().into()
    }
}

pub(super) fn encode(
    words: &impl Serialize,
    tensors: Vec<Tensor>,
) -> storage_channel::Result<Message> {
    let payload = serde_json::to_vec(words)
        .map_err(|cause| storage_core::Error::invalid("message", cause))?;
    Ok(Message::new(payload, tensors))
}
