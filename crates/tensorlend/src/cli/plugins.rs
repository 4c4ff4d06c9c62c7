//! Back ends from shared libraries, named on the command line or in the environment.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use storage_core::Result;

const VARIABLE: &str = "TENSORLEND_PLUGINS";

#[derive(Clone, clap::Args)]
pub(super) struct Plugins {
    /// Load a device plug-in first, beside those in TENSORLEND_PLUGINS; may be repeated
    #[arg(long, global = true, value_name = "LIBRARY")]
    plugin: Vec<PathBuf>,
}

impl Plugins {
    /// Loads the plug-ins, and returns the arguments that make a new process load the same ones.
    #[allow(unsafe_code, reason = "runs the libraries that the user names")]
    pub fn load(&self) -> Result<Vec<OsString>> {
        let listed = env::var_os(VARIABLE).unwrap_or_default();
        let listed = env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty());
        let load = |path: PathBuf| {
            // SAFETY: the user vouches for a library by naming it, as with `LD_PRELOAD`.
            let plugin = unsafe { storage_privateuse::load_plugin(path) }?;
            Ok(OsString::from_iter(["--plugin=".as_ref(), plugin.path.as_os_str()]))
        };
        listed.chain(self.plugin.iter().cloned()).map(load).collect()
    }
}
