//! Which elements each rank has. Lengths go in; nothing here touches a device or MPI.

use std::ops::Range;

use cubestep::TILE;

/// The tensors, laid end to end, and cut into a share for each rank.
pub(crate) struct Shares {
    /// Where each tensor begins, and then where the last ends.
    starts: Vec<usize>,
    /// Where each share begins, and then where the last ends.
    cuts: Vec<usize>,
}

/// Some elements of one tensor.
pub(crate) struct Piece {
    pub tensor: usize,
    pub elements: Range<usize>,
}

impl Shares {
    /// Cuts the tensors into equal shares, and moves each cut to the nearest edge of a tile or a tensor. A tensor
    /// whose index `stays_whole` is never cut.
    pub fn new(
        lengths: impl Iterator<Item = usize>,
        stays_whole: impl Fn(usize) -> bool,
        ranks: usize,
    ) -> Self {
        let mut starts = vec![0];
        lengths.for_each(|len| starts.push(starts[starts.len() - 1] + len));
        let total = starts[starts.len() - 1];
        let cut = |rank: usize| {
            let even = (total as u128 * rank as u128 / ranks as u128) as usize;
            let next = starts.partition_point(|&start| start <= even);
            let (start, end) = (starts[next - 1], *starts.get(next).unwrap_or(&total));
            let piece = if even < total && stays_whole(next - 1) { end - start } else { TILE };
            let below = even - (even - start) % piece;
            let above = (below + piece).min(end);
            if even - below <= above - even { below } else { above }
        };
        Self { cuts: (0..=ranks).map(cut).collect(), starts }
    }

    /// The length of the longest share.
    pub fn longest(&self) -> usize {
        self.cuts.windows(2).map(|cut| cut[1] - cut[0]).max().unwrap_or(0)
    }

    /// The elements of `tensor` in the share of `rank`. An empty range lies at one of the tensor's ends.
    pub fn range(&self, rank: usize, tensor: usize) -> Range<usize> {
        self.within(tensor, self.cuts[rank]..self.cuts[rank + 1])
    }

    fn within(&self, tensor: usize, range: Range<usize>) -> Range<usize> {
        let (start, end) = (self.starts[tensor], self.starts[tensor + 1]);
        range.start.clamp(start, end) - start..range.end.clamp(start, end) - start
    }

    /// What `window` of the share of `rank` is made of, in order. The window may pass the share's end.
    pub fn pieces(&self, rank: usize, window: &Range<usize>) -> impl Iterator<Item = Piece> {
        let [start, end] =
            [window.start, window.end].map(|at| (self.cuts[rank] + at).min(self.cuts[rank + 1]));
        let first = self.starts.partition_point(|&begins| begins <= start) - 1;
        (first..self.starts.len() - 1)
            .take_while(move |&tensor| self.starts[tensor] < end)
            .map(move |tensor| Piece { tensor, elements: self.within(tensor, start..end) })
            .filter(|piece| !piece.elements.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 8] = [0, 50_257 * 768, 768, 0, 1, 4097, 3 * 768 * 768, 5];

    #[test]
    fn shares_are_even_to_within_a_tile() {
        let total: usize = LENGTHS.iter().sum();
        for ranks in [1, 2, 3, 7, 1024] {
            let shares = Shares::new(LENGTHS.into_iter(), |_| false, ranks);
            for cut in shares.cuts.windows(2) {
                assert!((cut[1] - cut[0]).abs_diff(total / ranks) <= TILE + 1);
            }
        }
    }

    #[test]
    fn a_tensor_that_stays_whole_is_in_one_share() {
        for ranks in [2, 3, 7, 100] {
            let shares = Shares::new(LENGTHS.into_iter(), |tensor| tensor == 1, ranks);
            let lengths = (0..ranks).map(|rank| shares.range(rank, 1).len());
            assert!(lengths.filter(|&len| len > 0).eq([LENGTHS[1]]));
        }
    }

    #[test]
    fn each_element_is_in_one_share_and_cuts_are_at_the_edges_of_tiles() {
        for (lengths, ranks) in [(&LENGTHS[..], 7), (&LENGTHS[2..6], 5), (&[3, 2], 4), (&[], 2)] {
            let shares = Shares::new(lengths.iter().copied(), |_| false, ranks);
            let mut next = vec![0; lengths.len()];
            for rank in 0..ranks {
                let windows = (0..shares.longest()).step_by(100_001).map(|at| at..at + 100_001);
                for Piece { tensor, elements } in
                    windows.flat_map(|window| shares.pieces(rank, &window).collect::<Vec<_>>())
                {
                    assert_eq!(std::mem::replace(&mut next[tensor], elements.end), elements.start);
                }
                for (tensor, &len) in lengths.iter().enumerate() {
                    let Range { start, end } = shares.range(rank, tensor);
                    assert!([start, end].iter().all(|edge| edge % TILE == 0 || *edge == len));
                    assert_eq!(end, next[tensor]);
                }
            }
            assert_eq!(next, lengths);
        }
    }
}
