//! A checkpoint in several files: a folder of shares, and an index that names the set which counts.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::read::{Reader, corrupt};
use super::write::replace;
use super::{VERSION, io_error};
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};

const INDEX: &str = "index.json";
const MAX_INDEX_BYTES: u64 = 1 << 12;
const MAX_SHARES: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    set: String,
    shares: usize,
}

/// One save of a sharded optimizer: a file from each shard, in one folder.
///
/// Each shard calls [`Optimizer::save_share`](crate::Optimizer::save_share) with an equal set. When all
/// have, one calls [`commit`](Self::commit). Until then, the folder loads as the set before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShareSet {
    folder: PathBuf,
    id: u64,
    count: usize,
}

impl ShareSet {
    /// A set of `count` shares in `folder`. `id` tells it from every other save, so draw it at random.
    pub fn new(folder: impl Into<PathBuf>, id: u64, count: usize) -> Self {
        Self { folder: folder.into(), id, count }
    }

    /// Makes this set the one that the folder loads as, if all its shares are there. Then it deletes the
    /// shares of other sets.
    pub fn commit(&self) -> Result<()> {
        named("commit", || {
            self.check_count()?;
            (0..self.count).try_for_each(|share| self.open(share).map(drop))?;
            let (path, set) = (self.folder.join(INDEX), self.name());
            let index = Index { version: VERSION, set: set.clone(), shares: self.count };
            replace(&path, |temporary| {
                let json = serde_json::to_vec(&index).map_err(Into::into);
                json.and_then(|json| fs::write(temporary, json)).map_err(io_error(&path))
            })?;
            // The save has happened. A file that cannot be deleted now is tried again at the next.
            for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
                if entry.file_name().to_str().and_then(set_of).is_some_and(|other| other != set) {
                    let _ = fs::remove_file(entry.path());
                }
            }
            Ok(())
        })
    }

    fn name(&self) -> String {
        format!("{:016x}", self.id)
    }

    fn path(&self, share: usize) -> PathBuf {
        self.folder.join(format!("share-{share}.{}.safetensors", self.name()))
    }

    /// What a share's file says of itself, so that a copy under another name is found out.
    fn label(&self, share: usize) -> String {
        format!("share {share} of {} in set {}", self.count, self.name())
    }

    fn check_count(&self) -> Checked {
        check::setting("the number of shares", self.count as f64, self.count > 0, "at least 1")?;
        check::at_most("the number of shares", self.count as u64, MAX_SHARES as u64)
    }

    /// The path and the label for a share that is about to be written.
    pub(crate) fn prepare(&self, share: usize) -> Checked<(PathBuf, String)> {
        self.check_count()?;
        let expected = format!("below {}", self.count);
        check::setting("the share's number", share as f64, share < self.count, &expected)?;
        if Self::committed(&self.folder).is_ok_and(|set| set.id == self.id) {
            return Err(ErrorKind::Duplicate { name: format!("set {}", self.name()) });
        }
        fs::create_dir_all(&self.folder).map_err(io_error(&self.folder))?;
        Ok((self.path(share), self.label(share)))
    }

    /// The set that `folder` loads as.
    fn committed(folder: &Path) -> Checked<Self> {
        let path = folder.join(INDEX);
        let size = fs::metadata(&path).map_err(io_error(&path))?.len();
        check::at_most(format_args!("the size of {path:?}"), size, MAX_INDEX_BYTES)?;
        let index: Index = serde_json::from_slice(&fs::read(&path).map_err(io_error(&path))?)
            .map_err(|error| corrupt(&path, error))?;
        if index.version > VERSION {
            return Err(ErrorKind::NewerVersion { path, found: index.version, supported: VERSION });
        }
        let id = u64::from_str_radix(&index.set, 16).map_err(|error| corrupt(&path, error))?;
        let set = Self::new(folder, id, index.shares);
        set.check_count().map(|()| set)
    }

    fn open(&self, share: usize) -> Checked<Reader> {
        let (path, label) = (self.path(share), self.label(share));
        let file = Reader::open(&path)?;
        match file.label() {
            Some(found) if found == label => Ok(file),
            found => {
                let found = found.unwrap_or("no share");
                Err(corrupt(&path, format!("it is stale: it is {found}, and not {label}")))
            }
        }
    }
}

/// The set that a file of this name is a share of.
fn set_of(name: &str) -> Option<&str> {
    let (share, set) =
        name.strip_prefix("share-")?.strip_suffix(".safetensors")?.split_once('.')?;
    (share.parse::<usize>().is_ok() && set.len() == 16 && u64::from_str_radix(set, 16).is_ok())
        .then_some(set)
}

/// The file at `path`, or each share of the folder there. Each is opened in its turn.
pub(crate) fn files(path: &Path) -> Checked<impl Iterator<Item = Checked<Reader>> + Clone> {
    let set = path.is_dir().then(|| ShareSet::committed(path)).transpose()?;
    Ok((0..set.as_ref().map_or(1, |set| set.count)).map(move |share| match &set {
        Some(set) => set.open(share),
        None => Reader::open(path),
    }))
}
