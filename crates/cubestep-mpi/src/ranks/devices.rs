//! Deals a host's GPUs out to the ranks on that host.

use cubestep::{Backend, Device};
use mpi::traits::Communicator;

use super::messages::Messages;
use crate::error::Result;

/// This rank's number among the ranks on its host, from 0. Use it to pick a framework's device.
///
/// All ranks of `world` must make this call. Pass MPI's whole world, also where an optimizer has
/// only a part of it, or the parts would pick the same GPUs.
pub fn local_rank(world: &impl Communicator) -> usize {
    world.split_shared(world.rank()).rank() as usize
}

/// The GPU of this rank's [local rank](local_rank), modulo the number of GPUs that it sees, on the
/// backend that [`Device::best`] would take.
///
/// All ranks of `world` must make this call, and it fails on all of them or on none. It is an error
/// if the ranks come to different backends, as when one rank's GPU does not open.
pub fn local_device(world: &impl Communicator) -> Result<Device> {
    let opened = Device::best_for(local_rank(world));
    let ranks = Messages::new(world, None)?;
    let device = ranks.all_succeed(opened.map_err(Into::into))?;
    let backend = device.backend().map_or("none".into(), |backend| backend.to_string());
    ranks.all_agree(&[format!("the backend {backend}")])?;
    Ok(device)
}

/// [`local_device`] on a backend of your choice, which may differ between the ranks.
pub fn local_device_on(world: &impl Communicator, backend: Backend) -> Result<Device> {
    let number = local_rank(world) % Device::count(backend).max(1);
    let opened = Device::open_nth(backend, number);
    Messages::new(world, None)?.all_succeed(opened.map_err(Into::into))
}
