//! Lets a `Learner` resume from an optimizer's record that is too large for Burn's own reader.

use std::io::Read;
use std::path::{Path, PathBuf};

use burn::optim::OptimizerRecord;
use burn::tensor::{Bytes, DType};
use burn::train::checkpoint::{Checkpointer, CheckpointerError, FileCheckpointer};

use super::support::pieces;
use crate::optimizer::{Joined, PLACEHOLDER, carried_ranges, piece_name};

const NAME: &str = "optim";

/// Burn's `FileCheckpointer` for the optimizer's records, with no limit on their size. Give it to
/// `with_custom_checkpointers`.
///
/// Burn's own reads no record above 100 GiB, and none above 10 GiB that release 0.1.1 wrote.
pub struct OptimizerCheckpointer {
    folder: PathBuf,
    files: FileCheckpointer,
}

impl OptimizerCheckpointer {
    /// For the files `optim-N.bpk` in `folder`. A `Learner`'s default checkpointers write those in
    /// the subfolder `checkpoint` of its own folder.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        let folder = folder.as_ref();
        Self { folder: folder.into(), files: FileCheckpointer::new(folder, NAME) }
    }
}

/// The record at `path`, in pieces that Burn accepts, or `None` if it has no state of cubestep.
fn recut(path: &Path) -> Result<Option<OptimizerRecord>, Box<dyn std::error::Error>> {
    let Some((file, ranges)) = carried_ranges(path)? else { return Ok(None) };
    let mut state = Joined::of_file(&file, ranges);
    let mut tensors = Vec::new();
    for (index, range) in pieces(0..state.total_bytes()).enumerate() {
        let len = (range.end - range.start) as usize;
        let mut bytes = vec![0; len];
        state.read_exact(&mut bytes)?;
        tensors.push(burn_pack::Tensor::new(
            format!("{PLACEHOLDER}.{}", piece_name(index)),
            DType::U8,
            [len],
            Some(PLACEHOLDER),
            Bytes::from_bytes_vec(bytes),
        ));
    }
    // Only a file has a limit on its size.
    let bytes = burn_pack::Writer::new(tensors).into_bytes()?;
    Ok(Some(OptimizerRecord::from_bytes(bytes)?))
}

impl Checkpointer<OptimizerRecord> for OptimizerCheckpointer {
    fn save(&self, epoch: usize, record: OptimizerRecord) -> Result<(), CheckpointerError> {
        self.files.save(epoch, record)
    }

    fn delete(&self, epoch: usize) -> Result<(), CheckpointerError> {
        Checkpointer::<OptimizerRecord>::delete(&self.files, epoch)
    }

    fn restore(&self, epoch: usize) -> Result<OptimizerRecord, CheckpointerError> {
        let path = self.folder.join(format!("{NAME}-{epoch}.{}", burn_pack::EXTENSION));
        match recut(&path) {
            Ok(Some(record)) => Ok(record),
            Ok(None) => self.files.restore(epoch),
            Err(error) => Err(CheckpointerError::Unknown(format!("{path:?}: {error}"))),
        }
    }
}

impl std::fmt::Debug for OptimizerCheckpointer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OptimizerCheckpointer").field("folder", &self.folder).finish()
    }
}
