//! What a server says about itself to `tensorlend ps`, as JSON in a memfd that it keeps open.
//!
//! `/proc` shows that file for as long as the server lives, so `ps` needs no registry, and lists a
//! stopped server like any other.

use std::fs::File;
use std::io::Write;

use serde::{Deserialize, Serialize};
use storage_core::{Error, Result};
use storage_os::{CloseOnFork, delay_fork, memfd};

const NAME: &str = "tensorlend-server";

#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub socket: String,
    /// The absolute path that the weights came from, unless they came from memory.
    pub checkpoint: Option<String>,
    pub tensors: usize,
    pub bytes: usize,
    /// Whether serving is all that the process does, so that SIGTERM ends nothing else.
    pub is_dedicated: bool,
    /// Why the latest reload failed, if it did.
    pub reload_error: Option<String>,
}

impl Notice {
    /// Shows the notice until the result is dropped. A forked child does not show it.
    pub fn post(&self) -> Result<CloseOnFork> {
        let text = serde_json::to_vec(self).map_err(|cause| Error::invalid("notice", cause))?;
        let _guard = delay_fork();
        let mut file = File::from(memfd::create(NAME, text.len() as u64)?);
        file.write_all(&text).map_err(|cause| Error::os("writing a server's notice", cause))?;
        Ok(CloseOnFork::new(file.into()))
    }

    /// The notices that this user can see, each with its process's id and program, in order of id.
    #[cfg(feature = "cli")]
    pub fn find_all() -> Result<Vec<(u32, String, Self)>> {
        use std::io::{BufReader, Read};

        // Any process can give a memfd this name, so what is long or does not parse is passed over.
        const LONGEST: u64 = 1 << 20;
        let mut found = Vec::new();
        storage_core::internal::visit_memfds(NAME, |pid, command, file| {
            let notice = serde_json::from_reader::<_, Self>(BufReader::new(file.take(LONGEST)));
            found.extend(notice.map(|notice| (pid, command, notice)));
        })?;
        // A server has two notices for a moment while it reloads.
        found.sort_by_cached_key(|(pid, _, notice)| (*pid, notice.socket.clone()));
        found.dedup_by_key(|(pid, _, notice)| (*pid, notice.socket.clone()));
        Ok(found)
    }
}
