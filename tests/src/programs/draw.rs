//! Draws a program from a seed.

use std::ops::Range;

use cubestep::{LossScale, TILE};
use fastrand::Rng;

use super::palette::{Palette, Twist, chance, pick};
use super::program::{
    Call, Form, Format, Gradients, Lending, Numbers, Offset, Program, Route, Spike, Tensor,
};
use super::rules::{self, Family, Needs, Rule, per_element};
use super::run::Refusal;

/// Draws calls that belong together.
type Move = fn(&mut Drawer) -> Vec<Call>;

/// Each move, and how often it is drawn. A call joins the programs with a line here.
const MOVES: &[(usize, Move)] = &[
    (12, |d| vec![Call::Step(d.route(), d.gradients())]),
    (3, Drawer::micro_batches),
    (2, |d| vec![Call::Record(d.gradients()), Call::Replay(d.gradient_numbers())]),
    (3, |d| vec![Call::Replay(d.gradient_numbers())]),
    (1, |d| vec![d.add()]),
    (1, Drawer::set_group),
    (1, |d| vec![Call::SetLr(d.below(d.families.len()), rules::lr(&mut d.rng))]),
    (2, |d| vec![Call::SetGradScale(d.pick(&[0.25, 0.3, -1.0, 0.0, 1e-10, 1e10, 1e20]))]),
    (2, |d| vec![Call::SetStepCount(d.tensor().id, d.pick(&[4, 5, 7, 1000, 1 << 24, u32::MAX]))]),
    (1, |d| vec![Call::SetAverage(d.below(d.families.len()), d.pick(DECAYS))]),
    (2, |_| vec![Call::Evaluate]),
    (3, |d| vec![d.write(Call::Overwrite)]),
    (1, |d| vec![d.write(Call::Write)]),
    (1, |_| vec![Call::Save]),
    (2, |_| vec![Call::Load]),
    (3, |d| vec![Call::Save, d.restart(), Call::Load]),
    (3, |d| vec![Call::Refused(Refusal::draw(&mut d.rng))]),
];

/// The decays of an average of the weights.
const DECAYS: &[f64] = &[0.999, 0.9, 0.9, 0.25, 0.0, 1.0];

/// Shapes with two or more axes. A panel of Adafactor's sums has 128 rows and 256 columns, and Muon's matrix
/// instructions pad each side to a multiple of 8.
#[rustfmt::skip]
const MATRICES: &[&[usize]] = &[
    &[3, 5], &[5, 3], &[17, 33], &[66, 65], &[1, 1], &[1, 37], &[37, 1], &[3, 0], &[0, 8],
    &[8, 16], &[24, 8], &[16, 16], &[40, 72], &[8, 13], &[130, 9], &[136, 8], &[7, 260], &[16, 264],
    &[2, 3, 4], &[4, 1, 6], &[8, 3, 8], &[2, 129, 5], &[3, 2, 257], &[2, 3, 2, 3],
];

/// A shape that a small buffer cannot hold. It is rare, since Muon's model is slow on it.
const LARGE_MATRIX: &[usize] = &[136, 264];

/// The program of `seed`.
pub fn program(seed: u64, palette: Palette) -> Program {
    let mut rng = Rng::with_seed(seed);
    let mut families = vec![None];
    for _ in 0..pick(&mut rng, &[0, 0, 1, 1, 2]) {
        families.push(chance(&mut rng, 0.4).then(|| pick(&mut rng, palette.others)));
    }
    let mut drawer = Drawer { rng, palette, families, tensors: Vec::new() };
    let rules: Vec<_> = (0..drawer.families.len()).map(|group| drawer.rule(group)).collect();
    let form = drawer.form();
    let mut calls = vec![drawer.add()];

    let moves = MOVES.iter().flat_map(|&(weight, draw)| std::iter::repeat_n(draw, weight));
    let moves: Vec<_> = moves.collect();
    for _ in 0..3 + drawer.below(6) {
        calls.extend(drawer.pick(&moves)(&mut drawer));
    }
    // Settings cannot be read back from the device, so only a step shows what earlier calls did to them.
    calls.push(Call::Step(drawer.route(), Gradients::plain(seed % 1000)));

    // An update binds its state, a master copy, weights, gradients and two tables, and perhaps an average and the
    // scratch memory of a rule that looks at whole tensors.
    let average = usize::from(drawer.palette.formats.iter().any(|format| format.average.is_some()));
    let own = |rule: &Rule| per_element(rule.arrays()) + usize::from(rule.needs() >= Needs::Whole);
    let bindings = rules.iter().map(|rule| own(rule) + average + 5).fold(7, usize::max);
    Program { max_bindings: drawer.palette.restricted.then_some(bindings), rules, form, calls }
}

struct Drawer {
    rng: Rng,
    palette: Palette,
    /// The rule of each group, or `None` for the palette's.
    families: Vec<Option<Family>>,
    tensors: Vec<Tensor>,
}

impl Drawer {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(&mut self.rng, choices)
    }

    fn chance(&mut self, probability: f64) -> bool {
        chance(&mut self.rng, probability)
    }

    fn below(&mut self, end: usize) -> usize {
        self.rng.u32(..end as u32) as usize
    }

    fn twisted(&mut self, twist: Twist) -> bool {
        self.palette.twist == twist && self.chance(0.5)
    }

    fn rule(&mut self, group: usize) -> Rule {
        self.families[group].unwrap_or(self.palette.family)(&mut self.rng)
    }

    fn form(&mut self) -> Form {
        let formats = self.families.iter().map(|family| match family {
            Some(_) => Format::PLAIN,
            None => pick(&mut self.rng, &self.palette.formats),
        });
        let mut formats: Vec<_> = formats.collect();
        for decay in formats.iter_mut().filter_map(|format| format.average.as_mut()) {
            *decay = self.pick(DECAYS);
        }
        let lending = self.pick(&[Lending::None, Lending::None, Lending::Odd, Lending::All]);
        // Lent weights have no step in two halves, so shards can do little with them.
        let sharded = self.chance(if lending == Lending::None { 0.5 } else { 0.1 });
        let scales = [2f64.powi(-24), 1000.0, 2f64.powi(24)].map(LossScale::Fixed);
        let scale = if self.chance(0.5) { LossScale::Dynamic } else { self.pick(&scales) };
        let max_norm = self.pick(&[1.0, 1.0, 1.0, 1e-3, 30.0, 1e30, 0.0, f64::INFINITY]);
        Form {
            max_grad_norm: self.chance(0.55).then_some(max_norm),
            loss_scale: self.chance(0.35).then_some(scale),
            skip_nonfinite: self.chance(0.3),
            formats,
            lending,
            shards: if sharded { 2 + self.below(2) } else { 1 },
            empty_shards_idle: sharded && self.chance(0.5),
        }
    }

    /// A length round a vector, a row, a burst or a tile, or one that a small buffer cannot hold.
    fn length(&mut self, may_be_cut: bool) -> usize {
        if may_be_cut && self.palette.restricted && self.chance(0.1) {
            return 4 * TILE + self.below(20);
        }
        let edges = [4, 4, 4, 16, 16, 16, 16, 64, 64, 256, 256, 1024, 1024, TILE, TILE, 2 * TILE];
        let edge = self.pick(&edges);
        if self.chance(0.3) { edge } else { edge - 4 + self.below(9) }
    }

    fn matrix(&mut self, needs: Needs) -> Option<&'static [usize]> {
        let is_matrix =
            needs == Needs::Matrix || self.chance(if needs == Needs::Shape { 0.7 } else { 0.1 });
        let is_large = !self.palette.restricted && self.chance(0.01);
        is_matrix.then(|| if is_large { LARGE_MATRIX } else { self.pick(MATRICES) })
    }

    fn offset(&mut self) -> Offset {
        let any = Some(self.below(16));
        self.pick(&[None, None, Some(0), Some(4), Some(8), Some(12), any, any])
    }

    fn add(&mut self) -> Call {
        let first = self.tensors.len();
        let mostly_owned = self.chance(0.35);
        for id in first..=first + self.below(if first == 0 { 4 } else { 2 }) {
            let owned = mostly_owned != self.twisted(Twist::MixedHolders);
            let group = self.below(self.families.len());
            let needs = self.rule(group).needs();
            let matrix = self.matrix(needs);
            let len = self.length(owned && needs < Needs::Shape);
            let tensor = Tensor {
                id,
                group,
                len: matrix.map_or(len, |shape| shape.iter().product()),
                matrix,
                owned,
                offset: self.offset(),
                in_f32: self.twisted(Twist::MixedWeights),
            };
            self.tensors.push(tensor);
        }
        Call::Add(self.tensors[first..].to_vec())
    }

    fn tensor(&mut self) -> Tensor {
        pick(&mut self.rng, &self.tensors)
    }

    fn route(&mut self) -> Route {
        self.pick(&[
            Route::Step,
            Route::Step,
            Route::Lend,
            Route::Lend,
            Route::Halves,
            Route::Graph,
        ])
    }

    fn gradient_numbers(&mut self) -> Numbers {
        let extreme = self.pick(&[0.0, 1e-40, 1e-30, 1e-20, 1e-20, 1e18, 1e32, 3e38]);
        let size = if self.chance(0.2) { extreme } else { self.pick(&[1.0, 1.0, 1e-3, 1e4]) };
        let tensor = self.tensor();
        let anywhere = self.below(tensor.len + 1);
        let spike = Spike {
            tensor: tensor.id,
            index: self.pick(&[0, anywhere, tensor.len]),
            value: self.pick(&[
                f32::NAN,
                f32::INFINITY,
                -f32::INFINITY,
                6e4,
                -1e12,
                1e21,
                1e32,
                -3e38,
            ]),
        };
        Numbers { seed: self.rng.u64(..1000), size, spike: self.chance(0.25).then_some(spike) }
    }

    fn gradients(&mut self) -> Gradients {
        Gradients {
            numbers: self.gradient_numbers(),
            missing: (0..self.tensors.len()).filter(|_| self.chance(0.2)).collect(),
            offset: self.offset(),
            apart: self.twisted(Twist::GradientsApart),
            in_f32: self.palette.f32_gradients && self.chance(0.3),
        }
    }

    fn micro_batches(&mut self) -> Vec<Call> {
        if !self.palette.f32_gradients {
            return vec![Call::Step(self.route(), self.gradients())];
        }
        let batches: Vec<_> = (0..=self.below(3)).map(|_| self.gradients()).collect();
        let scale = Call::SetGradScale(1.0 / batches.len() as f64);
        vec![scale, Call::MicroBatches(self.route(), batches)]
    }

    fn set_group(&mut self) -> Vec<Call> {
        let group = self.below(self.families.len());
        vec![Call::SetGroup(group, self.rule(group))]
    }

    fn write(&mut self, call: fn(usize, Range<usize>, Numbers) -> Call) -> Call {
        let tensor = self.tensor();
        let (a, b) = (self.below(tensor.len + 1), self.below(tensor.len + 1));
        let range = if self.chance(0.5) { 0..tensor.len } else { a.min(b)..a.max(b) };
        let size = self.pick(&[3.0, 3.0, 1e-6, 0.0, 65_504.0]);
        let largest_f16 = Spike { tensor: tensor.id, index: range.start, value: 65_504.0 };
        let spike = self.chance(0.2).then_some(largest_f16);
        call(tensor.id, range, Numbers { seed: self.rng.u64(..1000), size, spike })
    }

    fn restart(&mut self) -> Call {
        Call::Restart { form: self.form(), keep_weights: self.chance(0.6) }
    }
}
