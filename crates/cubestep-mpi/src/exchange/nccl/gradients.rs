//! The caller's gradients, as the side device has them.

use cubestep::Buffer;

use super::bridge::{Bridge, Located};
use crate::error::Result;

/// One tensor's gradient.
#[derive(Default)]
struct HeldGradient {
    /// There is one while the side stream may be reading the gradient.
    held: Option<Located>,
    /// The last view and its address. A gradient mostly lies where the last step's did, and then the view serves again.
    view: Option<(u64, Buffer)>,
}

pub(super) struct Gradients(Vec<HeldGradient>);

impl Gradients {
    pub fn new(tensors: usize) -> Self {
        Self((0..tensors).map(|_| HeldGradient::default()).collect())
    }

    /// The view of a gradient that is held.
    pub fn get(&self, tensor: usize) -> Option<&Buffer> {
        let HeldGradient { held: Some(_), view: Some((_, view)) } = &self.0[tensor] else {
            return None;
        };
        Some(view)
    }

    /// Holds `grads` as the gradients of `tensors`. All gradients that one tensor ever gets must have one length.
    ///
    /// # Safety
    ///
    /// Their views may be used only after [`Bridge::start_side`], and [`Bridge::join_side`] must precede their release.
    pub unsafe fn hold(&mut self, bridge: &Bridge, tensors: &[usize], grads: &[&Buffer]) -> Result {
        for ((&tensor, grad), place) in tensors.iter().zip(grads).zip(bridge.locate(grads)?) {
            let HeldGradient { held, view } = &mut self.0[tensor];
            let serves = |(address, view): &(u64, Buffer)| {
                *address == place.address && view.dtype() == grad.dtype()
            };
            if !view.as_ref().is_some_and(serves) {
                // SAFETY: `get` gives the view out only while memory at its address is held.
                *view = Some((place.address, unsafe { bridge.view(grad, &place) }?));
            }
            *held = Some(place);
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.0.iter_mut().for_each(|slot| slot.held = None);
    }
}
