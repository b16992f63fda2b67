//! A table of what each tensor got.

use std::fmt;

use crate::optimizer::Optimizer;
use crate::rules::{Average, MomentType};
use crate::tensor::MatrixLayout;
use crate::tensor::state::{Role, Storage};

/// What each tensor is trained with, from [`Optimizer::overview`]. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Overview {
    /// In the order in which the tensors were added.
    pub tensors: Vec<TensorOverview>,
}

/// One row of an [`Overview`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorOverview {
    /// The tensor's name.
    pub name: String,
    /// The tensor's shape. For a tensor with no shape, this is its length alone.
    pub shape: Vec<usize>,
    /// What Muon was told of the tensor's matrices. For any other rule, this says nothing.
    pub layout: MatrixLayout,
    /// The group by whose name you change the tensor's settings.
    pub group: String,
    /// The [name](crate::Rule::NAME) of the rule.
    pub rule: &'static str,
    /// The tensor's present rate, with every factor applied.
    pub lr: f64,
    /// `None` for a rule that has no setting `weight_decay`.
    pub weight_decay: Option<f64>,
    /// How the rule's state is held.
    pub moments: MomentType,
    /// The average of the weights, if the tensor has one.
    pub average: Option<Average>,
    /// The bytes that this optimizer holds of the state, the master copy and the average.
    pub bytes: u64,
}

impl Optimizer {
    /// Each tensor's group, rule, rate, weight decay, precision, average and memory, as they now stand.
    pub fn overview(&self) -> Overview {
        let decays: Vec<_> =
            self.groups.list.iter().map(|group| group.settings.weight_decay()).collect();
        let tensors = self.store.tensors.iter().enumerate().map(|(index, tensor)| {
            let row = self.groups.row_of(index);
            let group = &self.groups.list[row.group];
            let moments = match tensor.specs.iter().find(|spec| spec.role == Role::Rule) {
                Some(spec) if spec.storage == Storage::Bf16 => MomentType::Bf16,
                Some(spec) if spec.storage != Storage::F32 => MomentType::Block8,
                _ => MomentType::F32,
            };
            let held = tensor.specs.iter().filter(|spec| spec.role != Role::Weights);
            TensorOverview {
                name: tensor.name.to_string(),
                shape: tensor.shape.as_deref().map_or(vec![tensor.total], <[_]>::to_vec),
                layout: tensor.layout.clone(),
                group: group.family().into(),
                rule: group.rule,
                lr: self.groups.lr_of(row),
                weight_decay: decays[row.group],
                moments,
                average: self.groups.average_of(row),
                bytes: held
                    .map(|spec| spec.storage.bytes(tensor.range_of(spec).len()) as u64)
                    .sum(),
            }
        });
        Overview { tensors: tensors.collect() }
    }
}

const HEADINGS: [&str; 9] =
    ["tensor", "shape", "group", "rule", "rate", "decay", "moments", "average", "bytes"];

impl TensorOverview {
    fn cells(&self) -> [String; 9] {
        let average = self.average.map_or("-".into(), |average| {
            let warm_up = if average.warm_up { ", warms up" } else { "" };
            match average.start {
                0 => format!("{}{warm_up}", average.decay),
                start => format!("{}{warm_up}, from step {start}", average.decay),
            }
        });
        [
            self.name.escape_debug().to_string(),
            format!("{:?}{}", self.shape, self.layout),
            self.group.escape_debug().to_string(),
            self.rule.escape_debug().to_string(),
            format!("{:.3e}", self.lr),
            self.weight_decay.map_or("-".into(), |decay| decay.to_string()),
            format!("{:?}", self.moments).to_lowercase(),
            average,
            self.bytes.to_string(),
        ]
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![HEADINGS.map(String::from)];
        lines.extend(self.tensors.iter().map(TensorOverview::cells));
        let widths: [usize; 9] = std::array::from_fn(|column| {
            lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
        });
        for cells in &lines {
            let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        let bytes: u64 = self.tensors.iter().map(|tensor| tensor.bytes).sum();
        write!(f, "{} tensors, {bytes} bytes", self.tensors.len())
    }
}
