//! Gives every rank the untrained tensors of rank 0. Each call here is collective, and fails on all
//! ranks or on none.

use burn::module::Module;
use burn::tensor::TensorData;
use cubestep_mpi::mpi::collective::SystemOperation;
use cubestep_mpi::mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::untrained::map_untrained;
use crate::error::{Error, Result};

/// The most bytes in a message, which MPI counts in an `int`.
const MESSAGE_BYTES: usize = 1 << 30;

/// `model`, with rank 0's values in each tensor that requires no gradient.
pub(super) fn with_untrained_of_first<M: Module>(
    model: &M,
    communicator: &impl Communicator,
) -> Result<M> {
    if communicator.size() == 1 {
        return Ok(model.clone());
    }
    check_same_tensors(model, communicator)?;
    map_untrained(model, |tensor| {
        let own = all_succeed(communicator, (tensor.read)())?;
        let bytes = bytes_of(communicator, 0, own.as_bytes());
        if bytes == own.as_bytes() {
            return Ok(None);
        }
        Ok(Some(TensorData::from_bytes_vec(bytes, own.shape().clone(), own.dtype())))
    })
}

/// Refuses ranks whose untrained tensors differ in their paths, types or shapes.
fn check_same_tensors(model: &impl Module, communicator: &impl Communicator) -> Result {
    let mut own = Vec::new();
    map_untrained(model, |tensor| {
        own.push(format!("{:?} of {:?} with shape {:?}", tensor.path, tensor.dtype, tensor.shape));
        Ok(None)
    })?;
    own.push("no further untrained tensor".into());
    let first = bytes_of(communicator, 0, own.join("\n").as_bytes());
    let first = String::from_utf8_lossy(&first);
    let differing = own.iter().zip(first.lines()).find(|(own, first)| own != first);
    let complaint = differing.map(|(own, first)| format!("it has {own}, where rank 0 has {first}"));
    match first_complaint(communicator, complaint) {
        Some((rank, difference)) => {
            Err(cubestep_mpi::Error::Disagreement { rank, difference }.into())
        }
        None => Ok(()),
    }
}

/// `outcome`, unless another rank's outcome is an error.
pub(super) fn all_succeed<T>(communicator: &impl Communicator, outcome: Result<T>) -> Result<T> {
    let complaint = outcome.as_ref().err().map(Error::to_string);
    match (first_complaint(communicator, complaint), outcome) {
        (Some((rank, message)), Ok(_)) => Err(cubestep_mpi::Error::Peer { rank, message }.into()),
        (_, outcome) => outcome,
    }
}

/// The lowest rank that has a complaint, and that complaint.
fn first_complaint(
    communicator: &impl Communicator,
    own: Option<String>,
) -> Option<(usize, String)> {
    let rank = if own.is_some() { communicator.rank() } else { communicator.size() };
    let mut first = rank;
    communicator.all_reduce_into(&rank, &mut first, SystemOperation::min());
    if first == communicator.size() {
        return None;
    }
    let text = bytes_of(communicator, first, own.unwrap_or_default().as_bytes());
    Some((first as usize, String::from_utf8_lossy(&text).into()))
}

/// The bytes that rank `root` has as its `own`.
fn bytes_of(communicator: &impl Communicator, root: i32, own: &[u8]) -> Vec<u8> {
    let root = communicator.process_at_rank(root);
    let mut len = own.len() as u64;
    root.broadcast_into(&mut len);
    let mut bytes = own.to_vec();
    bytes.resize(len as usize, 0);
    for message in bytes.chunks_mut(MESSAGE_BYTES) {
        root.broadcast_into(message);
    }
    bytes
}
