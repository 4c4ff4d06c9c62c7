//! Tensors whose every byte follows from a seed, and the messages that carry them.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tensorlend::{Message, Pool, Sharing, Tensor};

#[derive(Clone)]
pub struct Item {
    seed: u64,
    pub tensor: Tensor,
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // A prime length, so that a shift by any power of two shows.
    let mut unit = [0; 251];
    Rng::with_seed(seed).fill(&mut unit);
    let mut bytes = unit.repeat(len.div_ceil(unit.len()));
    bytes.truncate(len);
    bytes
}

impl Item {
    pub fn new(pool: &Pool, rng: &mut Rng) -> Result<Self> {
        // Few sizes, so that a block is reused soon after it counts as free.
        let len = match rng.u8(..100) {
            0 => 1 << 20,
            1..20 => rng.usize(..20_000),
            _ => 64 << (3 * rng.u8(..4)),
        };
        let (seed, mut storage) = (rng.u64(..), pool.allocate(len)?);
        storage.write(0, &pattern(seed, len))?;
        let sharing = if rng.bool() { Sharing::Frozen } else { Sharing::Writable };
        Ok(Self { seed, tensor: storage.share(sharing).into() })
    }

    pub fn verify(&self) -> Result<()> {
        let bytes = self.tensor.to_vec::<u8>()?;
        ensure!(bytes == pattern(self.seed, bytes.len()), "wrong bytes in {:?}", self.tensor);
        Ok(())
    }
}

/// Who sent a message, on which of its streams, and how many it had sent there before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub worker: u64,
    pub stream: u64,
    pub position: u64,
}

pub fn pack(label: Label, items: &[Item], padding: usize) -> Message {
    let seeds = items.iter().map(|item| item.seed);
    let words = [label.worker, label.stream, label.position].into_iter().chain(seeds);
    let mut payload: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
    payload.extend(pattern(label.position, padding));
    Message::new(payload, items.iter().map(|item| item.tensor.clone()).collect::<Vec<_>>())
}

/// Checks every byte of the payload and of the tensors.
pub fn unpack(message: Message) -> Result<(Label, Vec<Item>)> {
    let parts = message.payload.split_at_checked(8 * (3 + message.tensors.len()));
    let (words, padding) = parts.context("a message is cut short")?;
    let words: Vec<_> = words.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let label = Label { worker: words[0], stream: words[1], position: words[2] };
    ensure!(padding == pattern(label.position, padding.len()), "wrong bytes in a payload");
    let items = words[3..].iter().zip(message.tensors).map(|(&seed, tensor)| Item { seed, tensor });
    let items: Vec<_> = items.collect();
    items.iter().try_for_each(Item::verify)?;
    Ok((label, items))
}
