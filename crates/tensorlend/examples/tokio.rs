//! Receives tensors from another process in a tokio task, without blocking the runtime.
//!
//! `cargo run --example tokio`

use std::error::Error;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::time::Duration;
use std::{env, io, thread};

use tensorlend::{Message, Options, Pool, Receiver, Tensor, channel};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

const FRAMES: u32 = 20;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The next message, or `None` at the end of the stream. Cancelling it loses nothing.
async fn next(receiver: &Receiver, ready: &AsyncFd<BorrowedFd<'_>>) -> Result<Option<Message>> {
    loop {
        let mut readiness = ready.readable().await?;
        match receiver.try_recv() {
            Ok(None) => readiness.clear_ready(),
            Err(channel::Error::Closed) => return Ok(None),
            message => return Ok(message?),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if env::args().any(|argument| argument == "--camera") {
        return camera();
    }
    let (ours, theirs) = tensorlend::pair()?;
    let mut camera =
        Command::new(env::current_exe()?).arg("--camera").stdin(theirs.unused_fd()?).spawn()?;
    // While we have a copy of the camera's end, we would not see it close.
    drop(theirs);

    let (_sender, receiver) = ours.split()?;
    let descriptor = receiver.poll_fd()?;
    #[allow(unsafe_code, reason = "tokio asks for the descriptor to stay open")]
    // SAFETY: a `BorrowedFd` stays open and the same for as long as it lives.
    let ready = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let ready = ready.map_err(io::Error::from)?;
    let mut frames = 0;
    while let Some(message) = timeout(Duration::from_secs(60), next(&receiver, &ready)).await?? {
        assert_eq!(message.tensors[0].as_slice::<u32>()?, [frames; 64 * 64]);
        frames += 1;
    }
    assert_eq!(frames, FRAMES);
    assert!(camera.wait()?.success());
    println!("received {frames} frames from process {}", camera.id());
    Ok(())
}

fn camera() -> Result<()> {
    let connection = Options::new().open_connection(io::stdin().as_fd().try_clone_to_owned()?)?;
    let pool = Pool::host();
    for frame in 0..FRAMES {
        connection.send(&Tensor::from_slice(&pool, &[frame; 64 * 64], &[64, 64])?.into())?;
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
