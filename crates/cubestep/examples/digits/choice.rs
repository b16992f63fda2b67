//! A choice of precision, on the command line.

use std::fmt;

use clap::ValueEnum;
use cubestep::{DType, MomentType, Precision, Rounding};

/// How weights, gradients and moments are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args)]
pub struct Choice {
    /// The type of the weights and the gradients
    #[arg(long, default_value = "f32")]
    pub weights: Weights,
    /// The type of the moments
    #[arg(long, default_value = "f32")]
    pub moments: Moments,
    /// What keeps small updates of 16-bit weights
    #[arg(long, default_value = "master")]
    pub rounding: Method,
    /// Keep the optimizer's state in the host's memory
    #[arg(long)]
    pub state_on_host: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
#[allow(missing_docs, reason = "they would be repeated in the help")]
pub enum Weights {
    #[default]
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
#[allow(missing_docs, reason = "they would be repeated in the help")]
pub enum Moments {
    #[default]
    F32,
    Bf16,
    #[value(name = "8bit")]
    Block8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
#[allow(missing_docs, reason = "they would be repeated in the help")]
pub enum Method {
    #[default]
    Master,
    Stochastic,
    Split,
    Split8,
}

impl Choice {
    /// Every choice whose numbers differ from the others', f32 first.
    pub fn all() -> impl Iterator<Item = Self> {
        let methods = |weights| match weights {
            Weights::F32 => &[Method::Master][..],
            Weights::F16 => &[Method::Master, Method::Stochastic],
            Weights::Bf16 => Method::value_variants(),
        };
        let pairs = Weights::value_variants().iter().flat_map(move |&weights| {
            methods(weights).iter().map(move |&rounding| (weights, rounding))
        });
        pairs.flat_map(|(weights, rounding)| {
            Moments::value_variants().iter().map(move |&moments| Self {
                weights,
                moments,
                rounding,
                state_on_host: false,
            })
        })
    }

    /// The type of the weights and the gradients.
    pub fn dtype(self) -> DType {
        match self.weights {
            Weights::F32 => DType::F32,
            Weights::Bf16 => DType::Bf16,
            Weights::F16 => DType::F16,
        }
    }

    /// The moments, the rounding and the place of the state.
    pub fn precision(self) -> Precision {
        let moments = match self.moments {
            Moments::F32 => MomentType::F32,
            Moments::Bf16 => MomentType::Bf16,
            Moments::Block8 => MomentType::Block8,
        };
        let precision = Precision::new().moments(moments).rounding(match self.rounding {
            Method::Master => Rounding::MasterWeights,
            Method::Stochastic => Rounding::Stochastic,
            Method::Split => Rounding::Split,
            Method::Split8 => Rounding::Split8,
        });
        if self.state_on_host { precision.on_host() } else { precision }
    }
}

/// As in `bf16_stochastic_8bit`: the weights, their rounding if they have one, and the moments. State on the host
/// adds `_host`.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounding = self.rounding.to_possible_value().filter(|_| self.weights != Weights::F32);
        let values = [self.weights.to_possible_value(), rounding, self.moments.to_possible_value()];
        let names = values.iter().flatten().map(|value| value.get_name());
        f.pad(&names.chain(self.state_on_host.then_some("host")).collect::<Vec<_>>().join("_"))
    }
}

/// The reverse.
impl std::str::FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let on_host = Self::all().map(|choice| Self { state_on_host: true, ..choice });
        Self::all().chain(on_host).find(|choice| choice.to_string() == text).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(|choice| choice.to_string()).collect();
            format!("the choices are {}, and each of those with _host", names.join(", "))
        })
    }
}
