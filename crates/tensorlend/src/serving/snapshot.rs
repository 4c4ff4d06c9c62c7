//! Copies tensors from memory into pools of their own, which are then sealed for serving.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use storage_checkpoint::Checkpoint;
use storage_core::internal::read_into;
use storage_core::{DType, Device, Error, Pool, Result, StorageMut, Tensor};

/// Copies `tensors` into a checkpoint for [`Server::start`](super::Server::start).
///
/// Each copy is contiguous, frozen and on its tensor's device, and on the host it is write-sealed.
/// Tied weights, which are equal views of one storage, are stored once.
///
/// ```
/// use tensorlend::{Pool, Server, Tensor, serving};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let socket = folder.path().join("s");
/// let table = Tensor::from_slice(&Pool::host(), &[0.5f32, 1.5], &[2])?;
/// let weights = serving::snapshot([("embedding", &table), ("head", &table)])?;
/// let server = Server::start(tensorlend::listen(&socket)?, weights)?;
/// assert_eq!(server.status().weight_bytes, 8);
/// # Ok::<(), tensorlend::Error>(())
/// ```
pub fn snapshot(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> crate::Result<Checkpoint> {
    let (names, tensors): (Vec<String>, Vec<Tensor>) =
        tensors.into_iter().map(|(name, it)| (name.as_ref().into(), it.borrow().clone())).unzip();
    let (sources, positions) = distinct(&tensors);
    let places = sources.iter().map(|it| (it.device(), it.dtype(), it.shape().into()));
    let mut snapshot = Snapshot::allocate(places.collect())?;
    sources.iter().enumerate().try_for_each(|(at, source)| snapshot.fill(at, source))?;
    Ok(snapshot.seal(names.into_iter().zip(positions))?)
}

/// Returns `tensors` with each set of tied ones only once, and the position there of every tensor.
pub fn distinct<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> (Vec<&'a Tensor>, Vec<usize>) {
    let (mut kept, mut seen) = (Vec::new(), HashMap::new());
    let position = |it: &'a Tensor| {
        let view = (it.storage().id(), it.offset(), it.dtype(), it.shape(), it.strides());
        *seen.entry(view).or_insert_with(|| {
            kept.push(it);
            kept.len() - 1
        })
    };
    let positions = tensors.into_iter().map(position).collect();
    (kept, positions)
}

/// The device, dtype and shape of a copy.
pub type Place = (Device, DType, Vec<usize>);

/// A [`snapshot`] in steps, for a caller that gets its tensors one at a time.
#[derive(Debug)]
pub struct Snapshot {
    places: Vec<Place>,
    storages: Vec<StorageMut>,
    host: Option<Pool>,
}

impl Snapshot {
    /// Allocates a storage for each place. All of them must be filled before [`Snapshot::seal`].
    pub fn allocate(places: Vec<Place>) -> Result<Self> {
        let (mut storages, mut host) = (BTreeMap::new(), None);
        for device in places.iter().map(|(device, ..)| *device).collect::<BTreeSet<_>>() {
            let here = || places.iter().enumerate().filter(|(_, place)| place.0 == device);
            let lens = here().map(|(_, (_, dtype, shape))| dtype.size_of(shape));
            let pool = new_pool(device)?;
            let allocated = pool.allocate_many(&lens.collect::<Result<Vec<_>>>()?)?;
            storages.extend(here().map(|(at, _)| at).zip(allocated));
            host = host.or(device.is_host().then_some(pool));
        }
        Ok(Self { places, storages: storages.into_values().collect(), host })
    }

    /// Copies `source` into the place at `position`.
    pub fn fill(&mut self, position: usize, source: &Tensor) -> Result<()> {
        match self.storages.get_mut(position) {
            Some(storage) if storage.len() == source.nbytes() => read_into(source, storage),
            _ => Err(Error::invalid("tensor", format!("{source:?} does not fit its place"))),
        }
    }

    /// Seals the copies, and gives each name the copy at its position.
    pub fn seal(self, names: impl IntoIterator<Item = (String, usize)>) -> Result<Checkpoint> {
        let freeze = |(storage, (_, dtype, shape)): (StorageMut, &Place)| {
            Tensor::new(storage.freeze(), *dtype, shape)
        };
        let copies = self.storages.into_iter().zip(&self.places).map(freeze);
        let copies = copies.collect::<Result<Vec<_>>>()?;
        // Some kernels can seal only what is frozen already.
        self.host.as_ref().map(Pool::seal).transpose()?;
        let mut checkpoint = Checkpoint::default();
        for (name, position) in names {
            let invalid = |why| Error::invalid("tensor", format!("{name:?} {why}"));
            let copy = copies.get(position).ok_or_else(|| invalid("has no place"))?;
            if checkpoint.tensors.insert(name.clone(), copy.clone()).is_some() {
                return Err(invalid("is given twice"));
            }
        }
        Ok(checkpoint)
    }
}

fn new_pool(device: Device) -> Result<Pool> {
    let pool = Pool::builder(device).name("checkpoint");
    // A large model cannot leave a quarter of a device free, as the default budget does.
    if device.is_host() { pool.sealable() } else { pool.budget(device.info()?.memory) }.build()
}
