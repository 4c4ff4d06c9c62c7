//! Kills, full disks and memory, each in a process of its own.
#![allow(missing_docs, reason = "`tests!` makes a public list")]

mod common;

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::time::SystemTime;

use common::{bytes_on, entry, framed, listing, opaque, pattern};
use storage_checkpoint::{Error, Loader, Saver, load, save};
use storage_core::{DType, Device, Pool, Tensor};
use test_support::census::this_process;
use test_support::os::{self, Resource, set_limit};
use test_support::{MIB, assert_fails, spawn, spawn_in_namespaces};

test_support::tests![
    a_save_that_is_killed_leaves_the_old_file_and_nothing_else,
    kills_at_any_moment_leave_one_whole_file,
    a_read_only_temp_file_of_a_dead_writer_is_removed,
    a_save_needs_no_main_thread,
    a_full_disk_leaves_the_old_file_and_nothing_else,
    a_save_over_the_file_size_limit_is_an_error,
    a_model_in_a_containers_image_loads_and_is_replaced_on_overlayfs,
    a_model_that_nearly_fills_its_device_takes_little_more_memory,
    a_converted_slice_takes_little_more_memory_than_the_result,
    more_shards_than_descriptors_load,
];

fn main() {
    test_support::run(&[TESTS]);
}

fn model(value: u8, len: usize) -> [(&'static str, Tensor); 1] {
    [("w", bytes_on(&Pool::host(), &vec![value; len]))]
}

fn weights(path: &str) -> Vec<u8> {
    load(path).unwrap().tensors["w"].to_vec().unwrap()
}

fn a_save_over_the_file_size_limit_is_an_error() {
    let tensors = model(1, 2 * MIB);
    set_limit(Resource::Fsize, MIB as u64);
    assert_fails!(save(tensors, "model"), Error::Write { .. }, "ulimit -f");
    assert!(listing(".").is_empty());
}

fn a_save_that_is_killed_leaves_the_old_file_and_nothing_else() {
    save(model(1, 100), "model").unwrap();
    for written in [4 * MIB, 8 * MIB] {
        let mut saver = spawn(|link| {
            let written = link.number();
            let saver = Saver::new().threads(1).progress(move |progress| {
                if progress.done == written {
                    link.say("writing");
                    link.linger();
                }
                ControlFlow::Continue(())
            });
            saver.save(model(2, 8 * MIB), "model").unwrap();
        });
        saver.say(written);
        saver.expect("writing");
        saver.kill();
        assert_eq!((weights("model"), listing(".")), (vec![1; 100], vec!["model".into()]));
    }
}

fn a_read_only_temp_file_of_a_dead_writer_is_removed() {
    // The test gives up root, which could open the read-only file for writing.
    os::open_home_to_all();
    os::become_user(65_534);
    let mut read_only = fs::File::options();
    let temp = read_only.write(true).create(true).mode(0o444).open(".tensorlend-x-0.tmp").unwrap();
    temp.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    save(model(1, 100), "model").unwrap();
    assert_eq!(listing("."), ["model"]);
}

fn a_save_needs_no_main_thread() {
    os::without_the_main_thread(|| {
        save(model(1, 100), "model").unwrap();
        assert_eq!(weights("model"), [1; 100]);
    })
}

fn kills_at_any_moment_leave_one_whole_file() {
    for pause in 0..20 {
        let mut saver = spawn(|link| {
            let models = [model(1, MIB), model(2, 2 * MIB)];
            save(models[1].clone(), "model").unwrap();
            link.say("saved");
            for model in models.into_iter().cycle() {
                save(model, "model").unwrap();
            }
        });
        saver.expect("saved");
        std::thread::sleep(std::time::Duration::from_micros(700 * pause));
        saver.kill();
        let found = weights("model");
        assert!(found == vec![found[0]; found[0] as usize * MIB]);
    }
    // A kill between the link and the rename leaves a temporary name until the next save.
    save(model(3, 1), "model").unwrap();
    assert_eq!(listing("."), ["model"]);
}

fn a_full_disk_leaves_the_old_file_and_nothing_else() {
    fs::create_dir("disk").unwrap();
    let mut saver = spawn_in_namespaces(|_| {
        let mount =
            Command::new("mount").args("-t tmpfs -o size=3m tmpfs disk".split(' ')).status();
        assert!(mount.unwrap().success());
        save(model(1, 2 * MIB), "disk/model").unwrap();
        assert_fails!(
            save(model(2, 2 * MIB), "disk/model"),
            Error::Write { .. },
            "disk/model",
            "No space"
        );
        assert!(weights("disk/model") == vec![1; 2 * MIB]);
        assert_eq!(listing("disk"), ["model"]);
        save(model(3, MIB / 2), "disk/model").unwrap();
    });
    saver.join();
}

fn a_model_in_a_containers_image_loads_and_is_replaced_on_overlayfs() {
    let mut container = spawn_in_namespaces(|_| {
        let mount = |words: &str| {
            assert!(Command::new("mount").args(words.split(' ')).status().unwrap().success());
        };
        let make = |folder| fs::create_dir_all(folder).unwrap();
        make("layers");
        // An upper layer cannot lie on overlayfs, as the working directory may.
        mount("-t tmpfs tmpfs layers");
        ["layers/image/models", "layers/upper", "layers/work", "root"].into_iter().for_each(make);
        save(model(1, 5 * MIB), "layers/image/models/model").unwrap();
        mount(
            "-t overlay -o lowerdir=layers/image,upperdir=layers/upper,workdir=layers/work overlay root",
        );

        let old = load("root/models/model").unwrap();
        save(model(2, 3 * MIB), "root/models/model").unwrap();
        save(&old.tensors, "root/models/copy").unwrap();
        assert!(weights("root/models/model") == vec![2; 3 * MIB]);
        for untouched in ["root/models/copy", "layers/image/models/model"] {
            assert!(weights(untouched) == vec![1; 5 * MIB]);
        }
        assert_eq!(listing("root/models"), ["copy", "model"]);
    });
    container.join();
}

fn a_model_that_nearly_fills_its_device_takes_little_more_memory() {
    let len = opaque::MEMORY - 2 * MIB;
    let start = framed(&format!("{{{}}}", entry("w", "U8", &[len], 0, len)), &[]);
    fs::write("model", [&start[..], &pattern(9)].concat()).unwrap();
    let file = fs::File::options().write(true).open("model").unwrap();
    file.set_len((start.len() + len) as u64).unwrap();

    // This device's memory is the process's too.
    let (device, before) =
        (opaque::pool("small", |_| Ok(())).device(), this_process().memory("VmHWM"));
    let loaded = Loader::new().device(device).threads(2).load("model").unwrap();
    Saver::new().threads(2).save(&loaded.tensors, "copy").unwrap();
    let extra = (this_process().memory("VmHWM") - before).saturating_sub(len);
    assert!(extra < 40 * MIB, "{extra} bytes more than the model");
    let mut head = [0; 9];
    loaded.tensors["w"].storage().read(0, &mut head).unwrap();
    assert_eq!(head[..], pattern(9));
}

fn a_converted_slice_takes_little_more_memory_than_the_result() {
    let (side, len) = (4096, 128 * MIB);
    let start = framed(&format!("{{{}}}", entry("w", "F64", &[side, side], 0, len)), &[]);
    fs::write("model", &start).unwrap();
    let file = fs::File::options().write(true).open("model").unwrap();
    file.set_len((start.len() + len) as u64).unwrap();

    let loader = Loader::new().dtype(DType::F32).slices([("w", [0..side, 0..side / 4])]).threads(2);
    let (mut kept, mut before) = (Vec::new(), this_process().memory("VmHWM"));
    for device in [Device::CPU, opaque::pool("sliced", |_| Ok(())).device()] {
        kept.push(loader.clone().device(device).load("model").unwrap());
        let (peak, result) = (this_process().memory("VmHWM"), kept[0].nbytes());
        assert_eq!(result, 16 * MIB);
        assert!(peak - before < result + 15 * MIB, "{} bytes on {device}", peak - before);
        before = peak;
    }
}

fn more_shards_than_descriptors_load() {
    for n in 1..=100 {
        let header = format!("{{{}}}", entry(&n.to_string(), "U8", &[], 0, 1));
        fs::write(format!("m-{n:03}-of-100.safetensors"), framed(&header, &[n])).unwrap();
    }
    set_limit(Resource::Nofile, 48);
    let tensors = load(".").unwrap().tensors;
    assert!((1..=100).all(|n: u8| tensors[&n.to_string()].as_bytes().unwrap() == [n]));
}
