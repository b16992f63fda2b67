//! The choices that decide which kernels a program needs.
//!
//! A kernel takes as long to compile as many programs take to run. So consecutive seeds share a palette,
//! and all that costs no new kernel is drawn afresh for each program.

use cubestep::{DType, MomentType, Rounding};
use fastrand::Rng;

use super::program::Format;
use super::rules::{FAMILIES, Family, Moment};

/// One rule, and the formats and layouts that it is tried in. Other rules join it in plain f32.
pub struct Palette {
    pub family: Family,
    /// A format that is listed twice is twice as likely.
    pub formats: Vec<Format>,
    pub others: &'static [Family],
    pub restricted: bool,
    /// Whether a group has f32 gradients beside those of its format, as it does with micro-batches.
    pub f32_gradients: bool,
    pub twist: Twist,
}

/// Each of these doubles the number of kernels, so a palette has only one.
#[derive(Clone, Copy, PartialEq)]
pub enum Twist {
    None,
    /// A launch binds several buffers of gradients.
    GradientsApart,
    /// One call adds both owned tensors and the caller's, so a launch binds several buffers of weights.
    MixedHolders,
    /// Some weights are f32 in a group of narrow ones.
    MixedWeights,
    /// Short tensors keep their state in f32.
    ShortInF32,
}

const TWISTS: &[Twist] = &[
    Twist::None,
    Twist::GradientsApart,
    Twist::MixedHolders,
    Twist::MixedWeights,
    Twist::ShortInF32,
];

/// Any one of `choices`. List one twice to make it twice as likely.
pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..choices.len() as u32) as usize]
}

/// True with this probability.
pub fn chance(rng: &mut Rng, probability: f64) -> bool {
    rng.f64() < probability
}

const ROUNDINGS: [Rounding; 4] =
    [Rounding::MasterWeights, Rounding::Stochastic, Rounding::Split, Rounding::Split8];

impl Palette {
    /// Palette number `index`. The rules take turns, so that a short run has all of them.
    pub fn draw(index: u64) -> Self {
        let rng = &mut Rng::with_seed(!index);
        let family = FAMILIES[(index % FAMILIES.len() as u64) as usize];
        let twist = pick(rng, TWISTS);
        let arrays = family(rng).arrays();
        let has = |wanted| arrays.iter().any(|(_, moment)| *moment == wanted);
        let choices = if has(Moment::Delicate) {
            1
        } else if has(Moment::Other) {
            2
        } else {
            4
        };
        let moments = [MomentType::F32, MomentType::Bf16, MomentType::Block8, MomentType::Block8];
        let [first, second] = [(); 2].map(|()| {
            let weights = pick(rng, &[DType::F32, DType::Bf16, DType::Bf16, DType::F16]);
            let roundings = if weights == DType::F16 { &ROUNDINGS[..2] } else { &ROUNDINGS };
            Format {
                weights,
                rounding: pick(rng, roundings),
                grad: pick(rng, &[DType::F32, DType::F32, weights, DType::Bf16, DType::F16]),
                moments: pick(rng, &moments[..choices]),
                f32_below: if twist == Twist::ShortInF32 { pick(rng, &[17, 4096]) } else { 0 },
                average: chance(rng, 0.35).then_some(0.9),
                // A browser refuses state on the host.
                on_host: chance(rng, 0.3) && !cfg!(target_family = "wasm"),
            }
        });
        let formats = vec![first, first, second, second, Format::PLAIN];
        let free = formats.iter().all(|format| format.grad == DType::F32);
        let f32_gradients = free || twist == Twist::None || chance(rng, 0.2);
        Self {
            family,
            formats,
            others: FAMILIES,
            restricted: chance(rng, 0.2),
            f32_gradients,
            twist,
        }
    }

    /// Palette number `index`, cut down to few kernels. Only the first rule joins it. The first palettes have a twist
    /// each, and the very first has all its formats, so that checkpoints move between them. The others have one format.
    pub fn lean(index: u64) -> Self {
        let mut palette = Self { others: &FAMILIES[..1], ..Self::draw(index) };
        palette.twist = TWISTS.get(index as usize).copied().unwrap_or(Twist::None);
        if index > 0 {
            let f32_below = if palette.twist == Twist::ShortInF32 { 17 } else { 0 };
            palette.formats = vec![Format { f32_below, ..palette.formats[0] }];
            palette.f32_gradients = palette.formats[0].grad == DType::F32;
        } else {
            palette.formats[2..4].iter_mut().for_each(|format| format.average = Some(0.9));
        }
        palette
    }
}
