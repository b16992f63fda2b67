//! Which elements each rank has. Lengths go in; nothing here touches a device or MPI.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use cubestep::TILE;

/// How a tensor may be shared out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    Cut,
    Whole,
    /// Whole, and with this much arithmetic, which outweighs its elements.
    Matrix(u128),
}

/// Some elements of one tensor.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Piece {
    pub tensor: usize,
    pub elements: Range<usize>,
}

/// A rank's *share* is the elements that it updates: at most one piece of each tensor.
#[derive(Clone)]
pub(crate) struct Shares {
    /// For each tensor, its pieces in order, each with its rank.
    of_tensors: Vec<Vec<(usize, Range<usize>)>>,
    /// For each rank, its pieces in the tensors' order, each with the position in the share at which it ends.
    of_ranks: Vec<Vec<(Piece, usize)>>,
}

/// Gives each job, from the largest down, to the rank with the least load. It returns each job's tensor and rank.
fn deal(mut jobs: Vec<(u128, usize)>, loads: impl Iterator<Item = u128>) -> Vec<(usize, usize)> {
    let mut ranks: BinaryHeap<_> = loads.zip(0..).map(Reverse).collect();
    jobs.sort_by_key(|&(size, _)| Reverse(size));
    let dealt = jobs.into_iter().filter_map(|(size, tensor)| {
        let Reverse((load, rank)) = &mut *ranks.peek_mut()?;
        *load += size;
        Some((tensor, *rank))
    });
    dealt.collect()
}

/// Where each rank's part of `total` further elements ends, if those raise the lowest of `loads` to one level.
fn even_ends(loads: &[usize], total: usize) -> Vec<usize> {
    let mut sorted = loads.to_vec();
    sorted.sort();
    // The level is `sum / count`, over the ranks that lie below it.
    let mut sum = total as u128;
    let mut count = 0;
    for load in sorted.into_iter().map(|load| load as u128) {
        if count > 0 && load * count >= sum {
            break;
        }
        (sum, count) = (sum + load, count + 1);
    }
    let ends = loads.iter().scan(0, |end, &load| {
        *end += sum.saturating_sub(load as u128 * count);
        Some((*end / count) as usize)
    });
    ends.collect()
}

impl Shares {
    /// The empty shares of `ranks` ranks.
    pub fn empty(ranks: usize) -> Self {
        Self { of_tensors: Vec::new(), of_ranks: vec![Vec::new(); ranks] }
    }

    /// These shares, and further `tensors`. No earlier piece moves.
    ///
    /// It deals out the matrices by their arithmetic, and then the other whole tensors by their lengths. The remaining
    /// tensors are laid end to end and even out the shares, with each cut at the nearest edge of a tile or a tensor.
    pub fn with(&self, tensors: &[(usize, Sharing)]) -> Self {
        let mut of_tensors = vec![Vec::new(); tensors.len()];
        let length = |pieces: &Vec<(Piece, usize)>| pieces.last().map_or(0, |(_, end)| *end);
        let mut loads: Vec<_> = self.of_ranks.iter().map(length).collect();
        let filled = || tensors.iter().copied().enumerate().filter(|(_, (len, _))| *len > 0);
        for are_matrices in [true, false] {
            let jobs = filled().filter_map(|(tensor, (len, sharing))| match sharing {
                Sharing::Matrix(arithmetic) if are_matrices => Some((arithmetic, tensor)),
                Sharing::Whole if !are_matrices => Some((len as u128, tensor)),
                _ => None,
            });
            for (tensor, rank) in deal(jobs.collect(), loads.iter().map(|&load| load as u128)) {
                of_tensors[tensor].push((rank, 0..tensors[tensor].0));
                loads[rank] += tensors[tensor].0;
            }
        }

        let to_cut = || filled().filter(|(_, (_, sharing))| *sharing == Sharing::Cut);
        let ends = even_ends(&loads, to_cut().map(|(_, (len, _))| len).sum());
        let mut rank = 0;
        let mut before = 0;
        for (tensor, (len, _)) in to_cut() {
            let mut start = 0;
            while start < len {
                let even = ends[rank].saturating_sub(before).min(len);
                let below = even / TILE * TILE;
                let above = even.next_multiple_of(TILE).min(len);
                let end = if even - below <= above - even && even < len { below } else { above };
                of_tensors[tensor].extend((start < end).then_some((rank, start..end)));
                rank += usize::from(end < len);
                start = end;
            }
            before += len;
        }

        let mut of_ranks = self.of_ranks.clone();
        for (tensor, pieces) in (self.of_tensors.len()..).zip(&of_tensors) {
            for (rank, elements) in pieces.iter().cloned() {
                let end = of_ranks[rank].last().map_or(0, |(_, end)| *end) + elements.len();
                of_ranks[rank].push((Piece { tensor, elements }, end));
            }
        }
        Self { of_tensors: [self.of_tensors.clone(), of_tensors].concat(), of_ranks }
    }

    /// The length of the longest share.
    pub fn longest(&self) -> usize {
        self.of_ranks.iter().filter_map(|pieces| Some(pieces.last()?.1)).max().unwrap_or(0)
    }

    /// The pieces of `tensor` in order, each with its rank. None is empty.
    pub fn of_tensor(&self, tensor: usize) -> &[(usize, Range<usize>)] {
        &self.of_tensors[tensor]
    }

    /// The elements of `tensor` in the share of `rank`.
    pub fn range(&self, rank: usize, tensor: usize) -> Range<usize> {
        let own = self.of_tensor(tensor).iter().find(|(holder, _)| *holder == rank);
        own.map_or(0..0, |(_, elements)| elements.clone())
    }

    /// What the positions `window` of the share of `rank` are made of, in order. The window may pass the share's end.
    pub fn pieces(&self, rank: usize, window: &Range<usize>) -> impl Iterator<Item = Piece> {
        let pieces = &self.of_ranks[rank];
        pieces[pieces.partition_point(|(_, end)| *end <= window.start)..].iter().map_while(
            |(Piece { tensor, elements }, end)| {
                let start = end - elements.len();
                let [first, last] = [window.start, window.end]
                    .map(|at| elements.start + at.clamp(start, *end) - start);
                (first < last).then_some(Piece { tensor: *tensor, elements: first..last })
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 8] = [0, 50_257 * 768, 768, 0, 1, 4097, 3 * 768 * 768, 5];

    fn cut(lengths: &[usize]) -> Vec<(usize, Sharing)> {
        lengths.iter().map(|&len| (len, Sharing::Cut)).collect()
    }

    fn length(shares: &Shares, rank: usize) -> usize {
        shares.pieces(rank, &(0..usize::MAX)).map(|piece| piece.elements.len()).sum()
    }

    #[test]
    fn shares_are_even_to_within_a_tile() {
        let total: usize = LENGTHS.iter().sum();
        for ranks in [1, 2, 3, 7, 1024] {
            let shares = Shares::empty(ranks).with(&cut(&LENGTHS));
            assert!(
                (0..ranks).all(|rank| length(&shares, rank).abs_diff(total / ranks) <= TILE + 1)
            );
        }
    }

    #[test]
    fn matrices_are_balanced_and_the_embedding_evens_out_the_rest() {
        let layer =
            [3, 1, 4, 4].map(|squares| (squares * 768 * 768, Sharing::Matrix(squares as u128)));
        let tensors = [cut(&LENGTHS), layer.repeat(12), vec![(1 << 20, Sharing::Whole)]].concat();
        let total: usize = tensors.iter().map(|(len, _)| len).sum();
        for ranks in [2, 3, 8] {
            let shares = Shares::empty(ranks).with(&tensors);
            assert!(
                (LENGTHS.len()..tensors.len()).all(|tensor| shares.of_tensor(tensor).len() == 1)
            );
            for rank in 0..ranks {
                let squares: usize =
                    (8..56).map(|tensor| shares.range(rank, tensor).len() / (768 * 768)).sum();
                assert!(squares.abs_diff(144 / ranks) <= 1);
                assert!(length(&shares, rank).abs_diff(total / ranks) <= TILE + 1);
            }
        }
    }

    #[test]
    fn each_element_is_in_one_share_and_cuts_are_at_the_edges_of_tiles() {
        let heavy = [cut(&LENGTHS[2..]), vec![(1 << 30, Sharing::Whole), (9, Sharing::Matrix(27))]]
            .concat();
        for (tensors, ranks) in [
            (cut(&LENGTHS), 7),
            (cut(&LENGTHS[2..6]), 5),
            (cut(&[3, 2]), 4),
            (vec![], 2),
            (heavy, 3),
        ] {
            let shares = Shares::empty(ranks).with(&tensors);
            let mut next = vec![0; tensors.len()];
            for rank in 0..ranks {
                for at in (0..shares.longest()).step_by(100_001) {
                    for Piece { tensor, elements } in shares.pieces(rank, &(at..at + 100_001)) {
                        assert_eq!(
                            std::mem::replace(&mut next[tensor], elements.end),
                            elements.start
                        );
                    }
                }
                for (tensor, (len, _)) in tensors.iter().enumerate() {
                    let Range { start, end } = shares.range(rank, tensor);
                    assert!([start, end].iter().all(|edge| edge % TILE == 0 || edge == len));
                }
            }
            assert!(next.iter().eq(tensors.iter().map(|(len, _)| len)));
        }
    }
}
