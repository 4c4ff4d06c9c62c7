//! Vulkan runs the suite under the validation layer, whose every complaint is a failure.
#![allow(unsafe_code, reason = "calls Vulkan, as an application would")]

mod support;

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::thread;

use ash::vk;
use libtest_mimic::{Arguments, Completion, Trial};
use storage_conformance::{Enrolment, Outcome, STAGED_ROUTE, Suite, Verdict};
use storage_core::backend::{Exported, backend};
use storage_core::{Device, Pool};
use storage_vulkan::{ROUTE, VulkanStorage};
use support::{Queue, bring_a_device};

const LAYER: &str = "VK_LAYER_KHRONOS_validation";
const NO_DRIVER: (&str, &str) = ("VK_ICD_FILENAMES", "/dev/null");

fn vulkan(name: &str, route: &str) -> Enrolment {
    Enrolment::new(name, "vulkan:0", route)
        .set_up(|| Ok(storage_vulkan::register()?))
        .env("VK_INSTANCE_LAYERS", LAYER)
        .forbid_output("Validation Error")
        .forbid_output("Validation Warning")
        .skip_if_absent("needs a Vulkan driver: install mesa-vulkan-drivers")
}

fn on_users_device(name: &str, route: &'static str) -> Enrolment {
    vulkan(name, route).streams(Queue).set_up(move || {
        storage_vulkan::register()?;
        // With no driver there is no device to bring, and the cases are skipped.
        if "vulkan:0".parse::<Device>()?.info().is_ok() {
            bring_a_device(route == ROUTE)?;
        }
        Ok(())
    })
}

/// Breaks a rule, to show that the layer is on and is heard.
fn break_a_rule(device: Device) -> Outcome {
    let no_usage = vk::BufferCreateInfo::default().size(64);
    // SAFETY: the buffer is never used.
    let _ = unsafe { storage_vulkan::context(device)?.device().create_buffer(&no_usage, None) };
    Ok(())
}

fn expect_error<T>(outcome: Result<T, impl ToString>, text: &str) {
    let error = outcome.err().map(|error| error.to_string());
    assert!(error.as_ref().is_some_and(|it| it.contains(text)), "expected {text:?} in {error:?}");
}

fn bad_imports_are_errors_and_leak_nothing(device: Device) -> Outcome {
    const LEN: usize = 1 << 16;
    let route = device.route(ROUTE)?;
    let memory = backend("vulkan")?.allocate(device, LEN, None)?;
    let count = || fs::read_dir("/proc/self/fd").map(Iterator::count);
    let before = count()?;
    let import = |spoil: &dyn Fn(&mut Exported)| {
        let mut exported = route.export(&*memory, None)?;
        spoil(&mut exported);
        route.import(device, LEN, exported)
    };
    let zeros = || OwnedFd::from(File::open("/dev/zero").unwrap());
    expect_error(import(&|it| it.descriptors.clear()), "exactly one descriptor");
    expect_error(import(&|it| it.descriptors[0] = zeros()), "vkAllocateMemory");
    // Past the hooks' own header, this is within the driver's UUID.
    expect_error(import(&|it| it.bytes[10] ^= 1), "another driver");
    import(&|_| ())?;
    assert_eq!(count()?, before);

    let mut facts = route.viable(device)?;
    route.compatible(device, &facts)?;
    facts[16] ^= 1;
    expect_error(route.compatible(device, &facts), "this process has driver");
    expect_error(route.compatible(device, &[1]), "the peer unknown");
    Ok(())
}

/// Every descriptor of one allocation has the same file offset, in whichever process it is.
fn an_import_is_not_disturbed_by_others(device: Device) -> Outcome {
    const LEN: usize = 1 << 16;
    let route = device.route(ROUTE)?;
    let memory = backend("vulkan")?.allocate(device, LEN, None)?;
    let mut others = File::from(route.export(&*memory, None)?.descriptors.remove(0));
    thread::scope(|scope| {
        let import = |_| route.import(device, LEN, route.export(&*memory, None)?).map(drop);
        let importing = scope.spawn(move || (0..500).try_for_each(import));
        while !importing.is_finished() {
            let _ = others.seek(SeekFrom::End(0));
        }
        Ok(importing.join().expect("an import panicked")?)
    })
}

/// Every later release must write the same, since an import compares it with its own.
fn exports_are_as_in_wire_version_1(device: Device) -> Outcome {
    const LEN: u64 = 1 << 16;
    let (route, context) = (device.route("vulkan-ipc")?, storage_vulkan::context(device)?);
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
    // SAFETY: the physical device is the instance's.
    unsafe {
        context
            .instance()
            .get_physical_device_properties2(context.physical_device(), &mut properties);
    }
    let version = properties.properties.driver_version.to_le_bytes();
    let driver = [&ids.driver_uuid[..], &version].concat();
    assert_eq!(route.viable(device)?, driver);

    let memory = backend("vulkan")?.allocate(device, LEN as usize, None)?;
    let Exported { bytes, descriptors, .. } = route.export(&*memory, None)?;
    // The allocation's size, the range's offset, and that it was not adopted.
    let start = [&[0x80, 0x80, 0x04, 0, 0], &driver[..]].concat();
    let (memory_type, size) = bytes.strip_prefix(&*start).expect("the start").split_at(4);
    assert!((u32::from_le_bytes(memory_type.try_into()?) as usize) < vk::MAX_MEMORY_TYPES);
    assert_eq!((size, descriptors.len()), (&LEN.to_le_bytes()[..], 1));
    Ok(())
}

fn misuse_is_named(device: Device) -> Outcome {
    let storages = Pool::builder(device).alignment(256).build()?.allocate_many(&[10, 10])?;
    let (first, second) = (storages[0].vulkan_buffer()?, storages[1].vulkan_buffer()?);
    assert_eq!((second.0, second.1), (first.0, first.1 + 256));
    expect_error(bring_a_device(true), "call this before its first use");
    expect_error(Pool::host().allocate(1)?.vulkan_buffer(), "not on a vulkan device");
    expect_error(storage_vulkan::context(Device::CPU), "not a Vulkan device");
    expect_error(storage_vulkan::context("vulkan:99".parse()?), "no device vulkan:99");
    Ok(storage_vulkan::register()?)
}

/// Checks that need a fresh process, each with text that its failure must have, if it is to fail.
type Check = (&'static str, fn(Device) -> Outcome, Option<&'static str>);

const CHECKS: [Check; 5] = [
    ("the_validation_layer_is_heard", break_a_rule, Some("a process printed \"Validation Error")),
    ("bad_imports_are_errors_and_leak_nothing", bad_imports_are_errors_and_leak_nothing, None),
    ("an_import_is_not_disturbed_by_others", an_import_is_not_disturbed_by_others, None),
    ("exports_are_as_in_wire_version_1", exports_are_as_in_wire_version_1, None),
    ("misuse_is_named", misuse_is_named, None),
];

/// Runs the check as the set-up of a case, which gives it a process and the validation layer.
fn enrol((name, check, _): Check) -> Enrolment {
    vulkan(name, ROUTE).set_up(move || {
        storage_vulkan::register()?;
        let device: Device = "vulkan:0".parse()?;
        device.info().map_or(Ok(()), |_| check(device))
    })
}

/// The loader ignores a layer that it does not have, and the other cases then run without it.
fn has_the_layer() -> bool {
    // SAFETY: the system's loader is trusted like any system library, and is never unloaded.
    let Ok(entry) = (unsafe { ash::Entry::load() }).map(ManuallyDrop::new) else { return false };
    // SAFETY: the call takes no handle.
    let layers = unsafe { entry.enumerate_instance_layer_properties() }.unwrap_or_default();
    layers.iter().flat_map(|it| it.layer_name_as_c_str()).any(|it| it.to_str() == Ok(LAYER))
}

fn skipped(name: &str, why: &str) -> Completion {
    println!("\nSKIP {name}: {why}");
    Completion::ignored_with(why)
}

fn trial(suite: &Suite, (name, _, failure): Check) -> Trial {
    let suite = suite.clone();
    Trial::ignorable_test(name, move || {
        let filter = format!("{name}::copies_touch_exactly_their_range");
        match (suite.run(&filter).next().expect("there is such a case").verdict, failure) {
            (Verdict::Passed, None) => Ok(Completion::Completed),
            (Verdict::Failed(why), Some(text)) if why.contains(text) => Ok(Completion::Completed),
            (Verdict::Skipped(why), _) => Ok(skipped(name, &why)),
            (_, Some(_)) if !has_the_layer() => {
                Ok(skipped(name, "needs the validation layer: install vulkan-validationlayers"))
            }
            (verdict, _) => Err(format!("expected {failure:?}, and got {verdict:?}").into()),
        }
    })
}

fn main() -> ExitCode {
    let enrolments = [
        vulkan("own_device", ROUTE).hidden_by(NO_DRIVER.0, NO_DRIVER.1),
        on_users_device("users_device", ROUTE),
        on_users_device("unmapped_memory", ROUTE).env("TENSORLEND_VULKAN_COPY", "queue"),
        on_users_device("without_the_extension", STAGED_ROUTE),
    ];
    let all = Suite::new(enrolments.iter().cloned().chain(CHECKS.map(enrol)));
    let mut trials = Suite::new(enrolments).trials();
    trials.extend(CHECKS.map(|check| trial(&all, check)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
