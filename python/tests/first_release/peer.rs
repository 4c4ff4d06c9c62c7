//! `peer OTHER` trades storage with `OTHER`, which is this program as another release built it.
//!
//! Each lends one storage in a queue's message and one by a handle, which Python cannot do. `OTHER`
//! is killed while it holds what it borrowed, and before what it lent has been received.

use std::error::Error;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use tensorlend::{DType, Handle, Message, Options, Pool, Storage, Tensor};

const TIMEOUT: Duration = Duration::from_secs(120);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Two storages that hold `text`, and a message that lends them.
fn lend(text: &[u8; 4]) -> Result<([Storage; 2], Message)> {
    let pool = Pool::host();
    let storages = [pool.allocate(4)?, pool.allocate(4)?].map(|it| it.share_writable());
    storages.iter().try_for_each(|it| it.write(0, text))?;
    let (bytes, descriptors) = Handle::export([&storages[1]])?.into_parts();
    let mut message = Message::new(bytes, [Tensor::new(storages[0].clone(), DType::U8, &[4])?]);
    message.descriptors = descriptors.into_iter().map(Arc::new).collect();
    Ok((storages, message))
}

fn borrow(message: Message) -> Result<[Storage; 2]> {
    let descriptors = message.descriptors.iter().map(|it| it.try_clone());
    let handle = Handle::from_parts(message.payload, descriptors.collect::<io::Result<_>>()?);
    Ok([message.tensors[0].storage().clone(), handle.open()?.remove(0)])
}

fn assert_hold(storages: &[Storage], text: &[u8; 4]) -> Result<()> {
    for storage in storages {
        let mut seen = [0; 4];
        storage.read(0, &mut seen)?;
        assert_eq!(&seen, text);
    }
    Ok(())
}

fn answer() -> Result<()> {
    let inbox = Options::new().open_queue_receiver(io::stdin().as_fd().try_clone_to_owned()?)?;
    let outbox = Options::new().open_queue_sender(io::stdout().as_fd().try_clone_to_owned()?)?;
    let borrowed = borrow(inbox.recv_timeout(TIMEOUT)?)?;
    assert_hold(&borrowed, b"ping")?;
    borrowed.iter().try_for_each(|it| it.write(0, b"seen"))?;
    outbox.send(&lend(b"pong")?.1)?;
    inbox.recv_timeout(TIMEOUT)?;
    Err("this process should have been killed".into())
}

fn main() -> Result<()> {
    let Some(other) = env::args_os().nth(1) else { return answer() };
    let ((outbox, their_inbox), (their_outbox, inbox)) =
        (tensorlend::queue()?, tensorlend::queue()?);
    let mut other = Command::new(other)
        .stdin(their_inbox.as_fd().try_clone_to_owned()?)
        .stdout(their_outbox.as_fd().try_clone_to_owned()?)
        .spawn()?;
    drop((their_inbox, their_outbox));

    let (lent, message) = lend(b"ping")?;
    outbox.send(&message)?;
    drop(message);
    assert!(inbox.poll(TIMEOUT)?);
    assert_hold(&lent, b"seen")?;
    for storage in &lent {
        assert!(!storage.wait_until_released(Duration::ZERO)?);
    }

    other.kill()?;
    other.wait()?;
    for storage in &lent {
        assert!(storage.wait_until_released(TIMEOUT)?);
    }
    assert_hold(&borrow(inbox.recv_timeout(TIMEOUT)?)?, b"pong")
}
