//! Rules that look at whole tensors: LAMB, Adafactor, and such a rule of the user's own.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use cubestep::{
    Adafactor, Buffer, Checkpoint, Device, ErrorKind, Factored, Gradients, Lamb, LoadOptions,
    Optimizer, Options, Parameter, Passes, Rule, SaveOptions, Survey, Surveyed, TILE, Update,
};
use serde::{Deserialize, Serialize};

use super::smallest;
use crate::compare::{close, equal, refused, same_bits};
use crate::data::uniform;
use crate::oracle::{sumsq, transposed, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    lambs_norms_cover_every_part_of_a_tensor,
    adafactor_matches_its_formula_on_every_kind_of_shape,
    adafactors_rows_and_columns_trade_places_in_a_transposed_load,
    a_users_rule_gets_shapes_rows_and_norms,
];

fn norm(x: &[f64]) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}

fn lambs_norms_cover_every_part_of_a_tensor(device: &Device) -> Result<()> {
    let (device, lamb) = (smallest(device)?, Lamb::new().lr(0.1).weight_decay(0.2));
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
        let (start, grad) = (widen(start), widen(grad));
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
    let shapes: [&[usize]; 6] =
        [&[300, 515], &[3, 260, 5], &[40, 9, 3, 3], &[1, 1], &[1, 700], &[0, 3]];
    let rule = Adafactor::new().lr(0.1).weight_decay(0.3).d(1.01).maximize(true);
    let mut optimizer = Optimizer::new(device, rule, Options::new())?;
    let lens = shapes.map(|shape| shape.iter().product::<usize>());
    let starts: Vec<_> = (0..).zip(lens).map(|(seed, len)| uniform(seed, len)).collect();
    optimizer.add((0..6).map(|i| Parameter::owned(&i.to_string(), &starts[i]).shape(shapes[i])))?;
    let elements = lens.iter().sum::<usize>() as u64;
    equal("whether the state is factored", optimizer.footprint().state < elements / 4, true)?;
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
    for (index, shape) in shapes[..5].iter().enumerate() {
        let (rows, columns, root) =
            (shape[shape.len() - 2], shape[shape.len() - 1], (lens[index] as f64).sqrt());
        let (mut weights, mut lines) =
            (widen(&starts[index]), mean_squares(&grad(1, index), rows, columns));
        for step in 1..=2 {
            let (grad, take) = (grad(step, index), (step as f64).powf(-0.8));
            for (old, new) in
                lines.iter_mut().flatten().zip(mean_squares(&grad, rows, columns).concat())
            {
                *old += take * (new - *old);
            }
            let means: Vec<_> =
                lines[0].chunks(rows).map(|own| own.iter().sum::<f64>() / rows as f64).collect();
            let update = grad.iter().enumerate().map(|(i, &g)| {
                let matrix = i / (rows * columns);
                -f64::from(g)
                    / (lines[0][i / columns] * lines[1][matrix * columns + i % columns]
                        / means[matrix])
                        .sqrt()
            });
            let update: Vec<_> = update.collect();
            let rate =
                0.1 * (norm(&weights) / root).max(1e-3) / (norm(&update) / (root * 1.01)).max(1.0);
            weights.iter_mut().zip(update).for_each(|(w, u)| *w = *w * 0.97 - rate * u);
        }
        for (array, want) in [("row_var", &lines[0]), ("col_var", &lines[1]), ("weights", &weights)]
        {
            close(array, &optimizer.read(&index.to_string(), array, ..)?, want, 5e-6)
                .context(index)?;
        }
    }
    Ok(())
}

fn adafactors_rows_and_columns_trade_places_in_a_transposed_load(device: &Device) -> Result<()> {
    let of_shape = |shape: [usize; 2]| {
        let mut optimizer = Optimizer::new(device, Adafactor::new(), Options::new())?;
        optimizer.add([Parameter::zeros("w", 6).shape(&shape)]).map(|()| optimizer)
    };
    let (mut saved, mut loaded) = (of_shape([2, 3])?, of_shape([3, 2])?);
    saved.write("w", "row_var", 0, &[1.0, 2.0])?;
    saved.write("w", "col_var", 0, &[3.0, 4.0, 5.0])?;
    let bytes = saved.to_bytes(&SaveOptions::new())?;
    loaded
        .restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new().transpose(|_| true))?;
    same_bits("row_var", &loaded.read("w", "row_var", ..)?, &[3.0, 4.0, 5.0])?;
    same_bits("col_var", &loaded.read("w", "col_var", ..)?, &[1.0, 2.0])
}

/// Divides each row of the gradient by its root mean square, and then gives the step the norm `lr * columns`.
#[derive(Clone, Serialize, Deserialize)]
struct RowNorm {
    lr: f64,
}

impl Rule for RowNorm {
    const NAME: &'static str = "row_norm";
    type Update = Self;

    fn state(&self) -> &'static [&'static str] {
        &["square"]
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
        weights - Vector::new(k[0]) * grad / state[0]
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
        (grad / state[0], weights)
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
    let mut optimizer = Optimizer::new(device, RowNorm { lr: 2.0 }, Options::new())?;
    optimizer.add([Parameter::zeros("w", 16).shape(&[2, 8])])?;
    let grad = Buffer::from_slice(device, &[[3.0f32; 8], [-0.5; 8]].concat())?;
    optimizer.step(&*Gradients::new().insert("w", &grad))?;
    close("row_square", &optimizer.read("w", "row_square", ..)?, &[9.0, 0.25], 1e-6)?;
    close("weights", &optimizer.read("w", "weights", ..)?, &[[-4.0; 8], [4.0; 8]].concat(), 1e-6)
}
