//! An optimizer with 16-bit weights and gradients, and with 16-bit or 8-bit moments.

use std::collections::BTreeMap;

use crate::examples::lion::Lion;
use anyhow::Result;
use cubestep::{
    AdamW, Buffer, DType, Device, LossScale, MomentType, Optimizer, Options, Parameter, Precision,
    TILE,
};

use super::choices::{Choice, HALF, LEAST, LENGTHS, MASTER, PLAIN, for_each};
use super::model::{default_settings, name, same_state, snapshot};
use super::smallest;
use crate::compare::{close, equal, expect, refused, relatively_close, same_bits};
use crate::data::uniform;
use crate::halves::rounded;
use crate::oracle::{self, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    each_choice_rounds_the_f32_step,
    each_choice_clips_skips_and_unscales,
    each_choice_replays_and_resumes_to_the_bit,
    one_model_mixes_types_and_groups,
    many_separate_gradients_take_few_bytes_too,
    adopted_neighbours_may_share_words,
    a_weight_that_is_set_from_outside_replaces_its_master,
    checkpoints_move_between_precisions,
    the_master_of_the_callers_weights_is_saved,
    half_gradients_accumulate_in_f32,
    a_users_rule_takes_8_bits,
    the_footprint_is_the_bytes_of_the_arrays,
    what_is_not_supported_is_refused,
];

fn each_choice_rounds_the_f32_step(device: &Device) -> Result<()> {
    for_each(|choice| {
        let mut optimizer = choice.build(device, Options::new(), &LENGTHS)?;
        (0..4).try_for_each(|seed| {
            let grads = choice.grads(&optimizer, seed)?;
            choice.checked_step(&mut optimizer, &grads, 1.0)
        })
    })
}

fn each_choice_clips_skips_and_unscales(device: &Device) -> Result<()> {
    for_each(|choice| {
        let options = Options::new().max_grad_norm(1.0).loss_scale(LossScale::Fixed(4.0));
        let mut optimizer = choice.build(device, options, &LENGTHS)?;
        let mut grads = choice.grads(&optimizer, 0)?;
        let values = grads.iter().map(Buffer::read_f32).collect::<Result<Vec<_>, _>>()?.concat();
        let norm = oracle::sumsq(&values).sqrt() / 4.0;
        choice.checked_step(&mut optimizer, &grads, oracle::clip_factor(norm, 1.0) / 4.0)?;
        relatively_close("the norm", optimizer.report()?.norm.as_slice(), &[norm], 2e-6)?;

        let before = snapshot(&optimizer)?;
        for bad in [f32::INFINITY, f32::NAN] {
            grads[1] = Buffer::from_f32(device, choice.grad, &[bad])?;
            optimizer.step(&grads)?;
            equal("the tensors that are not finite", optimizer.report()?.nonfinite, vec![name(1)])?;
        }
        same_bits("the state", &snapshot(&optimizer)?, &before)
    })
}

fn each_choice_replays_and_resumes_to_the_bit(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let options = Options::new().max_grad_norm(1.0).seed(3);
    for_each(|choice| {
        let mut unbroken = choice.build(device, options, &LENGTHS)?;
        choice.train(&mut unbroken, 0..3)?;
        unbroken.save(&file, &BTreeMap::new())?;

        let mut resumed = choice.build(device, options, &LENGTHS)?;
        choice.train(&mut resumed, 8..9)?;
        resumed.load(&file)?;
        same_state(&resumed, &unbroken)?;
        let grads = choice.grads(&resumed, 3)?;
        let recording = resumed.record(&grads)?;
        for _ in 0..3 {
            unbroken.step(&grads)?;
            resumed.replay(&recording)?;
        }
        same_state(&resumed, &unbroken)
    })
}

fn one_model_mixes_types_and_groups(device: &Device) -> Result<()> {
    let choices = [LEAST, PLAIN, MASTER, HALF, Choice { weights: DType::F32, ..MASTER }];
    let mut mixed = Optimizer::new(device, default_settings(), Options::new())?;
    let start = uniform(0, 5000);
    let tensor = |i: usize| Parameter::owned(&name(i), &start).dtype(choices[i].weights);
    let groups = ["a", "b", "c", "d", "e"];
    for (group, choice) in groups.iter().zip(choices) {
        mixed.add_group(group, default_settings())?;
        mixed.set_precision(group, choice.precision())?;
    }
    mixed.add((0..5).map(|i| tensor(i).group(groups[i])))?;
    let grads =
        choices.iter().map(|choice| Buffer::from_f32(device, choice.grad, &uniform(1, 5000)));
    let grads = grads.collect::<Result<Vec<_>, _>>()?;
    mixed.step(&grads)?;
    for (i, choice) in choices.iter().enumerate() {
        let mut alone = choice.empty(device, Options::new())?;
        alone.add([tensor(i)])?;
        alone.step([&grads[i]])?;
        for array in ["weights", "exp_avg", "exp_avg_sq"] {
            same_bits(array, &mixed.read(&name(i), array, ..)?, &alone.read(&name(i), array, ..)?)?;
        }
    }
    Ok(())
}

fn many_separate_gradients_take_few_bytes_too(device: &Device) -> Result<()> {
    let lengths: Vec<_> = (0..40).map(|i| 1 + 131 * i).collect();
    [HALF, LEAST].into_iter().try_for_each(|choice| {
        let mut optimizer = choice.build(device, Options::new(), &lengths)?;
        let grads = choice.grads(&optimizer, 0)?;
        (0..2).try_for_each(|_| choice.checked_step(&mut optimizer, &grads, 1.0))
    })
}

fn adopted_neighbours_may_share_words(device: &Device) -> Result<()> {
    let ranges = [1..4, 4..5, 5..5006, 5006..5008, 5008..14_001, 14_002..20_000, 20_000..20_001];
    for choice in [MASTER, LEAST] {
        let start = rounded(choice.weights, &uniform(0, 20_003));
        let slab = Buffer::from_f32(device, choice.weights, &start)?;
        let mut optimizer = choice.empty(device, Options::new())?;
        let views =
            ranges.iter().map(|range| slab.slice(range.clone())).collect::<Result<Vec<_>, _>>()?;
        optimizer
            .add(views.iter().enumerate().map(|(i, view)| Parameter::adopted(&name(i), view)))?;
        // The gradients lie in one allocation too, at other offsets.
        let flat = Buffer::from_f32(device, choice.grad, &uniform(1, 20_004))?;
        let grads = ranges.iter().map(|range| flat.slice(range.start + 3..range.end + 3));
        let grads = grads.collect::<Result<Vec<_>, _>>()?;
        (0..2).try_for_each(|_| choice.checked_step(&mut optimizer, &grads, 1.0))?;
        let end = slab.read_f32()?;
        let between = [0, 14_001, 20_001, 20_002];
        same_bits("what lies between", &between.map(|i| end[i]), &between.map(|i| start[i]))?;
    }
    Ok(())
}

fn a_weight_that_is_set_from_outside_replaces_its_master(device: &Device) -> Result<()> {
    let mut optimizer = MASTER.build(device, Options::new(), &[2000])?;
    let before = optimizer.read("t0", "weights", ..)?;
    same_bits("the master", &before, &uniform(0, 2000))?;
    optimizer.weights("t0")?.slice(5..1500)?.fill(cubestep::half::bf16::from_f32(7.0))?;
    let want = [&before[..5], &[7.0; 1495], &before[1500..]].concat();
    same_bits("the weights", &optimizer.read("t0", "weights", ..)?, &want)?;
    let grads = MASTER.grads(&optimizer, 0)?;
    MASTER.checked_step(&mut optimizer, &grads, 1.0)
}

fn checkpoints_move_between_precisions(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let mut exact = PLAIN.build(device, Options::new(), &LENGTHS)?;
    PLAIN.train(&mut exact, 0..2)?;
    for_each(|choice| {
        exact.save(&file, &BTreeMap::new())?;
        let mut narrow = choice.build(device, Options::new(), &LENGTHS)?;
        narrow.load(&file)?;
        let get = |optimizer: &Optimizer, array| optimizer.read("t0", array, ..);
        let weights = get(&exact, "weights")?;
        same_bits(
            "the weights",
            &narrow.weights("t0")?.read_f32()?,
            &rounded(choice.weights, &weights),
        )?;
        // Half the spacing of the 8-bit code.
        close("exp_avg", &get(&narrow, "exp_avg")?, &widen(&get(&exact, "exp_avg")?), 0.0625)?;
        relatively_close(
            "exp_avg_sq",
            &get(&narrow, "exp_avg_sq")?,
            &widen(&get(&exact, "exp_avg_sq")?),
            0.0625,
        )?;
        let grads = choice.grads(&narrow, 2)?;
        choice.checked_step(&mut narrow, &grads, 1.0)?;

        narrow.save(&file, &BTreeMap::new())?;
        let mut wide = PLAIN.build(device, Options::new(), &LENGTHS)?;
        wide.load(&file)?;
        same_state(&wide, &narrow)
    })
}

fn the_master_of_the_callers_weights_is_saved(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let start = rounded(DType::Bf16, &uniform(0, 3001));
    let lent = || -> Result<_> {
        let mut optimizer = MASTER.empty(device, Options::new())?;
        optimizer.add([Parameter::lent("t0", 3001).dtype(DType::Bf16)])?;
        Ok(optimizer)
    };
    let adopted = |dtype| -> Result<_> {
        let mut optimizer = MASTER.empty(device, Options::new())?;
        optimizer.add([Parameter::adopted("t0", &Buffer::from_f32(device, dtype, &start)?)])?;
        Ok(optimizer)
    };
    let mut unbroken = adopted(DType::Bf16)?;
    let mut first = lent()?;
    let mut second = lent()?;
    let weights = Buffer::from_f32(device, DType::Bf16, &start)?;
    let grads = MASTER.grads(&unbroken, 0)?;
    first.step_lent([Some((&weights, &grads[0]))])?;
    first.save(&file, &BTreeMap::new())?;
    second.load(&file)?;
    second.step_lent([Some((&weights, &grads[0]))])?;
    second.save(&file, &BTreeMap::new())?;
    (0..2).try_for_each(|_| unbroken.step(&grads))?;
    // The caller restores weights that were lent, and their master copy then gives them their low bits.
    let mut resumed = MASTER.empty(device, Options::new())?;
    resumed.add([Parameter::adopted("t0", &weights)])?;
    resumed.load(&file)?;
    same_state(&resumed, &unbroken)?;
    // The master copy of adopted weights replaces them.
    unbroken.save(&file, &BTreeMap::new())?;
    for dtype in [DType::Bf16, DType::F32] {
        let mut resumed = adopted(dtype)?;
        resumed.load(&file)?;
        same_state(&resumed, &unbroken)?;
    }

    // A file with no master leaves the weights, and the master starts again from them.
    adopted(DType::F32)?.save(&file, &BTreeMap::new())?;
    unbroken.load(&file)?;
    same_bits("the weights", &unbroken.read("t0", "weights", ..)?, &weights.read_f32()?)
}

fn half_gradients_accumulate_in_f32(device: &Device) -> Result<()> {
    let mut optimizer = LEAST.build(device, Options::new(), &LENGTHS)?;
    let mut slab = optimizer.gradient_slab()?;
    let mut sums: Vec<_> = LENGTHS.map(|len| vec![0.0; len]).into();
    for (seed, grad) in (0..).zip([DType::Bf16, DType::F16, DType::Bf16]) {
        let grads = Choice { grad, ..LEAST }.grads(&optimizer, seed)?;
        slab.add(&grads)?;
        for (sum, grad) in sums.iter_mut().zip(&grads) {
            sum.iter_mut().zip(grad.read_f32()?).for_each(|(sum, grad)| *sum += grad);
        }
    }
    slab.views()
        .iter()
        .zip(&sums)
        .try_for_each(|(view, sum)| same_bits("the sum", &view.read()?, sum))?;
    optimizer.set_grad_scale(0.25)?;
    LEAST.checked_step(&mut optimizer, slab.views(), 0.25)
}

fn a_users_rule_takes_8_bits(device: &Device) -> Result<()> {
    let lion = Lion { lr: 0.01, betas: (0.9, 0.99), weight_decay: 0.0 };
    let mut optimizer =
        Optimizer::new(device, lion.clone(), Options::new().precision(LEAST.precision()))?;
    optimizer.add([Parameter::zeros("w", 3000)])?;
    // Lion moves by the sign of its moment, so a zero among positive ones must stay zero.
    let grad: Vec<_> = (0..3000).map(|i| (i % 3) as f32).collect();
    let mut weights = vec![0.0; 3000];
    let mut exp_avg = vec![0.0; 3000];
    for _ in 0..2 {
        optimizer.step([&Buffer::from_slice(device, &grad)?])?;
        oracle::lion(&lion, &mut weights, &mut exp_avg, &widen(&grad));
    }
    close("weights", &optimizer.read("w", "weights", ..)?, &weights, 1e-6)?;
    relatively_close("exp_avg", &optimizer.read("w", "exp_avg", ..)?, &exp_avg, 0.2)
}

fn the_footprint_is_the_bytes_of_the_arrays(device: &Device) -> Result<()> {
    let len = 64 * TILE;
    for (choice, want) in [
        (PLAIN, [4.0, 0.0, 8.0]),
        (MASTER, [2.0, 4.0, 8.0]),
        (HALF, [2.0, 0.0, 4.0]),
        (LEAST, [2.0, 0.0, 2.125]),
    ] {
        let mut optimizer = choice.build(device, Options::new(), &[len])?;
        choice.train(&mut optimizer, 0..1)?;
        let held = optimizer.footprint();
        let each =
            [held.weights, held.master_weights, held.state].map(|bytes| bytes as f64 / len as f64);
        equal("the bytes for an element", each, want)?;
        expect(held.other > 0 && held.other < held.total() / 100, || format!("{held:?}"))?;
    }
    // By the whole tensor's length, so that its shards agree.
    let precision = Precision::new().moments(MomentType::Bf16).f32_below(2 * TILE);
    for (total, want) in [(2 * TILE - 1, 8), (2 * TILE, 4)] {
        let mut optimizer =
            Optimizer::new(device, AdamW::new(), Options::new().precision(precision))?;
        optimizer.add([Parameter::zeros("w", TILE).range_of(0, total)])?;
        equal("the bytes of state", optimizer.footprint().state, want * TILE as u64)?;
    }
    Ok(())
}

fn what_is_not_supported_is_refused(device: &Device) -> Result<()> {
    let amsgrad = AdamW::new().amsgrad(true);
    let group = Optimizer::DEFAULT_GROUP;
    let message = "\"max_exp_avg_sq\"], cannot be used with 8-bit moments";
    refused(Optimizer::new(device, amsgrad, Options::new().precision(LEAST.precision())), message)?;
    let mut optimizer = Optimizer::new(&smallest(device)?, amsgrad, Options::new())?;
    refused(optimizer.set_precision(group, LEAST.precision()), message)?;
    let half = Parameter::zeros("w", 4).dtype(DType::Bf16);
    refused(optimizer.add([half]), "add: the number of state arrays is 4, and the limit is 3")?;
    refused(optimizer.add([Parameter::zeros("w", 4).dtype(DType::U32)]), "\"w\" holds u32")?;
    let buffer = Buffer::zeros(optimizer.device(), 4)?;
    refused(
        optimizer.add([Parameter::adopted("w", &buffer).dtype(DType::F16)]),
        "holds f32, not f16",
    )?;

    optimizer.set_precision(group, HALF.precision())?;
    optimizer.add([Parameter::lent("w", 4).dtype(DType::Bf16)])?;
    refused(optimizer.set_precision(group, Precision::new()), "which has \"w\", is not expected")?;
    refused(
        optimizer.step_lent([Some((&buffer, &Buffer::zeros(device, 4)?))]),
        "holds f32, not bf16",
    )
}
