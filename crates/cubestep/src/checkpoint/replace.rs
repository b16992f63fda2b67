//! Puts a new file in place of an old one, so that a failure or a kill leaves one of the two whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::format::io_error;
use crate::error::Checked;

/// The most symbolic links in a row, as on Linux.
const MAX_LINKS: usize = 40;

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

/// Lets `write` fill a new file beside `path`, and renames it to `path` once it is on the disk.
pub(super) fn replace(path: &Path, write: impl FnOnce(&File) -> Checked) -> Checked {
    let failed = io_error(path);
    let target = target_of(path).map_err(&failed)?;
    let folder = target.parent().unwrap_or(&target);
    let temporary = tempfile::Builder::new()
        .prefix(".cubestep-")
        .suffix(".tmp")
        // Unlike tempfile's own way, this gives the permissions of any new file.
        .make_in(folder, |path| File::create_new(path))
        .map_err(&failed)?;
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
