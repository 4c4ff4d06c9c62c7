//! A camera that publishes 1080p frames at 30 Hz, for any number of readers in any language.
//!
//! ```text
//! cargo run --release --example camera -- /tmp/camera.sock
//! python python/examples/detector.py /tmp/camera.sock
//! ```

use std::time::{Duration, Instant};
use std::{env, thread};

use tensorlend::object::Value;
use tensorlend::{DType, Pool, Publisher, Tensor};

const HEIGHT: usize = 1080;
const WIDTH: usize = 1920;
const SQUARE: usize = 64;
const PERIOD: Duration = Duration::from_nanos(1_000_000_000 / 30);

/// Stands in for a sensor: a white square that moves one pixel to the right in each frame.
fn capture(number: usize, pixels: &mut [u8]) {
    pixels.fill(0);
    let left = number % (WIDTH - SQUARE);
    for row in pixels.chunks_mut(WIDTH * 3).skip(HEIGHT / 2).take(SQUARE) {
        row[left * 3..(left + SQUARE) * 3].fill(255);
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = env::args_os().nth(1).ok_or("usage: camera PATH")?;
    let (publisher, pool) = (Publisher::new(path, 1)?, Pool::host());
    for number in 0.. {
        let started = Instant::now();
        // The pool hands out a frame's memory again once every reader has dropped it.
        let mut pixels = pool.allocate(HEIGHT * WIDTH * 3)?;
        capture(number, pixels.as_mut_slice()?);
        let image = Tensor::new(pixels.freeze(), DType::U8, &[HEIGHT, WIDTH, 3])?;
        let frame = Value::dict([("number", (number as i64).into()), ("image", image.into())]);
        publisher.publish(&frame.to_message()?)?;
        thread::sleep(PERIOD.saturating_sub(started.elapsed()));
    }
    Ok(())
}
