//! A split master: bf16 weights, and only their remainders beside them.

use anyhow::{Context, Result};
use cubestep::{
    Buffer, Checkpoint, DType, Device, LoadOptions, Optimizer, Options, Parameter, Precision,
    Rounding, SaveOptions, Sgd,
};

use crate::compare::{equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::halves::rounded;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    sixteen_more_bits_give_the_numbers_of_a_copy,
    eight_more_bits_keep_updates_below_their_own_spacing,
    a_written_weight_counts_within_half_a_spacing,
    a_checkpoint_moves_between_masters_for_any_holder,
    a_load_into_the_other_kind_of_master_keeps_a_tied_weight,
    f32_weights_load_a_split_master_exactly,
    swapped_averages_are_read_without_the_remainders,
    some_bytes_can_be_written_without_their_neighbours,
    f16_weights_and_the_master_of_lent_weights_are_refused,
];

const LEN: usize = 5003;
const MASTERS: [Rounding; 3] = [Rounding::MasterWeights, Rounding::Split, Rounding::Split8];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Holder {
    Owned,
    Adopted,
    Lent,
}

/// One bf16 tensor under plain descent at a rate of 1, which gives every device the same bits.
struct Run {
    optimizer: Optimizer,
    weights: Buffer,
    holder: Holder,
}

impl Run {
    fn new(device: &Device, rounding: Rounding, holder: Holder, values: &[f32]) -> Result<Self> {
        let options = Options::new().precision(Precision::new().rounding(rounding));
        let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), options)?;
        let mut weights = Buffer::from_f32(device, DType::Bf16, values)?;
        let parameter = match holder {
            Holder::Owned => Parameter::owned("w", values),
            Holder::Adopted => Parameter::adopted("w", &weights),
            Holder::Lent => Parameter::lent("w", values.len()),
        };
        optimizer.add([parameter.dtype(DType::Bf16)])?;
        if holder == Holder::Owned {
            weights = optimizer.weights("w")?.clone();
        }
        Ok(Self { optimizer, weights, holder })
    }

    fn step(&mut self, grad: &[f32]) -> Result<()> {
        let grad = Buffer::from_slice(self.optimizer.device(), grad)?;
        match self.holder {
            Holder::Lent => Ok(self.optimizer.step_lent([Some((&self.weights, &grad))])?),
            _ => Ok(self.optimizer.step([&grad])?),
        }
    }

    /// A new run on this run's weights and on its checkpoint.
    fn moved_to(&self, rounding: Rounding, options: &SaveOptions) -> Result<Self> {
        let mut other =
            Self::new(self.optimizer.device(), rounding, self.holder, &self.weights.read_f32()?)?;
        let bytes = self.optimizer.to_bytes(options)?;
        other.optimizer.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new())?;
        Ok(other)
    }

    /// The part of the master that the weights lack, to 8 bits. It takes the weights away by a step.
    fn into_remainders(mut self) -> Result<Vec<f32>> {
        self.step(&self.weights.read_f32()?)?;
        Ok(self.weights.read_f32()?)
    }
}

fn start() -> Vec<f32> {
    rounded(DType::Bf16, &uniform(0, LEN))
}

fn small(seed: u64) -> Vec<f32> {
    uniform(seed, LEN).iter().map(|value| value / 4096.0).collect()
}

fn sixteen_more_bits_give_the_numbers_of_a_copy(device: &Device) -> Result<()> {
    for holder in [Holder::Owned, Holder::Adopted] {
        let mut run = Run::new(device, Rounding::Split, holder, &start())?;
        let mut want = start();
        for seed in 1..9 {
            run.step(&small(seed))?;
            want.iter_mut().zip(small(seed)).for_each(|(want, grad)| *want -= grad);
        }
        same_bits("the master", &run.optimizer.read("w", "weights", ..)?, &want)?;
        // Setting the last bit moves a tie away from zero, and no other number across a tie.
        let untied: Vec<_> = want.iter().map(|want| f32::from_bits(want.to_bits() | 1)).collect();
        same_bits("the weights", &run.weights.read_f32()?, &rounded(DType::Bf16, &untied))?;
        equal("the bytes", run.optimizer.footprint().master_weights, 2 * LEN as u64)?;
    }
    Ok(())
}

fn eight_more_bits_keep_updates_below_their_own_spacing(device: &Device) -> Result<()> {
    const STEPS: usize = 100;
    let update = 2f32.powi(-19);
    let mut run = Run::new(device, Rounding::Split8, Holder::Owned, &[1.0; LEN])?;
    (0..STEPS).try_for_each(|_| run.step(&[-update; LEN]))?;
    let master = run.optimizer.read("w", "weights", ..)?;
    let mean = master.iter().map(|&own| f64::from(own - 1.0)).sum::<f64>() / LEN as f64;
    let share = mean / (STEPS as f64 * f64::from(update));
    expect((share - 1.0).abs() < 0.03, || format!("the weights moved {share} of the way"))?;
    equal("the bytes", run.optimizer.footprint().master_weights, LEN.next_multiple_of(4) as u64)
}

fn a_written_weight_counts_within_half_a_spacing(device: &Device) -> Result<()> {
    let written: Vec<_> =
        [0.0, -0.0, 1.0, -3.0, 1e-20, f32::INFINITY].into_iter().cycle().take(LEN).collect();
    let written = rounded(DType::Bf16, &written);
    for rounding in [Rounding::Split, Rounding::Split8] {
        let mut run = Run::new(device, rounding, Holder::Adopted, &start())?;
        run.step(&small(1))?;
        run.weights.write_f32(&written)?;
        run.step(&[0.0; LEN])?;
        for (got, want) in run.weights.read_f32()?.iter().zip(&written) {
            expect(got == want, || format!("{want:e} has become {got:e} under {rounding:?}"))?;
        }
    }
    Ok(())
}

fn a_checkpoint_moves_between_masters_for_any_holder(device: &Device) -> Result<()> {
    for holder in [Holder::Owned, Holder::Adopted, Holder::Lent] {
        for (from, options) in MASTERS.into_iter().zip([
            SaveOptions::new(),
            SaveOptions::new().compact(),
            SaveOptions::new(),
        ]) {
            let mut saved = Run::new(device, from, holder, &start())?;
            saved.step(&small(1))?;
            let weights = saved.weights.read_f32()?;
            let moved = MASTERS.map(|to| saved.moved_to(to, &options)?.into_remainders());
            let want = saved.into_remainders()?;
            for (to, got) in MASTERS.into_iter().zip(moved) {
                let case = || format!("{holder:?}, from {from:?} to {to:?}");
                let got = got.with_context(case)?;
                // Only 24 bits round. A tie of owned weights may change sides, since the load sets those weights too.
                let slack = if to == Rounding::Split8 { 2f32.powi(-14) } else { 2f32.powi(-22) };
                for ((got, want), weight) in got.iter().zip(&want).zip(&weights) {
                    let error = if holder == Holder::Owned && *got == -want {
                        0.0
                    } else {
                        (got - want).abs()
                    };
                    let allowed = slack * weight.abs() + want.abs() / 128.0;
                    expect(error <= allowed, || format!("{got:e}, not {want:e}: {}", case()))?;
                }
            }
        }
    }
    Ok(())
}

fn a_load_into_the_other_kind_of_master_keeps_a_tied_weight(device: &Device) -> Result<()> {
    let pairs =
        [(Rounding::MasterWeights, Rounding::Split), (Rounding::Split, Rounding::MasterWeights)];
    for (holder, (from, to)) in [Holder::Adopted, Holder::Lent]
        .into_iter()
        .flat_map(|holder| pairs.map(|pair| (holder, pair)))
    {
        let mut saved = Run::new(device, from, holder, &[1.0; 2])?;
        saved.step(&[-1.0 / 256.0; 2])?;
        let mut moved = saved.moved_to(to, &SaveOptions::new())?;
        same_bits("the weights", &moved.weights.read_f32()?, &saved.weights.read_f32()?)?;
        moved.step(&[1.0; 2])?;
        same_bits("the masters less 1", &moved.weights.read_f32()?, &[1.0 / 256.0; 2])?;
    }
    Ok(())
}

fn f32_weights_load_a_split_master_exactly(device: &Device) -> Result<()> {
    // Both lie halfway between two numbers of bf16.
    let ties = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0];
    let mut run = Run::new(device, Rounding::Split, Holder::Adopted, &[1.0; 2])?;
    run.step(&ties.map(|tie| 1.0 - tie))?;
    let bytes = run.optimizer.to_bytes(&SaveOptions::new())?;

    let weights = Buffer::from_slice(device, &run.weights.read_f32()?)?;
    let mut wide = Optimizer::new(device, Sgd::new(), Options::new())?;
    wide.add([Parameter::adopted("w", &weights)])?;
    wide.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new())?;
    same_bits("the weights", &weights.read::<f32>()?, &ties)
}

fn swapped_averages_are_read_without_the_remainders(device: &Device) -> Result<()> {
    let options = Options::new().precision(Precision::new().rounding(Rounding::Split));
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), options)?;
    optimizer.set_average(Optimizer::DEFAULT_GROUP, 0.5)?;
    optimizer.add([Parameter::owned("w", &start()).dtype(DType::Bf16)])?;
    for seed in 0..3 {
        optimizer.step([&Buffer::from_slice(device, &small(seed))?])?;
    }
    optimizer.swap_in_average()?;
    let held = optimizer.weights("w")?.read_f32()?;
    same_bits("the weights", &optimizer.read("w", "weights", ..)?, &held)
}

fn some_bytes_can_be_written_without_their_neighbours(device: &Device) -> Result<()> {
    let in_24_bits = |seed| {
        Vec::from_iter(uniform(seed, 23).iter().map(|own| f32::from_bits(own.to_bits() & !0xff)))
    };
    let mut want = in_24_bits(0);
    let mut run = Run::new(device, Rounding::Split8, Holder::Owned, &want)?;
    for (seed, range) in (1..).zip([1..2, 3..14, 4..8, 21..23, 5..7]) {
        want[range.clone()].copy_from_slice(&in_24_bits(seed)[range.clone()]);
        run.optimizer.write("w", "weights", range.start, &want[range])?;
        same_bits("the master", &run.optimizer.read("w", "weights", ..)?, &want)?;
    }
    same_bits("a range", &run.optimizer.read("w", "weights", 3..6)?, &want[3..6])
}

fn f16_weights_and_the_master_of_lent_weights_are_refused(device: &Device) -> Result<()> {
    let mut run = Run::new(device, Rounding::Split, Holder::Lent, &[1.0])?;
    refused(run.optimizer.add([Parameter::zeros("half", 1).dtype(DType::F16)]), "split master")?;
    refused(run.optimizer.read("w", "master_weights", ..), "is in its lent weights")
}
