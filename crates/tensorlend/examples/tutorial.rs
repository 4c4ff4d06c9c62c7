//! The steps of `docs/tutorial.md`: `save`, `load DEVICE` and `attach`, in the working directory.

use std::env;
use std::time::Duration;

use tensorlend::checkpoint::Transfer;
use tensorlend::{Attacher, Loader, Pool, Result, Saver, Tensor};

pub(crate) fn save() -> Result<()> {
    let pool = Pool::host();
    let values: Vec<f32> = (0..1024 * 1024).map(|n| n as f32).collect();
    let weight = Tensor::from_slice(&pool, &values, &[1024, 1024])?;
    let bias = Tensor::from_slice(&pool, &[0.5f32; 1024], &[1024])?;
    Saver::new()
        .metadata([("step", "100")])
        .save([("weight", weight), ("bias", bias)], "model.safetensors")?;
    Ok(())
}

pub(crate) fn load(device: &str) -> Result<Vec<Transfer>> {
    tensorlend::register_backends()?;
    let model = Loader::new().device(device.parse()?).load("model.safetensors")?;
    assert_eq!(model.tensors["weight"].to_vec::<f32>()?[1025], 1025.0);
    for Transfer { nbytes, path, reason, .. } in &model.transfers {
        println!("{nbytes} bytes by the {path} path {}", reason.as_deref().unwrap_or(""));
    }
    Ok(model.transfers)
}

pub(crate) fn attach() -> Result<Tensor> {
    tensorlend::register_backends()?;
    let model = Attacher::new().timeout(Duration::from_secs(60)).attach("model.sock")?;
    let bias = model.tensors["bias"].clone();
    println!("step {}: {bias:?}, {} copied", model.metadata["step"], model.copied.len());
    Ok(bias)
}

fn main() -> std::result::Result<(), String> {
    let words: Vec<_> = env::args().skip(1).collect();
    let outcome = match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["save"] => save(),
        ["load", device] => load(device).map(drop),
        ["attach"] => attach().map(drop),
        _ => return Err("usage: tutorial save | load DEVICE | attach".into()),
    };
    outcome.map_err(|error| error.to_string())
}
