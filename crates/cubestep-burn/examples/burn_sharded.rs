//! Trains a network on handwritten digits with Burn, data-parallel: each rank has some of the
//! digits, and some of the optimizer's state.
//!
//! ```sh
//! cargo build -p cubestep-burn --features mpi --example burn_sharded
//! mpirun -n 2 target/debug/examples/burn_sharded
//! ```

use anyhow::{Context, Result, ensure};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DeviceKind;
use burn::tensor::activation::relu;
use clap::{Parser, ValueEnum};
use cubestep_burn::cubestep::DType;
use cubestep_burn::cubestep_mpi::Transport;
use cubestep_burn::cubestep_mpi::mpi::{self, topology::SimpleCommunicator, traits::*};
use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};

/// Each row has 64 pixels from 0 to 16, and then the label.
const DIGITS: &[u8] = include_bytes!("../../cubestep/examples/digits/digits.csv");

/// Train a network on several MPI ranks, each with its share of the digits and of the state
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu")]
    backend: Backend,
    #[arg(long, default_value_t = 100)]
    steps: u32,
    /// Send gradients and weights by NCCL, on the backend cuda
    #[arg(long)]
    nccl: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    // CubeCL has threads of its own, though only this one calls MPI.
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .context("MPI has been started already")?;
    let world = universe.world();
    if let Err(error) = train(&world, &args) {
        // The other ranks may be waiting for this one.
        eprintln!("error on rank {}: {error:#}", world.rank());
        world.abort(1);
    }
    Ok(())
}

fn train(world: &SimpleCommunicator, args: &Args) -> Result<()> {
    let rank = world.rank() as usize;
    let ranks = world.size() as usize;
    let device = &args.backend.open();
    let transport = if args.nccl { Transport::Nccl(DType::F32) } else { Transport::Host };

    let mut model = Network::new(device);
    let mut optim = OptimizerConfig::new(AdamW::new().eps(1e-4))
        .options(Options::new().max_grad_norm(1.0))
        .no_decay(Selector::RankBelow(2))
        .init_sharded(&mut model, world, |sharding| sharding.transport(transport))?;

    // The ranks take turns, and each takes the four rows after a held-out row.
    let (pixels, labels) = digits(|row| row % 5 != 0 && row / 5 % ranks == rank, device)?;
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    for step in 1..=args.steps {
        let loss = cross_entropy.forward(model.forward(pixels.clone()), labels.clone());
        let report = optim.step(0.02, &mut model, loss.backward())?;
        if rank == 0 && (step == 1 || step % 20 == 0) {
            let loss: f32 = loss.into_scalar();
            let norm = report.norm.unwrap_or(f32::NAN);
            println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}");
        }
    }

    if rank == 0 {
        let (pixels, labels) = digits(|row| row % 5 == 0, device)?;
        check_accuracy(model.forward(pixels), labels)?;
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(device: &Device) -> Self {
        device.seed(1);
        Self {
            hidden: LinearConfig::new(64, 64).init(device),
            output: LinearConfig::new(64, 10).init(device),
        }
    }

    fn forward(&self, pixels: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(pixels)))
    }
}

/// The pixels and the labels of the rows that `takes` chooses.
fn digits(takes: impl Fn(usize) -> bool, device: &Device) -> Result<(Tensor<2>, Tensor<1, Int>)> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(DIGITS);
    let rows: Vec<Vec<u8>> = reader.deserialize().collect::<Result<_, _>>()?;
    let taken = || (0..rows.len()).filter(|&row| takes(row)).map(|row| &rows[row]);
    let pixels = taken().flat_map(|row| &row[..64]).map(|&pixel| f32::from(pixel) / 16.0);
    let labels: Vec<_> = taken().map(|row| i32::from(row[64])).collect();
    let pixels = TensorData::new(pixels.collect(), [labels.len(), 64]);
    Ok((Tensor::from_data(pixels, device), Tensor::from_data(&labels[..], device)))
}

fn check_accuracy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Result<()> {
    let is_right = logits.argmax(1).squeeze_dim::<1>(1).equal(labels);
    let accuracy: f32 = is_right.float().mean().into_scalar();
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Wgpu,
    #[cfg(feature = "cuda")]
    Cuda,
}

impl Backend {
    fn open(self) -> Device {
        let device = match self {
            Self::Wgpu => Device::wgpu(DeviceKind::DefaultDevice),
            #[cfg(feature = "cuda")]
            Self::Cuda => Device::cuda(0),
        };
        device.autodiff()
    }
}
