//! Rules that look at whole tensors: LAMB, Adafactor, and such a rule of the user's own.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use cubestep::{
    Adafactor, Buffer, Checkpoint, DType, Device, ErrorKind, Factored, Gradients, Groups, Lamb,
    LoadOptions, Optimizer, Options, Parameter, Passes, Rule, SaveOptions, Survey, Surveyed, TILE,
    Update,
};
use serde::{Deserialize, Serialize};

use super::{Fence, Fenced, smallest};
use crate::compare::{close, equal, refused, same_bits};
use crate::data::uniform;
use crate::oracle::{sumsq, transposed, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    lambs_norms_cover_every_part_of_a_tensor,
    adafactor_matches_its_formula_on_every_kind_of_shape,
    adafactor_reads_16_bit_filters_at_any_offset,
    a_skipped_step_leaves_the_lines_of_filters_alone,
    adafactors_rows_and_columns_trade_places_in_a_transposed_load,
    a_users_rule_gets_shapes_rows_and_norms,
];

fn norm(x: &[f64]) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}

fn lambs_norms_cover_every_part_of_a_tensor(device: &Device) -> Result<()> {
    let device = smallest(device)?;
    let lamb = Lamb::new().lr(0.1).weight_decay(0.2);
    // The parts of the large tensor differ in size, so each would get another ratio alone.
    let mut starts = [uniform(1, 7), uniform(2, 9 * TILE + 5), Vec::new(), vec![0.0; 3]];
    starts[1][..4 * TILE].iter_mut().for_each(|weight| *weight *= 0.1);
    let mut optimizer = Optimizer::new(&device, lamb, Options::new())?;
    optimizer
        .add(starts.iter().enumerate().map(|(i, start)| Parameter::owned(&i.to_string(), start)))?;
    equal("the parts", optimizer.parts().len(), 6)?;
    let grads: Vec<_> =
        (10..).zip(&starts).map(|(seed, start)| uniform(seed, start.len())).collect();
    let slab = optimizer.gradient_slab()?;
    for (part, view) in optimizer.parts().iter().zip(slab.views()) {
        view.write(&grads[part.name().parse::<usize>()?][part.range()])?;
    }
    optimizer.step(slab.views())?;

    for (index, (start, grad)) in starts.iter().zip(&grads).enumerate() {
        let start = widen(start);
        let grad = widen(grad);
        let update: Vec<_> =
            start.iter().zip(grad).map(|(w, g)| g / (g.abs() + lamb.eps) + 0.2 * w).collect();
        let trust = if norm(&start) > 0.0 { norm(&start) / norm(&update) } else { 1.0 };
        let want: Vec<_> = start.iter().zip(update).map(|(w, u)| w - 0.1 * trust * u).collect();
        close("weights", &optimizer.read(&index.to_string(), "weights", ..)?, &want, 2e-6)?;
    }
    refused(
        optimizer.add([Parameter::zeros("shard", TILE).range_of(0, 2 * TILE)]),
        "needs whole tensors",
    )
}

/// The mean of the squares in each row of a stack of matrices, and in each column.
fn mean_squares(grad: &[f32], rows: usize, columns: usize) -> [Vec<f64>; 2] {
    let of_rows = |x: &[f32], len: usize| {
        x.chunks(len).map(|row| sumsq(row) / len as f64).collect::<Vec<_>>()
    };
    let of_columns =
        grad.chunks(rows * columns).flat_map(|matrix| of_rows(&transposed(matrix, columns), rows));
    [of_rows(grad, columns), of_columns.collect()]
}

fn adafactor_matches_its_formula_on_every_kind_of_shape(device: &Device) -> Result<()> {
    // Matrices that teams sum, and small or narrow matrices that units sum.
    adafactor_matches(device, &[&[300, 515], &[0, 3], &[2, 9, 700], &[70, 11, 9], &[2, 300, 20]])?;
    // Filters, and matrices with one short side, whose elements read the state of their lines.
    adafactor_matches(
        device,
        &[&[90, 99, 1, 1], &[1, 1], &[110, 9, 3, 3], &[60, 3, 7, 7], &[14, 260, 5], &[999, 9, 1]],
    )?;
    adafactor_matches(device, &[&[1, 700], &[3, 4, 1100], &[999, 1, 9]])?;
    // An average leaves 7 bindings no room for that state, so the terms go to scratch memory.
    let few_bindings = device.restricted(u64::MAX, 7)?;
    let shapes: &[&[usize]] = &[&[90, 99, 1, 1], &[110, 9, 3, 3], &[14, 260, 5]];
    adafactor_matches(&few_bindings, shapes)?;
    adafactor_matches_with(&few_bindings, shapes, true)
}

fn adafactor_matches(device: &Device, shapes: &[&[usize]]) -> Result<()> {
    adafactor_matches_with(device, shapes, false)
}

fn adafactor_matches_with(device: &Device, shapes: &[&[usize]], has_average: bool) -> Result<()> {
    let rule = Adafactor::new().lr(0.1).weight_decay(0.3).d(1.01).maximize(true);
    let mut groups = Groups::new(rule);
    if has_average {
        groups = groups.average(Optimizer::DEFAULT_GROUP, 0.9);
    }
    let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
    let lens: Vec<usize> = shapes.iter().map(|shape| shape.iter().product()).collect();
    let starts: Vec<_> = (0..).zip(&lens).map(|(seed, &len)| uniform(seed, len)).collect();
    let tensors = starts.iter().zip(shapes).enumerate();
    optimizer.add(
        tensors.map(|(i, (start, shape))| Parameter::owned(&i.to_string(), start).shape(shape)),
    )?;
    refused(optimizer.add([Parameter::zeros("w", 3)]), "the shape of \"w\"")?;

    let grad = |step: u64, index: usize| uniform(10 * step + index as u64, lens[index]);
    let slab = optimizer.gradient_slab()?;
    for step in 1..=2 {
        slab.views()
            .iter()
            .enumerate()
            .try_for_each(|(index, view)| view.write(&grad(step, index)))?;
        optimizer.step(slab.views())?;
    }
    for (index, shape) in shapes.iter().enumerate().filter(|(index, _)| lens[*index] > 0) {
        let rows = shape[shape.len() - 2];
        let columns = shape[shape.len() - 1];
        let root = (lens[index] as f64).sqrt();
        let mut weights = widen(&starts[index]);
        let mut lines = mean_squares(&grad(1, index), rows, columns);
        for step in 1..=2 {
            let grad = grad(step, index);
            let take = (step as f64).powf(-0.8);
            for (old, new) in
                lines.iter_mut().flatten().zip(mean_squares(&grad, rows, columns).concat())
            {
                *old += take * (new - *old);
            }
            let means: Vec<_> =
                lines[0].chunks(rows).map(|own| own.iter().sum::<f64>() / rows as f64).collect();
            let update = grad.iter().enumerate().map(|(i, &g)| {
                let matrix = i / (rows * columns);
                let eps = f64::from(f32::EPSILON);
                let product = lines[0][i / columns] * lines[1][matrix * columns + i % columns];
                -f64::from(g) / (product / means[matrix].max(eps)).sqrt().max(eps)
            });
            let update: Vec<_> = update.collect();
            let rate =
                0.1 * (norm(&weights) / root).max(1e-3) / (norm(&update) / (root * 1.01)).max(1.0);
            weights.iter_mut().zip(update).for_each(|(w, u)| *w = *w * 0.97 - rate * u);
        }
        for (array, want) in [("row_var", &lines[0]), ("col_var", &lines[1]), ("weights", &weights)]
        {
            close(array, &optimizer.read(&index.to_string(), array, ..)?, want, 5e-6)
                .with_context(|| format!("{shape:?}"))?;
        }
    }
    Ok(())
}

/// The weights and the state of a tensor of `shape`, after a step on each of `grads`.
fn stepped(shape: &[usize], options: Options, grads: &[&Buffer]) -> Result<Vec<f32>> {
    let mut optimizer = Optimizer::new(grads[0].device(), Adafactor::new(), options)?;
    optimizer.add([Parameter::owned("w", &uniform(0, grads[0].len())).shape(shape)])?;
    for &grad in grads {
        optimizer.step([grad])?;
    }
    let read = |array| optimizer.read("w", array, ..);
    Ok([read("weights")?, read("row_var")?, read("col_var")?].concat())
}

fn adafactor_reads_16_bit_filters_at_any_offset(device: &Device) -> Result<()> {
    for shape in [[555, 3, 3], [11, 151, 3]] {
        let values = uniform(1, shape.iter().product());
        for offset in [0, 1] {
            let halves = Fenced::of(device, DType::Bf16, Fence::Nan, &values, offset)?;
            let singles = Fenced::read_only(device, &halves.read()?, offset)?;
            let got = stepped(&shape, Options::new(), &[&halves.view])?;
            let want = stepped(&shape, Options::new(), &[&singles.view])?;
            close("the weights and the state", &got, &widen(&want), 1e-6)?;
        }
    }
    Ok(())
}

fn a_skipped_step_leaves_the_lines_of_filters_alone(device: &Device) -> Result<()> {
    let options = Options::new().skip_nonfinite();
    for shape in [[555, 3, 3], [11, 151, 3]] {
        let len = shape.iter().product();
        let good = Buffer::from_slice(device, &uniform(1, len))?;
        let bad = Buffer::filled(device, len, f32::NAN)?;
        let got = stepped(&shape, options, &[&good, &bad, &good])?;
        same_bits("the weights and the state", &got, &stepped(&shape, options, &[&good, &good])?)?;
    }
    Ok(())
}

fn adafactors_rows_and_columns_trade_places_in_a_transposed_load(device: &Device) -> Result<()> {
    let of_shape = |shape: [usize; 2]| {
        let mut optimizer = Optimizer::new(device, Adafactor::new(), Options::new())?;
        optimizer.add([Parameter::zeros("w", 6).shape(&shape)]).map(|()| optimizer)
    };
    let mut saved = of_shape([2, 3])?;
    let mut loaded = of_shape([3, 2])?;
    saved.write("w", "row_var", 0, &[1.0, 2.0])?;
    saved.write("w", "col_var", 0, &[3.0, 4.0, 5.0])?;
    let bytes = saved.to_bytes(&SaveOptions::new())?;
    loaded
        .restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new().transpose(|_| true))?;
    same_bits("row_var", &loaded.read("w", "row_var", ..)?, &[3.0, 4.0, 5.0])?;
    same_bits("col_var", &loaded.read("w", "col_var", ..)?, &[1.0, 2.0])
}

/// Divides each row of the gradient by its root mean square, and then gives the step the norm `lr * columns`.
/// It also sums the gradients.
#[derive(Clone, Serialize, Deserialize)]
struct RowNorm {
    lr: f64,
}

impl Rule for RowNorm {
    const NAME: &'static str = "row_norm";
    type Update = Self;

    fn state(&self) -> &'static [&'static str] {
        &["sum", "square"]
    }

    fn passes(&self) -> Passes<Self> {
        Passes::with_lines("row_square", None)
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        Ok(vec![0.0])
    }
}

#[cube]
impl Update for RowNorm {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        _lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let sum = state[0] + grad;
        state[0] = sum;
        weights - Vector::new(k[0]) * grad / state[1]
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}

#[cube]
impl Survey for RowNorm {
    fn terms<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        _k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        (grad / state[1], weights)
    }

    fn conclude(k: &mut Sequence<f32>, lr: f32, tensor: &Surveyed) {
        k[0] = lr * tensor.columns / tensor.first_norm;
    }
}

#[cube]
impl Factored for RowNorm {
    fn line(_old: f32, mean_square: f32, _k: &Sequence<f32>) -> f32 {
        mean_square
    }

    fn row_term(state: f32, _mean: f32, _k: &Sequence<f32>) -> f32 {
        state.sqrt()
    }

    fn column_term(state: f32, _k: &Sequence<f32>) -> f32 {
        state
    }
}

fn a_users_rule_gets_shapes_rows_and_norms(device: &Device) -> Result<()> {
    // The first matrix reads the state of its rows, and the second reads their terms.
    for (rows, columns, step) in [(2, 8, 4.0), (10, 10, 2.0)] {
        let two_rows = |first: f64, second: f64| {
            [vec![first; columns], vec![second; columns]].concat().repeat(rows / 2)
        };
        let mut optimizer = Optimizer::new(device, RowNorm { lr: 2.0 }, Options::new())?;
        optimizer.add([Parameter::zeros("w", rows * columns).shape(&[rows, columns])])?;
        let grad: Vec<_> = two_rows(3.0, -0.5).into_iter().map(|value| value as f32).collect();
        optimizer.step(&*Gradients::new().insert("w", &Buffer::from_slice(device, &grad)?))?;
        let read = |array| optimizer.read("w", array, ..);
        same_bits("sum", &read("sum")?, &grad)?;
        close("row_square", &read("row_square")?, &[9.0, 0.25].repeat(rows / 2), 1e-6)?;
        close("weights", &read("weights")?, &two_rows(-step, step), 1e-6)?;
    }
    Ok(())
}
