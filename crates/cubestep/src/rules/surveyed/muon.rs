//! The settings of Muon.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::surveyed::muon::{MuonUpdate, k};
use serde::{Deserialize, Deserializer, Serialize};

use super::triples::{self, Triple};
use crate::check;
use crate::error::ErrorKind;
use crate::plan::rounds::Iteration;
use crate::rules::passes::Passes;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;
use crate::step::RuleKernels;

/// PyTorch's limit on `ns_steps`, and the most triples that fit among a rule's coefficients.
const MAX_STEPS: u64 = 99;
const MAX_TRIPLES: u64 = 16;

/// NorMuon's state array, which has a number for each output.
pub(in crate::rules) const VARIANCES: &str = "variance_neuron";

rule_settings! {
    @with [] []
    /// `torch.optim.Muon`, with its defaults. It makes each matrix's momentum nearly orthogonal, by Newton-Schulz
    /// steps, and descends along the result.
    ///
    /// Every tensor needs a [shape](crate::Parameter::shape) of two or more axes. Give Muon the weights of hidden layers,
    /// and put embeddings, the output layer, biases and norms in a group of [`AdamW`](crate::AdamW). A tensor of three
    /// axes must say whether it is a [stack](crate::Recipe::stacks) or [filters](crate::Recipe::filters). A group cannot
    /// change its number of steps, its `output_axis`, its `matrix_instructions` or `normuon`.
    ///
    /// ```
    /// use cubestep::{AdamW, Buffer, Device, Muon, Optimizer, Options, Parameter};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new().max_grad_norm(1.0))?;
    /// optimizer.add_group("matrices", Muon::new().lr(0.02))?;
    /// optimizer.add([
    ///     Parameter::zeros("weight", 6).shape(&[2, 3]).group("matrices"),
    ///     Parameter::zeros("bias", 2),
    /// ])?;
    /// optimizer.step(&[Buffer::filled(&device, 6, 1.0f32)?, Buffer::filled(&device, 2, 1.0f32)?])?;
    /// assert!(optimizer.read("weight", "weights", ..)?.iter().all(|&weight| weight < 0.0));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub struct Muon {
        /// The learning rate. The default is 1e-3.
        lr: f64 = 1e-3,
        /// The weight decay, which is apart from the gradient. The default is 0.1.
        weight_decay: f64 = 0.1,
        /// The decay rate of the momentum, from 0 to 1. The default is 0.95.
        momentum: f64 = 0.95,
        /// Whether to use Nesterov's momentum. On by default.
        nesterov: bool = true,
        /// The triple `(a, b, c)` of each step. The default is (3.4445, -4.775, 2.0315).
        ns_coefficients: (f64, f64, f64) = (3.4445, -4.775, 2.0315),
        /// The number of steps, up to 99. The default is 5.
        ns_steps: usize = 5,
        /// Up to 16 triples, one for each step. Unless it is empty, as it is by default, this list takes the place of
        /// `ns_coefficients` and `ns_steps`.
        ns_schedule: Vec<(f64, f64, f64)> = Vec::new(),
        /// The least norm that the momentum is divided by. The default is 1e-7.
        eps: f64 = 1e-7,
        /// How a matrix's shape scales the learning rate. The default is [`AdjustLr::Original`].
        adjust_lr_fn: AdjustLr = AdjustLr::Original,
        /// Which axis counts a tensor's outputs. The default is [`OutputAxis::First`], as in PyTorch.
        output_axis: OutputAxis = OutputAxis::First,
        /// Whether to iterate in f16 on the device's matrix instructions, where it has them. Otherwise the
        /// iteration is in f32, and far slower. Triples that would diverge in f16 always run in f32. On by default.
        matrix_instructions: bool = true,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
        /// Whether a weight decays only in steps that do not move it away from zero (arXiv 2510.12402).
        /// A group cannot change this. Off by default.
        cautious_weight_decay: bool = false,
        /// Whether to even out the update's outputs, as NorMuon does (arXiv 2510.05491). Each output then has one
        /// number in the state array `variance_neuron`. Off by default.
        normuon: bool = false,
        /// The decay rate of those numbers, in [0, 1). The default is 0.95. Another value needs `normuon`.
        normuon_beta2: f64 = 0.95,
    }
}

impl Muon {
    /// Sets `ns_schedule` to five steps of Polar Express (arXiv 2505.16932), with its paper's safety
    /// factor of 1.01. Small singular values grow about twice as much as with the default triple.
    #[must_use]
    pub fn polar_express(self) -> Self {
        // This keeps a group from inheriting another number of steps.
        let steps = self.ns_steps;
        self.ns_steps(steps).ns_schedule(triples::polar_express())
    }

    /// The triple of each step.
    fn triples(&self) -> Vec<Triple> {
        if self.ns_schedule.is_empty() {
            vec![self.ns_coefficients; self.ns_steps.min(MAX_STEPS as usize)]
        } else {
            self.ns_schedule.clone()
        }
    }
}

/// What [`Muon`] multiplies the learning rate of a matrix by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdjustLr {
    /// `sqrt(max(1, outputs / inputs))`.
    Original,
    /// `0.2 * sqrt(max(outputs, inputs))`, so that AdamW's learning rate and weight decay suit Muon too.
    MatchRmsAdamw,
    /// `sqrt(outputs / inputs)`.
    SpectralUnclamped,
}

#[derive(Deserialize)]
#[serde(remote = "AdjustLr", rename_all = "snake_case")]
enum AdjustLrName {
    Original,
    MatchRmsAdamw,
    SpectralUnclamped,
}

/// In a text format, `null` is [`AdjustLr::Original`], as `None` is in PyTorch.
impl<'de> Deserialize<'de> for AdjustLr {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Named(#[serde(with = "AdjustLrName")] AdjustLr);

        if !deserializer.is_human_readable() {
            return AdjustLrName::deserialize(deserializer);
        }
        Ok(Option::<Named>::deserialize(deserializer)?.map_or(Self::Original, |named| named.0))
    }
}

/// The axis that counts a tensor's outputs. [`Muon`] joins all other axes into one, which counts the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OutputAxis {
    /// As in PyTorch's `Linear`, and in the convolutions of PyTorch and of Burn.
    First,
    /// As in Burn's `Linear`.
    Last,
}

impl Rule for Muon {
    const NAME: &'static str = "muon";
    type Update = MuonUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed])
    }

    fn passes(&self) -> Passes<MuonUpdate> {
        let triples = self.triples();
        Passes::of(RuleKernels::muon(Iteration {
            steps: triples.len(),
            has_schedule: !self.ns_schedule.is_empty(),
            outputs_last: self.output_axis == OutputAxis::Last,
            matrix_instructions: self.matrix_instructions,
            diverges_in_f16: self.matrix_instructions && !triples::survives_f16(triples),
            normuon: self.normuon,
        }))
    }

    fn check_new_settings(&self) -> Result<(), ErrorKind> {
        if !self.normuon && self.normuon_beta2 != Self::new().normuon_beta2 {
            return Err(ErrorKind::Misuse {
                cause: "`normuon_beta2` is set, but would have no effect without `normuon`".into(),
                remedy: "add `normuon(true)`, or leave `normuon_beta2` unset".into(),
            });
        }
        let is_polar_express = self.ns_schedule == triples::polar_express();
        let fits = !is_polar_express || self.ns_steps == self.ns_schedule.len();
        let expected = "5, which is what `polar_express` takes";
        check::setting("ns_steps", self.ns_steps as f64, fits, expected).map(drop)
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        check::at_most("ns_steps", self.ns_steps as u64, MAX_STEPS)?;
        check::at_most("the length of ns_schedule", self.ns_schedule.len() as u64, MAX_TRIPLES)?;
        let mut values = vec![0.0; k::COUNT];
        values[k::MOMENTUM] = check::share("momentum", self.momentum)?;
        values[k::TAKE] = sign(self.maximize) * (1.0 - self.momentum);
        values[k::NESTEROV] = self.nesterov.into();
        values[k::EPS] = check::non_negative("eps", self.eps)?;
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::RATIO] = match self.adjust_lr_fn {
            AdjustLr::Original => 0.0,
            AdjustLr::MatchRmsAdamw => 1.0,
            AdjustLr::SpectralUnclamped => 2.0,
        };
        values[k::OUTPUTS_LAST] = (self.output_axis == OutputAxis::Last).into();
        values[k::CAUTIOUS] = self.cautious_weight_decay.into();
        values[k::VARIANCE_KEEP] = check::beta("normuon_beta2", self.normuon_beta2)?;
        values[k::VARIANCE_TAKE] = 1.0 - self.normuon_beta2;
        let only = self.ns_schedule.is_empty().then_some(&self.ns_coefficients);
        for value in self.ns_schedule.iter().chain(only).flat_map(|&(a, b, c)| [a, b, c]) {
            values.push(check::finite("a coefficient of the iteration", value)?);
        }
        Ok(values)
    }
}
