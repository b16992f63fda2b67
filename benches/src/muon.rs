//! Muon on the matrices of real models. Its arithmetic bounds it, so its share is small.

use std::time::Instant;

use anyhow::{Result, ensure};
use cubestep::cubecl::MemoryScope;
use cubestep::{Buffer, Device, Muon, Optimizer, Options, Parameter, Recipe, Selector};
use cubestep_tests::oracle::sumsq;

use crate::input;
use crate::rules::stepped;
use crate::timing::{Row, Table};

/// Whose matrices to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Model {
    Gpt2,
    Lora,
    Llama1b,
    /// Four stacks of 32 experts, each of 768 by 2,048
    Experts,
    /// GPT-2's, with each side one shorter
    Ragged,
    /// GPT-2's, under NorMuon
    Normuon,
    /// GPT-2's, under Polar Express
    PolarExpress,
}

const GPT2: [&[usize]; 4] = [&[2304, 768], &[768, 768], &[3072, 768], &[768, 3072]];

impl Model {
    /// The workload's name, the shapes of one layer, and the number of layers.
    fn layers(self) -> (&'static str, &'static [&'static [usize]], usize) {
        const LLAMA: [&[usize]; 7] = [
            &[2048, 2048],
            &[512, 2048],
            &[512, 2048],
            &[2048, 2048],
            &[8192, 2048],
            &[8192, 2048],
            &[2048, 8192],
        ];
        match self {
            Self::Gpt2 => ("gpt2_matrices", &GPT2, 12),
            Self::Lora => ("lora_matrices", &[&[16, 4096], &[4096, 16]], 224),
            Self::Llama1b => ("llama1b_matrices", &LLAMA, 16),
            Self::Experts => ("experts", &[&[32, 768, 2048]], 4),
            Self::Ragged => {
                ("gpt2_ragged", &[&[2303, 767], &[767, 767], &[3071, 767], &[767, 3071]], 12)
            }
            Self::Normuon => ("gpt2_normuon", &GPT2, 12),
            Self::PolarExpress => ("gpt2_polar_express", &GPT2, 12),
        }
    }

    fn recipe(self, muon: Muon) -> Recipe {
        match self {
            Self::Experts => Recipe::new(muon).stacks(Selector::from("*")),
            Self::Normuon => Recipe::new(muon.normuon(true)),
            Self::PolarExpress => Recipe::new(muon.polar_express()),
            _ => Recipe::new(muon),
        }
    }
}

fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    let differences: Vec<_> = got.iter().zip(want).map(|(got, want)| got - want).collect();
    (sumsq(&differences) / sumsq(want)).sqrt()
}

pub fn measure(device: &Device, table: &mut Table, models: &[Model]) -> Result<()> {
    let is_cpu = input::cpu_threads(device).is_some();
    for &model in models {
        let (workload, layer, layers) = model.layers();
        let shapes: Vec<_> = layer.repeat(layers).into_iter().map(Vec::from).collect();
        let (mut optimizer, grads) = stepped(device, &model.recipe(Muon::new()), &shapes, false)?;
        // The suite holds the iteration in f32 to the oracle, which would take minutes on these matrices.
        let in_f32 = model.recipe(Muon::new().matrix_instructions(false));
        let (exact, _) = stepped(device, &in_f32, &shapes[..layer.len()], false)?;
        let mut worst = 0.0;
        for (got, want) in optimizer.parts().iter().zip(exact.parts()) {
            let error = relative_error(&got.weights().read()?, &want.weights().read()?);
            ensure!(error < 0.01, "{workload} is {error} from the iteration in f32");
            worst = error.max(worst);
        }
        drop(exact);

        let bytes = 20 * grads.iter().map(Buffer::len).sum::<usize>();
        let sync = || device.sync();
        let step =
            Row::time(device, (workload, "muon_step"), bytes, || optimizer.step(&grads), sync)?;
        table.push(step);
        if !is_cpu {
            let recording = optimizer.record(&grads)?;
            let replay = || optimizer.replay(&recording);
            table.push(Row::time(device, (workload, "muon_graph_step"), bytes, replay, sync)?);
        }
        let scratch = optimizer.footprint().other >> 20;
        println!(
            "{workload}: {scratch} MiB of scratch memory, {worst:.4} from the iteration in f32"
        );
        optimizer.sync()?;
        drop((optimizer, grads));

        // With no steps in its iteration, Muon makes only its passes over the elements.
        if model != Model::PolarExpress && !is_cpu {
            let (mut passes, grads) =
                stepped(device, &model.recipe(Muon::new().ns_steps(0)), &shapes, false)?;
            let recording = passes.record(&grads)?;
            let replay = || passes.replay(&recording);
            table.push(Row::time(device, (workload, "muon_passes_alone"), bytes, replay, sync)?);
        }
    }
    Ok(())
}

/// Adds matrices one by one, which makes the work memory grow again and again.
pub fn adding(device: &Device) -> Result<()> {
    let reserved = || device.client().memory_report(MemoryScope::Device).usage().bytes_reserved;
    for count in [1, 50, 500] {
        device.client().memory_cleanup()?;
        let before = reserved();
        let start = Instant::now();
        let mut optimizer = Optimizer::new(device, Muon::new(), Options::new())?;
        for index in 0..count {
            optimizer.add([Parameter::zeros(&index.to_string(), 1 << 16).shape(&[256, 256])])?;
        }
        optimizer.sync()?;
        println!(
            "adding {count} matrices takes {:.1?}, and reserves {} MiB for a footprint of {}",
            start.elapsed(),
            reserved().saturating_sub(before) >> 20,
            optimizer.footprint().total() >> 20
        );
    }
    Ok(())
}
