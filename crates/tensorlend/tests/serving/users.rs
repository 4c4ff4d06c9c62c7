//! Clients of another user.

use tensorlend::{Attacher, attach};
use test_support::{Link, assert_fails, os, spawn};

use crate::fixture::*;

test_support::tests![only_the_users_that_a_server_names_can_attach];

const GUEST: u32 = 54_331;

fn only_the_users_that_a_server_names_can_attach() {
    os::prepare_for_other_users();
    let be_refused = |_: Link| {
        os::become_user(GUEST + 1);
        assert_fails!(attach(SOCKET), _, "not admitted");
    };

    let own = Served::start();
    // The check must not rest on the file's mode.
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    std::fs::set_permissions(SOCKET, mode).unwrap();
    spawn(be_refused).join();
    own.end(rustix::process::Signal::TERM);

    let _shared = Served::start_by(serve_command().args(["--allow-user", &GUEST.to_string()]));
    spawn(be_refused).join();
    spawn(|_| {
        os::become_user(GUEST);
        assert_intact(&Attacher::new().strict(true).attach(SOCKET).unwrap().tensors);
        assert_intact(&Attacher::new().copy_on_write(true).attach(SOCKET).unwrap().tensors);
    })
    .join();
    assert_intact(&attach(SOCKET).unwrap().tensors);
}
