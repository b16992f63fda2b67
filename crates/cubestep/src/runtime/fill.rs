//! Sets every element of a buffer.

use cubestep_kernels::ops::fill::{fill, replace_bits};

use super::buffer::Buffer;
use super::capture::clear_failure;
use super::client::browser::block;
use super::launch::{self, Binding, Launch};
use super::operand;
use crate::dtype::Element;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::limits::{Work, address_for};
use crate::plan::span::Span;
use crate::runtime::launch::call_kernel;

impl Buffer {
    /// Sets every element to `value`.
    ///
    /// A kernel that fails leaves its outputs unreadable. If such a buffer is a whole allocation, filling it makes
    /// it usable again.
    pub fn fill<T: Element>(&self, value: T) -> Result<()> {
        named("fill", || {
            operand::element_type("the buffer", self, T::DTYPE)?;
            self.set_all(value)
        })
    }

    /// Sets every bit to 0, wherever the buffer lives.
    pub(crate) fn clear(&self) -> Checked {
        match self.is_on_host() {
            true => block(self.with_host_bytes(|bytes| bytes.fill(0)))?,
            false => self.set_all(0u32),
        }
    }

    /// Replaces those bits of word number `index` that `mask` has.
    pub(crate) fn replace_bits(&self, index: usize, mask: u32, bits: u32) -> Checked {
        self.view(index..index + 1).change_on_device(|word| {
            let limits = word.device().limits();
            let address = address_for(word.end());
            let shape = limits.shape(limits.vectors(false), Work::Scalar, 1, 0, address);
            // SAFETY: the kernel touches only this word.
            let launch = unsafe {
                Launch::new(shape, [Binding::updates([word])], (), |call, [words], ()| {
                    let count = call.jobs(1);
                    call_kernel!(
                        call,
                        replace_bits::launch_unchecked,
                        words.slice(),
                        word.offset(),
                        mask,
                        bits,
                        count
                    );
                })
            };
            launch::run(word.device(), &[launch])
        })
    }

    /// Sets each element to the bits of `value`, which must have the elements' size, or be 0.
    pub(crate) fn set_all<T: Element>(&self, value: T) -> Checked {
        if self.is_empty() {
            return Ok(());
        }
        let device = self.device();
        let bytes = bytemuck::bytes_of(&value);
        let mut word = [0; 4];
        word[4 - bytes.len()..].copy_from_slice(bytes);
        let vectors = device.limits().vectors(self.dtype().size() < 4);
        let span = Span::new(self.len(), [self.offset()], vectors);
        let shape = span.shape(device.limits(), Work::Stream, 0);
        let out = Binding::writes([self]).atomic(self.is_ragged());
        // SAFETY: the kernel writes only the span, which is this buffer.
        let launches = [unsafe {
            Launch::new(shape, [out], self.dtype().format(), |call, [out], format| {
                let tiles = call.jobs(span.tiles());
                call_kernel!(
                    call,
                    fill::launch_unchecked,
                    call.lanes,
                    out.words(),
                    span.origin_of(self),
                    span.arg(),
                    u32::from_le_bytes(word),
                    tiles,
                    format,
                    call.team,
                );
            })
        }];
        device.note_write(self.allocation().handle());
        match launch::run(device, &launches) {
            // The fill replaces every element, so an earlier failure to write this allocation does not matter.
            Err(ErrorKind::Device { .. }) if self.fills_allocation() => {
                clear_failure(device.client(), self.allocation().handle().clone().binding());
                launch::run(device, &launches)
            }
            outcome => outcome,
        }
    }
}
