//! A fixed set of a camera's buffers: what a frame costs, and when a buffer may be queued again.

use std::sync::Arc;
use std::time::Duration;

use storage_channel::{Message, Publisher, Subscriber};
use storage_core::host::{PrivateMemory, SharedMemory, copy_on_write};
use storage_core::{BufferSet, Device, Error, Handle, StorageMut};
use test_support::census::this_process;
use test_support::*;

use crate::peers::*;

tests![
    later_frames_cost_no_mapping_and_no_page_fault_at_either_end,
    a_buffer_comes_back_once_when_its_last_holder_has_dropped_it_or_been_killed,
    a_topic_gives_a_buffer_back_while_its_subscriber_is_stopped,
    a_set_that_cannot_work_and_a_buffer_that_is_out_are_refused,
    a_buffer_cannot_be_adopted_again_while_its_set_lives,
    an_old_handle_does_not_open_over_a_buffer_that_is_being_written,
    a_frame_outlives_its_set_and_then_its_owner_is_dropped,
    a_forked_child_holds_a_frame_and_cannot_use_the_set,
    a_frame_has_a_copy_on_write_view,
    the_kernel_is_told_of_the_cpus_access_to_dma_bufs_only,
];

const LEN: usize = 256 * KIB;
const NOW: Duration = Duration::ZERO;

/// Has the camera fill buffer `index` with the pattern of `number`, and takes it as a message.
fn frame(camera: &Camera, set: &BufferSet, index: usize, number: usize) -> Message {
    let mut pixels = vec![0; LEN];
    fill(&mut pixels, number);
    camera.capture(index, &pixels);
    Message::new(number.to_string(), [set.take(index).unwrap().freeze().into()])
}

fn later_frames_cost_no_mapping_and_no_page_fault_at_either_end() {
    const BUFFERS: usize = 4;
    /// The warm-up goes once round the connection's ring, whose pages fault too.
    const WARM_UP: usize = 2100;
    const FRAMES: usize = 400;
    fn read_every_page(bytes: &[u8], number: usize) {
        assert_eq!(bytes[..8], number.to_le_bytes());
        std::hint::black_box(bytes.iter().step_by(4 * KIB).max());
    }
    fn assert_free(mut step: impl FnMut(usize)) {
        (0..WARM_UP).for_each(&mut step);
        let (mappings, faults) = (this_process().mappings(), os::page_faults());
        (WARM_UP..WARM_UP + FRAMES).for_each(step);
        // A buffer that was mapped again would fault in every frame. The heap may, once or twice.
        let faults = os::page_faults() - faults;
        assert!(faults < 8, "{faults} page faults in {FRAMES} frames");
        assert_eq!(this_process().mappings(), mappings);
    }
    let (mut child, end) = peer(|parent| {
        let end = take_end(&parent);
        assert_free(|number| {
            read_every_page(next(&end).tensors[0].as_bytes().unwrap(), number);
            lend(&end, &note("dropped"));
        });
        parent.on("leave", || ());
    });
    let camera = Camera::new(BUFFERS, LEN);
    let set = camera.adopt().unwrap();
    assert_free(|number| {
        let index = number % BUFFERS;
        camera.capture(index, &number.to_le_bytes());
        let frame = set.take(index).unwrap().freeze();
        read_every_page(frame.as_slice().unwrap(), number);
        lend(&end, &frame.into());
        next(&end);
        assert_eq!(set.reclaim(NOW).unwrap(), Some(index));
    });
    child.ask("leave");
    child.join();
    report(if camera.has_dma_bufs { "with udmabufs" } else { "with memfds: no /dev/udmabuf" });
}

fn a_buffer_comes_back_once_when_its_last_holder_has_dropped_it_or_been_killed() {
    let ((dropper, one), (mut victim, other)) = (peer(hold_one), peer(hold_one));
    let camera = Camera::new(3, LEN);
    let set = camera.adopt().unwrap();
    let (shared, kept) = (frame(&camera, &set, 2, 7), frame(&camera, &set, 0, 8));
    [&one, &other].into_iter().for_each(|end| lend(end, &shared));
    drop(shared);
    assert_eq!(set.reclaim(NOW).unwrap(), None, "two messages carry it");
    dropper.ask("take");
    victim.ask("take");
    dropper.ask("drop");
    assert_eq!(set.reclaim(SHORT).unwrap(), None);
    victim.kill();
    assert_eq!(set.reclaim(LONG).unwrap(), Some(2));
    assert_eq!(set.reclaim(NOW).unwrap(), None);
    assert_eq!(number_of(&frame(&camera, &set, 2, 9)), 9);
    drop(kept);
    assert_eq!([(); 3].map(|()| set.reclaim(NOW).unwrap()), [Some(0), Some(2), None]);
}

fn a_topic_gives_a_buffer_back_while_its_subscriber_is_stopped() {
    let publisher = Publisher::new("camera.sock", 1).unwrap();
    let mut child = spawn(|parent| {
        let subscriber = parent.on("join", || Subscriber::new("camera.sock").unwrap());
        let next = || number_of(&subscriber.recv_timeout(LONG).unwrap());
        (0..2).for_each(|number| assert_eq!(parent.on("read", next), number));
        assert_eq!(parent.on("read", next), 49);
    });
    child.ask("join");
    let camera = Camera::new(2, LEN);
    let set = camera.adopt().unwrap();
    for number in 0..50 {
        publisher.publish(&frame(&camera, &set, number % 2, number)).unwrap();
        if number < 2 {
            child.ask("read");
        } else if number == 2 {
            child.stop();
        }
        // The publisher keeps the newest frame, and has taken the one before it back.
        if number > 0 {
            assert_eq!(set.reclaim(LONG).unwrap(), Some((number - 1) % 2));
        }
        assert_eq!(set.reclaim(NOW).unwrap(), None);
    }
    child.resume();
    child.ask("read");
    child.join();
    drop(publisher);
    assert_eq!(set.reclaim(LONG).unwrap(), Some(1));
}

fn a_set_that_cannot_work_and_a_buffer_that_is_out_are_refused() {
    let (camera, cpu) = (Camera::new(2, LEN), Device::CPU);
    assert_fails!(BufferSet::adopt(Vec::<SharedMemory>::new(), cpu), _, "no buffer");
    assert_fails!(BufferSet::adopt([PrivateMemory::from(vec![0u8])], cpu), _, "0 is private");
    let twice = BufferSet::adopt([0, 1, 0].map(|index| camera.memory(index)), cpu);
    assert_fails!(twice, Error::Invalid { .. }, "same memfd or DMA-BUF");

    let set = camera.adopt().unwrap();
    assert_fails!(set.take(set.len()), Error::Invalid { .. }, "2 is not below 2");
    drop(set.take(1).unwrap());
    assert_fails!(set.take(1), Error::Invalid { .. }, "`reclaim`");
    assert_eq!(set.reclaim(NOW).unwrap(), Some(1));
    assert_eq!(set.take(1).unwrap().len(), LEN);
}

fn a_buffer_cannot_be_adopted_again_while_its_set_lives() {
    let camera = Camera::new(1, LEN);
    let adopt = || StorageMut::adopt(camera.memory(0), Device::CPU);
    let old = Handle::export([&adopt().unwrap().freeze()]).unwrap();
    let set = camera.adopt().unwrap();
    drop(frame(&camera, &set, 0, 1));
    assert_fails!(adopt(), Error::Invalid { .. }, "buffer set");
    assert_fails!(old.open(), Error::Invalid { .. }, "buffer set");
    drop(set);
    assert_filled(adopt().unwrap().as_slice(), 1);
}

fn an_old_handle_does_not_open_over_a_buffer_that_is_being_written() {
    let camera = Camera::new(1, LEN);
    let earlier = StorageMut::adopt(camera.memory(0), Device::CPU).unwrap().freeze();
    let handle = Handle::export([&earlier]).unwrap();
    drop(earlier);
    let set = camera.adopt().unwrap();
    drop(set.take(0).unwrap().freeze());
    assert_eq!(set.reclaim(NOW).unwrap(), Some(0));
    let _unfrozen = set.take(0).unwrap();
    drop(set);
    assert_fails!(handle.open(), Error::Invalid { .. }, "already has a storage");
}

fn a_frame_outlives_its_set_and_then_its_owner_is_dropped() {
    let ((holder, end), camera) = (peer(hold_one), Camera::new(2, LEN));
    let owners = [Arc::new(()), Arc::new(())];
    let buffers = [0, 1].map(|index| camera.memory(index).with_owner(owners[index].clone()));
    let set = BufferSet::adopt(buffers, Device::CPU).unwrap();
    lend(&end, &frame(&camera, &set, 1, 5));
    drop(set);
    holder.ask("take");
    assert_eq!(owners.each_ref().map(Arc::strong_count), [1, 2]);
    holder.ask("drop");
    eventually("the owner is dropped", || Arc::strong_count(&owners[1]) == 1);
    eventually("both ends unmap it", || {
        this_process().mappings() == 2 && holder.process().mappings() == 2
    });
}

fn a_forked_child_holds_a_frame_and_cannot_use_the_set() {
    let camera = Camera::new(2, LEN);
    let set = &camera.adopt().unwrap();
    let message = frame(&camera, set, 0, 3);
    let mut child = fork(move |parent| {
        assert_fails!(set.take(1), Error::Inherited { .. });
        assert_fails!(set.reclaim(NOW), Error::Inherited { .. });
        parent.on("drop", move || number_of(&message));
    });
    assert_eq!(set.reclaim(NOW).unwrap(), None);
    child.ask("drop");
    assert_eq!(set.reclaim(NOW).unwrap(), Some(0));
    child.join();
}

fn a_frame_has_a_copy_on_write_view() {
    let camera = Camera::new(1, LEN);
    let message = frame(&camera, &camera.adopt().unwrap(), 0, 4);
    let view = copy_on_write([message.tensors[0].storage()]).unwrap().remove(0);
    let mut bytes = vec![0; LEN];
    view.read(0, &mut bytes).unwrap();
    assert_filled(Ok(&bytes), 4);
    view.write(0, &[0; 64]).unwrap();
    assert_eq!(number_of(&message), 4);
}

fn the_kernel_is_told_of_the_cpus_access_to_dma_bufs_only() {
    let (mut child, end) = peer(|parent| {
        let (end, has_dma_bufs) = (take_end(&parent), parent.number() == 1);
        os::refuse_dma_buf_sync();
        let message = next(&end);
        match message.tensors[0].as_bytes() {
            bytes if has_dma_bufs => assert_fails!(bytes, _, "DMA_BUF_IOCTL_SYNC"),
            bytes => assert_filled(bytes, 6),
        }
    });
    let camera = Camera::new(1, LEN);
    child.say(usize::from(camera.has_dma_bufs));
    lend(&end, &frame(&camera, &camera.adopt().unwrap(), 0, 6));
    child.join();
}
