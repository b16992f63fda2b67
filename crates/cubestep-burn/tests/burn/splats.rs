//! Packed Adam on Burn's tensors.

use anyhow::{Result, ensure};
use burn::prelude::*;
use cubestep_burn::PackedAdam;
use cubestep_burn::cubestep::packed::{Attribute, Rows, Settings};
use cubestep_tests::compare::{close, refused, same_bits};
use cubestep_tests::oracle::widen;

use super::{Case, fails, list, random, values};

pub const CASES: &[Case] = list![
    a_scene_that_grows_and_is_pruned_matches_plain_adam,
    a_scene_step_leaves_clones_and_refused_weights_alone,
];

const LR: f64 = 0.05;

/// Adam on one attribute, in Burn's own operations.
struct Plain {
    weights: Tensor<2>,
    m: Tensor<2>,
    v: Tensor<2>,
    steps: i32,
}

impl Plain {
    fn new(weights: &Tensor<2>, v_columns: usize) -> Self {
        let weights = weights.clone().without_autodiff();
        let v = Tensor::zeros([weights.dims()[0], v_columns], &weights.device());
        Self { m: weights.zeros_like(), v, weights, steps: 0 }
    }

    fn step(&mut self, grad: Tensor<2>, visible: Tensor<1, Bool>) {
        self.steps += 1;
        let squares = grad.clone() * grad.clone();
        let squares = if self.v.dims()[1] == 1 { squares.mean_dim(1) } else { squares };
        let (m, v) = (self.m.clone() * 0.9 + grad * 0.1, self.v.clone() * 0.999 + squares * 0.001);
        let root = (v.clone() / (1.0 - 0.999f64.powi(self.steps))).sqrt() + 1e-8;
        let weights =
            self.weights.clone() - m.clone() / root * (LR / (1.0 - 0.9f64.powi(self.steps)));
        for (old, new) in [(&mut self.weights, weights), (&mut self.m, m), (&mut self.v, v)] {
            let seen = visible.clone().unsqueeze_dim::<2>(1).expand(old.dims());
            *old = old.clone().mask_where(seen, new);
        }
    }

    fn densify(&mut self, kept: &Tensor<1, Int>, parents: &Tensor<1, Int>) {
        for (array, share) in [(&mut self.weights, 1.0), (&mut self.m, 0.0), (&mut self.v, 0.0)] {
            let pick = |rows: &Tensor<1, Int>| array.clone().select(0, rows.clone());
            *array = Tensor::cat(vec![pick(kept), pick(parents) * share], 0);
        }
    }
}

fn scene(device: &Device, rows: usize) -> Result<(PackedAdam, [Tensor<2>; 2])> {
    let attributes =
        [Attribute::lent("means", 3), Attribute::lent("sh", 9).second_moment_per_row()];
    let adam = PackedAdam::new(device, &Settings::plain(LR), rows, attributes)?;
    Ok((adam, [3, 9].map(|columns| random(columns as u64, [rows, columns], device).require_grad())))
}

fn a_scene_that_grows_and_is_pruned_matches_plain_adam(device: &Device) -> Result<()> {
    let (mut adam, mut scene) = scene(device, 50)?;
    let mut plain = [Plain::new(&scene[0], 3), Plain::new(&scene[1], 1)];
    let inner = plain[0].weights.device();
    for step in 1..=9u64 {
        let rows = scene[0].dims()[0];
        let errors = scene
            .clone()
            .map(|own| (own.clone() - random(step, own.dims(), device) * 3.0).square().sum());
        // The colours join at the third step.
        let grads = errors
            .into_iter()
            .take(if step < 3 { 1 } else { 2 })
            .reduce(|a, b| a + b)
            .map(|loss| loss.backward());
        let grads = scene.each_ref().map(|own| own.grad(grads.as_ref()?));
        let visible = random(step, [rows], &inner).greater_elem(-0.5);
        for (plain, grad) in plain.iter_mut().zip(&grads) {
            grad.iter().for_each(|grad| plain.step(grad.clone(), visible.clone()));
        }
        let outcome;
        (scene, outcome) = adam.step(scene, grads, Some(visible));
        outcome?;

        if step == 4 {
            let moved = random(0, [rows], &inner).greater_elem(0.0);
            let mask = adam.mask(moved.clone())?;
            adam.inner().reset_moments_where(..3, &mask)?;
            let kept = moved.bool_not().float().unsqueeze_dim::<2>(1);
            (plain[0].m, plain[0].v) =
                (plain[0].m.clone() * kept.clone(), plain[0].v.clone() * kept);
        } else if step % 3 == 0 {
            let kept = Tensor::arange(7..rows as i64, &inner);
            let parents = Tensor::arange_step(0..rows as i64, 2, &inner);
            let keep = adam.row_numbers(kept.clone())?;
            let spawn = adam.row_numbers(parents.clone().cast(burn::tensor::DType::U32))?;
            adam.inner().densify(&[Rows::Keep(&keep), Rows::Spawn(&spawn)])?;
            let picks = Tensor::cat(vec![kept.clone(), parents.clone()], 0);
            scene = scene.map(|own| {
                Tensor::from_inner(own.without_autodiff().select(0, picks.clone())).require_grad()
            });
            plain.iter_mut().for_each(|plain| plain.densify(&kept, &parents));
        }
    }
    ensure!(
        (plain[0].steps, plain[1].steps, adam.inner().rows()) == (9, 7, 136),
        "the run was not as planned"
    );
    for ((name, got), want) in ["means", "sh"].into_iter().zip(&scene).zip(&plain) {
        close(name, &values(got), &widen(&values(&want.weights)), 1e-5)?;
        close("exp_avg", &adam.inner().read(name, "exp_avg")?, &widen(&values(&want.m)), 1e-5)?;
        close(
            "exp_avg_sq",
            &adam.inner().read(name, "exp_avg_sq")?,
            &widen(&values(&want.v)),
            1e-5,
        )?;
    }
    Ok(())
}

fn a_scene_step_leaves_clones_and_refused_weights_alone(device: &Device) -> Result<()> {
    let (mut adam, [means, sh]) = scene(device, 3)?;
    let clone = means.clone();
    let before = values(&means);
    let ones = |weights: &Tensor<2>| Some(weights.clone().without_autodiff().ones_like());

    let grads = [ones(&sh), ones(&means)];
    let ([sh, means], swapped) = adam.step([sh, means], grads, None);
    fails(swapped, "\"means\" has 27 elements")?;
    let turned = sh.clone().transpose().detach().require_grad();
    let ([means, _], transposed) = adam.step([means, turned], [None, None], None);
    fails(transposed, "the scene has 3 rows")?;
    let ([means, _], derived) = adam.step([means, sh.clone() * 2.0], [None, None], None);
    fails(derived, "\"sh\" is not an autodiff leaf")?;
    same_bits("the refused weights", &values(&means), &before)?;
    let negative = adam.row_numbers(Tensor::from_ints([-1], device))?;
    refused(adam.inner().densify(&[Rows::Keep(&negative)]), "must be below 3")?;

    let grads = [ones(&means), None];
    let ([means, _], outcome) = adam.step([means, sh], grads, None);
    outcome?;
    ensure!(means.is_require_grad(), "the weights are no longer tracked");
    close(
        "the weights",
        &values(&means),
        &widen(&before).iter().map(|w| w - LR).collect::<Vec<_>>(),
        1e-6,
    )?;
    same_bits("the clone", &values(&clone), &before)
}
