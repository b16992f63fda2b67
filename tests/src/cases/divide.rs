//! Division and its backward pass.

use anyhow::Result;
use cubestep::{Buffer, Device, divide_backward_run, divide_run};

use super::{Fenced, smallest};
use crate::compare::{close, relatively_close};
use crate::data::{divisors, for_all, lengths, offsets, uniform};
use crate::oracle;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    any_length_and_offset_match_the_oracle,
    the_backward_pass_matches_finite_differences,
    one_buffer_may_be_read_twice,
    the_helpers_split_what_no_buffer_holds,
];

fn any_length_and_offset_match_the_oracle(device: &Device) -> Result<()> {
    for_all(32, (lengths(), offsets::<6>()), |(len, offsets)| {
        let a = uniform(1, len);
        let b = divisors(2, len);
        let dy = uniform(3, len);
        let blank = vec![9.0; len];
        let place = |index: usize, values| Fenced::new(device, values, offsets[index]);
        let input = |index: usize, values| Fenced::read_only(device, values, offsets[index]);
        let inputs = [input(0, &a)?.view, input(1, &b)?.view, input(2, &dy)?.view];
        let y = place(3, &blank)?;
        let da = place(4, &blank)?;
        let db = place(5, &blank)?;
        cubestep::divide(&inputs[0], &inputs[1], &y.view)?;
        cubestep::divide_backward(&inputs[0], &inputs[1], &inputs[2], &da.view, &db.view)?;

        let (want_da, want_db) = oracle::divide_backward(&a, &b, &dy);
        relatively_close("y", &y.read()?, &oracle::divide(&a, &b), 2e-6)?;
        relatively_close("da", &da.read()?, &want_da, 2e-6)?;
        relatively_close("db", &db.read()?, &want_db, 2e-6)
    })
}

fn the_backward_pass_matches_finite_differences(device: &Device) -> Result<()> {
    const H: f32 = 1.0 / 128.0;
    let a = uniform(1, 300);
    let b = divisors(2, 300);
    let dy = uniform(3, 300);
    let shifted = |x: &[f32], by: f32| x.iter().map(|x| x + by).collect::<Vec<_>>();
    let slope = |da: f32, db: f32| -> Result<Vec<f64>> {
        let above = divide_run(device, &shifted(&a, da), &shifted(&b, db))?;
        let below = divide_run(device, &shifted(&a, -da), &shifted(&b, -db))?;
        Ok((0..300).map(|i| f64::from((above[i] - below[i]) / (2.0 * H) * dy[i])).collect())
    };
    let (da, db) = divide_backward_run(device, &a, &b, &dy)?;
    // A central difference is off by H^2, and by f32's rounding over H.
    close("da", &da, &slope(H, 0.0)?, 2e-4)?;
    close("db", &db, &slope(0.0, H)?, 2e-4)
}

fn one_buffer_may_be_read_twice(device: &Device) -> Result<()> {
    let (x, y) = (Buffer::from_slice(device, &divisors(1, 5000))?, Buffer::zeros(device, 5000)?);
    cubestep::divide(&x, &x, &y)?;
    relatively_close("x / x", &y.read()?, &[1.0; 5000], 2e-7)
}

fn the_helpers_split_what_no_buffer_holds(device: &Device) -> Result<()> {
    let a = uniform(1, 40_001);
    let b = divisors(2, 40_001);
    let dy = uniform(3, 40_001);
    let device = smallest(device)?;
    let got = divide_backward_run(&device, &a, &b, &dy)?;
    let want = oracle::divide_backward(&a, &b, &dy);
    relatively_close("y", &divide_run(&device, &a, &b)?, &oracle::divide(&a, &b), 2e-6)?;
    relatively_close("da", &got.0, &want.0, 2e-6)?;
    relatively_close("db", &got.1, &want.1, 2e-6)
}
