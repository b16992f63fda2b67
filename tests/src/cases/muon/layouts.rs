//! Stacks of matrices, matrices in blocks, NorMuon and cautious decay.

use std::io::Cursor;

use anyhow::{Context, Result};
use cubestep::{
    AdamW, AdjustLr, Buffer, Checkpoint, DType, Device, LoadOptions, MomentType, Muon, Optimizer,
    Options, OutputAxis, Parameter, Precision, Recipe, SaveOptions,
};

use super::stepped;
use crate::cases::smallest;
use crate::compare::{close_in_norm, equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::oracle::{self, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    each_matrix_of_a_stack_and_each_block_steps_as_it_would_alone,
    normuon_follows_its_formula_on_each_kind_of_tensor,
    normuons_decay_rate_is_refused_where_it_would_have_no_effect,
    a_stack_in_slices_gets_the_same_bits,
    normuon_resumes_from_a_checkpoint_and_from_its_transpose,
    a_layout_that_is_not_said_or_does_not_fit_is_refused,
];

/// A tensor, and what is said of its matrices.
#[derive(Clone, Copy, Debug)]
struct Described {
    shape: &'static [usize],
    is_stack: bool,
    /// Empty for a matrix with no blocks.
    blocks: &'static [usize],
}

const fn stack(shape: &'static [usize], blocks: &'static [usize]) -> Described {
    Described { shape, is_stack: true, blocks }
}

const fn one_matrix(shape: &'static [usize], blocks: &'static [usize]) -> Described {
    Described { shape, is_stack: false, blocks }
}

/// A matrix of a tensor, and the oracle's state for it.
struct Alone {
    shape: [usize; 2],
    /// The indices in the tensor of its elements, and of its outputs.
    elements: Vec<usize>,
    outputs: std::ops::Range<usize>,
    state: oracle::MuonState,
}

impl Described {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn parameter<'a>(&self, name: &str, values: &'a [f32]) -> Parameter<'a> {
        let parameter = Parameter::owned(name, values).shape(self.shape);
        let parameter = if self.is_stack { parameter.stack() } else { parameter.filters() };
        if self.blocks.is_empty() { parameter } else { parameter.blocks(self.blocks) }
    }

    fn matrices(&self, axis: OutputAxis, weights: &[f32]) -> Vec<Alone> {
        let own = &self.shape[if self.is_stack { self.shape.len() - 2 } else { 0 }..];
        let len: usize = own.iter().product();
        let is_last = axis == OutputAxis::Last;
        let outputs = own[if is_last { own.len() - 1 } else { 0 }];
        let inputs = len / outputs;
        let output_of = |index: usize| {
            index / len * outputs + if is_last { index % outputs } else { index % len / inputs }
        };
        let blocks = if self.blocks.is_empty() { vec![outputs] } else { self.blocks.to_vec() };
        let mut first = 0;
        let each = blocks.repeat(self.len() / len).into_iter().map(|size| {
            let outputs = first..first + size;
            first += size;
            let elements: Vec<_> =
                (0..self.len()).filter(|&i| outputs.contains(&output_of(i))).collect();
            let state = oracle::MuonState::new(picked(&elements, weights));
            Alone {
                shape: if is_last { [inputs, size] } else { [size, inputs] },
                elements,
                outputs,
                state,
            }
        });
        each.collect()
    }
}

fn picked(indices: &[usize], values: &[f32]) -> Vec<f64> {
    indices.iter().map(|&index| values[index].into()).collect()
}

/// Takes three steps, of which the second is skipped, and compares each matrix with the oracle's.
fn check_steps(device: &Device, muon: &Muon, tensors: &[Described], tolerance: f64) -> Result<()> {
    let mut optimizer = Optimizer::new(device, muon.clone(), Options::new().skip_nonfinite())?;
    let small = |values: Vec<f32>| values.iter().map(|value| 0.1 * value).collect::<Vec<_>>();
    let starts: Vec<_> =
        (0..).zip(tensors).map(|(seed, own)| small(uniform(seed, own.len()))).collect();
    optimizer.add((0..tensors.len()).map(|i| tensors[i].parameter(&i.to_string(), &starts[i])))?;
    let mut wants: Vec<_> = tensors
        .iter()
        .zip(&starts)
        .map(|(own, start)| own.matrices(muon.output_axis, start))
        .collect();
    for step in 1..=3 {
        let mut grads: Vec<_> =
            (100 * step..).zip(tensors).map(|(seed, own)| uniform(seed, own.len())).collect();
        for (grad, matrices) in grads.iter_mut().zip(&mut wants) {
            // As if few tokens had reached this expert.
            matrices[0].elements.iter().for_each(|&index| grad[index] *= 1e-3);
            for matrix in matrices.iter_mut().filter(|_| step != 2) {
                matrix.state.step(muon, &matrix.shape, &picked(&matrix.elements, grad));
            }
        }
        if step == 2 {
            grads[0][0] = f32::NAN;
        }
        stepped(&mut optimizer, &grads)?;
    }
    for (index, matrices) in wants.iter().enumerate() {
        let weights = optimizer.read(&index.to_string(), "weights", ..)?;
        for (number, Alone { elements, outputs, state, .. }) in matrices.iter().enumerate() {
            let what = || format!("matrix {number} of {:?}", tensors[index]);
            let got: Vec<_> = elements.iter().map(|&element| weights[element]).collect();
            close_in_norm("the weights", &got, &state.weights, tolerance).with_context(what)?;
            if muon.normuon {
                let got = optimizer.read(&index.to_string(), "variance_neuron", outputs.clone())?;
                close_in_norm("the variances", &got, &state.variances, tolerance)
                    .with_context(what)?;
            }
        }
    }
    Ok(())
}

const OUTPUTS_FIRST: [Described; 7] = [
    stack(&[4, 32, 16], &[]),
    stack(&[4, 32, 16], &[]),
    stack(&[2, 3, 7, 45], &[]),
    one_matrix(&[104, 72], &[72, 16, 16]),
    stack(&[3, 26, 40], &[13, 13]),
    one_matrix(&[12, 5, 9], &[]),
    one_matrix(&[16, 40], &[]),
];

const OUTPUTS_LAST: [Described; 3] = [
    one_matrix(&[72, 104], &[72, 16, 16]),
    stack(&[3, 40, 26], &[13, 13]),
    one_matrix(&[5, 9, 12], &[]),
];

fn each_matrix_of_a_stack_and_each_block_steps_as_it_would_alone(device: &Device) -> Result<()> {
    let muon = Muon::new().lr(1.0).adjust_lr_fn(AdjustLr::SpectralUnclamped);
    check_steps(device, &muon, &OUTPUTS_FIRST, 0.01)?;
    check_steps(device, &muon.clone().output_axis(OutputAxis::Last), &OUTPUTS_LAST, 0.01)?;
    let exact = muon.matrix_instructions(false).weight_decay(0.5).cautious_weight_decay(true);
    check_steps(device, &exact, &OUTPUTS_FIRST, 1e-4)
}

fn normuon_follows_its_formula_on_each_kind_of_tensor(device: &Device) -> Result<()> {
    let muon = Muon::new().lr(1.0).normuon(true).normuon_beta2(0.8);
    check_steps(device, &muon, &OUTPUTS_FIRST, 0.01)?;
    let exact = muon.matrix_instructions(false);
    check_steps(device, &exact, &OUTPUTS_FIRST, 1e-4)?;
    check_steps(device, &exact.output_axis(OutputAxis::Last), &OUTPUTS_LAST, 1e-4)
}

/// The smallest device cannot hold these matrices at once, since each is padded to 32 elements.
/// Matrices of 9 elements never fill a tile, so they stay in the stage together.
fn a_stack_in_slices_gets_the_same_bits(device: &Device) -> Result<()> {
    check_slices(device, stack(&[1900, 2, 4], &[]))?;
    check_slices(device, stack(&[1800, 3, 3], &[1, 2]))
}

fn check_slices(device: &Device, tensor: Described) -> Result<()> {
    let grads = [uniform(1, tensor.len()), uniform(2, tensor.len())];
    let precision = Precision::new().moments(MomentType::Bf16).f32_below(0);
    let run = |device: &Device| {
        let muon = Muon::new().lr(0.1).normuon(true);
        let mut optimizer = Optimizer::new(device, muon, Options::new().precision(precision))?;
        optimizer
            .add(["a", "b"].map(|name| tensor.parameter(name, &grads[0]).dtype(DType::Bf16)))?;
        let grads = [&grads[0], &grads[1]].map(|grad| Buffer::from_slice(device, grad));
        let grads = grads.into_iter().collect::<Result<Vec<_>, _>>()?;
        optimizer.step(&grads)?;
        optimizer.step(&grads)?;
        let arrays = ["weights", "momentum_buffer", "variance_neuron"];
        let read = arrays.map(|array| optimizer.read("b", array, ..));
        anyhow::Ok(read.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    };
    same_bits("the arrays", &run(&smallest(device)?)?, &run(device)?)
}

fn normuons_decay_rate_is_refused_where_it_would_have_no_effect(device: &Device) -> Result<()> {
    let new = |muon| Optimizer::new(device, muon, Options::new());
    let only_the_rate = Muon::new().normuon_beta2(0.8);
    refused(new(only_the_rate.clone()), "add `normuon(true)`")?;
    refused(new(Muon::new())?.add_group("other", only_the_rate.clone()), "add `normuon(true)`")?;

    let mut optimizer = new(Muon::new().normuon(true).normuon_beta2(0.9))?;
    optimizer.add_group("inherits normuon", only_the_rate)?;
    Ok(optimizer.add_group("plain", Muon::new().normuon(false))?)
}

fn normuon_resumes_from_a_checkpoint_and_from_its_transpose(device: &Device) -> Result<()> {
    let muon = Muon::new().lr(0.1).normuon(true).matrix_instructions(false);
    let with = |muon: &Muon, shape: &[usize]| {
        let mut optimizer = Optimizer::new(device, muon.clone(), Options::new())?;
        optimizer.add([Parameter::zeros("w", 12 * 40).shape(shape)])?;
        anyhow::Ok(optimizer)
    };
    let grads = [uniform(1, 12 * 40)];
    let mut first = with(&muon, &[12, 40])?;
    stepped(&mut first, &[uniform(2, 12 * 40)])?;
    let mut bytes = Vec::new();
    first.save_to(Cursor::new(&mut bytes), &SaveOptions::new())?;
    let want = stepped(&mut first, &grads)?.remove(0);

    let open = || Checkpoint::from_reader(Cursor::new(&bytes));
    let mut resumed = with(&muon, &[12, 40])?;
    resumed.restore(&mut open()?, &LoadOptions::new())?;
    same_bits("the resumed weights", &stepped(&mut resumed, &grads)?[0], &want)?;

    let mut turned = with(&muon.clone().output_axis(OutputAxis::Last), &[40, 12])?;
    turned.restore(&mut open()?, &LoadOptions::new().keep_settings().transpose(|_| true))?;
    let got = stepped(&mut turned, &[oracle::transposed(&grads[0], 40)])?.remove(0);
    close_in_norm("the transposed weights", &oracle::transposed(&got, 12), &widen(&want), 1e-4)?;

    let mut plain = with(&muon.normuon(false), &[12, 40])?;
    refused(plain.restore(&mut open()?, &LoadOptions::new()), "variance_neuron")
}

fn a_layout_that_is_not_said_or_does_not_fit_is_refused(device: &Device) -> Result<()> {
    let recipe = Recipe::new(AdamW::new()).muon(Muon::new(), "head");
    let model = || {
        [
            Parameter::zeros("experts.weight", 24).shape(&[2, 3, 4]),
            Parameter::zeros("qkv.weight", 24).shape(&[6, 4]),
            Parameter::zeros("qkv.bias", 6).shape(&[6]),
            Parameter::zeros("head", 8).shape(&[2, 4]),
            Parameter::zeros("experts.bias", 6).shape(&[2, 1, 3]),
        ]
    };
    refused(recipe.init(device, model()), "a stack of matrices or as filters")?;
    let recipe = recipe.stacks("experts.*");
    refused(recipe.clone().stacks("qkv.*").init(device, model()), "too few axes for a stack")?;
    refused(recipe.clone().filters("conv.*").init(device, model()), "`filters`")?;
    for blocks in [&[2, 2][..], &[6, 0], &[], &[usize::MAX, 7]] {
        refused(recipe.clone().blocks("qkv.*", blocks).init(device, model()), "has 6 outputs")?;
    }

    let json = serde_json::to_string(&recipe.clone().blocks("qkv.*", &[4, 1, 1]))?;
    let mut optimizer = serde_json::from_str::<Recipe>(&json)?.init(device, model())?;
    let mut bytes = Vec::new();
    optimizer.save_to(Cursor::new(&mut bytes), &SaveOptions::new())?;
    let open = || Checkpoint::from_reader(Cursor::new(&bytes));
    let mut forgetful = recipe.init(device, model())?;
    refused(
        forgetful.restore(&mut open()?, &LoadOptions::new()),
        "was trained in blocks of [4, 1, 1]",
    )?;
    forgetful.restore(&mut open()?, &LoadOptions::new().keep_settings())?;

    let flattening = recipe
        .clone()
        .blocks("qkv.*", &[4, 1, 1])
        .filters("experts.weight")
        .init(device, model())?;
    bytes.clear();
    flattening.save_to(Cursor::new(&mut bytes), &SaveOptions::new())?;
    let mut flattened = Checkpoint::from_reader(Cursor::new(&bytes))?;
    refused(optimizer.restore(&mut flattened, &LoadOptions::new()), "was trained as filters")?;

    let overview = optimizer.overview();
    equal("the rule of the experts' bias", overview.tensors[4].rule, "adamw")?;
    equal("the bias's blocks", overview.tensors[2].layout.blocks.clone(), None)?;
    let table = overview.to_string();
    let is_shown =
        table.contains("[2, 3, 4] as a stack") && table.contains("[6, 4] in blocks of [4, 1, 1]");
    expect(is_shown, || format!("the overview is {table}"))
}
