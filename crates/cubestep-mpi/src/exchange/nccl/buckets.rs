//! Plans the buckets. Lengths go in; nothing here touches a device.
//!
//! A *bucket* is some pieces of gradients that are sent together. The buckets take the tensors from the last to the
//! first, as a backward pass makes their gradients. Within a bucket, the pieces of one rank's share form a *run*, which
//! is reduced to that rank. Our own run lies in the buffer of our means, and the others in a staging buffer. So the
//! shares need not be equal, as they would for NCCL's own reduce-scatter.

use std::ops::Range;

use crate::shares::{Piece, Shares};

/// Each piece begins at a multiple of this many elements, so that it moves in whole cache lines.
const ALIGNMENT: usize = 64;

/// The pieces of one rank in one bucket, each with its position.
#[derive(Debug)]
pub(super) struct Run {
    pub rank: usize,
    pub positions: Range<usize>,
    pub pieces: Vec<(Piece, usize)>,
}

pub(super) struct Buckets {
    pub list: Vec<Vec<Run>>,
    /// For each tensor, the positions of our piece among the means.
    pub means: Vec<Range<usize>>,
    pub means_len: usize,
    pub staging_len: usize,
}

impl Buckets {
    /// The buckets of rank `own`, each of about `bucket_len` elements.
    pub fn new(shares: &Shares, tensors: usize, own: usize, bucket_len: usize) -> Self {
        let mut buckets =
            Self { list: Vec::new(), means: vec![0..0; tensors], means_len: 0, staging_len: 0 };
        let size = bucket_len.max(cubestep::TILE).next_multiple_of(ALIGNMENT);
        let mut open = Vec::new();
        let mut room = size;
        for tensor in (0..tensors).rev() {
            for (rank, mut rest) in shares.of_tensor(tensor).iter().cloned() {
                while !rest.is_empty() {
                    let elements = rest.start..rest.end.min(rest.start + room);
                    (rest.start, room) =
                        (elements.end, room - elements.len().next_multiple_of(ALIGNMENT));
                    open.push((rank, Piece { tensor, elements }));
                    if room == 0 {
                        buckets.push(std::mem::take(&mut open), own);
                        room = size;
                    }
                }
            }
        }
        if !open.is_empty() {
            buckets.push(open, own);
        }
        buckets
    }

    fn push(&mut self, mut pieces: Vec<(usize, Piece)>, own: usize) {
        // A piece that a bucket's end has cut stays last in its run, and its rest comes first in the next run.
        pieces.sort_by_key(|(rank, _)| *rank);
        let mut runs = Vec::new();
        let mut staged = 0;
        for pieces in pieces.chunk_by(|a, b| a.0 == b.0) {
            let rank = pieces[0].0;
            let next = if rank == own { &mut self.means_len } else { &mut staged };
            let start = *next;
            let mut placed = Vec::new();
            for (_, piece) in pieces {
                if rank == own {
                    let mean = &mut self.means[piece.tensor];
                    *mean = if mean.end == 0 { *next } else { mean.start }
                        ..*next + piece.elements.len();
                }
                placed.push((piece.clone(), *next));
                *next += piece.elements.len().next_multiple_of(ALIGNMENT);
            }
            runs.push(Run { rank, positions: start..*next, pieces: placed });
        }
        self.staging_len = self.staging_len.max(staged);
        self.list.push(runs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shares::Sharing;

    #[test]
    fn all_ranks_send_the_same_runs_and_each_mean_is_in_one_piece() {
        let tensors = [37, 30_001, 0, 1, 9000, 768]
            .map(|len| (len, if len == 9000 { Sharing::Whole } else { Sharing::Cut }));
        for (ranks, bucket_len) in [(1, 1), (2, 5000), (3, 17_001), (3, 1 << 25)] {
            let shares = Shares::empty(ranks).with(&tensors);
            let of_ranks: Vec<_> = (0..ranks)
                .map(|own| Buckets::new(&shares, tensors.len(), own, bucket_len))
                .collect();
            let sent = |buckets: &Buckets| -> Vec<_> {
                let runs = buckets.list.iter().flatten();
                let offsets = |run: &Run| {
                    run.pieces
                        .iter()
                        .map(|(piece, at)| (piece.clone(), at - run.positions.start))
                        .collect::<Vec<_>>()
                };
                runs.map(|run| (run.rank, run.positions.len(), offsets(run))).collect()
            };
            for (own, buckets) in of_ranks.iter().enumerate() {
                assert_eq!(sent(buckets), sent(&of_ranks[0]));
                assert!(buckets.staging_len < bucket_len.max(cubestep::TILE) + ALIGNMENT);
                assert!(
                    (0..tensors.len()).all(
                        |tensor| buckets.means[tensor].len() == shares.range(own, tensor).len()
                    )
                );
                for (Piece { tensor, elements }, at) in buckets
                    .list
                    .iter()
                    .flatten()
                    .filter(|run| run.rank == own)
                    .flat_map(|run| &run.pieces)
                {
                    assert_eq!(
                        at - buckets.means[*tensor].start,
                        elements.start - shares.range(own, *tensor).start
                    );
                }
            }
        }
    }
}
