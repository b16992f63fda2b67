//! A scene of splats and its oracle, stepped side by side.

use anyhow::{Context, Result};
use cubestep::packed::{Attribute, Column, Layout, Settings};
use cubestep::{Buffer, Device, PackedAdam};

use crate::compare::close;
use crate::data::uniform;
use crate::oracle::Packed;

pub const ARRAYS: [&str; 3] = ["weights", "exp_avg", "exp_avg_sq"];

/// A name, a number of columns and a layout.
pub type Shape = (&'static str, usize, Layout);

/// A trainer's separate buffers, one in each layout.
pub const MIXED: [Shape; 4] = [
    ("position", 3, Layout::Pitched(4)),
    ("opacity", 1, Layout::RowMajor),
    ("scale", 2, Layout::ColumnMajor),
    ("colour", 5, Layout::RowMajor),
];

/// Rows of columns.
pub type Table<T> = Vec<Vec<T>>;

pub fn random_table(seed: u64, rows: usize, width: usize) -> Table<f32> {
    uniform(seed, rows * width).chunks(width).map(<[_]>::to_vec).collect()
}

/// `width` columns of `table` from `first` on, in `layout`, with `padding` where that has any.
pub fn lay_out<T: Copy>(
    table: &[Vec<T>],
    first: usize,
    width: usize,
    layout: Layout,
    padding: Option<T>,
) -> Vec<T> {
    let gap = if let Layout::Pitched(pitch) = layout { pitch - width } else { 0 };
    let padded = |row: &Vec<T>| {
        [&row[first..first + width], &padding.map_or(vec![], |value| vec![value; gap])].concat()
    };
    match layout {
        Layout::ColumnMajor => (first..first + width)
            .flat_map(|column| table.iter().map(move |row| row[column]))
            .collect(),
        _ => table.iter().flat_map(padded).collect(),
    }
}

/// Settings that differ from column to column, with limits that random data reaches.
pub fn column(index: usize) -> Column {
    let column = Column::new().lr(0.01 * (1 + index % 7) as f64);
    match index % 3 {
        0 => column.grad_clip(Some(0.5)),
        1 => column.min(Some(-0.7)).max(Some(0.6)),
        _ => column.grad_clip(None).min(None).max(Some(f64::INFINITY)),
    }
}

/// The library's form of `shared`, with each of `width` columns as [`column`] has it.
pub fn settings(shared: &Packed, width: usize) -> Settings {
    let settings =
        Settings::new().betas(shared.betas).eps(shared.eps).bias_correction(shared.bias_correction);
    let settings = settings.max_update(Some(shared.max_update)).huge(Some(shared.huge));
    (0..width).fold(settings, |settings, index| settings.columns(index..index + 1, column(index)))
}

pub struct Scene {
    pub adam: PackedAdam,
    pub shapes: Vec<Shape>,
    pub shared: Packed,
    pub columns: Vec<Column>,
    /// Each element's `[w, m, v]`.
    pub want: Table<[f64; 3]>,
    pub steps: u32,
    device: Device,
}

impl Scene {
    pub fn owned(device: &Device, shapes: &[Shape], rows: usize) -> Result<Self> {
        Self::new(device, Packed::DEFAULT, shapes, rows, |_| Ok(None))
    }

    /// `adopt` gets an attribute's padded weights, and may return buffers for them and for their moments.
    pub fn new(
        device: &Device,
        shared: Packed,
        shapes: &[Shape],
        rows: usize,
        mut adopt: impl FnMut((&[f32], usize)) -> Result<Option<[Buffer; 2]>>,
    ) -> Result<Self> {
        let width = shapes.iter().map(|shape| shape.1).sum();
        let start = random_table(0, rows, width);
        let mut first = 0;
        let mut sources = Vec::new();
        for &(_, columns, layout) in shapes {
            let adopted =
                adopt((&lay_out(&start, first, columns, layout, Some(f32::NAN)), rows * columns))?;
            sources.push((lay_out(&start, first, columns, layout, None), adopted));
            first += columns;
        }
        let attributes =
            shapes.iter().zip(&sources).map(|(&(name, columns, layout), source)| match source {
                (_, Some([weights, pairs])) => {
                    Attribute::adopted(name, columns, layout, weights).moments(pairs)
                }
                (values, None) => Attribute::owned(name, columns, layout, values),
            });
        Ok(Self {
            adam: PackedAdam::new(device, &settings(&shared, width), rows, attributes)?,
            shapes: shapes.to_vec(),
            shared,
            columns: (0..width).map(column).collect(),
            want: start
                .iter()
                .map(|row| row.iter().map(|&w| [w.into(), 0.0, 0.0]).collect())
                .collect(),
            steps: 0,
            device: device.clone(),
        })
    }

    pub fn upload(&self, grads: &Table<f32>) -> Result<Vec<Buffer>> {
        let parts = self.adam.parts().map(|part| {
            let &(name, width, layout) =
                self.shapes.iter().find(|shape| shape.0 == part.name()).context("no such part")?;
            let values = lay_out(
                &grads[part.rows()],
                self.adam.columns_of(name)?.start,
                width,
                layout,
                Some(f32::NAN),
            );
            // Off the start of its allocation, where the limit on buffers leaves room.
            let offset = usize::from(values.len() < 10_000);
            Ok(Buffer::from_slice(&self.device, &[&vec![0.0; offset], &values[..]].concat())?
                .slice(offset..)?)
        });
        parts.collect()
    }

    /// A step on random gradients. `mask` is the device's form of `visible`.
    pub fn step(&mut self, mask: Option<&Buffer>, visible: impl Fn(usize) -> bool) -> Result<()> {
        self.steps += 1;
        let grads = random_table(self.steps.into(), self.want.len(), self.columns.len());
        let buffers = self.upload(&grads)?;
        self.adam.step(&buffers, mask)?;
        for (row, grads) in self
            .want
            .iter_mut()
            .zip(grads)
            .enumerate()
            .filter(|(row, _)| visible(*row))
            .map(|pair| pair.1)
        {
            for ((element, grad), column) in row.iter_mut().zip(grads).zip(&self.columns) {
                *element = self.shared.update(column, self.steps, *element, grad);
            }
        }
        Ok(())
    }

    pub fn steps(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| self.step(None, |_| true))
    }

    /// Every array matches the oracle.
    pub fn check(&self) -> Result<()> {
        for &(name, width, layout) in &self.shapes {
            let want = lay_out(&self.want, self.adam.columns_of(name)?.start, width, layout, None);
            for (index, array) in ARRAYS.into_iter().enumerate() {
                let want: Vec<_> = want.iter().map(|element| element[index]).collect();
                close(array, &self.adam.read(name, array)?, &want, 5e-6).context(name)?;
            }
        }
        Ok(())
    }

    /// All arrays, for comparing bits.
    pub fn snapshot(&self) -> Result<Vec<f32>> {
        let arrays =
            self.shapes.iter().flat_map(|shape| ARRAYS.map(|array| self.adam.read(shape.0, array)));
        Ok(arrays.collect::<cubestep::Result<Vec<_>>>()?.concat())
    }
}
