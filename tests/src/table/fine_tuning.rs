//! A whole fine-tuning of the table's model, as `tests/make_fine_tuning.py` ran it in PyTorch.
//!
//! The model is an embedding, two linear layers with `tanh`, and a linear head. The loss is the mean
//! squared error.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use crate::compare::close_in_norm;

/// Each tensor's numbers, in PyTorch's layout.
pub type Tensors = BTreeMap<String, Vec<f32>>;

/// The run's inputs, and what PyTorch made of them.
#[derive(Deserialize)]
pub struct FineTuning {
    /// The weights before the first step.
    pub start: Tensors,
    /// The micro-batches of each step.
    pub steps: Vec<Vec<Batch>>,
    weights: Tensors,
    averages: Tensors,
}

/// One micro-batch.
#[derive(Deserialize)]
pub struct Batch {
    /// The rows of the embedding.
    pub tokens: Vec<u32>,
    /// Three outputs for each token.
    pub targets: Vec<f32>,
}

impl FineTuning {
    /// The stored run.
    pub fn load() -> Result<Self> {
        Ok(serde_json::from_str(include_str!("../../fine_tuning.json"))?)
    }

    /// The weights and the averages have moved as they did in PyTorch.
    pub fn check(&self, weights: &Tensors, averages: &Tensors) -> Result<()> {
        for (kind, got, want) in
            [("weights", weights, &self.weights), ("average", averages, &self.averages)]
        {
            for (name, start) in &self.start {
                let moved = |end: &Tensors| -> Vec<f32> {
                    end[name].iter().zip(start).map(|(end, start)| end - start).collect()
                };
                let want: Vec<_> = moved(want).into_iter().map(f64::from).collect();
                close_in_norm(
                    &format!("the move of the {kind} of {name}"),
                    &moved(got),
                    &want,
                    1e-3,
                )?;
            }
        }
        Ok(())
    }
}
