//! cubestep's benchmarks. `docs/benchmarks.md` has the method and the figures.

mod checkpoint;
#[path = "../../crates/cubestep/examples/digits/choice.rs"]
mod choice;
mod copy;
mod fitting;
mod flat;
mod input;
mod memory;
mod model;
mod muon;
mod own;
mod precision;
mod rules;
mod soak;
mod splat;
mod subject;
pub mod timing;
mod whole_loop;
mod widths;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Parser;
use cubestep::{Backend, Device};
use cubestep_tests::foreign;

use choice::Choice;
pub use model::gpt2;
use timing::Table;
use whole_loop::Model;

/// What to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Workload {
    /// One large tensor: the kernels alone
    Flat,
    /// GPT-2 small: 148 tensors, 124 M elements
    Gpt2,
    /// Fine-tuning adapters: 448 tensors of 65,536
    Lora,
    /// Launch overhead: 1,000 tensors of 1,024
    Tiny,
    /// Packed Adam on 3 M splats of 59 columns
    Splat,
    /// GPT-2 with bf16 weights and gradients, and moments in bf16 or 8 bits
    Narrow,
    /// GPT-2 in every precision
    Precisions,
    /// Logging and changing gradients, on `gpt2`, `narrow` and `lora`
    Loop,
    /// The same on Llama 3 8B in bf16 with 8-bit moments, which needs 50 GB
    Llama8b,
    /// Llama 1B in bf16, with each way to hold less on the device
    Fit1b,
    /// The same for Llama 3 8B, which needs 130 GB on the device or 90 on the host
    Fit8b,
    /// The first step of `gpt2`, `narrow` and `lora` in new processes
    FirstStep,
    /// `adamw_run` on 2 M elements, beside plain Rust
    Run,
    /// Every rule but Adam and Muon, on GPT-2
    Rules,
    /// Adafactor's memory on ResNet-50, and its time on filters beside a matrix
    Filters,
    /// Muon on the matrices of GPT-2, of LoRA and of Llama 1B
    Muon,
    /// The time and the memory of adding matrices to Muon one by one
    AddingMatrices,
    /// The gated delta rule, a kernel of the examples
    Delta,
    /// Ten times the tensors of `tiny`, and ten times the elements of `lora`
    Scaling,
    /// The memory that the device reserves beside the optimizer's footprint, in every precision
    Memory,
    /// Saving and loading GPT-2, beside plain writes and reads of as many bytes
    Checkpoint,
    /// Device and host memory over 100,000 steps
    Soak,
    /// The device copy, at each vector width and cube size that is tried
    Copies,
    /// A bare AdamW kernel, scalar and 4-wide, on a busy card and on an idle one
    Widths,
}

/// Time cubestep beside the memory limit
#[derive(Parser)]
struct Args {
    /// The backend to measure. The default is the best that this build has
    #[arg(long)]
    backend: Option<Backend>,
    /// What to measure; it may be repeated
    #[arg(long, default_values = ["flat", "gpt2", "lora", "tiny", "splat", "narrow", "memory"])]
    workload: Vec<Workload>,
    /// Of `precisions`, `memory`, `fit1b` and `fit8b`, measure only this one, such as bf16_stochastic_8bit; it may be repeated
    #[arg(long)]
    choice: Vec<Choice>,
    /// Of `muon`, measure only these; it may be repeated
    #[arg(long, default_values = ["gpt2", "lora", "llama1b"])]
    matrices: Vec<muon::Model>,
    /// Do without the kernel that only Hopper runs
    #[arg(long)]
    portable: bool,
    /// Take the device of `cubestep-foreign` for the backend, which must be cpu or cuda
    #[arg(long, requires = "backend")]
    foreign: bool,
    /// Also write the rows to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// What `first-step` runs in each of its processes
    #[arg(long, hide = true)]
    first_step_of: Option<Model>,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

/// Measures what the command line asks for, and prints a table.
pub fn main() -> Result<()> {
    let args = Args::parse();
    let device = match (args.backend, args.foreign) {
        (Some(Backend::Cpu), true) => foreign::open_cpu()?,
        (Some(Backend::Cuda), true) => foreign::open_cuda()?,
        (_, true) => bail!("only cpu and cuda have a foreign device"),
        (backend, false) => backend.map_or_else(Device::best, Device::open)?,
    };
    let device = if args.portable { device.portable() } else { device };
    if let Some(model) = args.first_step_of {
        return whole_loop::print_first_step(&device, model);
    }
    println!("{device}");
    let copies = copy::measure(&device)?;
    let mut table = Table::new(&copies)?;
    for workload in &args.workload {
        match workload {
            Workload::Flat => flat::measure(&device, &mut table)?,
            Workload::Gpt2 => model::measure(&device, &mut table, "gpt2", &model::gpt2())?,
            Workload::Lora => model::measure(&device, &mut table, "lora", &[65_536; 448])?,
            Workload::Tiny => model::measure(&device, &mut table, "tiny", &[1024; 1000])?,
            Workload::Scaling => {
                model::measure(&device, &mut table, "tiny_x10", &vec![1024; 10_000])?;
                model::measure(&device, &mut table, "lora_x10", &[655_360; 448])?;
            }
            Workload::Splat => splat::measure(&device, &mut table)?,
            Workload::Narrow => precision::narrow(&device, &mut table)?,
            Workload::Precisions => precision::each(&device, &mut table, &args.choice)?,
            Workload::Loop => Model::SMALL
                .into_iter()
                .try_for_each(|model| whole_loop::measure(&device, &mut table, model))?,
            Workload::Llama8b => whole_loop::measure(&device, &mut table, Model::Llama8b)?,
            Workload::FirstStep => Model::SMALL
                .into_iter()
                .try_for_each(|model| whole_loop::first_steps(&device, &mut table, model))?,
            Workload::Fit1b => fitting::measure(
                &device,
                &mut table,
                ("llama1b", &fitting::llama1b()),
                &args.choice,
            )?,
            Workload::Fit8b => fitting::measure(
                &device,
                &mut table,
                ("llama8b", &fitting::llama8b()),
                &args.choice,
            )?,
            Workload::Run => flat::host_helper(&device, &mut table)?,
            Workload::Rules => rules::each(&device, &mut table)?,
            Workload::Filters => rules::filters(&device, &mut table)?,
            Workload::Muon => muon::measure(&device, &mut table, &args.matrices)?,
            Workload::AddingMatrices => muon::adding(&device)?,
            Workload::Delta => own::delta_rule(&device, &mut table)?,
            Workload::Memory => memory::measure(&device, &args.choice)?,
            Workload::Checkpoint => checkpoint::measure(&device, &mut table)?,
            Workload::Soak => soak::measure(&device)?,
            Workload::Widths => widths::measure(&device, &mut table)?,
            Workload::Copies => copies.iter().for_each(|row| table.push(row.clone())),
        }
        device.client().memory_cleanup()?;
    }
    args.json.as_ref().map_or(Ok(()), |path| timing::save(table.rows(), path))
}
