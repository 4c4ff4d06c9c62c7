//! The checkpoint server's protocol, and the commands' JSON. Later releases may add fields.

use std::process::Command;
use std::thread;

use serde_json::Value;
use tensorlend::storage::host::PrivateMemory;
use tensorlend::{Attacher, Checkpoint, Connection, Device, Message, Server, StorageMut, Tensor};
use test_support::{LONG, assert_fails, tests};

use crate::{files, stored};

tests![an_old_client_is_served, an_old_server_is_understood, the_commands_keep_their_fields];

fn entry(file: &str, name: &str) -> Value {
    serde_json::from_str::<Value>(&stored::text(file)).unwrap()[name].take()
}

fn say(connection: &Connection, name: &str, tensors: Vec<Tensor>) {
    let words = entry("serving.json", name).to_string();
    connection.send_timeout(&Message::new(words, tensors), LONG).unwrap();
}

fn hear(connection: &Connection) -> (Value, Vec<Tensor>) {
    let message = connection.recv_timeout(LONG).unwrap();
    (serde_json::from_slice(&message.payload).unwrap(), message.tensors)
}

/// Every field of `old` is in `today`, with a value of the same type.
fn assert_has_fields(today: &Value, old: &Value) {
    assert_eq!(std::mem::discriminant(today), std::mem::discriminant(old), "{today} for {old}");
    for (name, old) in old.as_object().into_iter().flatten() {
        assert_has_fields(today.get(name).unwrap_or_else(|| panic!("{today} lacks {name}")), old);
    }
    if let Some(old) = old.get(0) {
        assert_has_fields(&today[0], old);
    }
}

fn private_tensor() -> Tensor {
    StorageMut::adopt(PrivateMemory::from(vec![9u8]), Device::CPU).unwrap().freeze().into()
}

fn an_old_client_is_served() {
    files::write_checkpoint();
    let mut checkpoint: Checkpoint = tensorlend::load("model.safetensors").unwrap();
    checkpoint.tensors.insert("private".into(), private_tensor());
    let _server = Server::start(tensorlend::listen("socket").unwrap(), checkpoint).unwrap();
    let ask = |request, replies: &[&str]| {
        let connection = tensorlend::connect("socket").unwrap();
        say(&connection, request, Vec::new());
        let hear = |reply: &&str| {
            let (today, tensors) = hear(&connection);
            assert_has_fields(&today, &entry("serving.json", reply));
            tensors.len()
        };
        replies.iter().map(hear).collect::<Vec<_>>()
    };
    assert_eq!(ask("attach", &["weights", "copied"]), [4, 0]);
    assert_eq!(ask("attach some", &["weights"]), [1]);
    assert_eq!(ask("attach absent", &["error"]), [0]);
    assert_eq!(ask("ask status", &["status"]), [0]);
}

fn an_old_server_is_understood() {
    let listener = tensorlend::listen("socket").unwrap();
    let server = thread::spawn(move || {
        let expect = |request| {
            let connection = listener.accept_timeout(LONG).unwrap();
            assert_has_fields(&hear(&connection).0, &entry("serving.json", request));
            connection
        };
        let client = expect("attach");
        say(&client, "weights", vec![private_tensor()]);
        say(&client, "copied", Vec::new());
        say(&expect("attach absent"), "error", Vec::new());
        say(&expect("ask status"), "status", Vec::new());
    });
    let attached = tensorlend::attach("socket").unwrap();
    assert_eq!(attached.tensors["bias"].as_bytes().unwrap(), [9]);
    assert_eq!((&*attached.metadata["step"], attached.copied), ("7", vec!["bias".into()]));
    assert!(attached.copy_reason.unwrap().contains("private memory"));
    assert_fails!(
        Attacher::new().names(["absent"]).attach("socket"),
        tensorlend::Error::NoTensor { .. },
        "no tensor \"absent\""
    );
    let status = Attacher::new().status("socket").unwrap();
    assert_eq!((status.clients, status.attaches, status.weight_bytes), (1, 2, 21));
    assert_eq!((&*status.tensors[0].dtype, status.resident_bytes), ("bfloat16", Some(4096)));
    server.join().unwrap();
}

fn the_commands_keep_their_fields() {
    files::write_checkpoint();
    let _server = tensorlend::serve("model.safetensors", "socket").unwrap();
    for words in ["inspect model.safetensors", "inspect socket", "doctor --socket socket"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlend"));
        let output = command.args(words.split(' ')).arg("--json").output().unwrap();
        let today = serde_json::from_slice(&output.stdout).unwrap();
        assert_has_fields(&today, &entry("commands.json", words));
    }
}
