//! Adam and AdamW on one tensor.

use anyhow::Result;
use cubestep::{Adam, AdamW, Buffer, Device, Moments, Step, adam_run, adamw_run};
use proptest::prelude::*;

use super::{Fenced, has_graphs, smallest};
use crate::compare::{close, equal, expect, refused, same_bits};
use crate::data::{for_all, lengths, offsets, squares, uniform};
use crate::oracle::{self, Settings, Tensor};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    adamw_with_own_corrections_is_within_2e_7,
    adam_is_right_at_step_1_and_at_step_10,
    a_zero_gradient_is_a_fixed_point,
    adam_finds_the_minimum_of_a_parabola,
    any_length_offset_and_settings_match_the_oracle,
    all_arrays_may_share_one_allocation,
    the_norm_the_clip_and_the_rate_chain_on_the_device,
    a_callers_graph_cannot_freeze_a_bias_correction,
    an_infinite_weight_stays_out_of_the_moments,
    the_helper_splits_what_no_buffer_holds,
];

fn matches(got: (Vec<f32>, Moments<Vec<f32>>), want: &Tensor, tolerance: f64) -> Result<()> {
    let (weights, moments) = got;
    close("weights", &weights, &want.weights, tolerance)?;
    close("exp_avg", &moments.exp_avg, &want.exp_avg, tolerance)?;
    close("exp_avg_sq", &moments.exp_avg_sq, &want.exp_avg_sq, tolerance)?;
    let max = moments.max_exp_avg_sq.unwrap_or_else(|| vec![0.0; weights.len()]);
    close("max_exp_avg_sq", &max, &want.max_exp_avg_sq, tolerance)
}

fn read(weights: &Buffer, moments: &Moments<Buffer>) -> Result<(Vec<f32>, Moments<Vec<f32>>)> {
    Ok((weights.read()?, Moments::new(moments.exp_avg.read()?, moments.exp_avg_sq.read()?)))
}

/// Weights, gradient and the two moments.
fn inputs(len: usize) -> [Vec<f32>; 4] {
    [uniform(1, len), uniform(2, len), uniform(3, len), squares(4, len)]
}

fn adamw_with_own_corrections_is_within_2e_7(device: &Device) -> Result<()> {
    let [w, g, m, v] = inputs(7175);
    let settings = AdamW::new().lr(2e-5).betas((0.9, 0.98)).eps(1e-6).weight_decay(0.01);
    let step = Step::corrections(1.0 / 1.9, 1.0 / 7.3).grad_scale(0.37);
    let got = adamw_run(device, &settings, &step, &w, &g, &Moments::new(&m, &v))?;
    let mut want = Tensor::with_moments(&w, &m, &v);
    want.update(&settings.into(), (1.0 / 1.9, 1.0 / 7.3), &g, 0.37);
    matches(got, &want, 2e-7)
}

fn adam_is_right_at_step_1_and_at_step_10(device: &Device) -> Result<()> {
    let [w, g, m, v] = inputs(1000);
    let settings = Settings { of: AdamW::new().lr(0.05).weight_decay(0.1), decoupled: false };
    for (step, moments) in [(1, Moments::zeros(1000)), (10, Moments::new(m, v))] {
        let got = adam_run(device, &settings.adam(), &Step::number(step), &w, &g, &moments)?;
        let mut want = Tensor::with_moments(&w, &moments.exp_avg, &moments.exp_avg_sq);
        want.update(&settings, settings.corrections(step), &g, 1.0);
        matches(got, &want, 1e-6)?;
    }
    Ok(())
}

fn a_zero_gradient_is_a_fixed_point(device: &Device) -> Result<()> {
    let w = uniform(1, 99);
    let zeros = Moments::zeros(99);
    let (weights, moments) =
        adam_run(device, &Adam::new(), &Step::number(1), &w, &[0.0; 99], &zeros)?;
    same_bits("weights", &weights, &w)?;
    same_bits("exp_avg", &moments.exp_avg, &zeros.exp_avg)?;
    same_bits("exp_avg_sq", &moments.exp_avg_sq, &zeros.exp_avg_sq)
}

fn adam_finds_the_minimum_of_a_parabola(device: &Device) -> Result<()> {
    let mut x = vec![0.0];
    let mut moments = Moments::zeros(1);
    for step in 1..=200 {
        let grad = [2.0 * (x[0] - 5.0)];
        (x, moments) =
            adam_run(device, &Adam::new().lr(0.1), &Step::number(step), &x, &grad, &moments)?;
    }
    expect((x[0] - 5.0).abs() <= 0.05, || format!("x is {}", x[0]))
}

pub fn settings() -> impl Strategy<Value = Settings> {
    let beta = || prop_oneof![Just(0.0), 0.5..0.9999];
    let numbers = (0.0..0.1, (beta(), beta()), 1e-3..1e-1, prop_oneof![Just(0.0), 0.0..0.3]);
    (numbers, any::<[bool; 3]>()).prop_map(
        |((lr, betas, eps, decay), [amsgrad, maximize, decoupled])| {
            let of = AdamW::new().lr(lr).betas(betas).eps(eps).weight_decay(decay);
            Settings { of: of.amsgrad(amsgrad).maximize(maximize), decoupled }
        },
    )
}

fn any_length_offset_and_settings_match_the_oracle(device: &Device) -> Result<()> {
    let strategy = (lengths(), offsets::<5>(), settings(), 1..100_000u64, -2.0..2.0);
    for_all(64, strategy, |(len, offsets, settings, number, grad_scale)| {
        let [w, g, m, v] = inputs(len);
        let max = squares(5, len);
        let place = |index: usize, values| Fenced::new(device, values, offsets[index]);
        let arrays = [place(0, &w)?, place(2, &m)?, place(3, &v)?, place(4, &max)?];
        let [weights, exp_avg, exp_avg_sq, running] = &arrays;
        let grad = Fenced::read_only(device, &g, offsets[1])?;

        let mut moments = Moments::new(exp_avg.view.clone(), exp_avg_sq.view.clone());
        moments.max_exp_avg_sq = settings.of.amsgrad.then(|| running.view.clone());
        let step = Step::number(number).grad_scale(grad_scale);
        if settings.decoupled {
            cubestep::adamw(&settings.of, &step, &weights.view, &grad.view, &moments)?;
        } else {
            cubestep::adam(&settings.adam(), &step, &weights.view, &grad.view, &moments)?;
        }

        let mut want = Tensor::with_moments(&w, &m, &v);
        want.max_exp_avg_sq = oracle::widen(&max);
        want.update(&settings, settings.corrections(number), &g, grad_scale);
        same_bits("grad", &grad.read()?, &g)?;
        let got = Moments::new(exp_avg.read()?, exp_avg_sq.read()?).max_exp_avg_sq(running.read()?);
        matches((weights.read()?, got), &want, 5e-6)
    })
}

fn all_arrays_may_share_one_allocation(device: &Device) -> Result<()> {
    for len in [5001, 8192] {
        let [w, g, m, v] = inputs(len);
        let slab = Buffer::from_slice(device, &[&w[..], &g, &m, &v, &[0.01]].concat())?;
        let part = |index: usize| slab.slice(index * len..(index + 1) * len);
        let moments = Moments::new(part(2)?, part(3)?);
        let step = Step::number(3).lr_from(&slab.slice(4 * len..)?);
        cubestep::adamw(&AdamW::new(), &step, &part(0)?, &part(1)?, &moments)?;

        let mut want = Tensor::with_moments(&w, &m, &v);
        let settings = AdamW::new().lr(0.01).into();
        want.step = 2;
        want.advance(&settings, &g, 1.0);
        matches(read(&part(0)?, &moments)?, &want, 1e-6)?;
        same_bits("grad", &part(1)?.read()?, &g)?;
    }
    Ok(())
}

fn the_norm_the_clip_and_the_rate_chain_on_the_device(device: &Device) -> Result<()> {
    let [w, g, m, v] = inputs(5000);
    for max_norm in [0.0, 1.5, 1e6, f64::INFINITY] {
        let upload = |values: &[f32]| Buffer::from_slice(device, values);
        let weights = upload(&w)?;
        let grad = upload(&g)?;
        let scalars = upload(&[0.0, 0.0, 0.03])?;
        let moments = Moments::new(upload(&m)?, upload(&v)?);
        let norm = scalars.slice(..1)?;
        let factor = scalars.slice(1..2)?;
        let lr = scalars.slice(2..)?;
        cubestep::norm(&grad, &norm)?;
        cubestep::clip_factor(&norm, max_norm, &factor)?;
        let step = Step::number(1).grad_scale(8.0).grad_scale_from(&factor).lr_from(&lr);
        cubestep::adamw(&AdamW::new(), &step, &weights, &grad, &moments)?;

        let mut want = Tensor::with_moments(&w, &m, &v);
        let factor = oracle::clip_factor(oracle::sumsq(&g).sqrt(), max_norm);
        want.advance(&AdamW::new().lr(0.03).into(), &g, 8.0 * factor);
        matches(read(&weights, &moments)?, &want, 2e-6)?;
    }
    Ok(())
}

fn a_callers_graph_cannot_freeze_a_bias_correction(device: &Device) -> Result<()> {
    // So late a step has corrections of 1, which every replay may repeat.
    const LATE: u64 = 1_000_000;
    let client = device.client();
    let [w, g, m, v] = inputs(100);
    let upload = |values: &[f32]| Buffer::from_slice(device, values);
    let weights = upload(&w)?;
    let grad = upload(&g)?;
    let moments = Moments::new(upload(&m)?, upload(&v)?);
    let step = |step: Step| cubestep::adamw(&AdamW::new(), &step, &weights, &grad, &moments);

    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    equal("whether the device captures", captures, has_graphs(device))?;
    step(Step::number(LATE))?;
    if captures {
        let warm_up = step(Step::number(1));
        client.start_capture()?;
        let early = [warm_up, step(Step::number(2)), step(Step::corrections(1.0, 0.5))];
        let uncorrected = step(Step::corrections(1.0, 1.0));
        let graph = client.stop_capture()?;
        uncorrected?;
        for outcome in early {
            refused(outcome, "every replay would repeat this step's correction")?;
        }
        // SAFETY: the graph's buffers are alive.
        unsafe { graph.replay() }?;
    } else {
        step(Step::corrections(1.0, 1.0))?;
    }

    let mut want = Tensor::with_moments(&w, &m, &v);
    want.step = LATE;
    for _ in 0..2 {
        want.advance(&AdamW::new().into(), &g, 1.0);
    }
    matches(read(&weights, &moments)?, &want, 2e-6)
}

fn an_infinite_weight_stays_out_of_the_moments(device: &Device) -> Result<()> {
    let (w, g) = ([f32::NEG_INFINITY, 1.0], [0.5, 0.5]);
    let got = adamw_run(device, &AdamW::new(), &Step::number(1), &w, &g, &Moments::zeros(2))?;
    let mut want = Tensor::new(&w);
    want.advance(&AdamW::new().into(), &g, 1.0);
    matches(got, &want, 1e-6)
}

fn the_helper_splits_what_no_buffer_holds(device: &Device) -> Result<()> {
    let [w, g, m, v] = inputs(40_001);
    let settings = AdamW::new().lr(0.01).amsgrad(true);
    let moments = Moments::new(m.clone(), v.clone()).max_exp_avg_sq(vec![0.0; w.len()]);
    let got = adamw_run(&smallest(device)?, &settings, &Step::number(1), &w, &g, &moments)?;
    let mut want = Tensor::with_moments(&w, &m, &v);
    want.advance(&settings.into(), &g, 1.0);
    matches(got, &want, 1e-6)
}
