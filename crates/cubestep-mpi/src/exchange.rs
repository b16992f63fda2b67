//! Moves gradients and weights between the ranks, through the host, a bucket at a time.
//!
//! A rank's *share* is the elements that it updates. A *window* is a range of positions within a share, and a
//! *bucket* holds the same window of every rank's share. A rank whose device fails goes on taking part until the
//! other ranks have learnt of the failure.

use std::ops::Range;

use cubestep::half::{bf16, f16};
use cubestep::{Buffer, DType, Element};
use mpi::collective::SystemOperation;
use mpi::traits::*;

use crate::error::Result;
use crate::ranks::Ranks;
use crate::shares::{Piece, Shares};

pub(crate) struct Exchange {
    pub ranks: Ranks,
    pub shares: Shares,
    /// Elements in a bucket.
    pub bucket_len: usize,
}

impl Exchange {
    fn windows(&self) -> impl Iterator<Item = Range<usize>> {
        let (longest, size) =
            (self.shares.longest(), (self.bucket_len / self.ranks.count()).max(1));
        (0..longest).step_by(size).map(move |start| start..longest.min(start + size))
    }

    /// The elements of `piece` in `shards`, which hold our share of each tensor.
    fn in_shard(&self, shards: &[Buffer], Piece { tensor, elements }: &Piece) -> Result<Buffer> {
        let first = self.shares.range(self.ranks.own(), *tensor).start;
        Ok(shards[*tensor].slice(elements.start - first..elements.end - first)?)
    }

    /// Writes our share of the mean of the ranks' `grads` to `shards`. A missing gradient counts as zeros.
    pub fn reduce_scatter(&self, grads: &[Option<&Buffer>], shards: &[Buffer]) -> Result {
        let (count, mut outcome) = (self.ranks.count(), Ok(()));
        for window in self.windows() {
            let (mut own, mut sum) = (vec![0.0; count * window.len()], vec![0.0; window.len()]);
            for (rank, block) in own.chunks_mut(window.len()).enumerate() {
                outcome = outcome.and_then(|()| self.stage(grads, rank, &window, block));
            }
            self.ranks.communicator().reduce_scatter_block_into(
                &own[..],
                &mut sum[..],
                SystemOperation::sum(),
            );
            outcome = outcome.and_then(|()| self.unstage(&sum, &window, shards));
        }
        outcome
    }

    /// Writes our term of the mean gradient, for `window` of the share of `rank`, to the start of `block`.
    fn stage(
        &self,
        grads: &[Option<&Buffer>],
        rank: usize,
        window: &Range<usize>,
        mut block: &mut [f32],
    ) -> Result {
        let count = self.ranks.count() as f32;
        for Piece { tensor, elements } in self.shares.pieces(rank, window) {
            let place;
            (place, block) = block.split_at_mut(elements.len());
            let Some(grad) = grads[tensor] else { continue };
            // Divided first, so that the sum overflows no sooner than the mean.
            for (place, value) in place.iter_mut().zip(grad.slice(elements)?.read_f32()?) {
                *place = value / count;
            }
        }
        Ok(())
    }

    /// Writes the start of `block` to `window` of our share.
    fn unstage(&self, mut block: &[f32], window: &Range<usize>, shards: &[Buffer]) -> Result {
        for piece in self.shares.pieces(self.ranks.own(), window) {
            let values;
            (values, block) = block.split_at(piece.elements.len());
            self.in_shard(shards, &piece)?.write(values)?;
        }
        settle(shards)
    }

    /// Writes every rank's `shards` to `weights`. They travel in their own type.
    pub fn all_gather(&self, shards: &[Buffer], weights: &[Buffer]) -> Result {
        let (count, mut outcome) = (self.ranks.count(), Ok(()));
        for window in self.windows() {
            let bytes = |piece: &Piece| piece.elements.len() * weights[piece.tensor].dtype().size();
            let sizes = (0..count)
                .map(|rank| self.shares.pieces(rank, &window).map(|piece| bytes(&piece)).sum());
            let size: usize = sizes.max().unwrap_or(0);
            let (mut own, mut all) = (Vec::with_capacity(size), vec![0u8; count * size]);
            outcome = outcome.and_then(|()| {
                let mut pieces = self.shares.pieces(self.ranks.own(), &window);
                pieces.try_for_each(|piece| append(&mut own, &self.in_shard(shards, &piece)?))
            });
            // Stop before the gather, or a rank that failed would send zeros that replace weights.
            self.ranks.all_succeed(outcome)?;
            own.resize(size, 0);
            self.ranks.communicator().all_gather_into(&own[..], &mut all[..]);
            outcome = all.chunks(size).enumerate().try_for_each(|(rank, mut rest)| {
                self.shares.pieces(rank, &window).try_for_each(|piece| {
                    let values;
                    (values, rest) = rest.split_at(bytes(&piece));
                    write(&weights[piece.tensor].slice(piece.elements)?, values)
                })
            });
            outcome = outcome.and_then(|()| settle(weights));
        }
        self.ranks.all_succeed(outcome)
    }

    /// Calls `shards(tensor, first element, values)` for each piece of our share of rank 0's `weights`.
    pub fn broadcast(
        &self,
        weights: &[Buffer],
        mut shards: impl FnMut(usize, usize, &[f32]) -> Result,
    ) -> Result {
        let (root, mut outcome) = (self.ranks.communicator().process_at_rank(0), Ok(()));
        for (tensor, weights) in weights.iter().enumerate() {
            let ours = self.shares.range(self.ranks.own(), tensor);
            for start in (0..weights.len()).step_by(self.bucket_len) {
                let end = weights.len().min(start + self.bucket_len);
                let mut values = vec![0.0f32; end - start];
                if self.ranks.own() == 0 {
                    outcome = outcome.and_then(|()| {
                        values = weights.slice(start..end)?.read_f32()?;
                        Ok(())
                    });
                }
                root.broadcast_into(&mut values[..]);
                let (first, last) = (ours.start.clamp(start, end), ours.end.clamp(start, end));
                if first < last {
                    outcome = outcome
                        .and_then(|()| shards(tensor, first, &values[first - start..last - start]));
                }
            }
        }
        self.ranks.all_succeed(outcome)
    }
}

/// Waits for the device, so that queued copies do not pile up on the host.
fn settle(buffers: &[Buffer]) -> Result {
    Ok(buffers.first().map_or(Ok(()), Buffer::sync)?)
}

fn append(bytes: &mut Vec<u8>, buffer: &Buffer) -> Result {
    fn typed<T: Element>(bytes: &mut Vec<u8>, buffer: &Buffer) -> Result {
        bytes.extend_from_slice(bytemuck::cast_slice(&buffer.read::<T>()?));
        Ok(())
    }
    match buffer.dtype() {
        DType::F16 => typed::<f16>(bytes, buffer),
        DType::Bf16 => typed::<bf16>(bytes, buffer),
        _ => typed::<f32>(bytes, buffer),
    }
}

fn write(buffer: &Buffer, bytes: &[u8]) -> Result {
    Ok(match buffer.dtype() {
        DType::F16 => buffer.write::<f16>(&bytemuck::pod_collect_to_vec(bytes)),
        DType::Bf16 => buffer.write::<bf16>(&bytemuck::pod_collect_to_vec(bytes)),
        _ => buffer.write::<f32>(&bytemuck::pod_collect_to_vec(bytes)),
    }?)
}
