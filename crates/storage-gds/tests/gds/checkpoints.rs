//! GDS as the I/O engine of checkpoints.

use cuda_sim::{calls, set_env};
use storage_checkpoint::{Error, Loader, Saver, engine, load};
use storage_core::{DType, Tensor};
use test_support::{MIB, assert_fails, tests};

use crate::transfers::slowly_filled;
use crate::*;

tests![a_checkpoint_goes_to_and_from_a_gpu, a_strict_checkpoint_needs_cufile];

const FILE: &str = "model.safetensors";

fn bytes_tensor(storage: Storage) -> Tensor {
    let len = storage.len();
    Tensor::new(storage, DType::U8, &[len]).unwrap()
}

fn a_checkpoint_goes_to_and_from_a_gpu() {
    on_both_paths(|| {
        storage_gds::register().and_then(|()| storage_gds::register()).unwrap();
        let path = if storage_gds::available().is_ok() { IoPath::Direct } else { IoPath::Fallback };
        let expected =
            [("odd", pattern(4099, 1)), ("large", pattern(17 * MIB, 2)), ("late", vec![9; 77])];
        let storages = [holding(&expected[0].1), holding(&expected[1].1), slowly_filled(77)];
        let device = storages[0].device();
        let tensors = expected.iter().map(|(name, _)| *name).zip(storages.map(bytes_tensor));
        let saved = Saver::new().save(tensors, FILE).unwrap();

        let (on_host, on_gpu) =
            (load(FILE).unwrap(), Loader::new().device(device).load(FILE).unwrap());
        for (name, bytes) in &expected {
            assert!(contents(on_host.tensors[*name].storage()) == *bytes, "{name} was saved wrong");
            assert!(contents(on_gpu.tensors[*name].storage()) == *bytes, "{name} was loaded wrong");
        }
        for transfers in [saved.transfers, on_gpu.transfers] {
            let ways: Vec<_> = transfers.iter().map(|it| (it.path, it.nbytes)).collect();
            assert_eq!(ways, [(path, 17 * MIB + 4099 + 77)]);
        }
        assert_eq!(calls("cuFileRead") > 0, path == IoPath::Direct);
    });
}

fn a_strict_checkpoint_needs_cufile() {
    set_env("CUDA_SIM_CUFILE", "no-driver");
    storage_gds::register().unwrap();
    let tensor = bytes_tensor(holding(&[1; 8]));
    let device = tensor.storage().device();
    assert!(engine::engines().next().unwrap().viable(device).is_err());
    Saver::new().save([("one", tensor)], FILE).unwrap();
    let loaded = Loader::new().device(device).strict(true).load(FILE);
    assert_fails!(loaded, Error::FallbackRefused { .. }, "(5033)");
}
