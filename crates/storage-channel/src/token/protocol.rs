//! What a redeemer and an exporter say on their connection. The payloads start with one number.

use storage_core::internal::{Reader, Writer};

use super::Token;
use super::TokenFault::{self, Expired, Forged, Forgotten, Orphaned, Revoked, Spent, Undelivered};
use crate::{Error, Message, Receipt, Result};

/// What a request asks. The token follows it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Redeem = 1,
    Revoke = 2,
}

/// The redeemer has opened the reply, so the use is spent. This has no answer.
pub(super) const CONFIRMATION: &[u8] = &[3];

/// A reply starts with this, or with one more than the position of its fault in `FAULTS`.
const GRANTED: usize = 0;
const FAULTS: [TokenFault; 7] = [Spent, Expired, Revoked, Forgotten, Forged, Undelivered, Orphaned];

pub(super) fn request(verb: Verb, token: &Token) -> Message {
    Message::new([&[verb as u8], token.as_bytes()].concat(), [])
}

pub(super) fn read_request(request: &Message) -> Result<(Verb, Token)> {
    let mut reader = Reader::new(&request.payload, "request");
    let verb = match reader.get::<u64>()? {
        1 => Verb::Redeem,
        2 => Verb::Revoke,
        other => return Err(reader.malformed(format!("this release has no verb {other}")).into()),
    };
    Ok((verb, Token::from_bytes(reader.rest())?))
}

/// The reply that gives `message`, of which the export made the copies in `receipt`.
pub(super) fn grant(message: &Message, receipt: &Receipt) -> Message {
    let mut reply = Message::new(Vec::with_capacity(message.payload.len() + 8), []);
    reply.kind = message.kind;
    reply.payload.put_size(GRANTED);
    reply.payload.put_size(receipt.copies.len());
    receipt.copies.iter().for_each(|copy| reply.payload.put_size(copy.tensor));
    reply.payload.extend_from_slice(&message.payload);
    reply
}

/// The reply that says why not. Only `Undelivered` has a `detail`.
pub(super) fn refusal(fault: TokenFault, detail: &str) -> Message {
    let mut reply = Message::default();
    reply.payload.put_size(FAULTS.iter().take_while(|&&known| known != fault).count() + 1);
    reply.payload.put_bytes(detail.as_bytes());
    reply
}

/// The exported message in `reply`, or the refusal as an error.
pub(super) fn read_reply(mut reply: Message) -> Result<Message> {
    let mut reader = Reader::new(&reply.payload, "reply");
    let outcome: usize = reader.get()?;
    if outcome != GRANTED {
        let fault = FAULTS.get(outcome - 1).copied().unwrap_or(Undelivered);
        return Err(error_for(fault, reader.get_str()?));
    }
    for _ in 0..reader.get_count()? {
        match reader.get()? {
            position if position < reply.tensors.len() => reply.copied.push(position),
            _ => return Err(reader.malformed("a copy names no tensor").into()),
        }
    }
    let head = reply.payload.len() - reader.rest().len();
    reply.payload.drain(..head);
    reply.copied.sort_unstable();
    reply.copied.dedup();
    Ok(reply)
}

pub(super) fn error_for(fault: TokenFault, detail: &str) -> Error {
    fault.because(match fault {
        Spent => "its uses have all been taken; export it with more `uses`",
        Expired => "its time has passed; export it with a longer `ttl`",
        Revoked => "a process that had it has ended it",
        Forgotten => "it ended too long ago for its exporter to know how",
        Forged => "its exporter did not make it",
        Orphaned => "its exporter has been dropped",
        _ => detail,
    })
}
