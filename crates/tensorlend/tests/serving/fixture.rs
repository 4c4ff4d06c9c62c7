//! A model and a server in the test's own working directory.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tensorlend::serving::Status;
use tensorlend::{Attacher, Pool, Saver, Tensor};

use crate::common::{succeeds, tensorlend};

pub const MODEL: &str = "model.safetensors";
pub const SOCKET: &str = "model.sock";

/// One tensor is larger than a huge page, and one is empty.
fn values() -> [(&'static str, Vec<u32>); 3] {
    [("bias", vec![7, 8, 9]), ("empty", vec![]), ("вес", (0..800_000).collect())]
}

pub fn write_model() {
    let tensor = |it: Vec<u32>| Tensor::from_slice(&Pool::host(), &it, &[it.len()]).unwrap();
    let tensors = values().map(|(name, it)| (name, tensor(it)));
    Saver::new().metadata([("format", "pt")]).save(tensors, MODEL).unwrap();
}

#[track_caller]
pub fn assert_intact(tensors: &BTreeMap<String, Tensor>) {
    assert_eq!(tensors.len(), values().len());
    for (name, expected) in values() {
        assert!(tensors[name].to_vec::<u32>().unwrap() == expected, "{name} differs");
    }
}

pub fn status() -> Status {
    Attacher::new().status(SOCKET).unwrap()
}

/// The entries of a list of `ps --json` that have `pid` in `field`. Other tests have their own.
pub fn listed(list: &str, field: &str, pid: u32) -> Vec<Value> {
    let listing: Value = serde_json::from_str(&succeeds(tensorlend("ps").arg("--json"))).unwrap();
    listing[list].as_array().unwrap().iter().filter(|it| it[field] == pid).cloned().collect()
}

pub fn serve_command() -> Command {
    let mut command = tensorlend("serve");
    command.args([MODEL, "--socket", SOCKET]);
    command
}

/// A running server, which the harness kills when the test ends.
pub struct Served {
    process: Child,
    output: BufReader<ChildStdout>,
    pub ready: String,
}

impl Served {
    pub fn start() -> Self {
        Self::start_by(&mut serve_command())
    }

    pub fn start_by(command: &mut Command) -> Self {
        write_model();
        Self::spawn(command)
    }

    /// Serves whatever the model's file has now.
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut served = Self { process, output, ready: String::new() };
        served.ready = served.next_line();
        assert!(served.ready.starts_with("ready"), "{:?}", served.ready);
        served
    }

    pub fn next_line(&mut self) -> String {
        (&mut self.output).lines().next().expect("the server's output ended").unwrap()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap().count()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn end(mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.process.wait().unwrap()
    }
}
