//! Saving in shares, and committing a set of them.

use std::fs;
use std::path::PathBuf;

use super::folder::SetFiles;
use super::format::io_error;
use super::open::Checkpoint;
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};

/// One save of a sharded optimizer: a folder with one file, called a *share*, from each shard.
///
/// Each shard calls [`Optimizer::save_share`](crate::Optimizer::save_share) with an equal set. When all shards have
/// saved, one shard calls [`commit`](Self::commit). Until then, the folder loads as the previous set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShareSet(SetFiles);

impl ShareSet {
    /// A set of `count` shares in `folder`. `id` tells it from every other save, so draw it at random.
    pub fn new(folder: impl Into<PathBuf>, id: u64, count: usize) -> Self {
        Self(SetFiles { folder: folder.into(), id, count })
    }

    /// Makes this set the one that the folder loads as, and then deletes the shares of other sets.
    ///
    /// It first reads all the shares, and checks that they would load: all are there, they agree in their tensors,
    /// settings and step counts, they hold each element once, and they match their checksums. If a check fails, the
    /// folder keeps its previous set.
    ///
    /// Commits to one folder take turns, also between processes. If two jobs save at once, the
    /// first commit deletes the other job's shares, and that job's commit is then an error.
    pub fn commit(&self) -> Result<()> {
        named("commit", || {
            self.0.check_count()?;
            if let Err(error) = self.check_shares() {
                // A share that has gone is the cause of whatever else went wrong.
                self.0.check_present()?;
                return Err(error);
            }
            self.0.install()
        })
    }

    fn check_shares(&self) -> Checked {
        let mut checkpoint = Checkpoint::of_set(&self.0)?;
        checkpoint.check_whole()?;
        checkpoint.verify_files(0..self.0.count)
    }

    /// The path and the label for a share that is about to be written.
    pub(crate) fn prepare(&self, share: usize) -> Checked<(PathBuf, String)> {
        let set = &self.0;
        set.check_count()?;
        let expected = format!("below {}", set.count);
        check::setting("the share's number", share as f64, share < set.count, &expected)?;
        if SetFiles::committed(&set.folder).is_ok_and(|committed| committed.id == set.id) {
            return Err(ErrorKind::Duplicate { name: format!("set {}", set.name()) });
        }
        fs::create_dir_all(&set.folder).map_err(io_error(&set.folder))?;
        Ok((set.path(share), set.label(share)))
    }
}
