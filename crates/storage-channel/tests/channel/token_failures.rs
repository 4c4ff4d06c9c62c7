//! Tokens that are bad, and exporters and redeemers that stall, die, crowd or are strangers.

use std::fs;
use std::time::Duration;

use rustix::mount::mount_bind;
use storage_channel::TokenFault::{Damaged, Forged, Orphaned, Spent};
use storage_channel::{Error, Options, Terms, Token, export, redeem, revoke};
use storage_core::Pool;
use test_support::census::this_process;
use test_support::*;

use crate::peers::*;

tests![
    any_changed_or_missing_byte_is_damage,
    a_token_with_another_secret_or_serial_is_forged,
    a_token_of_a_later_version_or_another_host_says_so,
    a_token_is_orphaned_when_its_exporter_is_killed_or_dropped,
    a_redeemer_that_gives_up_takes_no_use,
    a_redeemer_ignores_the_capacity,
    a_redeemer_that_cannot_open_the_tensors_takes_no_use,
    a_stalled_redeemer_delays_nobody_and_its_death_gives_the_use_back,
    more_redeemers_than_descriptors_are_all_served,
    only_admitted_users_redeem,
    containers_need_a_shared_folder_at_any_path,
    a_folder_keeps_no_socket_of_an_exporter_that_has_ended,
];

/// `token` after `edit`, with a checksum to match.
fn edited(token: &Token, edit: impl FnOnce(&mut Vec<u8>)) -> Result<Token, Error> {
    let mut fields = token.as_bytes().split_last_chunk::<4>().unwrap().0.to_vec();
    edit(&mut fields);
    Token::from_bytes(&[&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat())
}

fn any_changed_or_missing_byte_is_damage() {
    let token = export(&note(""), Terms::new()).unwrap().0;
    let bytes = token.as_bytes();
    for at in 0..bytes.len() {
        let mut changed = bytes.to_vec();
        changed[at] ^= 1 << (at % 8);
        for bad in [&changed[..], &bytes[..at], &[bytes, &bytes[at..]].concat()] {
            assert_fails!(Token::from_bytes(bad), Error::Token { fault: Damaged, .. }, "damaged");
        }
    }
    assert_fails!(edited(&token, |it| it.truncate(47)), Error::Token { fault: Damaged, .. });
    assert_fails!(edited(&token, |it| it.extend(b"relative")), Error::Token { fault: Damaged, .. });
}

fn a_token_with_another_secret_or_serial_is_forged() {
    let [first, second] = [0; 2].map(|_| token_for(&note("kept"), Terms::new()));
    for at in [24, 31, 32, 47] {
        let forged = edited(&first, |fields| fields[at] ^= 1).unwrap();
        assert_fault_everywhere(&forged, Forged, "forged");
        assert_fails!(revoke(&forged), Error::Token { fault: Forged, .. });
    }
    assert!(redeem(&first).is_ok() && redeem(&second).is_ok());
}

fn a_token_of_a_later_version_or_another_host_says_so() {
    let token = token_for(&note(""), Terms::new());
    assert_fails!(edited(&token, |fields| fields[7] = 2), Error::Storage(_), "version 2");
    let foreign = edited(&token, |fields| fields[8] ^= 1).unwrap();
    assert_fault_everywhere(&foreign, Orphaned, "another host");
}

fn a_token_is_orphaned_when_its_exporter_is_killed_or_dropped() {
    let mut process = spawn(export_one);
    let token = take_token(&process);
    drop(redeem(&token).unwrap());
    process.kill();
    assert_fault_everywhere(&token, Orphaned, "has ended");
    assert!(!revoke(&token).unwrap());

    let (exporter, pool) = (Options::new().exporter().unwrap(), pool_of(2 * MIB));
    let token = exporter.export(&numbered(&pool, MIB, 1), Terms::new().uses(None)).unwrap().0;
    let mut reader = fork(|parent| {
        parent.on("redeem", || drop(redeem(&token).unwrap()));
        parent.on("again", || assert_fails!(redeem(&token), Error::Token { fault: Orphaned, .. }));
    });
    reader.ask("redeem");
    drop(exporter);
    reader.ask("again");
    reader.join();
    assert_fault_everywhere(&token, Orphaned, "has ended");
    eventually("the block is back", || scribble(&pool, MIB) == 2);
}

/// A role: gives its parent a token of one use for each of `COUNT` messages.
fn export_singles<const COUNT: usize>(parent: Link) {
    let (pool, terms) = (Pool::host(), Terms::new().ttl(None));
    (0..COUNT).for_each(|it| give_token(&parent, &token_for(&numbered(&pool, KIB, it), terms)));
    parent.linger();
}

fn a_redeemer_that_gives_up_takes_no_use() {
    let (exporter, redeemer) = (spawn(export_singles::<2>), Options::new().redeemer().unwrap());
    // The first has to connect, and the second finds a connection.
    for (number, token) in [0, 1].map(|number| (number, take_token(&exporter))) {
        exporter.stop();
        assert_fails!(redeemer.redeem(&token, SHORT), Error::Timeout);
        exporter.resume();
        let is_back = || redeemer.redeem(&token, LONG).is_ok_and(|it| number_of(&it) == number);
        eventually("the use is back", is_back);
    }
}

fn a_redeemer_ignores_the_capacity() {
    let exporter = spawn(export_singles::<2>);
    let [first, second] = [0; 2].map(|_| take_token(&exporter));
    let redeemer = Options::new().capacity(1).redeemer().unwrap();
    let mut request = redeemer.request(&first);
    request.redeem(LONG).unwrap();
    exporter.stop();
    request.confirm();
    let mut request = redeemer.request(&second);
    assert_fails!(request.redeem(Duration::ZERO), Error::Timeout);
    exporter.resume();
    assert_eq!(number_of(&request.redeem(LONG).unwrap()), 1);
}

fn a_redeemer_that_cannot_open_the_tensors_takes_no_use() {
    let exporter = spawn(export_singles::<1>);
    let token = take_token(&exporter);
    let mut spare = 0;
    eventually("there are enough descriptors", || {
        let _files = os::use_up_descriptors(spare);
        match redeem(&token) {
            Ok(message) => return number_of(&message) == 0,
            // The exporter has yet to see the last attempt hang up.
            Err(Error::Token { fault: Spent, .. }) => {}
            Err(error) if error.to_string().contains("ulimit") => spare += 1,
            Err(error) => panic!("{error}"),
        }
        false
    });
}

fn a_stalled_redeemer_delays_nobody_and_its_death_gives_the_use_back() {
    let exporter = spawn(export_singles::<2>);
    let [first, second] = [0; 2].map(|_| take_token(&exporter));
    exporter.stop();
    let mut stalled = fork(|parent| {
        let redeemer = Options::new().redeemer().unwrap();
        let mut request = redeemer.request(&first);
        parent.on("ask", || assert_fails!(request.redeem(Duration::ZERO), Error::Timeout));
        parent.on("see it come", || eventually("it has come", || this_process().segments() > 0));
        parent.linger();
    });
    stalled.ask("ask");
    exporter.resume();
    stalled.ask("see it come");
    stalled.stop();
    assert_eq!(number_of(&redeem(&second).unwrap()), 1);
    assert_fails!(redeem(&first), Error::Token { fault: Spent, .. });
    stalled.kill();
    eventually("the use is back", || redeem(&first).is_ok_and(|it| number_of(&it) == 0));
}

fn more_redeemers_than_descriptors_are_all_served() {
    let exporter = spawn(|parent| {
        os::set_limit(os::Resource::Nofile, 32);
        export_one(parent);
    });
    let token = take_token(&exporter);
    let redeemers = Vec::from_iter((0..40).map(|_| Options::new().redeemer().unwrap()));
    for redeemer in redeemers.iter().chain(&redeemers) {
        assert_eq!(number_of(&redeemer.redeem(&token, LONG).unwrap()), 1);
    }
}

fn only_admitted_users_redeem() {
    const USERS: [u32; 3] = [54_321, 54_322, 54_323];
    os::prepare_for_other_users();
    let exporter = spawn(|parent| {
        os::become_user(USERS[0]);
        let exporter = Options::new().allow_user(USERS[1]).exporter().unwrap();
        let message = numbered(&Pool::host(), KIB, 1);
        give_token(&parent, &exporter.export(&message, Terms::new().ttl(None)).unwrap().0);
        parent.linger();
    });
    let token = take_token(&exporter);
    let trusting = || Options::new().allow_user(USERS[0]).redeemer().unwrap().redeem(&token, LONG);
    fork(|_| {
        os::become_user(USERS[2]);
        assert_fails!(trusting(), Error::Refused { by: "listener", .. }, "54323");
    })
    .join();
    fork(|_| {
        os::become_user(USERS[1]);
        assert_fails!(redeem(&token), Error::Refused { by: "connecting end", .. }, "54321");
        assert_eq!(number_of(&trusting().unwrap()), 1);
    })
    .join();
}

fn containers_need_a_shared_folder_at_any_path() {
    ["shared", "theirs"].into_iter().try_for_each(fs::create_dir).unwrap();
    let exporter = spawn_in_namespaces(|parent| {
        mount_bind("shared", "theirs").unwrap();
        let message = numbered(&Pool::host(), KIB, 1);
        give_token(&parent, &export(&message, Terms::new()).unwrap().0);
        let exporter = Options::new().token_folder("theirs").exporter().unwrap();
        give_token(&parent, &exporter.export(&message, Terms::new().ttl(None)).unwrap().0);
        parent.linger();
    });
    assert_fault_everywhere(&take_token(&exporter), Orphaned, "TENSORLEND_TOKEN_DIR");
    let token = take_token(&exporter);
    assert_fault_everywhere(&token, Orphaned, "theirs is not shared");
    let redeemer = Options::new().token_folder("shared").redeemer().unwrap();
    assert_eq!(number_of(&redeemer.redeem(&token, LONG).unwrap()), 1);
}

fn a_folder_keeps_no_socket_of_an_exporter_that_has_ended() {
    fn start(folder: &str) -> Result<(storage_channel::Exporter, Token), Error> {
        let exporter = Options::new().token_folder(folder).exporter()?;
        exporter.export(&note("kept"), Terms::new()).map(|(token, _)| (exporter, token))
    }
    fs::create_dir("sockets").unwrap();
    let count = || fs::read_dir("sockets").unwrap().count();
    let mut killed = spawn(|parent| {
        let _exporter = parent.on("export", || start("sockets").unwrap());
        parent.linger();
    });
    killed.ask("export");
    killed.kill();
    let both = [start("sockets").unwrap(), start("sockets").unwrap()];
    assert_eq!(count(), 2);
    fork(|_| assert!(both.iter().all(|(_, token)| redeem(token).is_ok()))).join();
    drop(both);
    assert_eq!(count(), 0);
    assert_fails!(start("absent"), Error::CannotListen { .. }, "absent");
    assert_fails!(start(&"long".repeat(60)), Error::Storage(_), "204 bytes");
}
