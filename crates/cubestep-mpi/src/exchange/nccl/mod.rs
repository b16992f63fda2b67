//! The exchange from GPU to GPU. MPI carries only NCCL's id, and the ranks' agreement.
//!
//! All ranks queue the same collectives in the same order, whatever has failed on one of them: a rank that left one out
//! would make the others wait for ever.

mod bridge;
mod buckets;
mod collective;
mod communicator;
mod connect;
mod gradients;
mod library;
mod pack;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cubestep::adapter::OptimizerExt;
use cubestep::{Buffer, DType, Device, ErrorKind};
use mpi::collective::SystemOperation;

use super::{Exchange, Grads};
use crate::error::{Error, Result};
use crate::ranks::Ranks;
use crate::shares::Shares;
use bridge::{Bridge, Located, driver};
use buckets::{Buckets, Run};
use collective::Collective;
use communicator::Communicator;
use connect::connect;
use gradients::Gradients;
use library::{Library, Operation, Type};
use pack::{Packer, zeros};

/// The f32 of one rank's measurement.
const MEASUREMENT: usize = 4;

struct Bucket {
    packer: Packer,
    reductions: Vec<Collective>,
}

/// All that a rank can make by itself.
struct Memory {
    buckets: Vec<Bucket>,
    /// The type in which gradients travel, and our mean of each tensor.
    dtype: DType,
    means: Vec<Buffer>,
    measurements: Buffer,
    own_measurement: Buffer,
    gather_measurements: Collective,
    gather_weights: Vec<Collective>,
    broadcast_weights: Vec<Collective>,
    /// What the collectives point to.
    _kept: (Vec<Located>, Buffer),
    /// The last field, so that it is dropped after the buffers of its device.
    bridge: Bridge,
}

pub(crate) struct Nccl {
    communicator: Communicator,
    grads: Gradients,
    /// The buckets of this step that have been sent, and the outcome of that.
    sent: AtomicUsize,
    outcome: Result,
    memory: Memory,
}

impl Memory {
    fn new(
        ranks: &Ranks,
        device: &Device,
        shares: &Shares,
        weights: &[Buffer],
        bucket_len: usize,
        dtype: DType,
    ) -> Result<Self> {
        let bridge = Bridge::new(device)?;
        let own = ranks.own();
        let plan = Buckets::new(shares, weights.len(), own, bucket_len);
        let means = zeros(device, dtype, plan.means_len)?;
        let staging = zeros(bridge.side.device(), dtype, plan.staging_len)?;
        let measurements = Buffer::zeros(device, MEASUREMENT * ranks.count())?;
        let located = bridge
            .locate(&[&means, &measurements].into_iter().chain(weights).collect::<Vec<_>>())?;
        // SAFETY: each use below is between the two calls, and a drop joins the side stream.
        let side_means = unsafe { bridge.view(&means, &located[0]) }?;

        // A sum of f32 is divided first, so that it overflows no sooner than the mean. NCCL does that itself for a mean,
        // which leaves 16 bits as they are until then.
        let (of, by, divisor) = match dtype {
            DType::F16 => (Type::F16, Operation::Mean, 1),
            DType::Bf16 => (Type::Bf16, Operation::Mean, 1),
            _ => (Type::F32, Operation::Sum, ranks.count()),
        };
        let buckets = plan.list.into_iter().map(|runs| {
            let mut pieces = Vec::new();
            let mut reductions = Vec::new();
            for Run { rank, positions, pieces: placed } in runs {
                let buffer = if rank == own { &side_means } else { &staging };
                let address =
                    bridge.side.pointer(&buffer.slice(positions.clone())?).map_err(driver)?;
                reductions.push(Collective::Reduce {
                    address,
                    len: positions.len(),
                    of,
                    by,
                    root: rank,
                });
                for (piece, at) in placed {
                    let place = buffer.slice(at..at + piece.elements.len())?;
                    pieces.push((piece, place));
                }
            }
            Ok(Bucket { packer: Packer::new(bridge.side.device(), pieces, divisor)?, reductions })
        });
        let from = |root: usize, tensor: usize, elements: &std::ops::Range<usize>| {
            let size = weights[tensor].dtype().size();
            let address = located[2 + tensor].address + (elements.start * size) as u64;
            Collective::Broadcast { address, bytes: elements.len() * size, root }
        };
        let pieces = (0..weights.len()).flat_map(|tensor| {
            shares.of_tensor(tensor).iter().map(move |(rank, elements)| (*rank, tensor, elements))
        });
        let address = located[1].address;
        let bytes = MEASUREMENT * size_of::<f32>();
        Ok(Self {
            buckets: buckets.collect::<Result<_>>()?,
            dtype,
            means: plan
                .means
                .into_iter()
                .map(|range| means.slice(range))
                .collect::<Result<_, _>>()?,
            own_measurement: measurements.slice(MEASUREMENT * own..MEASUREMENT * (own + 1))?,
            measurements,
            gather_measurements: Collective::Gather {
                address,
                own: address + (own * bytes) as u64,
                bytes,
            },
            gather_weights: pieces
                .clone()
                .map(|(rank, tensor, elements)| from(rank, tensor, elements))
                .collect(),
            broadcast_weights: pieces
                .map(|(_, tensor, elements)| from(0, tensor, elements))
                .collect(),
            _kept: (located, staging),
            bridge,
        })
    }
}

impl Nccl {
    /// It is collective, and succeeds on all ranks or on none.
    pub fn new(
        ranks: &Ranks,
        device: &Device,
        shares: &Shares,
        weights: &[Buffer],
        bucket_len: usize,
        dtype: DType,
        timeout: Duration,
    ) -> Result<Self> {
        let made = Library::get().and_then(|library| {
            Ok((library, Memory::new(ranks, device, shares, weights, bucket_len, dtype)?))
        });
        let (library, memory) = ranks.all_succeed(made)?;
        let communicator =
            ranks.all_succeed(connect(ranks, library, &memory.bridge.side, timeout))?;
        Ok(Self {
            communicator,
            grads: Gradients::new(weights.len()),
            sent: 0.into(),
            outcome: Ok(()),
            memory,
        })
    }

    /// Queues `collectives` of [`Memory`] between the earlier and the later work of the caller's device.
    fn between(&self, collectives: &[Collective]) -> Result {
        let started = self.memory.bridge.start_side(&[]);
        // SAFETY: the memory is kept, and the caller's device does not use it until the join.
        let queued = unsafe { self.communicator.queue(collectives) };
        started.and(queued).and(self.memory.bridge.join_side()).and(self.check())
    }

    /// Sends the buckets up to number `end`.
    fn send(&mut self, grads: &Grads, end: usize) {
        let Memory { buckets, bridge, .. } = &mut self.memory;
        let buckets = &mut buckets[*self.sent.get_mut()..end];
        if buckets.is_empty() {
            return;
        }
        let mut tensors: Vec<_> = buckets
            .iter()
            .flat_map(|bucket| &bucket.packer.pieces)
            .map(|(piece, _)| piece.tensor)
            .collect();
        tensors.dedup();
        let new = tensors.into_iter().filter(|&tensor| self.grads.get(tensor).is_none());
        let (tensors, new): (Vec<_>, Vec<_>) =
            new.filter_map(|tensor| Some((tensor, grads.get(tensor)?.as_ref()?))).unzip();
        // SAFETY: the views are used after the start, and `finish` keeps them until the join.
        let held = unsafe { self.grads.hold(bridge, &tensors, &new) };
        let mut outcome = bridge.start_side(&new).and(held);
        for Bucket { packer, reductions } in buckets {
            outcome = outcome.and_then(|()| packer.pack(|tensor| self.grads.get(tensor)));
            // SAFETY: the runs are kept, and the caller's device does not use the means until the join.
            outcome = outcome.and(unsafe { self.communicator.queue(reductions) });
        }
        self.outcome = std::mem::replace(&mut self.outcome, Ok(())).and(outcome);
        self.sent = end.into();
    }

    /// Ends a step's sending, and returns its outcome.
    fn finish(&mut self) -> Result {
        let joined = self.memory.bridge.join_side();
        self.grads.release();
        self.sent = 0.into();
        self.check().and(std::mem::replace(&mut self.outcome, Ok(()))).and(joined)
    }
}

impl Exchange for Nccl {
    fn means(&self) -> &[Buffer] {
        &self.memory.means
    }

    fn broadcast(&self, _: &Ranks) -> Result {
        self.between(&self.memory.broadcast_weights)
    }

    fn check_gradient(&self, name: &dyn Fn() -> String, grad: &Buffer) -> Result {
        let found = grad.dtype();
        let expected = self.memory.dtype;
        if expected != DType::F32 && found != expected {
            return Err(ErrorKind::ElementType { name: name(), found, expected }.into());
        }
        match self.memory.bridge.is_on_main(grad) {
            true => Ok(()),
            false => Err(ErrorKind::ForeignDevice { name: name() }.into()),
        }
    }

    fn offer(&mut self, grads: &Grads) {
        let is_ready = |bucket: &&Bucket| {
            bucket.packer.pieces.iter().all(|(piece, _)| grads[piece.tensor].is_some())
        };
        let sent = *self.sent.get_mut();
        self.send(grads, sent + self.memory.buckets[sent..].iter().take_while(is_ready).count());
    }

    fn offer_the_rest(&mut self, grads: &Grads) {
        self.send(grads, self.memory.buckets.len());
    }

    fn reduce(&mut self, _: &Ranks, grads: &Grads) -> Result {
        self.offer_the_rest(grads);
        self.finish()
    }

    fn catch_up(&self, ranks: &Ranks) {
        let sent = self.sent.swap(0, Relaxed);
        match ranks.reduce(vec![sent as u64], SystemOperation::max()) {
            Ok(most) => self.memory.buckets[sent..most[0] as usize].iter().for_each(|bucket| {
                // SAFETY: the runs are kept. The last step's gather followed the last use of the means.
                drop(unsafe { self.communicator.queue(&bucket.reductions) });
            }),
            Err(error) => self.communicator.abort(error),
        }
    }

    fn forget(&mut self) {
        drop(self.finish());
    }

    fn update(
        &self,
        ranks: &Ranks,
        local: &mut cubestep::Optimizer,
        means: &[Option<&Buffer>],
        reduced: Result,
    ) -> Result {
        let Memory { own_measurement, measurements, gather_measurements, .. } = &self.memory;
        ranks.all_succeed(
            reduced.and_then(|()| Ok(local.measure_into(means.iter().copied(), own_measurement)?)),
        )?;
        self.between(&[*gather_measurements])?;
        // Each rank adds the same numbers in the same order, so all decide alike.
        Ok(local.apply_from(means.iter().copied(), measurements)?)
    }

    fn gather(&self, _: &Ranks) -> Result {
        self.between(&self.memory.gather_weights)
    }

    fn check(&self) -> Result {
        self.communicator.check()
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // The other ranks may never send their half of these buckets.
        if *self.sent.get_mut() > 0 {
            self.communicator.abort(Error::Nccl("it was dropped within a step".into()));
        }
        let _failed = self.memory.bridge.side.stream().synchronize();
    }
}
