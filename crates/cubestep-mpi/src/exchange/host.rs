//! The exchange through the host, a bucket at a time. It works on every backend.
//!
//! A *window* is a range of positions within a share, and a *bucket* holds the same window of every rank's share.

use std::ops::Range;

use cubestep::{Buffer, GradientSlab, Measurement};

use super::bytes::{append, write};
use super::{Exchange, Grads};
use crate::error::Result;
use crate::ranks::Ranks;
use crate::shares::{Piece, Shares};

pub(crate) struct Host {
    pub shares: Shares,
    /// Elements in a bucket.
    pub bucket_len: usize,
    /// The caller's whole tensors.
    pub weights: Vec<Buffer>,
    pub means: GradientSlab,
}

impl Host {
    fn windows(&self, ranks: &Ranks) -> impl Iterator<Item = Range<usize>> {
        let longest = self.shares.longest();
        let size = (self.bucket_len / ranks.count()).max(1);
        (0..longest).step_by(size).map(move |start| start..longest.min(start + size))
    }

    /// Writes our term of the mean gradient, for `window` of the share of `rank`, to the start of `block`.
    fn stage(
        &self,
        grads: &Grads,
        count: usize,
        rank: usize,
        window: &Range<usize>,
        mut block: &mut [f32],
    ) -> Result {
        for Piece { tensor, elements } in self.shares.pieces(rank, window) {
            let place;
            (place, block) = block.split_at_mut(elements.len());
            let Some(grad) = &grads[tensor] else { continue };
            // Divided first, so that the sum overflows no sooner than the mean.
            for (place, value) in place.iter_mut().zip(grad.slice(elements)?.read_f32()?) {
                *place = value / count as f32;
            }
        }
        Ok(())
    }

    /// Writes the start of `block` to `window` of the means of rank `own`.
    fn unstage(&self, mut block: &[f32], own: usize, window: &Range<usize>) -> Result {
        for Piece { tensor, elements } in self.shares.pieces(own, window) {
            let (values, first);
            ((values, block), first) =
                (block.split_at(elements.len()), self.shares.range(own, tensor).start);
            self.means()[tensor]
                .slice(elements.start - first..elements.end - first)?
                .write(values)?;
        }
        settle(self.means())
    }

    fn weights_of(&self, piece: Piece) -> Result<Buffer> {
        Ok(self.weights[piece.tensor].slice(piece.elements)?)
    }
}

impl Exchange for Host {
    fn means(&self) -> &[Buffer] {
        self.means.views()
    }

    fn broadcast(&self, ranks: &Ranks) -> Result {
        let mut outcome = Ok(());
        for weights in &self.weights {
            for start in (0..weights.len()).step_by(self.bucket_len) {
                let piece = weights.slice(start..weights.len().min(start + self.bucket_len))?;
                let mut bytes = Vec::new();
                // Stop before the broadcast, or a failure of rank 0 would send zeros that replace weights.
                ranks.all_succeed(outcome.and_then(|()| {
                    if ranks.own() == 0 { append(&mut bytes, &piece) } else { Ok(()) }
                }))?;
                bytes.resize(piece.len() * piece.dtype().size(), 0);
                let bytes = ranks.broadcast(0, bytes)?;
                outcome = if ranks.own() == 0 {
                    Ok(())
                } else {
                    write(&piece, &bytes).and_then(|()| settle(&[piece]))
                };
            }
        }
        outcome
    }

    fn reduce(&mut self, ranks: &Ranks, grads: &Grads) -> Result {
        let count = ranks.count();
        let mut outcome = Ok(());
        for window in self.windows(ranks) {
            let mut blocks = vec![0.0; count * window.len()];
            for (rank, block) in blocks.chunks_mut(window.len()).enumerate() {
                outcome = outcome.and_then(|()| self.stage(grads, count, rank, &window, block));
            }
            let sum = ranks.reduce_scatter(blocks)?;
            outcome = outcome.and_then(|()| self.unstage(&sum, ranks.own(), &window));
        }
        outcome
    }

    fn update(
        &self,
        ranks: &Ranks,
        local: &mut cubestep::Optimizer,
        means: &[Option<&Buffer>],
        reduced: Result,
    ) -> Result {
        let own =
            ranks.all_succeed(reduced.and_then(|()| Ok(local.measure(means.iter().copied())?)))?;
        // Added in the ranks' order, so that all get the same bits.
        let total = Measurement(ranks.gather(vec![own.0])?.iter().sum());
        Ok(local.apply(means.iter().copied(), total)?)
    }

    /// The weights travel in their own type.
    fn gather(&self, ranks: &Ranks) -> Result {
        let mut outcome = Ok(());
        for window in self.windows(ranks) {
            let bytes =
                |piece: &Piece| piece.elements.len() * self.weights[piece.tensor].dtype().size();
            let sizes = (0..ranks.count())
                .map(|rank| self.shares.pieces(rank, &window).map(|piece| bytes(&piece)).sum());
            let size: usize = sizes.max().unwrap_or(0);
            let mut own = Vec::with_capacity(size);
            let mut pieces = self.shares.pieces(ranks.own(), &window);
            // Stop before the gather, or a rank that failed would send zeros that replace weights.
            ranks.all_succeed(outcome.and_then(|()| {
                pieces.try_for_each(|piece| append(&mut own, &self.weights_of(piece)?))
            }))?;
            own.resize(size, 0);
            let all = ranks.gather(own)?;
            let mut others = all.chunks(size).enumerate().filter(|&(rank, _)| rank != ranks.own());
            outcome = others.try_for_each(|(rank, mut rest)| {
                self.shares.pieces(rank, &window).try_for_each(|piece| {
                    let values;
                    (values, rest) = rest.split_at(bytes(&piece));
                    write(&self.weights_of(piece)?, values)
                })
            });
            outcome = outcome.and_then(|()| settle(&self.weights));
        }
        outcome
    }
}

/// Waits for the device, so that queued copies do not pile up on the host.
fn settle(buffers: &[Buffer]) -> Result {
    Ok(buffers.first().map_or(Ok(()), Buffer::sync)?)
}
