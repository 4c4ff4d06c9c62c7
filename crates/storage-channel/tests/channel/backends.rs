//! Host sharing beside a back end that cannot start.

use std::sync::Arc;

use storage_core::backend::{self, Backend, DeviceInfo, Memory, Route};
use storage_core::{Device, Error, Pool, Result, Stream};
use test_support::*;

use crate::peers::*;

tests![a_back_end_that_fails_to_start_gives_its_reason_and_the_rest_works,];

struct Driverless;

fn no_driver<T>() -> Result<T> {
    Err(Error::unavailable("npu", "libnpu.so is missing"))
}

impl Backend for Driverless {
    fn name(&self) -> &str {
        "npu"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        no_driver()
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        Vec::new()
    }

    fn allocate(&self, _: Device, _: usize, _: Option<&str>) -> Result<Box<dyn Memory>> {
        no_driver()
    }

    fn synchronize(&self, _: Device, _: Stream) -> Result<()> {
        no_driver()
    }
}

fn a_back_end_that_fails_to_start_gives_its_reason_and_the_rest_works() {
    backend::register(Driverless).unwrap();
    assert_fails!(backend::register(Driverless), Error::Invalid { .. }, "already registered");
    assert_eq!(backend::backends().map(Backend::name).collect::<Vec<_>>(), ["cpu", "npu"]);
    assert_fails!(backend::devices("npu"), Error::Unavailable { .. }, "libnpu.so");
    let pool = Pool::builder("npu:0".parse().unwrap()).build();
    assert_fails!(pool, Error::Unavailable { .. }, "libnpu.so");

    let host = backend::devices("cpu").unwrap().remove(0);
    assert!(matches!(host.routes[..], [(_, Ok(()))]));
    let (_mirror, end) = peer(mirror);
    lend(&end, &numbered(&Pool::host(), MIB, 1));
    assert_eq!(number_of(&next(&end)), 1);
}
