//! The temporary file of a save, which takes its final name only once it is whole and on the disk.
//!
//! With `O_TMPFILE`, the file has no name while it is written. No system call links over an
//! existing file, so a replacement gets a temporary name just before its rename. Without
//! `O_TMPFILE`, the file has a temporary name from the start. Only a save that is not atomic
//! writes under the final name.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::ErrorKind::{AlreadyExists, InvalidInput, IsADirectory};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FallocateFlags, OFlags, fallocate, linkat};
use storage_os::{check_file_size, descriptor_path, failpoint};

use crate::mount::{Mount, Naming, check_replaceable, is_out_of_room};
use crate::temp_names;

pub(crate) struct TempFile<'a> {
    pub file: File,
    /// Whether each write must start where the last one ended.
    pub is_sequential: bool,
    mount: &'a Mount,
    destination: PathBuf,
    temp_name: Option<PathBuf>,
}

/// Returns the file that a save to `destination` replaces, or fails if it is something else.
pub(crate) fn replaced_file(destination: &Path, is_atomic: bool) -> io::Result<Option<Metadata>> {
    let old = fs::metadata(destination).ok();
    let ends_as_folder = destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    if ends_as_folder || old.as_ref().is_some_and(Metadata::is_dir) {
        let message = "it is a directory; name a file in it, such as model.safetensors, or give \
                       max_shard_size";
        return Err(io::Error::new(IsADirectory, message));
    }
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::new(InvalidInput, "it is a pipe, socket or device"));
    }
    if is_atomic {
        check_replaceable(destination)?;
    }
    Ok(old)
}

impl<'a> TempFile<'a> {
    /// Creates a file that starts with `head` and will have `len` bytes. It gets the owner and mode
    /// of the file that it will replace, or else those of `like`.
    pub fn new(
        mount: &'a Mount,
        destination: &Path,
        like: Option<&Metadata>,
        head: &[u8],
        len: u64,
    ) -> io::Result<Self> {
        check_file_size(len)?;
        let old = replaced_file(destination, false)?;
        let create = || Self::create(mount, destination, old.as_ref().or(like));
        // A file that is written in place must not have its full length before it is whole, or it
        // would load after a kill.
        if mount.naming != Naming::InPlace && len > head.len() as u64 {
            let mut temp = create()?;
            match temp.lay_out(head, len) {
                Ok(()) => return Ok(temp),
                Err(cause) if is_out_of_room(&cause) => return Err(cause),
                // A mount that takes only sequential writes gives up on the file after any other.
                Err(_) => {}
            }
        }
        let temp = create()?;
        temp.write(0, head).map(|()| temp)
    }

    fn create(mount: &'a Mount, destination: &Path, like: Option<&Metadata>) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(if like.is_some() { 0o600 } else { 0o666 });
        let folder = &mount.folder;
        let destination = folder.join(destination.file_name().unwrap_or_default());
        let nameless = || options.clone().custom_flags(OFlags::TMPFILE.bits() as i32).open(folder);
        let can_link = mount.naming == Naming::Linked && Path::new("/proc/thread-self/fd").is_dir();
        let (file, temp_name) = match can_link.then(nameless) {
            Some(Ok(file)) => {
                let _ = file.try_lock();
                (file, None)
            }
            _ if mount.naming == Naming::InPlace => (create_in_place(options, &destination)?, None),
            // If the open failed for a cause other than a lack of `O_TMPFILE`, this fails too.
            _ => temp_names::take(folder, |name| temp_names::create_locked(&options, name))
                .map(|(file, name)| (file, Some(name)))?,
        };
        if let Some(like) = like {
            // Only root may give a file away, and some file systems have neither owners nor modes.
            let _ = fchown(&file, Some(like.uid()), Some(like.gid()))
                .or_else(|_| fchown(&file, None, Some(like.gid())));
            let _ = file.set_permissions(like.permissions());
        }
        failpoint("file created");
        Ok(Self { file, is_sequential: true, mount, destination, temp_name })
    }

    /// Gives the file its length, and then its head, which shows that it takes writes in any order.
    fn lay_out(&mut self, head: &[u8], len: u64) -> io::Result<()> {
        self.is_sequential = false;
        // Allocating the blocks reports a full disk now, and not after most of the work.
        match fallocate(&self.file, FallocateFlags::empty(), 0, len).map_err(io::Error::from) {
            Err(cause) if is_out_of_room(&cause) => Err(cause),
            _ => self.write(len - 1, &[0]).and_then(|()| self.write(0, head)),
        }
    }

    /// Writes `bytes` and starts their write-back, so that the disk works during the next write.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        const WORTH_A_REQUEST: usize = 256 << 10;
        match self.is_sequential {
            true => (&self.file).write_all(bytes)?,
            false => self.file.write_all_at(bytes, offset)?,
        }
        if bytes.len() >= WORTH_A_REQUEST {
            let (fd, flags) = (self.file.as_raw_fd(), libc::SYNC_FILE_RANGE_WRITE);
            #[allow(unsafe_code, reason = "rustix lacks this call")]
            // SAFETY: the call takes only integers. `fsync` reports any failure to write.
            let _ = unsafe { libc::sync_file_range(fd, offset as _, bytes.len() as _, flags) };
        }
        Ok(())
    }

    /// Gives the file its final name, and syncs both to the disk.
    pub fn publish(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        failpoint("file written");
        if self.temp_name.is_none() && self.mount.naming != Naming::InPlace {
            let (own, flags) = (descriptor_path(&self.file), AtFlags::SYMLINK_FOLLOW);
            let link = |name: &Path| io::Result::Ok(linkat(CWD, &own, CWD, name, flags)?);
            match link(&self.destination) {
                Err(cause) if cause.kind() == AlreadyExists => {
                    self.temp_name = Some(temp_names::take(&self.mount.folder, link)?.1);
                    failpoint("file named for its rename");
                }
                outcome => outcome?,
            }
        }
        if let Some(name) = &self.temp_name {
            if !temp_names::has_name(&self.file, name) {
                return Err(io::Error::other("another process has removed the unfinished file"));
            }
            // Where only links work, they can still give a new name.
            fs::rename(name, &self.destination)
                .or_else(|cause| fs::hard_link(name, &self.destination).map_err(|_| cause))?;
        }
        failpoint("file published");
        // If the folder cannot be synced, syncing the file is all that is left.
        if self.mount.sync()? { Ok(()) } else { self.file.sync_all() }
    }
}

/// Removes the old file where it can, since truncating it would reach its other names and kill the
/// processes that map it.
fn create_in_place(mut options: OpenOptions, destination: &Path) -> io::Result<File> {
    let _ = fs::remove_file(destination);
    options.read(false).create(true).truncate(true);
    options.custom_flags(OFlags::NOFOLLOW.bits() as i32).open(destination)
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        if let Some(name) = self.temp_name.take().filter(|it| temp_names::has_name(&self.file, it))
        {
            let _ = fs::remove_file(name);
        }
        let _ = self.file.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn without_o_tmpfile(folder: &Path) -> Mount {
        Mount { naming: Naming::Renamed, ..Mount::prepare(folder, true, true).unwrap() }
    }

    #[test]
    fn without_o_tmpfile_only_dead_writers_files_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let count = || fs::read_dir(&folder).unwrap().count();
        let path = folder.path().join("model");
        temp_names::take(folder.path(), |name| fs::write(name, "abandoned")).unwrap();

        let mount = without_o_tmpfile(folder.path());
        let first = TempFile::new(&mount, &path, None, &[], 3).unwrap();
        assert_eq!(count(), 1);
        let mount = without_o_tmpfile(folder.path());
        let second = TempFile::new(&mount, &path, None, &[], 3).unwrap();
        assert_eq!(count(), 2);
        first.write(0, b"one").unwrap();
        first.publish().unwrap();
        drop(second);
        assert_eq!((fs::read(&path).unwrap(), count()), (b"one".into(), 1));
    }

    #[test]
    fn a_name_that_another_writer_has_taken_is_neither_published_nor_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mount = without_o_tmpfile(folder.path());
        let temp = TempFile::new(&mount, &path, None, &[], 3).unwrap();
        let name = temp.temp_name.clone().unwrap();
        fs::remove_file(&name).and_then(|()| fs::write(&name, "theirs")).unwrap();
        assert!(temp.publish().is_err() && !path.exists() && name.exists());
    }
}
