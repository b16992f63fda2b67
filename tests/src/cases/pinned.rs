//! The bits of the rounding noise and of the 8-bit codes, as release 0.1.0 gave them.
//!
//! A resumed run depends on both, so a digest here changes only where a fault cannot be mended otherwise.
//! The two digests of `exp_avg_sq with zeros`, and that of `exp_avg with zeros`, are not the release's: some of
//! their zeros lie beside a spike, which puts a block on the coarse grid.
//!
//! Every product in these steps is exact in f32. So it does not matter whether a backend fuses a product
//! with a sum, and all backends have the same digests.

use anyhow::Result;
use cubestep::{AdamW, Buffer, DType, Device, MomentType, Optimizer, Options, Parameter};
use cubestep::{Precision, Rounding, Rule, Sgd, TILE};

use crate::compare::{equal, expect};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    bf16_weights_keep_their_noise,
    f16_weights_keep_their_noise,
    bf16_moments_keep_their_noise,
    the_kernel_keeps_its_codes,
    the_kernel_keeps_its_codes_for_zeros_and_below_the_window,
    the_host_keeps_its_codes,
];

/// The length of every tensor: two tiles, a burst, and a part of a burst that ends within a word.
const LEN: usize = 2 * TILE + 1024 + 301;
/// A block of 8-bit codes lies within one run of this many elements.
const BURST: usize = 1024;

/// All that the noise depends on.
#[derive(Clone, Copy, Debug)]
struct Key {
    seed: u64,
    name: &'static str,
    steps_before: u32,
    /// Where the tensor's shard begins.
    start: u64,
}

const FIRST: Key = Key { seed: 0, name: "w", steps_before: 0, start: 0 };

/// Each differs from the first in one thing.
const KEYS: [Key; 7] = [
    FIRST,
    Key { seed: 1, ..FIRST },
    Key { seed: 0xfedc_ba98_7654_3210, ..FIRST },
    Key { name: "layers.11.häuser", ..FIRST },
    Key { steps_before: 3_000_000_000, ..FIRST },
    Key { start: 3 * TILE as u64, ..FIRST },
    Key { start: 1 << 35, ..FIRST },
];

/// `len` numbers of either sign and of 11 significant bits, from `2^least` to below `2^(least + binades)`.
///
/// They come from SplitMix64, and not from a library whose stream may change with its version.
pub fn numbers(seed: u64, len: usize, least: i32, binades: u32) -> Vec<f32> {
    let number = |index: u64| {
        let x = (seed << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let exponent = (127 + least) as u32 + (x >> 16) as u16 as u32 % binades;
        f32::from_bits((x >> 32) as u32 & 0x807f_e000 | exponent << 23)
    };
    (1..=len as u64).map(number).collect()
}

/// Numbers that span `binades` within each block, in a window that moves from burst to burst.
fn in_windows(seed: u64, binades: u32) -> Vec<f32> {
    let burst = |index: usize| {
        let top = [0, 20, -6, 7][index % 4];
        numbers(100 * seed + index as u64, BURST, top - binades as i32, binades)
    };
    (0..).flat_map(burst).take(LEN).collect()
}

/// `values` with zeros beside its other numbers, and with one burst that is all zeros.
fn with_zeros(mut values: Vec<f32>) -> Vec<f32> {
    values.iter_mut().step_by(7).for_each(|value| *value = 0.0);
    values[5 * BURST..6 * BURST].fill(0.0);
    values
}

/// The digests of some arrays, each with what to call it in a failure.
#[derive(Default)]
pub struct Digests(Vec<Option<(String, u64)>>);

impl Digests {
    /// Adds the FNV-1a hash of the bytes of `values`.
    pub fn add(&mut self, name: impl Into<String>, values: &[f32]) {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes());
        let digest = bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        self.0.push(Some((name.into(), digest)));
    }

    /// Whether `key` is past the reach of a 32-bit `usize`, as in a browser. It then passes over `count` digests.
    fn passes_over(&mut self, key: Key, count: usize) -> bool {
        let is_beyond = usize::try_from(key.start).is_err();
        self.0.extend(std::iter::repeat_n(None, count * usize::from(is_beyond)));
        is_beyond
    }

    /// Fails with every digest that is not the pinned one.
    pub fn are(&self, pinned: &[u64]) -> Result<()> {
        equal("the number of digests", self.0.len(), pinned.len())?;
        let changed =
            self.0.iter().zip(pinned).filter_map(|(got, want)| Some((got.as_ref()?, want)));
        let changed = changed.filter(|((_, got), want)| got != *want);
        let lines =
            changed.map(|((name, got), want)| format!("\n{name}: {got:#018x}, not {want:#018x}"));
        let lines: String = lines.collect();
        expect(lines.is_empty(), || format!("these bits have changed:{lines}"))
    }
}

/// One tensor, whose weights have no master copy.
struct Run {
    optimizer: Optimizer,
    key: Key,
}

impl Run {
    fn new(
        device: &Device,
        key: Key,
        rule: impl Rule,
        dtype: DType,
        moments: MomentType,
    ) -> Result<Self> {
        let precision = Precision::new().moments(moments).rounding(Rounding::Stochastic);
        let options = Options::new().seed(key.seed).precision(precision);
        let mut optimizer = Optimizer::new(device, rule, options)?;
        let tensor =
            Parameter::zeros(key.name, LEN).range_of(key.start as usize, key.start as usize + LEN);
        optimizer.add([tensor.dtype(dtype)])?;
        optimizer.set_step_count(key.name, key.steps_before)?;
        Ok(Self { optimizer, key })
    }

    fn step(&mut self, grad: &[f32]) -> Result<()> {
        let grad = Buffer::from_slice(self.optimizer.device(), grad)?;
        Ok(self.optimizer.step([&grad])?)
    }

    fn write(&mut self, array: &str, values: &[f32]) -> Result<()> {
        Ok(self.optimizer.write(self.key.name, array, self.key.start as usize, values)?)
    }

    fn read(&self, array: &str) -> Result<Vec<f32>> {
        Ok(self.optimizer.read(self.key.name, array, ..)?)
    }
}

/// A rate of 0 keeps Adam's quotient, whose last bits differ between backends, out of the weights.
const ADAMW: AdamW = AdamW::new().lr(0.0).betas((0.5, 0.75)).weight_decay(0.0);
const MOMENTUM: Sgd = Sgd::new().lr(0.25).momentum(0.5);

/// For each key, the weights after each of three steps of plain SGD.
fn weights(device: &Device, dtype: DType, least: i32, binades: u32) -> Result<Digests> {
    let mut digests = Digests::default();
    for key in KEYS {
        if digests.passes_over(key, 1) {
            continue;
        }
        let mut run = Run::new(device, key, Sgd::new().lr(0.25), dtype, MomentType::F32)?;
        run.write("weights", &numbers(0, LEN, least, binades))?;
        let mut all = Vec::new();
        for step in 1..=3 {
            run.step(&numbers(step, LEN, least, binades))?;
            all.extend(run.read("weights")?);
        }
        digests.add(format!("the weights of {key:?}"), &all);
    }
    Ok(digests)
}

fn bf16_weights_keep_their_noise(device: &Device) -> Result<()> {
    weights(device, DType::Bf16, -10, 14)?.are(&[
        0x147d_371a_234c_01a9,
        0x152f_3cab_9b5a_834b,
        0xe1a6_332f_e04e_e046,
        0x7490_7b5b_8139_fbe0,
        0xd0a2_8d9c_6767_6369,
        0x396b_f0a2_4729_bf50,
        0x417c_250b_9a40_0bbe,
    ])
}

/// The weights reach from those that are subnormal in f16 to ordinary ones.
fn f16_weights_keep_their_noise(device: &Device) -> Result<()> {
    weights(device, DType::F16, -22, 24)?.are(&[
        0xddaa_3ad4_36ee_c50c,
        0xf4e7_601d_deea_fcab,
        0x89be_1c98_a8c1_f350,
        0xb0b2_450d_b8e5_fe04,
        0xd2ff_3e44_0bdb_ee7b,
        0x8e0d_7161_13a4_2342,
        0x6fce_1c91_9a5a_e59b,
    ])
}

/// For each key, Adam's moments after each of three steps. Then SGD's weights and momentum, which round
/// in one step and must each keep their own draws.
fn moments(device: &Device, moments: MomentType) -> Result<Digests> {
    let mut digests = Digests::default();
    let adam = ["exp_avg", "exp_avg_sq"];
    let train = |digests: &mut Digests, mut run: Run, arrays: [&str; 2]| -> Result<()> {
        let mut all = [Vec::new(), Vec::new()];
        for step in 1..=3 {
            run.step(&in_windows(step, 14))?;
            for (all, array) in all.iter_mut().zip(arrays) {
                all.extend(run.read(array)?);
            }
        }
        for (all, array) in all.iter().zip(arrays) {
            digests.add(format!("{array} of {:?}", run.key), all);
        }
        Ok(())
    };
    for key in KEYS {
        if !digests.passes_over(key, 2) {
            train(&mut digests, Run::new(device, key, ADAMW, DType::F32, moments)?, adam)?;
        }
    }
    train(
        &mut digests,
        Run::new(device, FIRST, MOMENTUM, DType::Bf16, moments)?,
        ["weights", "momentum_buffer"],
    )?;
    Ok(digests)
}

fn bf16_moments_keep_their_noise(device: &Device) -> Result<()> {
    moments(device, MomentType::Bf16)?.are(&[
        0x3f06_079a_672d_1d5b,
        0x06b5_d20b_bf68_61e5,
        0x0a2d_1829_776a_0249,
        0x234b_d331_56ac_b781,
        0x2148_cb85_ed8b_f865,
        0x2c36_08df_5c1d_742a,
        0x47a3_5b40_53d1_a50e,
        0x49dc_deed_27c7_3f2e,
        0xada1_d41c_c446_e909,
        0x2582_0b38_45c2_e95a,
        0xd134_2870_7c95_f44a,
        0xf5f0_2b31_66b2_80c4,
        0x0915_21da_8187_b3f0,
        0x2eaf_4a50_3799_34f9,
        0xf887_3a5e_0284_2433,
        0x549e_f53c_a59d_3762,
    ])
}

fn the_kernel_keeps_its_codes(device: &Device) -> Result<()> {
    moments(device, MomentType::Block8)?.are(&[
        0x97b2_2c55_dffe_19d4,
        0x93b6_4188_24fc_780f,
        0x9230_6055_a7aa_1f6f,
        0x0ae2_05c2_326d_8281,
        0x7ff5_d51b_dc2d_dade,
        0x7b26_9197_1158_1b26,
        0xffe3_5a0d_60d2_3cc6,
        0xb3b4_da96_6faf_1d67,
        0x50df_3431_e319_9617,
        0xf9c9_862e_9d5b_e786,
        0x1f49_83f3_afed_f169,
        0xbf3d_4ad9_4fd0_77d7,
        0x101b_aca9_bb1c_d233,
        0xae37_890a_b553_8b4d,
        0x5b39_32b3_18ba_cf52,
        0x4dba_ace6_871c_5292,
    ])
}

/// Some of `given` were too small for their block's window, and became zeros in `stored`.
fn some_vanished(given: &[f32], stored: &[f32]) -> Result<()> {
    let vanished =
        given.iter().zip(stored).filter(|(given, stored)| **given != 0.0 && **stored == 0.0);
    expect(vanished.count() > LEN / 10, || "too few numbers fell below their window".into())
}

fn the_kernel_keeps_its_codes_for_zeros_and_below_the_window(device: &Device) -> Result<()> {
    let mut digests = Digests::default();
    let wide = with_zeros(in_windows(1, 28));

    let mut run = Run::new(device, FIRST, ADAMW, DType::F32, MomentType::Block8)?;
    run.step(&with_zeros(in_windows(2, 14)))?;
    digests.add("exp_avg with zeros", &run.read("exp_avg")?);
    digests.add("exp_avg_sq with zeros", &run.read("exp_avg_sq")?);

    // The first step keeps the second moments of a block close together. With a beta of 0, the first
    // moments are then the second step's gradient.
    let mut run =
        Run::new(device, FIRST, ADAMW.betas((0.0, 0.75)), DType::F32, MomentType::Block8)?;
    run.step(&in_windows(3, 4))?;
    run.step(&wide)?;
    some_vanished(&wide, &run.read("exp_avg")?)?;
    digests.add("exp_avg below the window", &run.read("exp_avg")?);
    digests.add("exp_avg_sq beside it", &run.read("exp_avg_sq")?);

    let mut run = Run::new(device, FIRST, MOMENTUM, DType::Bf16, MomentType::Block8)?;
    run.step(&wide)?;
    some_vanished(&wide, &run.read("momentum_buffer")?)?;
    digests.add("momentum_buffer below the window", &run.read("momentum_buffer")?);
    run.step(&with_zeros(in_windows(4, 28)))?;
    digests.add("momentum_buffer a step later", &run.read("momentum_buffer")?);
    digests.are(&[
        0xf9ad_5904_d504_7639,
        0x7039_6428_c7da_9309,
        0x036c_f0de_57e6_564b,
        0x23f3_5fe9_61f8_af6a,
        0x123e_c907_3ea0_2d9e,
        0x0064_75b8_acd3_dc4d,
    ])
}

fn the_host_keeps_its_codes(device: &Device) -> Result<()> {
    let mut digests = Digests::default();
    let mut run = Run::new(device, FIRST, ADAMW, DType::F32, MomentType::Block8)?;
    let magnitudes = |values: &[f32]| values.iter().map(|value| value.abs()).collect::<Vec<_>>();
    let narrow = in_windows(1, 14);
    let wide = with_zeros(in_windows(2, 28));

    run.write("exp_avg", &wide)?;
    run.write("exp_avg_sq", &magnitudes(&wide))?;
    some_vanished(&wide, &run.read("exp_avg")?)?;
    digests.add("exp_avg with zeros and below the window", &run.read("exp_avg")?);
    digests.add("exp_avg_sq with zeros", &run.read("exp_avg_sq")?);

    for (array, values) in [("exp_avg", narrow.clone()), ("exp_avg_sq", magnitudes(&narrow))] {
        run.write(array, &values)?;
        digests.add(array, &run.read(array)?);
        // This moves the window of blocks whose other elements are already coded.
        let larger: Vec<_> = values[TILE - 300..TILE + 300].iter().map(|x| 48.0 * x).collect();
        run.optimizer.write(FIRST.name, array, TILE - 300, &larger)?;
        digests.add(format!("{array} after a partial write"), &run.read(array)?);
    }
    digests.are(&[
        0xba9b_28cf_4d57_830f,
        0x9c53_5a1c_066d_d6b5,
        0xbfb8_e867_c5f0_fe87,
        0x84e9_1910_f9d5_8078,
        0x5f3a_faca_fcbc_8a07,
        0x112d_48a7_ad9d_7729,
    ])
}
