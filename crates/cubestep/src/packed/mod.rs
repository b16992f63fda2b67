//! Packed Adam, for Gaussian splats: a table with a row for each splat, and settings for each column.
//!
//! ```
//! use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
//! use cubestep::{Buffer, Device, PackedAdam};
//! # fn main() -> cubestep::Result<()> {
//! let device = Device::best()?;
//! let settings = Settings::new()
//!     .eps(1e-15)
//!     .columns(0..2, Column::new().lr(1e-3))
//!     .columns(2..3, Column::new().lr(0.05).min(Some(0.0)).max(Some(1.0)));
//! let mut adam = PackedAdam::new(&device, &settings, 2, [
//!     Attribute::owned("position", 2, Layout::RowMajor, &[0.0, 0.0, 1.0, 1.0]),
//!     Attribute::owned("opacity", 1, Layout::RowMajor, &[0.99, 0.5]),
//! ])?;
//!
//! let grads = [Buffer::filled(&device, 4, 1.0f32)?, Buffer::filled(&device, 2, -1.0f32)?];
//! let visible = Buffer::from_slice(&device, &[1u32, 0])?;
//! adam.step(&grads, Some(&visible))?;
//!
//! // Keep both splats, and clone the first.
//! adam.densify(&[Rows::All, Rows::Spawn(&Buffer::from_slice(&device, &[0u32])?)])?;
//! assert_eq!(adam.read("opacity", "weights")?, [1.0, 0.5, 1.0]);
//! # Ok(()) }
//! ```

mod densify;
mod held;
mod host;
mod launches;
mod mask;
mod persist;
mod reset;
mod run;
mod settings;
mod step;

use std::ops::{Range, RangeBounds};

pub use densify::Rows;
pub use held::attribute::Attribute;
pub use held::layout::Layout;
use held::layout::MAX_COLUMNS;
pub use held::storage::Part;
pub use run::{Input, packed_adam_run};
pub use settings::{Column, Settings};

use crate::check;
use crate::checkpoint::UnfinishedLoads;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::runtime::{Buffer, Device, DisjointRanges, Placement};
use crate::tensor::Holder;
use held::storage::{HeldAttribute, SplatArray};
use settings::CommonSettings;

/// The most rows in a table, whose numbers are u32.
const MAX_ROWS: usize = u32::MAX as usize;

/// Adam for a scene of splats. The [module](self) has an example.
///
/// The scene is one or more [`Attribute`]s side by side, and its columns are numbered across them in
/// order. All rows share one step count, however seldom they are seen.
pub struct PackedAdam {
    device: Device,
    shared: CommonSettings,
    columns: Vec<Column>,
    /// The device's copy of `columns`.
    table: Buffer,
    table_is_current: bool,
    rows: usize,
    /// Names the order of the rows, once a densification or a load has set that order. Checkpoints
    /// hold this number too.
    order: Option<u32>,
    attributes: Vec<HeldAttribute>,
    written: DisjointRanges,
    steps: u32,
    unfinished: UnfinishedLoads,
}

impl PackedAdam {
    /// A scene of `rows` splats, which may be none.
    pub fn new<'a>(
        device: &Device,
        settings: &Settings,
        rows: usize,
        attributes: impl IntoIterator<Item = Attribute<'a>>,
    ) -> Result<Self> {
        let attributes: Vec<_> = attributes.into_iter().take(MAX_COLUMNS + 1).collect();
        named("packed_adam", || Self::build(device, settings, rows, &attributes))
    }

    fn build(
        device: &Device,
        settings: &Settings,
        rows: usize,
        attributes: &[Attribute],
    ) -> Checked<Self> {
        check::at_most("the number of rows", rows as u64, MAX_ROWS as u64)?;
        let mut specs = Vec::<held::layout::AttributeSpec>::new();
        for attribute in attributes {
            let spec =
                attribute.check(device, rows, specs.last().map_or(0, |last| last.columns.end))?;
            if specs.iter().any(|other| other.name == spec.name) {
                return Err(ErrorKind::Duplicate { name: format!("attribute {:?}", spec.name) });
            }
            let is_lent = |spec: &held::layout::AttributeSpec| spec.holder == Holder::Lent;
            if let Some(other) = specs.first().filter(|first| is_lent(first) != is_lent(&spec)) {
                let first = format!("attribute {:?}", spec.name);
                let second = format!("{:?}, since only one of the two is lent", other.name);
                return Err(ErrorKind::Combination { first, second });
            }
            specs.push(spec);
        }
        let columns = settings.for_columns(specs.last().map_or(0, |last| last.columns.end))?;
        let stored = attributes
            .iter()
            .zip(specs)
            .map(|(attribute, spec)| attribute.store(device, spec, rows));
        let mut adam = Self {
            device: device.clone(),
            shared: settings.shared,
            table: Buffer::allocate(device, DType::F32, 4 * columns.len(), Placement::Held)?,
            table_is_current: false,
            columns,
            rows: 0,
            order: None,
            attributes: Vec::new(),
            written: DisjointRanges::default(),
            steps: 0,
            unfinished: UnfinishedLoads::default(),
        };
        adam.replace_scene(rows, stored.collect::<Checked<_>>()?)?;
        Ok(adam)
    }

    fn replace_scene(&mut self, rows: usize, attributes: Vec<HeldAttribute>) -> Checked {
        let mut written = DisjointRanges::default();
        attributes.iter().try_for_each(|attribute| attribute.claim(&mut written))?;
        (self.rows, self.attributes, self.written) = (rows, attributes, written);
        Ok(())
    }

    /// Refuses `action` within the caller's capture of a graph. A graph holds only the device's
    /// half of an action, so the host's half would be out of step. `reason` says how.
    fn check_not_capturing(&self, action: &str, reason: &str) -> Checked {
        if !self.device.is_capturing() {
            return Ok(());
        }
        Err(ErrorKind::Combination {
            first: format!("{action} of packed Adam"),
            second: format!("the capture of a graph, since {reason}; call it outside the capture"),
        })
    }

    fn check_no_unfinished_load(&self) -> Checked {
        self.unfinished.check(|attribute| &self.attributes[attribute].spec.name)
    }

    /// The number of splats.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of steps taken.
    pub fn step_count(&self) -> u32 {
        self.steps
    }

    /// Sets the number of steps taken, which the bias corrections of all attributes then follow.
    pub fn set_step_count(&mut self, count: u32) {
        self.steps = count;
        self.attributes.iter_mut().for_each(|attribute| attribute.spec.missed_steps = 0);
    }

    /// Each column's settings.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The numbers of an attribute's columns.
    pub fn columns_of(&self, attribute: &str) -> Result<Range<usize>> {
        named("columns_of", || Ok(self.attribute(attribute)?.spec.columns.clone()))
    }

    /// Replaces the settings of some columns, from the next step on.
    pub fn set_columns(
        &mut self,
        columns: impl RangeBounds<usize>,
        settings: Column,
    ) -> Result<()> {
        named("set_columns", || {
            settings.check()?;
            self.change_columns(columns, |column| *column = settings)
        })
    }

    /// Sets the learning rate of some columns, from the next step on. It compiles and allocates nothing.
    pub fn set_lr(&mut self, columns: impl RangeBounds<usize>, lr: f64) -> Result<()> {
        named("set_lr", || {
            check::non_negative("lr", lr)?;
            self.change_columns(columns, |column| column.lr = lr)
        })
    }

    fn change_columns(
        &mut self,
        columns: impl RangeBounds<usize>,
        change: impl FnMut(&mut Column),
    ) -> Checked {
        let range = check::range("the columns", columns, 0..self.columns.len())?;
        self.columns[range].iter_mut().for_each(change);
        self.table_is_current = false;
        Ok(())
    }

    /// The parts, in the order of the attributes. A step takes one gradient for each part. A part is a whole
    /// attribute, or some rows of an attribute that is too large for one buffer.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.attributes.iter().flat_map(|attribute| &attribute.parts)
    }

    /// An attribute's weights, in its layout. [`densify`](Self::densify) replaces the buffer. For an attribute that
    /// is too large for one buffer, see [`parts`](Self::parts).
    pub fn weights(&self, attribute: &str) -> Result<&Buffer> {
        named("weights", || {
            let held = self.attribute(attribute)?;
            let parts = held.check_has(SplatArray::Weights).map(|()| &held.parts)?;
            check::at_most(
                format_args!("the number of parts of {attribute:?}"),
                parts.len() as u64,
                1,
            )?;
            Ok(parts[0].weights())
        })
    }

    /// An attribute's `[m, v]` pairs, as [`Attribute::moments`] has them, if one buffer holds them.
    /// [`densify`](Self::densify) replaces the buffer.
    pub fn moments(&self, attribute: &str) -> Result<&Buffer> {
        named("moments", || {
            let row_ranges = &self.attribute(attribute)?.row_ranges;
            let buffers = format_args!("the number of buffers of the moments of {attribute:?}");
            check::at_most(buffers, row_ranges.len() as u64, 1)?;
            Ok(&row_ranges[0].pairs.buffer)
        })
    }

    fn attribute(&self, name: &str) -> Checked<&HeldAttribute> {
        let found = self.attributes.iter().find(|attribute| &*attribute.spec.name == name);
        check::present(format_args!("attribute {name:?}"), found)
    }
}

impl std::fmt::Debug for PackedAdam {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PackedAdam")
            .field("device", &self.device)
            .field("rows", &self.rows)
            .field("columns", &self.columns.len())
            .finish_non_exhaustive()
    }
}
