//! The kernels that multiply Muon's matrices, on shapes that reach their edges.

use anyhow::Result;
use cubestep::{Device, Muon};

use super::{first_step, of_rank, stepped, with_matrices};
use crate::compare::{close_in_norm, expect, refused, same_bits};
use crate::data::uniform;
use crate::oracle::{self, sumsq};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    ragged_tall_and_wide_matrices_get_the_oracles_step_on_both_products,
    a_polynomial_with_no_square_or_with_a_triple_for_each_step_is_right_in_large_tiles,
    many_tiles_of_many_matrices_give_the_same_bits_on_every_run,
    a_gradient_of_low_rank_stays_bounded_in_large_tiles,
    tuned_triples_stay_bounded_on_a_gradient_of_rank_one,
    a_long_sum_does_not_drift,
];

fn random_grads(shapes: &[[usize; 2]]) -> Vec<Vec<f32>> {
    (0..).zip(shapes).map(|(seed, [rows, columns])| uniform(seed, rows * columns)).collect()
}

/// Checks the first step on `shapes`, with the device's own product and with the portable product.
/// In bf16, PyTorch is 1.2% from f64 on such gradients. Squares that are not exactly symmetric would
/// put the iteration in f16 0.5% to 1.4% from it.
fn check_both_products(device: &Device, muon: &Muon, shapes: &[[usize; 2]]) -> Result<()> {
    let grads = random_grads(shapes);
    let own = stepped(&mut with_matrices(device, muon, shapes)?, &grads)?;
    let portable = stepped(&mut with_matrices(&device.portable(), muon, shapes)?, &grads)?;
    for (index, shape) in shapes.iter().enumerate() {
        let want = first_step(muon, shape, &grads[index]);
        close_in_norm(&format!("the step of {shape:?}"), &own[index], &want, 0.004)?;
        close_in_norm(&format!("the portable step of {shape:?}"), &portable[index], &want, 0.004)?;
    }
    Ok(())
}

fn ragged_tall_and_wide_matrices_get_the_oracles_step_on_both_products(
    device: &Device,
) -> Result<()> {
    let shapes = [
        [4, 130],
        [24, 520],
        [1000, 32],
        [40, 72],
        [33, 1001],
        [577, 65],
        [392, 520],
        [520, 264],
        [328, 328],
    ];
    check_both_products(device, &Muon::new().lr(1.0), &shapes)
}

fn a_polynomial_with_no_square_or_with_a_triple_for_each_step_is_right_in_large_tiles(
    device: &Device,
) -> Result<()> {
    let muon = Muon::new().lr(1.0);
    check_both_products(device, &muon.clone().ns_coefficients((1.5, -0.5, 0.0)), &[[136, 264]])?;
    check_both_products(device, &muon.polar_express(), &[[16, 264], [136, 264]])
}

/// On a GPU there are more tiles than processors, and a tile goes to another processor in each run.
fn many_tiles_of_many_matrices_give_the_same_bits_on_every_run(device: &Device) -> Result<()> {
    let processors = device.client().properties().hardware.num_streaming_multiprocessors;
    // The interpreter runs its cubes one at a time, in the same order in each run.
    let is_large_gpu = processors.is_some() && !crate::rocm_on_cpu::is_set_up();
    let (shape, count) = if is_large_gpu { ([776, 1160], 12) } else { ([40, 72], 3) };
    let shapes = vec![shape; count];
    let muon = Muon::new().lr(1.0);
    let grads = random_grads(&shapes);
    let first = stepped(&mut with_matrices(device, &muon, &shapes)?, &grads)?;
    for _ in 0..3 {
        let again = stepped(&mut with_matrices(device, &muon, &shapes)?, &grads)?;
        same_bits("the steps", &again.concat(), &first.concat())?;
    }
    let alone = stepped(&mut with_matrices(device, &muon, &shapes[..1])?, &grads[..1])?;
    same_bits("the step of a matrix alone", &alone[0], &first[0])?;
    let in_f32 = muon.matrix_instructions(false);
    let exact = stepped(&mut with_matrices(device, &in_f32, &shapes)?, &grads)?;
    close_in_norm("the steps", &first.concat(), &oracle::widen(&exact.concat()), 0.01)
}

/// The largest singular value of a matrix with `columns` columns, by the power method.
fn largest_singular_value(matrix: &[f32], columns: usize) -> f64 {
    let mut vector = oracle::widen(&uniform(7, columns));
    let mut value = 0.0;
    for _ in 0..40 {
        let mut next = vec![0.0; columns];
        for row in matrix.chunks(columns) {
            let dot: f64 = row.iter().zip(&vector).map(|(&x, y)| f64::from(x) * y).sum();
            next.iter_mut().zip(row).for_each(|(sum, &x)| *sum += dot * f64::from(x));
        }
        value = next.iter().map(|x| x * x).sum::<f64>().sqrt();
        vector = next.iter().map(|x| x / value).collect();
    }
    value.sqrt()
}

fn check_bounded(
    device: &Device,
    muon: &Muon,
    shape: [usize; 2],
    ranks: &[usize],
    bound: f64,
) -> Result<()> {
    let grads: Vec<_> = (0..).zip(ranks).map(|(seed, &rank)| of_rank(seed, shape, rank)).collect();
    let steps = stepped(&mut with_matrices(device, muon, &vec![shape; ranks.len()])?, &grads)?;
    for (step, rank) in steps.iter().zip(ranks) {
        let largest = largest_singular_value(step, shape[1]);
        let is_bounded = (0.6..bound).contains(&largest);
        expect(is_bounded, || {
            format!("{shape:?} of rank {rank} has the singular value {largest}")
        })?;
    }
    Ok(())
}

/// The default polynomial keeps each singular value below 1.21. Its last run has three steps.
fn a_gradient_of_low_rank_stays_bounded_in_large_tiles(device: &Device) -> Result<()> {
    check_bounded(device, &Muon::new().lr(1.0), [40, 768], &[1, 2, 3, 4].repeat(4), 1.25)
}

/// Polar Express keeps each singular value below 1.13.
fn tuned_triples_stay_bounded_on_a_gradient_of_rank_one(device: &Device) -> Result<()> {
    let by_name = Muon::new().lr(1.0).polar_express();
    let with_no_margin =
        |&(a, b, c): &(f64, f64, f64)| (a * 1.01, b * 1.01f64.powi(3), c * 1.01f64.powi(5));
    let as_printed =
        by_name.clone().ns_schedule(by_name.ns_schedule.iter().map(with_no_margin).collect());
    with_matrices(device, &as_printed, &[])?.set_group("default", by_name.clone())?;
    let changed = with_matrices(device, &by_name, &[])?.set_group("default", as_printed.clone());
    refused(changed, "would diverge in f16")?;
    for muon in [by_name, as_printed] {
        check_bounded(device, &muon, [32, 32], &[1; 8], 1.15)?;
        check_bounded(device, &muon, [72, 72], &[1; 8], 1.15)?;
    }
    Ok(())
}

/// Every term of a square's diagonal is the same, so every rounding of its sum goes the same way.
/// The rows are orthogonal, so each singular value goes through the polynomial alone.
pub fn check_long_sum(device: &Device, [rows, columns]: [usize; 2]) -> Result<()> {
    let muon = Muon::new().lr(1.0);
    let sign = |index: usize| {
        if ((index / columns) & index).count_ones().is_multiple_of(2) { 0.7 } else { -0.7 }
    };
    let grad: Vec<f32> = (0..rows * columns).map(sign).collect();
    let step = stepped(&mut with_matrices(device, &muon, &[[rows, columns]])?, &[grad])?.remove(0);
    let (a, b, c) = muon.ns_coefficients;
    let start = (rows as f64).sqrt().recip();
    let singular_value = (0..5).fold(start, |x, _| a * x + b * x.powi(3) + c * x.powi(5));
    let ratio = sumsq(&step).sqrt() * start / singular_value;
    expect((ratio - 1.0).abs() < 0.01, || {
        format!("the step of {rows} by {columns} is {ratio} times too large")
    })
}

/// Longer sums are among the large cases.
fn a_long_sum_does_not_drift(device: &Device) -> Result<()> {
    check_long_sum(device, [2, 70_000])?;
    check_long_sum(device, [8, 270_000])
}
