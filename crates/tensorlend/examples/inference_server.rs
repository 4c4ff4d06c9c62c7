//! An inference server on tokio, which reads its clients' tensors in place with ndarray.
//!
//! ```text
//! cargo run --example inference_server --features ndarray,serde,tokio
//! cargo run --example inference_server --features ndarray,serde,tokio -- serve /tmp/model.sock
//! ```
//!
//! The first command starts three client processes of its own, and ends when they have checked their
//! answers. The second serves any client, such as this one in Python:
//!
//! ```python
//! x = tl.empty((8, 4))
//! np.asarray(x)[:] = features
//! x.freeze()
//! with tl.connect("/tmp/model.sock") as server:
//!     server.send({"id": 1, "x": x})
//!     scores = np.asarray(server.recv()["Scores"]["scores"])
//! ```
#![forbid(unsafe_code)]

use std::env;
use std::path::Path;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorlend::ndarray::linalg::general_mat_mul;
use tensorlend::ndarray::{Array2, ArrayView2, array};
use tensorlend::object::{from_message, to_message};
use tensorlend::{
    AsyncConnection, AsyncListener, Device, Message, Pool, Tensor, TensorMut, channel,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Serialize, Deserialize)]
struct Request {
    id: u64,
    /// A frozen `float32` matrix, with a row for each sample.
    x: Tensor,
}

#[derive(Debug, Serialize, Deserialize)]
enum Reply {
    Scores { id: u64, scores: Tensor },
    Refused(String),
}

/// A linear layer from four features to two scores.
fn weights() -> Array2<f32> {
    array![[1.0, 0.0], [1.0, 0.0], [0.0, 2.0], [0.0, -1.0]]
}

/// Reads the client's memory, and writes the scores straight into memory that the client will read.
fn infer(weights: &Array2<f32>, pool: &Pool, request: &Message) -> Result<Reply> {
    let Request { id, x } = from_message(request)?;
    let x: ArrayView2<f32> = x.as_array()?;
    if x.ncols() != weights.nrows() {
        return Err(format!("a sample has {} features, not {}", weights.nrows(), x.ncols()).into());
    }
    let mut scores = TensorMut::<f32>::zeros(pool, &[x.nrows(), weights.ncols()])?;
    general_mat_mul(1.0, &x, weights, 0.0, &mut scores.as_array_mut()?);
    Ok(Reply::Scores { id, scores: scores.freeze() })
}

async fn answer(client: AsyncConnection, weights: Arc<Array2<f32>>) -> Result<()> {
    // A client can read all of a pool that it is lent from, so each has its own.
    let pool = Pool::builder(Device::CPU).budget(256 << 20).build()?;
    loop {
        let request = match client.recv().await {
            Err(channel::Error::Closed) => return Ok(()),
            request => request?,
        };
        let (weights, pool) = (weights.clone(), pool.clone());
        let reply = tokio::task::spawn_blocking(move || infer(&weights, &pool, &request)).await?;
        let reply = reply.unwrap_or_else(|error| Reply::Refused(error.to_string()));
        client.send(&to_message(&reply)?).await?;
    }
}

async fn serve(listener: AsyncListener) -> Result<()> {
    let weights = Arc::new(weights());
    loop {
        match listener.accept().await {
            Ok(client) => {
                let task = answer(client, weights.clone());
                tokio::spawn(async { task.await.inspect_err(|error| eprintln!("{error}")) });
            }
            // The cause, such as the limit on descriptors, may pass.
            Err(error) => {
                eprintln!("{error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A client, which needs no runtime.
fn ask(path: &Path) -> Result<()> {
    let (server, pool) = (tensorlend::connect(path)?, Pool::host());
    let call = |id, x: &Array2<f32>| -> Result<Reply> {
        let request = Request { id, x: Tensor::from_array(&pool, x)? };
        assert!(server.send(&to_message(&request)?)?.copies.is_empty());
        Ok(from_message(&server.recv_timeout(Duration::from_secs(60))?)?)
    };
    assert!(matches!(call(0, &Array2::zeros((1, 3)))?, Reply::Refused(_)));
    for sent in 1..=20 {
        let x = Array2::from_shape_fn((8, 4), |(row, column)| (sent + row * column) as f32);
        let reply = call(sent as u64, &x)?;
        let Reply::Scores { id, scores } = reply else { return Err(format!("{reply:?}").into()) };
        assert_eq!((id, scores.as_array()?), (sent as u64, x.dot(&weights()).view()));
    }
    Ok(())
}

async fn demonstrate() -> Result<()> {
    let path = env::temp_dir().join(format!("inference-{}.sock", process::id()));
    tokio::spawn(serve(AsyncListener::new(tensorlend::listen(&path)?)?));
    let mut client = Command::new(env::current_exe()?);
    client.arg("ask").arg(&path);
    for mut child in [client.spawn()?, client.spawn()?, client.spawn()?] {
        assert!(tokio::task::spawn_blocking(move || child.wait()).await??.success());
    }
    println!("three clients had the right scores");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match (env::args().nth(1).as_deref(), env::args_os().nth(2)) {
        (Some("serve"), Some(path)) => serve(AsyncListener::new(tensorlend::listen(path)?)?).await,
        (Some("ask"), Some(path)) => ask(path.as_ref()),
        _ => demonstrate().await,
    }
}
