//! Trains a network on handwritten digits, data-parallel: each rank has some of the digits, and some
//! of the optimizer's state. The network is that of cubestep's example `digits`.
//!
//! ```sh
//! cargo build --release -p cubestep-mpi --example mpi_digits
//! mpirun -n 2 target/release/examples/mpi_digits
//! ```

#[path = "../../cubestep/examples/digits/choice.rs"]
mod choice;
#[path = "../../cubestep/examples/digits/network.rs"]
mod network;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cubestep::{AdamW, Backend, Buffer, DType, Options, Schedule};
use cubestep_mpi::mpi::collective::SystemOperation;
use cubestep_mpi::mpi::topology::SimpleCommunicator;
use cubestep_mpi::mpi::traits::*;
use cubestep_mpi::{Config, Tensor, Transport, local_device, local_device_on, mpi};

use choice::Choice;
use network::{NAMES, Weights};

const STEPS: usize = 200;

/// Train a network on handwritten digits, with the digits and the state split over the ranks
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
    #[command(flatten)]
    choice: Choice,
    /// Seeds the initial weights and stochastic rounding
    #[arg(long, default_value_t = 1)]
    seed: u64,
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
    let device = match args.backend {
        Some(backend) => local_device_on(world, backend)?,
        None => local_device(world)?,
    };
    let upload = |tensors: Weights| -> Result<Vec<_>, _> {
        let dtype = args.choice.dtype();
        tensors.iter().map(|values| Buffer::from_f32(&device, dtype, values)).collect()
    };

    // Every fifth row is held out. The ranks take the four rows after it in turn.
    let own_digits = network::digits(|row| row % 5 != 0 && row / 5 % ranks == rank)?;
    let own_count = own_digits.labels.len();
    let mut count = 0usize;
    world.all_reduce_into(&own_count, &mut count, SystemOperation::sum());
    // The optimizer takes the mean over the ranks, whose numbers of digits differ a little.
    let own_weight = (own_count * ranks) as f32 / count as f32;

    let weights = upload(network::initial_weights(args.seed))?;
    let tensors = NAMES.iter().zip(&weights).map(|(name, weights)| Tensor::new(name, weights));
    // These tensors are so small that they would keep f32 state, whatever the choice.
    let precision = args.choice.precision().f32_below(0);
    let mut optimizer = Config::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0).precision(precision).seed(args.seed))
        .no_decay("*.bias")
        .transport(if args.nccl { Transport::Nccl(DType::F32) } else { Transport::Host })
        .init(world, &device, tensors)?;
    let schedule = Schedule::cosine(0.02, 20, STEPS)?;
    let bytes = optimizer.local().footprint().state;
    println!("rank {rank}: {own_count} digits, and {bytes} bytes of state on {device}");

    for step in 1..=STEPS {
        let (own_loss, mut grads) = network::backward(&download(&weights)?, &own_digits);
        for grad in grads.iter_mut().flatten() {
            *grad *= own_weight;
        }
        optimizer.set_learning_rate(schedule.lr(step))?;
        let report = optimizer.step(&upload(grads)?)?;

        let mut loss = 0f32;
        let own_share = own_loss * own_weight / ranks as f32;
        world.all_reduce_into(&own_share, &mut loss, SystemOperation::sum());
        if rank == 0 && (step == 1 || step % 20 == 0) {
            let norm = report.norm.unwrap_or(f32::NAN);
            println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}");
        }
    }

    if rank == 0 {
        let held_out_digits = network::digits(|row| row % 5 == 0)?;
        let accuracy = network::accuracy(&download(&weights)?, &held_out_digits);
        println!("accuracy {accuracy:.4}");
        ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    }
    Ok(())
}

fn download(weights: &[Buffer]) -> Result<Weights> {
    let [w1, b1, w2, b2] = std::array::from_fn(|index| weights[index].read_f32());
    Ok([w1?, b1?, w2?, b2?])
}
