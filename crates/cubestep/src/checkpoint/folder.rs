//! A checkpoint in several files: a folder of shares, and an index that names the set of shares to load.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file::open_plain;
use super::format::{COMPACT, PORTABLE, corrupt, io_error};
use super::replace::{is_abandoned, replace};
use crate::check;
use crate::error::{Checked, ErrorKind};

const INDEX: &str = "index.json";
/// An empty file, on which commits take turns. Deleting it would let two commits lock two files.
const LOCK: &str = "commit.lock";
const MAX_INDEX_BYTES: u64 = 1 << 12;
const MAX_SHARES: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    set: String,
    shares: usize,
}

/// The files of one save.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SetFiles {
    pub folder: PathBuf,
    pub id: u64,
    pub count: usize,
}

impl SetFiles {
    pub fn name(&self) -> String {
        format!("{:016x}", self.id)
    }

    pub fn path(&self, share: usize) -> PathBuf {
        self.folder.join(format!("share-{share}.{}.safetensors", self.name()))
    }

    /// The label that a share stores in its metadata, so that a file that was copied or renamed is detected.
    pub fn label(&self, share: usize) -> String {
        format!("share {share} of {} in set {}", self.count, self.name())
    }

    pub fn check_count(&self) -> Checked {
        check::setting("the number of shares", self.count as f64, self.count > 0, "at least 1")?;
        check::at_most("the number of shares", self.count as u64, MAX_SHARES as u64)
    }

    /// The set that `folder` loads as.
    pub fn committed(folder: &Path) -> Checked<Self> {
        let path = folder.join(INDEX);
        let mut json = Vec::new();
        open_plain(&path)?
            .take(MAX_INDEX_BYTES + 1)
            .read_to_end(&mut json)
            .map_err(io_error(&path))?;
        check::at_most(format_args!("the size of {path:?}"), json.len() as u64, MAX_INDEX_BYTES)?;
        let index: Index = serde_json::from_slice(&json).map_err(|error| corrupt(&path, error))?;
        if index.version > COMPACT {
            return Err(ErrorKind::NewerVersion { path, found: index.version, supported: COMPACT });
        }
        let id = u64::from_str_radix(&index.set, 16).map_err(|error| corrupt(&path, error))?;
        let set = Self { folder: folder.into(), id, count: index.shares };
        set.check_count().map(|()| set)
    }

    /// Checks that every share is there.
    pub fn check_present(&self) -> Checked {
        for share in 0..self.count {
            let path = self.path(share);
            match File::open(&path) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(io_error(&path)(error).advise(
                        "the share has not been saved, or another job has since committed to the \
                         folder, which deletes other sets. The folder still loads as before: save \
                         every share again, and then commit",
                    ));
                }
                Err(error) => return Err(io_error(&path)(error)),
            }
        }
        Ok(())
    }

    /// Makes this the set that the folder loads as, and deletes the shares of other sets.
    ///
    /// Commits take turns. So a set is either deleted before its turn, and then fails the check
    /// here, or is deleted after the index has ceased to name it.
    pub fn install(&self) -> Checked {
        let lock = lock(&self.folder);
        self.check_present()?;
        let previous = Self::committed(&self.folder).ok().map(|set| set.id);
        self.write_index()?;

        // The save has happened. A file that cannot be deleted now is tried again at the next commit.
        let now = fs::metadata(self.folder.join(INDEX)).and_then(|index| index.modified());
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let Some(set) = entry.file_name().to_str().and_then(set_of) else { continue };
            // Without the lock, a recent set that was never committed may be about to be.
            let is_dead = lock.is_some()
                || previous == Some(set)
                || now.as_ref().is_ok_and(|&now| is_abandoned(&entry, now));
            if set == self.id || !is_dead {
                continue;
            }
            // A commit that did not see the lock may have replaced the index. It then tidies up.
            if !Self::committed(&self.folder).is_ok_and(|committed| committed.id == self.id) {
                break;
            }
            let _ = fs::remove_file(entry.path());
        }
        Ok(())
    }

    /// Each share states its own version.
    fn write_index(&self) -> Checked {
        let path = self.folder.join(INDEX);
        let index = Index { version: PORTABLE, set: self.name(), shares: self.count };
        replace(&path, |mut file| {
            let json = serde_json::to_vec(&index).map_err(Into::into);
            json.and_then(|json| file.write_all(&json)).map_err(io_error(&path))
        })
    }
}

/// Waits for the folder's lock, which is held until the file is dropped. `None` if the file system
/// has no locks.
fn lock(folder: &Path) -> Option<File> {
    let path = folder.join(LOCK);
    let writable = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    // The file may belong to another user.
    let file = writable.or_else(|_| File::open(&path)).ok()?;
    loop {
        match file.lock() {
            Ok(()) => return Some(file),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
}

/// The id of the set that a file of this name is a share of.
fn set_of(name: &str) -> Option<u64> {
    let (share, set) =
        name.strip_prefix("share-")?.strip_suffix(".safetensors")?.split_once('.')?;
    if share.parse::<usize>().is_err() || set.len() != 16 {
        return None;
    }
    u64::from_str_radix(set, 16).ok()
}
