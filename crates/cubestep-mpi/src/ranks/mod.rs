//! The ranks, and how they come to one outcome. No rank may leave a call early, or the rest would wait for it.

mod devices;
mod launcher;
mod messages;

use mpi::collective::SystemOperation;

use crate::error::{Error, Result};
pub use devices::{local_device, local_device_on, local_rank};
pub(crate) use launcher::check_world;
pub(crate) use messages::Messages as Ranks;

impl Ranks {
    /// The `value` of rank `root`.
    pub fn value_of(&self, root: usize, value: u64) -> Result<u64> {
        Ok(self.broadcast(root, vec![value])?[0])
    }

    fn text_of(&self, root: usize, text: String) -> Result<String> {
        let mut bytes = text.into_bytes();
        bytes.resize(self.value_of(root, bytes.len() as u64)? as usize, 0);
        Ok(String::from_utf8_lossy(&self.broadcast(root, bytes)?).into())
    }

    /// The lowest rank that has a complaint, and that complaint.
    fn first_complaint(&self, own: Option<String>) -> Result<Option<(usize, String)>> {
        let rank = if own.is_some() { self.own() } else { self.count() };
        let first = self.reduce(vec![rank as u64], SystemOperation::min())?[0] as usize;
        (first < self.count())
            .then(|| Ok((first, self.text_of(first, own.unwrap_or_default())?)))
            .transpose()
    }

    /// `outcome`, unless another rank's outcome is an error.
    pub fn all_succeed<T>(&self, outcome: Result<T>) -> Result<T> {
        let outcome = self.noting(outcome);
        match (self.first_complaint(outcome.as_ref().err().map(Error::to_string))?, outcome) {
            (Some((rank, message)), Ok(_)) => Err(Error::Peer { rank, message }),
            (_, outcome) => outcome,
        }
    }

    /// Checks that every rank has the same `lines`. No line may hold a line break.
    pub fn all_agree(&self, lines: &[String]) -> Result {
        let first = self.text_of(0, lines.join("\n"))?;
        let mut own = lines.iter().map(String::as_str);
        let mut first = first.lines();
        let mut pairs = std::iter::from_fn(|| Some((own.next(), first.next())));
        let differing = pairs.find(|(own, first)| own != first || own.is_none());
        let complaint = differing.filter(|(own, first)| own != first).map(|(own, first)| {
            let [own, first] = [own, first].map(|line| line.unwrap_or("nothing"));
            format!("it has {own}, where rank 0 has {first}")
        });
        match self.first_complaint(complaint)? {
            Some((rank, difference)) => Err(Error::Disagreement { rank, difference }),
            None => Ok(()),
        }
    }
}
