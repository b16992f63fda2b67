//! How the ranks were started: the launcher's count of them, and each rank's device.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cubestep::{Backend, DType, Device};
use cubestep_mpi::mpi::topology::Color;
use cubestep_mpi::mpi::traits::*;
use cubestep_mpi::{local_device, local_device_on, local_rank};
use cubestep_tests::compare::{equal, refused};
use cubestep_tests::suite::list;

use crate::Rank;
use crate::model::{config, first_weights, options, tensors};
use crate::suite::{Case, Job, Launcher};

pub const JOBS: &[Job] = list![each_rank_opens_the_device_of_its_local_rank];

pub const CASES: &[Case] = list![
    a_world_that_lacks_some_of_the_launchers_processes_is_refused,
    a_part_of_the_world_or_of_an_allocation_is_accepted,
];

pub const JOBS_OF_CASES: &[Job] = list![init_alone];

/// All ranks of a test share one host.
fn each_rank_opens_the_device_of_its_local_rank(rank: &Rank, _: &Path) -> Result<()> {
    equal("the local rank", local_rank(&rank.world), rank.own)?;
    let best = local_device(&rank.world)?;
    let backend = best.backend().context("the device has no backend")?;
    let wanted = Device::open_nth(backend, rank.own % Device::count(backend))?;
    for device in [best, local_device_on(&rank.world, backend)?] {
        ensure!(device.client().service_id() == wanted.client().service_id(), "it opened {device}");
    }

    let absent = Backend::ALL.iter().find(|&&backend| Device::count(backend) == 0);
    let absent = *absent.context("this machine has every backend")?;
    let is_last = rank.own + 1 == rank.count;
    let opened = local_device_on(&rank.world, if is_last { absent } else { backend });
    refused(opened, &absent.to_string())
}

/// Each rank makes an optimizer on a communicator that holds only that rank.
fn init_alone(rank: &Rank, _: &Path) -> Result<()> {
    let color = Color::with_value(rank.own as i32);
    let alone = rank.world.split_by_color(color).context("the rank is in no part")?;
    let weights = first_weights(rank, DType::F32)?;
    config(rank, options()).init(&alone, &rank.device, tensors(&weights))?;
    Ok(())
}

fn a_world_that_lacks_some_of_the_launchers_processes_is_refused(
    launcher: &Launcher,
) -> Result<()> {
    refused(
        launcher.run_with(1, &[("MV2_COMM_WORLD_SIZE", "8")], "init_alone"),
        "started 8 processes, as MV2_COMM_WORLD_SIZE says, but MPI's world has 1",
    )?;
    refused(
        launcher.run_with(2, &[("WORLD_SIZE", "4"), ("RANK", "0")], "init_alone"),
        "started 4 processes, as WORLD_SIZE says, but MPI's world has 2",
    )
}

fn a_part_of_the_world_or_of_an_allocation_is_accepted(launcher: &Launcher) -> Result<()> {
    launcher.run(2, "init_alone")?;
    launcher.run_with(1, &[("SLURM_NTASKS", "8")], "init_alone")
}
