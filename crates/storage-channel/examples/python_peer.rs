//! A Rust end for a Python program, which listens at the path that is the one argument.
//!
//! ```python
//! conn.send({"factor": 2.0, "x": torch.ones(3)})
//! conn.recv()  # {"x": tensor([2., 2., 2.]), "request": {...}}
//! ```
//!
//! A message of any other kind is answered with its own payload and a frozen tensor.

use std::error::Error;

use storage_channel::object::{Framework, Value};
use storage_channel::{Kind, Message};
use storage_core::{DType, Pool, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: python_peer SOCKET")?;
    let (connection, pool) = (storage_channel::connect(path)?, Pool::host());
    loop {
        let reply = match connection.recv() {
            Err(storage_channel::Error::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
            Ok(message) if message.kind == Kind::OBJECT => {
                scale(&pool, Value::from_message(&message)?)?.to_message()?
            }
            Ok(message) => {
                Message::new(message.payload, [Tensor::from_slice(&pool, &[1i32, 2, 3], &[3])?])
            }
        };
        connection.send(&reply)?;
    }
}

fn scale(pool: &Pool, request: Value) -> Result<Value, Box<dyn Error>> {
    let factor = request.get("factor").and_then(Value::as_float).ok_or("no factor")? as f32;
    let x = request.get("x").and_then(Value::as_tensor).ok_or("no tensor x")?;
    let scaled: Vec<f32> = x.to_vec::<f32>()?.iter().map(|value| value * factor).collect();

    // torch has no read-only tensors, so only writable storage arrives as one of its own.
    let mut storage = pool.allocate(x.nbytes())?;
    storage.write(0, bytemuck::cast_slice(&scaled))?;
    let x = Tensor::new(storage.share_writable(), DType::F32, x.shape())?;
    Ok(Value::dict([("x", Value::tensor(x, Framework::Torch)), ("request", request)]))
}
