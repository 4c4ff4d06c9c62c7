//! Writes a server's attaches and reloads to standard error.
//!
//! A script may never read that pipe. So a thread of its own does the writing, and lines that would
//! have to wait are counted and dropped.

use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::table::printable;

const BACKLOG: usize = 1024;
/// How long the end of the server waits for the last lines.
const LAST_LINES: Duration = Duration::from_millis(250);

/// Dropping it waits a moment for the writer, which ends once the log's function is dropped.
pub(super) struct AttachLog(mpsc::Receiver<()>);

impl AttachLog {
    /// Starts the writer, and returns the function that logs a line.
    pub fn start() -> storage_core::Result<(Self, impl Fn(&str) + Send + Sync)> {
        let ((lines, queued), (running, ended)) = (mpsc::sync_channel(BACKLOG), mpsc::channel());
        let dropped = Arc::new(AtomicU64::new(0));
        let missed = dropped.clone();
        storage_os::spawn("tensorlend-log", move || {
            let _running = running;
            for line in queued {
                let gap = match missed.swap(0, Relaxed) {
                    0 => String::new(),
                    count => format!("{count} lines were dropped, since nobody read them\n"),
                };
                let _ = io::stderr().write_all(format!("{gap}{line}\n").as_bytes());
            }
        })?;
        let log = move |line: &str| {
            if lines.try_send(printable(line)).is_err() {
                dropped.fetch_add(1, Relaxed);
            }
        };
        Ok((Self(ended), log))
    }
}

impl Drop for AttachLog {
    fn drop(&mut self) {
        let _ = self.0.recv_timeout(LAST_LINES);
    }
}
