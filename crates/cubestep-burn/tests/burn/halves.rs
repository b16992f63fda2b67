//! Parameters and gradients of 16 bits, and the choices of precision.

use anyhow::{Result, ensure};
use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use cubestep::{Buffer, MomentType, Parameter, Precision, Rounding};
use cubestep_burn::{AdamW, Config, Error, Options};
use cubestep_tests::compare::{equal, same_bits};
use cubestep_tests::data::uniform;
use cubestep_tests::halves::rounded;

use super::{Case, is_cuda, list, values};

pub const CASES: &[Case] =
    list![half_parameters_step_as_in_cubestep_itself, bf16_is_refused_only_under_wgsl];

const SHAPES: [[usize; 2]; 3] = [[7, 13], [65, 65], [4, 8]];

/// With each 16-bit type that Burn has here: an odd matrix, a transposed one, and one that stays f32.
fn half_parameters_step_as_in_cubestep_itself(device: &Device) -> Result<()> {
    let types = [(DType::F16, cubestep::DType::F16), (DType::BF16, cubestep::DType::Bf16)];
    // Burn claims bf16 wherever it could compile SPIR-V, and these tests run wgpu from WGSL.
    for half in types.into_iter().take(if is_cuda(device) { 2 } else { 1 }) {
        for rounding in [Rounding::MasterWeights, Rounding::Stochastic] {
            let precision = Precision::new().rounding(rounding).moments(MomentType::Block8);
            compare(device, [half, half, (DType::F32, cubestep::DType::F32)], precision)?;
        }
    }
    Ok(())
}

fn bf16_is_refused_only_under_wgsl(device: &Device) -> Result<()> {
    // An empty tensor takes no kernel to make.
    let weights = Tensor::<1>::empty([4], (device, DType::BF16));
    let outcome = Config::new(AdamW::new()).init(&vec![Param::from_tensor(weights)]);
    if is_cuda(device) {
        outcome?;
    } else {
        ensure!(matches!(outcome, Err(Error::NoBf16(path)) if path == "0"), "bf16 was accepted");
    }
    Ok(())
}

fn compare(
    device: &Device,
    types: [(DType, cubestep::DType); 3],
    precision: Precision,
) -> Result<()> {
    let numbers = |i: usize, seed| rounded(types[i].1, &uniform(seed, SHAPES[i].iter().product()));
    let tensor = |i: usize, seed| {
        let data = TensorData::new(numbers(i, seed), SHAPES[i]);
        let tensor = Tensor::<2>::from_data(data, device).inner().cast(types[i].0);
        if i == 1 { (tensor.transpose() * 1.0).transpose() } else { tensor }
    };
    let rule = AdamW::new().lr(1e-4);
    let options = Options::new().max_grad_norm(1.0).seed(5);
    let small = Precision::new().moments(MomentType::Bf16).f32_below(0);
    let mut model: Vec<_> =
        (0..3).map(|i| Param::from_tensor(Tensor::from_inner(tensor(i, 0)))).collect();
    let mut optim = Config::new(rule)
        .options(options.precision(precision))
        .group("small", rule, |parameter| parameter.path() == "2")
        .precision("small", small)
        .init(&model)?;

    let ours = optim.inner().device().clone();
    let mut plain = cubestep::Optimizer::new(&ours, rule, options.precision(precision))?;
    plain.add_group("small", rule)?;
    plain.set_precision("small", small)?;
    let start = [0, 1, 2].map(|i| numbers(i, 0));
    let owned = |i: usize| Parameter::owned(&i.to_string(), &start[i]).dtype(types[i].1);
    plain.add([owned(0), owned(1), owned(2).group("small")])?;

    for seed in 1..=4 {
        let mut grads = GradientsParams::new();
        (0..3).for_each(|i| grads.register(model[i].id, tensor(i, seed)));
        model = optim.step(1e-4, model, grads);
        let grads = (0..3).map(|i| Buffer::from_f32(&ours, types[i].1, &numbers(i, seed)));
        plain.step(&grads.collect::<Result<Vec<_>, _>>()?)?;
    }
    optim.report()?;
    for (i, param) in model.iter().enumerate() {
        let name = i.to_string();
        let weights = values(&param.val());
        equal("the type", param.val().dtype(), types[i].0)?;
        ensure!(weights != start[i], "the weights did not move");
        same_bits("the weights", &weights, &plain.weights(&name)?.read_f32()?)?;
        same_bits(
            "exp_avg",
            &optim.inner().read(&name, "exp_avg", ..)?,
            &plain.read(&name, "exp_avg", ..)?,
        )?;
    }
    Ok(())
}
