//! Waiting for the device. Every wait is a future, and each blocking call runs such a future to its end.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use cubecl::future::{block_on, spawn_detached};
use cubecl::server::Handle;

use super::buffer::Buffer;
use super::capture::{Gate, Holding};
use super::client::browser::{IN_BROWSER, block};
use super::client::faults;
use super::device::{Device, caught};
use crate::error::{Checked, Result, named, named_async};

/// The blocking form of the public call `operation`.
pub(crate) fn blocking<T>(
    operation: &'static str,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    named(operation, || block(call))?
}

type Task<T> = Pin<Box<dyn Future<Output = Checked<T>> + Send>>;

/// One of CubeCL's futures. Dropping it lets it finish, since CubeCL would hand the memory of an abandoned copy to
/// another use while the device still writes that memory.
pub(crate) struct Pending<T: Send + 'static> {
    device: Device,
    task: Option<Task<T>>,
}

impl<T: Send + 'static> Pending<T> {
    pub(super) fn new(
        device: &Device,
        task: impl Future<Output = Checked<T>> + Send + 'static,
    ) -> Self {
        Self { device: device.clone(), task: Some(Box::pin(task)) }
    }

    pub async fn wait(mut self) -> Checked<T> {
        let device = &self.device;
        let task = self.task.as_mut().expect("only `wait` ends the task");
        let outcome = if device.limits().is_cpu {
            // The CPU runtime's reads are views of live memory, which no launch may write meanwhile.
            device.exclusive(|_| block_on(task))
        } else {
            let _no_capture = Gate::pass(device.client(), Holding::Wait);
            let poll = |context: &mut Context| {
                let polled = caught(|| {
                    device.recover_from_captures()?;
                    Ok(task.as_mut().poll(context))
                });
                polled.unwrap_or_else(|error| Poll::Ready(Err(error)))
            };
            poll_fn(poll).await
        };
        self.task = None;
        faults::settle().await.and(outcome)
    }
}

impl<T: Send + 'static> Drop for Pending<T> {
    fn drop(&mut self) {
        if let task @ Some(_) = self.task.take() {
            let rest = Self { device: self.device.clone(), task }.wait();
            let rest = async { drop(rest.await) };
            if IN_BROWSER { spawn_detached(rest) } else { block_on(rest) }
        }
    }
}

/// A copy to the host that has been queued, and that no one has waited for yet.
pub(crate) type PendingRead = Pending<Vec<u32>>;

impl PendingRead {
    /// Queues a copy of small `buffers` of 32-bit elements, one after another.
    pub fn start<const N: usize>(device: &Device, buffers: [&Buffer; N]) -> Checked<Self> {
        let handles = buffers.map(|buffer| buffer.words_around(&(0..buffer.bytes().len())).0);
        // The CPU runtime's reads are views of live memory, so their words are taken at once.
        let client = device.client().clone();
        let is_cpu = device.limits().is_cpu;
        // The future of a read borrows its client. So it is made in a future that owns one, and that is run up to
        // the pause.
        let mut words = Box::pin(async move {
            let read = client.read_async(handles.into());
            let mut is_ready = is_cpu;
            poll_fn(|_| match std::mem::replace(&mut is_ready, true) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            })
            .await;
            Ok(read.await?.iter().flat_map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
        });
        let task = device.exclusive(move |_| -> Checked<Task<Vec<u32>>> {
            if is_cpu {
                return Ok(Box::pin(std::future::ready(block_on(words))));
            }
            let _paused = words.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            Ok(words)
        })?;
        Ok(Self { device: device.clone(), task: Some(task) })
    }
}

impl Device {
    /// Waits until the device has done all the work that was queued through it.
    ///
    /// A launch that failed is reported by its outputs, not here: see [`Buffer::sync`].
    ///
    /// ```
    /// let device = cubestep::Device::best()?;
    /// let start = std::time::Instant::now();
    /// let _ones = cubestep::Buffer::filled(&device, 1 << 20, 1.0f32)?;
    /// device.sync()?;
    /// println!("the fill took {:?}", start.elapsed());
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn sync(&self) -> Result<()> {
        blocking("sync", self.sync_async())
    }

    /// The [async form](crate#async) of [`sync`](Self::sync).
    pub async fn sync_async(&self) -> Result<()> {
        named_async("sync", self.wait_for([]).wait()).await
    }

    /// A wait for the device, which reports a failure of the work that wrote `buffers`.
    pub(crate) fn wait_for<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Pending<()> {
        let handles = buffers.into_iter().map(|buffer| buffer.allocation().handle().clone());
        let (client, handles): (_, Vec<Handle>) = (self.client().clone(), handles.collect());
        Pending::new(self, async move { Ok(client.sync_buffers(&handles).await?) })
    }
}

impl Buffer {
    /// Waits for the device. It is an error if any work that wrote this buffer failed.
    pub fn sync(&self) -> Result<()> {
        blocking("sync", self.sync_async())
    }

    /// The [async form](crate#async) of [`sync`](Self::sync).
    pub async fn sync_async(&self) -> Result<()> {
        named_async("sync", self.device().wait_for([self]).wait()).await
    }
}
