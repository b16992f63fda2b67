//! Makes the communicator of all ranks, on a CUDA stream.

use std::sync::Arc;
use std::time::Duration;

use cubestep::Buffer;
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{CudaStream, sys::CUstream};

use super::bridge::driver;
use super::collective::Collective;
use super::communicator::Communicator;
use super::library::{Id, Library, Operation, Type};
use super::worker::{Event, Place, Stream};
use crate::error::Result;
use crate::ranks::Ranks;

impl Stream for Arc<CudaStream> {
    fn bind(&self) -> Result {
        self.context().bind_to_thread().map_err(driver)
    }

    fn raw(&self) -> CUstream {
        self.cu_stream()
    }

    fn record(&self) -> Result<Event> {
        let event = self.record_event(None).map_err(driver)?;
        Ok(Box::new(move || event.try_is_complete().map_err(driver)))
    }
}

/// A communicator whose work goes on the stream of `device`. This call is collective.
pub(super) fn connect(
    ranks: &Ranks,
    library: &'static Library,
    device: &CudaDevice,
    timeout: Duration,
) -> Result<Communicator> {
    let own = ranks.own();
    let count = ranks.count();
    let mut id = Id([0; 128]);
    let mut prepare = || -> Result<(Buffer, u64)> {
        if own == 0 {
            // SAFETY: the call writes the id.
            library.check(unsafe { (library.new_id)(&mut id) })?;
        }
        let scratch = Buffer::zeros(device.device(), count)?;
        let address = device.pointer(&scratch).map_err(driver)?;
        Ok((scratch, address))
    };
    let (_scratch, address) = ranks.all_succeed(prepare())?;
    let received = ranks.broadcast(0, id.0.to_vec())?;
    id.0.copy_from_slice(&received);

    let stream = device.stream();
    let place = Place { id, own, count };
    let communicator = Communicator::new(library, Box::new(stream.clone()), place, timeout)?;
    // NCCL connects the ranks in the first use of each collective, which waits until all have come.
    let first_uses = [
        Collective::Reduce { address, len: 1, of: Type::F32, by: Operation::Sum, root: 0 },
        Collective::Broadcast { address, bytes: 4, root: 0 },
        Collective::Gather { address, own: address + 4 * own as u64, bytes: 4 },
    ];
    let queued = first_uses.into_iter().try_for_each(|collective| {
        // SAFETY: the scratch memory has a word for each rank, and is kept until the stream is idle.
        unsafe { communicator.queue(&[collective]) }
    });
    let synchronized = stream.synchronize().map_err(driver);
    queued.and(communicator.check()).and(synchronized)?;
    Ok(communicator)
}
