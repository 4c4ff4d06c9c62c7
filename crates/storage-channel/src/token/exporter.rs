//! Making tokens.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, fs};

use once_cell::sync::OnceCell;
use storage_core::{Device, Error as CoreError, Pool};
use storage_os::{PerProcess, lock};

use super::format::{ExporterId, MAX_FOLDER};
use super::service::Service;
use super::table::Table;
use super::{Terms, Token, protocol};
use crate::routes::copy_private;
use crate::{Message, Options, Receipt, Result, socket_file};

/// This process's exporters, whose tokens it redeems without a connection.
static LOCAL: PerProcess<Mutex<BTreeMap<ExporterId, Weak<Table>>>> = PerProcess::new();

pub(super) fn local_table(id: ExporterId) -> Option<Arc<Table>> {
    lock(LOCAL.get()?).get(&id)?.upgrade()
}

/// Makes tokens, and hands their messages over from background threads.
///
/// However many tokens are outstanding, it takes one descriptor, and one for each redeemer that has
/// been in touch. Dropping it ends them all. In a forked child it starts afresh, and the parent's
/// tokens stay the parent's.
pub struct Exporter {
    /// `None` stands for the defaults, which a constant cannot have.
    options: Option<Options>,
    running: PerProcess<OnceCell<Running>>,
}

struct Running {
    id: ExporterId,
    options: Options,
    /// Empty for an abstract socket.
    folder: PathBuf,
    table: Arc<Table>,
    /// The pool for copies of host tensors.
    pool: Pool,
    _service: Service,
}

impl Options {
    /// An exporter, which starts to listen at its first export. The options govern what it sends,
    /// and whom it admits.
    pub fn exporter(&self) -> Result<Exporter> {
        self.check()?;
        Ok(Exporter { options: Some(self.clone()), running: PerProcess::new() })
    }
}

impl Exporter {
    pub(super) const fn with_defaults() -> Self {
        Self { options: None, running: PerProcess::new() }
    }

    /// Makes a token for `message`. It holds the tensors until its `terms` end, it is revoked, or
    /// this exporter is dropped or killed.
    ///
    /// Tensors from a pool are lent. Others are copied now, once for all uses, which the receipt
    /// reports. Work on a tensor's recorded streams comes before a redeemer's.
    pub fn export(&self, message: &Message, terms: Terms) -> Result<(Token, Receipt)> {
        if terms.uses == Some(0) {
            return Err(CoreError::invalid("uses", "it is zero; for no limit, pass None").into());
        }
        if !message.descriptors.is_empty() {
            return Err(CoreError::invalid("message", "only a queue carries descriptors").into());
        }
        message.check_size()?;
        let start = || Running::start(self.options.clone().unwrap_or_default());
        let running = self.running.get_or_init(OnceCell::new).get_or_try_init(start)?;
        let (reply, receipt) = running.reply_for(message)?;
        let (serial, secret) = running.table.insert(reply, terms);
        Ok((Token::new(running.id, serial, secret, &running.folder), receipt))
    }
}

impl Running {
    fn start(options: Options) -> Result<Self> {
        let (id, table) = (ExporterId::new()?, Table::new()?);
        let folder = options.folder_for_tokens().map(prepare_folder).transpose()?;
        let serving = options.clone().interruptible(false).spin(Duration::ZERO);
        let listener = match &folder {
            Some(folder) => serving.listen(folder.join(id.socket_name()))?,
            None => serving.listen_abstract(&id.socket_name())?,
        };
        let own_pool = || Pool::builder(Device::CPU).name("tokens").build();
        let pool = options.pool.clone().map_or_else(own_pool, Ok)?;
        let _service = Service::start(listener, table.clone(), options.spin.usual)?;
        lock(LOCAL.get_or_init(Mutex::default)).insert(id, Arc::downgrade(&table));
        Ok(Self { id, options, folder: folder.unwrap_or_default(), table, pool, _service })
    }

    fn reply_for(&self, message: &Message) -> Result<(Message, Receipt)> {
        let mut tensors = message.tensors.clone();
        let pool_for = |device: Device| match device.is_host() {
            true => Ok(self.pool.clone()),
            false => Pool::default_for(device),
        };
        let receipt = copy_private(&mut tensors, &self.options, pool_for)?;
        let reply = Message { tensors, ..protocol::grant(message, &receipt) };
        reply.check_size().map(|()| (reply, receipt))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        LOCAL.get().map(|local| lock(local).remove(&self.id));
    }
}

/// Checks that a token has room for `folder`, and removes the sockets that killed exporters left
/// there. Those of another host cannot be told from dead ones, so they stay.
fn prepare_folder(folder: PathBuf) -> Result<PathBuf> {
    let invalid = |why: &dyn fmt::Display| {
        CoreError::invalid("token folder", format!("{}: {why}", folder.display()))
    };
    let absolute = path::absolute(&folder).map_err(|cause| invalid(&cause))?;
    if absolute.as_os_str().len() > MAX_FOLDER {
        return Err(
            invalid(&format_args!("a token has room for {MAX_FOLDER} bytes of path")).into()
        );
    }
    let prefix = ExporterId::local_prefix();
    let is_ours = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    };
    // A folder that cannot be listed may still take a socket, and if not, `listen` says why.
    for path in fs::read_dir(&absolute).into_iter().flatten().flatten().map(|it| it.path()) {
        if is_ours(&path) {
            let _ = socket_file::remove_if_dead(&path);
        }
    }
    Ok(absolute)
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}
