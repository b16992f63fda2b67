//! The ranks, and how they come to one outcome. No rank may leave a call early, or the rest would hang.

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::error::{Error, Result};

pub(crate) struct Ranks(SimpleCommunicator);

impl Ranks {
    /// A communicator of our own, so that our messages never meet the caller's.
    pub fn new(communicator: &impl Communicator) -> Self {
        Self(communicator.duplicate())
    }

    pub fn communicator(&self) -> &SimpleCommunicator {
        &self.0
    }

    pub fn own(&self) -> usize {
        self.0.rank() as usize
    }

    pub fn count(&self) -> usize {
        self.0.size() as usize
    }

    /// The `value` of rank `root`.
    pub fn value_of<T: Equivalence>(&self, root: usize, mut value: T) -> T {
        self.0.process_at_rank(root as i32).broadcast_into(&mut value);
        value
    }

    fn text_of(&self, root: usize, text: String) -> String {
        let mut bytes = text.into_bytes();
        bytes.resize(self.value_of(root, bytes.len() as u64) as usize, 0);
        self.0.process_at_rank(root as i32).broadcast_into(&mut bytes[..]);
        String::from_utf8_lossy(&bytes).into()
    }

    /// `operation` over the ranks, for each of `values`.
    pub fn reduce<T: Equivalence + Clone>(
        &self,
        values: &[T],
        operation: SystemOperation,
    ) -> Vec<T> {
        let mut reduced = values.to_vec();
        self.0.all_reduce_into(values, &mut reduced[..], operation);
        reduced
    }

    /// The sum of each rank's `value`. It is added in the ranks' order, so all get the same bits.
    pub fn sum_in_order(&self, value: f64) -> f64 {
        let mut all = vec![0.0; self.count()];
        self.0.all_gather_into(&value, &mut all[..]);
        all.iter().sum()
    }

    /// The lowest rank that has a complaint, and that complaint.
    fn first_complaint(&self, own: Option<String>) -> Option<(usize, String)> {
        let rank = if own.is_some() { self.own() } else { self.count() };
        let first = self.reduce(&[rank as u64], SystemOperation::min())[0] as usize;
        (first < self.count()).then(|| (first, self.text_of(first, own.unwrap_or_default())))
    }

    /// `outcome`, unless another rank's outcome is an error.
    pub fn all_succeed<T>(&self, outcome: Result<T>) -> Result<T> {
        match (self.first_complaint(outcome.as_ref().err().map(Error::to_string)), outcome) {
            (Some((rank, message)), Ok(_)) => Err(Error::Peer { rank, message }),
            (_, outcome) => outcome,
        }
    }

    /// Checks that every rank has the same `lines`. No line may hold a line break.
    pub fn all_agree(&self, lines: &[String]) -> Result {
        let first = self.text_of(0, lines.join("\n"));
        let (mut own, mut first) = (lines.iter().map(String::as_str), first.lines());
        let mut pairs = std::iter::from_fn(|| Some((own.next(), first.next())));
        let differing = pairs.find(|(own, first)| own != first || own.is_none());
        let complaint = differing.filter(|(own, first)| own != first).map(|(own, first)| {
            let [own, first] = [own, first].map(|line| line.unwrap_or("nothing"));
            format!("it has {own}, where rank 0 has {first}")
        });
        match self.first_complaint(complaint) {
            Some((rank, difference)) => Err(Error::Disagreement { rank, difference }),
            None => Ok(()),
        }
    }
}
