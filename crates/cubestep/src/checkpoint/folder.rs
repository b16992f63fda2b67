//! A checkpoint in several files: a folder of shares, and an index that names the set of shares to load.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file::open_plain;
use super::format::{COMPACT, PORTABLE, corrupt, io_error};
use super::replace::replace;
use crate::check;
use crate::error::{Checked, ErrorKind};

const INDEX: &str = "index.json";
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
        let (path, mut json) = (folder.join(INDEX), Vec::new());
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

    /// Makes this the set that the folder loads as. Each share states its own version.
    pub fn write_index(&self) -> Checked {
        let (path, index) = (
            self.folder.join(INDEX),
            Index { version: PORTABLE, set: self.name(), shares: self.count },
        );
        replace(&path, |mut file| {
            let json = serde_json::to_vec(&index).map_err(Into::into);
            json.and_then(|json| file.write_all(&json)).map_err(io_error(&path))
        })
    }
}
