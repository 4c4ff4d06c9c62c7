//! Saves GPU memory to a new file, loads it back, and tells the path that each transfer took.
//!
//! `cargo run --release -p storage-gds --example round_trip -- DIRECTORY [MIB]`

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, process};

use storage_core::Pool;
use storage_gds::{Options, RegisteredBuffer, Transfer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn report(what: &str, transfer: impl FnOnce() -> storage_gds::Result<Transfer>) -> Result<()> {
    let started = Instant::now();
    let Transfer { path, nbytes, reason, .. } = transfer()?;
    let speed = nbytes as f64 / started.elapsed().as_secs_f64() / 1e9;
    println!("{what:<18}{speed:6.2} GB/s  {path}  {}", reason.unwrap_or_default());
    Ok(())
}

fn round_trip(file: fs::File, path: &Path, len: usize) -> Result<()> {
    let pool = Pool::builder(storage_cuda::device(0)?).build()?;
    let file = Options::new().open_file(file, path)?;
    let mut bytes = (0..=250).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    let [source, target] = [pool.allocate(len)?, pool.allocate(len)?].map(|it| it.share_writable());
    source.write(0, &bytes)?;

    for (name, offset, registers) in
        [("", 0, false), ("registered", 0, true), ("unaligned", 13, false)]
    {
        let guard = registers.then(|| RegisteredBuffer::new(&target)).transpose()?;
        if let Some(refusal) = guard.as_ref().and_then(RegisteredBuffer::refusal) {
            println!("not registered: {refusal}");
        }
        let mut seen = vec![0; len];
        target.write(0, &seen)?;
        report(&format!("save {name}"), || file.save(&source, offset))?;
        report(&format!("load {name}"), || file.load_shared(&target, offset))?;
        target.read(0, &mut seen)?;
        if seen != bytes || fs::read(path)?[offset as usize..][..len] != bytes {
            return Err("the bytes changed on the way".into());
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = env::args().skip(1);
    let directory = arguments.next().ok_or("usage: round_trip DIRECTORY [MIB]")?;
    let mebibytes: u16 = arguments.next().map_or(Ok(256), |text| text.parse())?;
    let path = PathBuf::from(directory).join(format!("round-trip-{}.bin", process::id()));
    let outcome = round_trip(fs::File::create_new(&path)?, &path, usize::from(mebibytes) << 20);
    fs::remove_file(path)?;
    outcome
}
