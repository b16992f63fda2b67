//! The adapter's tests. Each one's name is the promise that it checks.

mod buffers;
mod halves;
mod learner;
mod models;
mod training;

use anyhow::{Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use cubestep_tests::data::uniform;
use cubestep_tests::suite::{self, list, run_trials, trial};

pub use training::resume;

type Case = suite::Case<fn(&Device) -> Result<()>>;

pub fn run(device: &Device, filter: Option<String>) -> Result<()> {
    let trials = training::CASES
        .iter()
        .chain(learner::CASES)
        .chain(buffers::CASES)
        .chain(halves::CASES)
        .map(|case| {
            let device = device.clone();
            trial(case.function().into(), move || (case.run)(&device))
        });
    ensure!(run_trials(trials.collect(), filter, Vec::new()), "not all tests passed");
    Ok(())
}

/// The elements in logical order, read now: Burn's `to_data` alone reads when it is first looked at.
pub fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

fn random<const D: usize>(seed: u64, shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(uniform(seed, shape.iter().product()), shape), device)
}

/// The values of each parameter.
fn parameters(model: &impl Module) -> Vec<Vec<f32>> {
    struct Reader(Vec<Vec<f32>>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(values(&param.val()));
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}
