//! The host helper.

use super::held::attribute::Attribute;
use super::held::layout::{Layout, runs};
use super::held::storage::SplatArray;
use super::settings::Settings;
use super::{MAX_COLUMNS, MAX_ROWS, PackedAdam};
use crate::check;
use crate::error::{Checked, Result, named};
use crate::plan::span::pieces;
use crate::runtime::{Buffer, Device, Placement, block};

/// A scene on the host, for [`packed_adam_run`].
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    rows: usize,
    layout: Layout,
    weights: &'a [f32],
    grad: &'a [f32],
    moments: Option<&'a [[f32; 2]]>,
    visible: Option<&'a [u32]>,
}

impl<'a> Input<'a> {
    /// A column-major scene, with moments of zero and every row visible. The number of columns is
    /// `weights.len() / rows`.
    pub fn column_major(rows: usize, weights: &'a [f32], grad: &'a [f32]) -> Self {
        Self { rows, layout: Layout::ColumnMajor, weights, grad, moments: None, visible: None }
    }

    /// A row-major scene, with the same defaults as `column_major`.
    pub fn row_major(rows: usize, weights: &'a [f32], grad: &'a [f32]) -> Self {
        Self { layout: Layout::RowMajor, ..Self::column_major(rows, weights, grad) }
    }

    /// Starts from an `[m, v]` pair for each weight.
    #[must_use]
    pub fn moments(mut self, pairs: &'a [[f32; 2]]) -> Self {
        self.moments = Some(pairs);
        self
    }

    /// Updates only the rows whose value is not zero.
    #[must_use]
    pub fn visible(mut self, mask: &'a [u32]) -> Self {
        self.visible = Some(mask);
        self
    }

    /// The number of columns, if the lengths agree.
    fn width(&self, settings: &Settings) -> Checked<usize> {
        let len = self.weights.len();
        let rows = self.rows;
        let expected = format!("a multiple of the {rows} rows");
        check::setting("the number of weights", len as f64, len.is_multiple_of(rows), &expected)?;
        check::length("grad", self.grad.len(), "weights", len)?;
        check::length("the list of pairs", self.moments.map_or(len, <[_]>::len), "weights", len)?;
        check::length("the mask", self.visible.map_or(rows, <[_]>::len), "a column", rows)?;
        // With no rows, any number of columns fits.
        Ok(len.checked_div(rows).unwrap_or(settings.reach().clamp(1, MAX_COLUMNS)))
    }
}

/// Step number `step` of packed Adam, counted from 1, on the host's data. It returns the new weights
/// and the new `[m, v]` pairs.
pub fn packed_adam_run(
    device: &Device,
    settings: &Settings,
    step: u32,
    input: Input,
) -> Result<(Vec<f32>, Vec<[f32; 2]>)> {
    named("packed_adam", || {
        check::setting("step", step.into(), step > 0, "at least 1")?;
        let rows = input.rows;
        let width = input.width(settings)?;
        check::at_most("the number of rows", rows as u64, MAX_ROWS as u64)?;
        // A mask cannot be cut, so the scene is taken as many rows at a time as one mask can cover.
        let most = device.limits().capacity();
        if rows <= most {
            return step_scene(device, settings, step, input, width);
        }
        let mut weights = input.weights.to_vec();
        let mut moments = vec![[0.0; 2]; input.weights.len()];
        for piece in pieces(rows, most) {
            let runs = || runs(input.layout, rows, width, piece.clone());
            let own_weights = gathered(input.weights, runs());
            let own_grad = gathered(input.grad, runs());
            let own_moments = input.moments.map(|pairs| gathered(pairs, runs()));
            let own = Input {
                rows: piece.len(),
                layout: input.layout,
                weights: &own_weights,
                grad: &own_grad,
                moments: own_moments.as_deref(),
                visible: input.visible.map(|mask| &mask[piece.clone()]),
            };
            let (new_weights, new_moments) = step_scene(device, settings, step, own, width)?;
            for (index, new) in runs().flatten().zip(new_weights.into_iter().zip(new_moments)) {
                (weights[index], moments[index]) = new;
            }
        }
        Ok((weights, moments))
    })
}

/// The items of `runs`, one after another.
fn gathered<T: Copy>(items: &[T], runs: impl Iterator<Item = std::ops::Range<usize>>) -> Vec<T> {
    runs.map(|run| &items[run]).collect::<Vec<_>>().concat()
}

fn step_scene(
    device: &Device,
    settings: &Settings,
    step: u32,
    input: Input,
    width: usize,
) -> Checked<(Vec<f32>, Vec<[f32; 2]>)> {
    let rows = input.rows;
    let scene = Attribute::owned("weights", width, input.layout, input.weights);
    let mut adam = PackedAdam::build(device, settings, rows, &[scene])?;
    if let Some(pairs) = input.moments {
        for (half, array) in [SplatArray::ExpAvg, SplatArray::ExpAvgSq].into_iter().enumerate() {
            adam.attributes[0].write_all(
                array,
                rows,
                &pairs.iter().map(|pair| pair[half]).collect::<Vec<_>>(),
            )?;
        }
    }
    let grads = adam.parts().map(|part| {
        Buffer::upload(
            device,
            &gathered(input.grad, runs(input.layout, rows, width, part.rows())),
            Placement::Temporary,
        )
    });
    let grads = grads.collect::<Checked<Vec<_>>>()?;
    let visible =
        input.visible.map(|mask| Buffer::upload(device, mask, Placement::Temporary)).transpose()?;

    adam.steps = step - 1;
    adam.advance(&grads.iter().map(Some).collect::<Vec<_>>(), &[], visible.as_ref())?;
    let [weights, m, v] =
        SplatArray::ALL.map(|array| block(adam.attributes[0].read_all(array, rows))?);
    Ok((weights?, m?.into_iter().zip(v?).map(Into::into).collect()))
}
