//! Tokens: a message as a few plain bytes, for a carrier that is not ours.
//!
//! A lease is a descriptor, which bytes cannot carry. So the exporter keeps the message in a
//! `table`, and a token names the socket at which the exporter's `service` hands it over. That is
//! an ordinary connection, which a redeemer keeps for its next token.

mod exporter;
mod format;
mod protocol;
mod redeemer;
mod service;
mod table;

use std::fmt;
use std::time::Duration;

pub use exporter::Exporter;
pub use format::Token;
pub use redeemer::Redeemer;

use crate::{Error, Message, Receipt, Result};

/// Makes a token for `message`, with the default options. See [`Exporter::export`].
///
/// ```
/// use storage_channel::{Message, Terms, Token, export, redeem};
/// use storage_core::{Pool, Tensor};
///
/// let tensor = Tensor::from_slice(&Pool::host(), &[1.0f32, 2.0], &[2])?;
/// let (token, _) = export(&Message::from(tensor), Terms::new())?;
/// let bytes = token.as_bytes().to_vec();
///
/// // In any process that the bytes reach:
/// let message = redeem(&Token::from_bytes(&bytes)?)?;
/// assert_eq!(message.tensors[0].as_slice::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), storage_channel::Error>(())
/// ```
pub fn export(message: &Message, terms: Terms) -> Result<(Token, Receipt)> {
    static EXPORTER: Exporter = Exporter::with_defaults();
    EXPORTER.export(message, terms)
}

static REDEEMER: Redeemer = Redeemer::with_defaults();

/// Takes one use of `token`, with the default options. See [`Redeemer::redeem`].
pub fn redeem(token: &Token) -> Result<Message> {
    REDEEMER.redeem(token, Duration::MAX)
}

/// Ends `token`, with the default options. See [`Redeemer::revoke`].
pub fn revoke(token: &Token) -> Result<bool> {
    REDEEMER.revoke(token, Duration::MAX)
}

/// How long a token holds its tensors: until either limit is reached.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Terms {
    uses: Option<u64>,
    ttl: Option<Duration>,
}

impl Terms {
    /// One use, within 60 s.
    pub fn new() -> Self {
        Self { uses: Some(1), ttl: Some(Duration::from_secs(60)) }
    }

    /// How often the token can be redeemed. `None` is any number of times.
    pub fn uses(self, uses: Option<u64>) -> Self {
        Self { uses, ..self }
    }

    /// How long after its export the token expires. `None` is never.
    pub fn ttl(self, ttl: Option<Duration>) -> Self {
        Self { ttl, ..self }
    }
}

impl Default for Terms {
    fn default() -> Self {
        Self::new()
    }
}

/// Why a token gives nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenFault {
    /// All its uses have been taken.
    Spent,
    /// Its time has passed.
    Expired,
    /// It was revoked.
    Revoked,
    /// It ended so many tokens ago that its exporter no longer knows how.
    Forgotten,
    /// It is well formed, but its exporter did not make it.
    Forged,
    /// Its bytes are not those of a token.
    Damaged,
    /// Its exporter has ended, or is out of this process's reach.
    Orphaned,
    /// Its exporter could not send the tensors to this process. No use was taken.
    Undelivered,
}

impl TokenFault {
    fn because(self, detail: impl ToString) -> Error {
        Error::Token { fault: self, detail: detail.to_string() }
    }
}

/// One lower-case word.
impl fmt::Display for TokenFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
