//! Loading, attaching and saving GPT-2, beside safetensors with torch and plain reads.

mod jobs;
mod setup;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::Group;
use crate::report::Target::{SlowdownAtMost, SpeedupAtLeast};
use crate::suite::{Case, Reading, Suite, Unit};
use crate::worker::Workers;
use jobs::{Job, MIB, matrices};
use setup::Setup;

pub const GROUP: Group = Group {
    name: "checkpoint",
    run,
    work: |job| Ok(serde_json::from_value::<Job>(job)?.run()?.into()),
};

const MS: Unit = Unit::Cost("ms");
const MODEL: &str = "GPT-2, or TENSORLEND_BENCH_MODEL";
const PYTHON: &str = "torch and safetensors, which `cargo xtask bench` sets up";
const SHARE: &str = "load_file + share_memory_";

fn measure(job: Job) -> Result<Reading> {
    let mut workers = Workers::default();
    workers.start(&GROUP, None, job)?;
    Ok(workers.finish::<f64>()?.into())
}

/// A virtual machine may hand free huge pages back to its host after two seconds, and then takes
/// ten times as long to touch them again. So a side's speed would depend on how long the side
/// before it took. This gives every side memory that was freed just now.
fn prime(model: &Path) -> Result<&Path> {
    measure(Job::Prime(3 * model.metadata()?.len() as usize)).map(|_| model)
}

/// The opposite of [`prime`]: every side gets memory that has been free for a while.
fn idle(model: &Path) -> Result<&Path> {
    thread::sleep(Duration::from_secs(5));
    Ok(model)
}

fn read(model: &Path, threads: usize, is_direct: bool) -> Result<Reading> {
    measure(Job::Read { model: prime(model)?.into(), threads, is_direct })
}

fn run(suite: &mut Suite) -> Result<()> {
    let setup = &Setup::new();
    let peer = |arguments: &[&Path], prepare: fn(&Path) -> Result<&Path>| -> Result<Reading> {
        let when_ready = || prepare(setup.warm()?).map(drop);
        Ok(setup.python(include_str!("peers.py"), arguments, when_ready)?.parse::<f64>()?.into())
    };
    let load = |model: &Path| measure(Job::Load(model.into()));
    let allocate = |model: &Path| measure(Job::Allocate(model.metadata()?.len() as usize));
    let warm_load = || load(prime(setup.warm()?)?);
    let has_huge_pages = storage_core::host::huge_pages().is_ok();
    let speedup = |with, without| Some(SpeedupAtLeast(if has_huge_pages { with } else { without }));

    suite.run(
        Case::new("checkpoint load, filled, warm", MS, warm_load)
            .peer(SHARE, speedup(3.5, 1.5), || peer(&["load".as_ref(), setup.warm()?], prime))
            .floor("fresh memory", || allocate(prime(setup.warm()?)?))
            .floor("read", || read(setup.warm()?, 2, false))
            .needs(PYTHON, setup.has_python()),
    );
    suite.run(
        Case::new("checkpoint load, filled, warm, idle memory", MS, || load(idle(setup.warm()?)?))
            .peer(SHARE, speedup(2.5, 1.5), || peer(&["load".as_ref(), setup.warm()?], idle))
            .floor("fresh memory", || allocate(idle(setup.warm()?)?))
            .needs(PYTHON, setup.has_python()),
    );

    // Meeting the target against each peer is the same as meeting it against the best one.
    let near = Some(SlowdownAtMost(1.15));
    suite.run(
        Case::new("checkpoint load, filled, cold", MS, || load(prime(setup.cold()?)?))
            .peer("read, 1 thread", near, || read(setup.cold()?, 1, false))
            .peer("read, 2 threads", near, || read(setup.cold()?, 2, false))
            .peer("O_DIRECT read, 4 threads", near, || read(setup.cold()?, 4, true))
            .needs(MODEL, setup.has_model()),
    );

    let file_size = || Ok((setup.warm()?.metadata()?.len() as f64 / MIB).into());
    let peak = || measure(Job::PeakMemory(setup.warm()?.into()));
    suite.run(
        Case::new("checkpoint load, filled, peak memory", Unit::Cost("MiB"), peak)
            .peer("the file's size", Some(SlowdownAtMost(1.1)), file_size)
            .needs(MODEL, setup.has_model()),
    );

    let quarter_size = || {
        let size: usize = matrices(setup.warm()?)?.iter().map(|matrix| matrix.nbytes() / 4).sum();
        Ok((size as f64 / MIB).into())
    };
    for (dimension, by) in ["rows", "columns"].into_iter().enumerate() {
        let name = format!("checkpoint slices, filled, a quarter by {by}");
        let ours = || measure(Job::Quarters(prime(setup.warm()?)?.into(), dimension));
        let theirs = || peer(&[by.as_ref(), setup.warm()?], prime);
        suite.run(
            Case::new(name.clone(), MS, ours)
                .peer("get_slice + clone", Some(SpeedupAtLeast(1.0)), theirs)
                .needs(PYTHON, setup.has_python()),
        );
        let peak = || measure(Job::QuartersPeakMemory(setup.warm()?.into(), dimension));
        suite.run(
            Case::new(format!("{name}, peak memory"), Unit::Cost("MiB"), peak)
                .peer("the result's size", Some(SlowdownAtMost(1.2)), quarter_size)
                .needs(MODEL, setup.has_model()),
        );
    }

    let (folder, server) = (tempfile::tempdir()?, OnceCell::new());
    let ask = |job: fn(PathBuf) -> Job| {
        let socket = folder.path().join("socket");
        if server.get().is_none() {
            let _ = server.set(tensorlend::serve(setup.warm()?, &socket)?);
        }
        measure(job(socket))
    };
    suite.run(
        Case::new("checkpoint attach", MS, || ask(Job::Attach))
            .peer("tensorlend's warm load", speedup(30.0, 5.0), warm_load)
            .floor("touching mapped pages", || ask(Job::Touch))
            .needs(MODEL, setup.has_model()),
    );
    drop(server);

    let saving = |save: &dyn Fn(&Path, &Path) -> Result<Reading>| {
        save(setup.warm()?, &setup.scratch()?.path().join("model.safetensors"))
    };
    let ours =
        || saving(&|model, to| measure(Job::Save { model: prime(model)?.into(), to: to.into() }));
    let theirs = || saving(&|model, to| peer(&["save".as_ref(), model, to], prime));
    suite.run(
        Case::new("checkpoint save, filled", MS, ours)
            .peer("save_file + fsync", Some(SpeedupAtLeast(1.0)), theirs)
            .needs(PYTHON, setup.has_python()),
    );
    Ok(())
}
