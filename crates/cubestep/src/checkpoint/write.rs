//! Writes a checkpoint, one array at a time, and then puts it in place of the old one.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, View};

use super::{
    MANIFEST_KEY, Manifest, SHARE_KEY, STEP, USER_PREFIX, VERSION, VERSION_KEY, io_error, key,
    piece,
};
use crate::error::Checked;
use crate::plan::pieces;

/// One array of a tensor, which is read from the device only when its turn comes.
pub(crate) struct Array<'a> {
    pub tensor: &'a str,
    pub name: &'a str,
    pub len: usize,
    /// Ranges are read in multiples of this.
    pub row: usize,
    pub read: Box<dyn Fn(Range<usize>) -> Checked<Vec<f32>> + 'a>,
}

enum Entry<'a> {
    Step(u32),
    /// safetensors gives [`View::data`] no way to fail, so the first failure is left in the cell.
    Array(Array<'a>, &'a RefCell<Checked>),
}

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Step(_) => Dtype::I64,
            Self::Array(..) => Dtype::F32,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Step(_) => &[],
            Self::Array(array, _) => std::slice::from_ref(&array.len),
        }
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = Vec::with_capacity(self.data_len());
        match self {
            Self::Step(step) => bytes.extend(i64::from(*step).to_le_bytes()),
            Self::Array(array, outcome) if outcome.borrow().is_ok() => {
                *outcome.borrow_mut() = pieces(array.len, piece(array.row)).try_for_each(|range| {
                    bytes.extend_from_slice(bytemuck::cast_slice(&(array.read)(range)?));
                    Ok(())
                });
            }
            Self::Array(..) => {}
        }
        bytes.into()
    }
}

/// `share` is the file's label in its set, if it is in one.
pub(crate) fn save<'a>(
    path: &Path,
    share: Option<String>,
    manifest: &Manifest,
    steps: impl Iterator<Item = (&'a str, u32)>,
    arrays: impl Iterator<Item = Array<'a>>,
    metadata: &BTreeMap<String, String>,
) -> Checked {
    let failed = io_error(path);
    let user = metadata.iter().map(|(key, value)| (format!("{USER_PREFIX}{key}"), value.clone()));
    let mut header: HashMap<_, _> = user.collect();
    header.extend(share.map(|label| (SHARE_KEY.into(), label)));
    header.insert(VERSION_KEY.into(), VERSION.to_string());
    header.insert(
        MANIFEST_KEY.into(),
        serde_json::to_string(manifest).map_err(|error| failed(error.into()))?,
    );

    let outcome = RefCell::new(Ok(()));
    let steps = steps.map(|(tensor, step)| (key(tensor, STEP), Entry::Step(step)));
    let arrays = arrays.map(|array| (key(array.tensor, array.name), Entry::Array(array, &outcome)));
    replace(path, |temporary| {
        safetensors::serialize_to_file(steps.chain(arrays), Some(header), temporary).map_err(
            |error| match error {
                SafeTensorError::IoError(error) => failed(error),
                other => failed(io::Error::other(other)),
            },
        )?;
        outcome.replace(Ok(()))
    })
}

/// Lets `write` fill a new file beside `path`, and renames it to `path` once it is on the disk.
pub(super) fn replace(path: &Path, write: impl FnOnce(&Path) -> Checked) -> Checked {
    let failed = io_error(path);
    // Through a symbolic link, it is the link's target that is replaced.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(&failed)?;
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
    write(temporary.path())?;
    temporary.as_file().sync_all().map_err(&failed)?;
    temporary.persist(&target).map_err(|error| failed(error.error))?;
    // The save has happened. Not every system can also sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}
