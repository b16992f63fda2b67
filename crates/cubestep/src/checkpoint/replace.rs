//! Puts a new file in place of an old one, so that a failure or a kill leaves one of the two whole.
//!
//! The new file is written under a temporary name, and its writer holds a lock on it. The system
//! releases the lock of a killed process, which lets a later save tell a dead file from a live one.

use std::fs::{self, DirEntry, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::format::io_error;
use crate::error::Checked;

/// The most symbolic links in a row, as on Linux.
const MAX_LINKS: usize = 40;
const PREFIX: &str = ".cubestep-";
const SUFFIX: &str = ".tmp";
/// Where no lock can tell, a file that nobody has written for this long belongs to a dead save.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

/// The plain file that `path` leads to, which need not exist yet.
fn target_of(path: &Path) -> io::Result<PathBuf> {
    let mut target = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match fs::symlink_metadata(&target) {
            Ok(found) if found.is_symlink() => {
                target = target.with_file_name(fs::read_link(&target)?)
            }
            Ok(found) if !found.is_file() => {
                return Err(io::Error::other("it is not a plain file"));
            }
            _ => return Ok(target),
        }
    }
    Err(io::Error::other("it leads through too many symbolic links"))
}

/// How the temporary names begin whose writers' locks this process is sure to see.
///
/// Some cluster file systems keep each machine's locks to that machine, so on Linux the name
/// identifies the running kernel.
fn local_prefix() -> String {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{PREFIX}{:08x}-", crc32fast::hash(&boot))
}

/// Creates and locks a file. Unlike tempfile's own way, this gives the permissions of any new file.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // A file system without locks still takes the save.
    if file.lock().is_ok() && !path.try_exists()? {
        // Another save removed the file before it was locked. This error asks for another name.
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

/// Whether the file was last written long before `now`.
pub(super) fn is_abandoned(entry: &DirEntry, now: SystemTime) -> bool {
    let Ok(written) = entry.metadata().and_then(|metadata| metadata.modified()) else {
        return false;
    };
    now.duration_since(written).is_ok_and(|age| age > ABANDONED_AFTER)
}

/// Removes the temporary files that killed saves left in `folder`. A file that cannot be removed
/// now is tried again by the next save.
fn remove_dead_files(folder: &Path, local_prefix: &str, now: SystemTime) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        let is_temporary = name.starts_with(PREFIX) && name.ends_with(SUFFIX);
        if !is_temporary || !entry.file_type().is_ok_and(|kind| kind.is_file()) {
            continue;
        }
        let is_old = is_abandoned(&entry, now);
        if !is_old && !name.starts_with(local_prefix) {
            continue;
        }
        let Ok(file) = File::open(entry.path()) else { continue };
        let is_dead = match file.try_lock_shared() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(_)) => is_old,
        };
        // `file` keeps its lock until the name is gone, which `create_locked` relies on.
        if is_dead {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Lets `write` fill a new file beside `path`, and renames it to `path` once it is on the disk.
pub(super) fn replace(path: &Path, write: impl FnOnce(&File) -> Checked) -> Checked {
    let failed = io_error(path);
    let target = target_of(path).map_err(&failed)?;
    let folder = target.parent().unwrap_or(&target);
    let prefix = local_prefix();
    let temporary = tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(SUFFIX)
        .make_in(folder, create_locked)
        .map_err(&failed)?;
    // Dead files go first, since this save may need their room. The new file gives the time on the
    // file server's clock.
    if let Ok(now) = temporary.as_file().metadata().and_then(|metadata| metadata.modified()) {
        remove_dead_files(folder, &prefix, now);
    }
    if let Ok(old) = fs::metadata(&target) {
        temporary.as_file().set_permissions(old.permissions()).map_err(&failed)?;
    }
    write(temporary.as_file())?;
    temporary.as_file().sync_all().map_err(&failed)?;
    temporary.persist(&target).map_err(|error| failed(error.error))?;
    // The save has happened. Not every system can also sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_removes_a_dead_file_at_once_and_spares_a_live_one() {
        let folder = tempfile::tempdir().unwrap();
        let dead = folder.path().join(format!("{}killed{SUFFIX}", local_prefix()));
        let outer = replace(&folder.path().join("outer"), |live| {
            // A kill closes the file, as this drop does.
            drop(create_locked(&dead).unwrap());
            live.set_modified(SystemTime::now() - 2 * ABANDONED_AFTER).unwrap();
            replace(&folder.path().join("inner"), |_| Ok(()))
        });
        outer.unwrap();
        assert!(!dead.exists());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
