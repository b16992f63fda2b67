//! Sums the gradients of micro-batches until the next step.

use std::borrow::Cow;

use super::Optimizer;
use super::gradient_slab::GradientSlab;
use super::step::{CheckedGrads, Given, IntoGradients};
use crate::error::{Checked, ErrorKind, Result, named};
use crate::runtime::{Buffer, operand};

impl Optimizer {
    /// Adds one micro-batch's gradients to sums in f32, without waiting for the device. The next
    /// [`step`](Self::step) adds its own gradients, steps on the sums, and clears them.
    ///
    /// The sums take four bytes for each weight, however many micro-batches there are. For their
    /// mean, call [`set_grad_scale`](Self::set_grad_scale).
    ///
    /// ```
    /// use cubestep::{Buffer, Device, Optimizer, Options, Parameter, Sgd};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, Sgd::new().lr(1.0), Options::new())?;
    /// optimizer.add([Parameter::zeros("w", 1)])?;
    /// for grad in [1.0f32, 2.0, 4.0] {
    ///     optimizer.accumulate([&Buffer::from_slice(&device, &[grad])?])?;
    /// }
    /// optimizer.step_accumulated()?;
    /// assert_eq!(optimizer.read("w", "weights", ..)?, [-7.0]);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn accumulate<'a>(&mut self, grads: impl IntoGradients<'a>) -> Result<()> {
        named("accumulate", || {
            self.check_can_step()?;
            let given = Given::new(grads, &self.store.parts)?;
            self.sums_for_all_parts()?.add_given(&given)
        })
    }

    /// A [`step`](Self::step) on the [accumulated](Self::accumulate) gradients alone. A tensor that had
    /// a gradient in no micro-batch is untouched.
    pub fn step_accumulated(&mut self) -> Result<()> {
        self.step_accumulated_lent(vec![None; self.parts().len()])
    }

    /// [`step_accumulated`](Self::step_accumulated), with the weights of each
    /// [lent](crate::Parameter::lent) part, and `None` for each other part.
    pub fn step_accumulated_lent<'a>(
        &mut self,
        weights: impl IntoIterator<Item = Option<&'a Buffer>>,
    ) -> Result<()> {
        named("step_accumulated", || {
            let count = self.parts().len();
            let lent = operand::one_for_each_part("the list of weights", weights, count)?;
            if !self.has_sums() {
                return Err(ErrorKind::Misuse {
                    cause: "no gradient has been accumulated since the last step".into(),
                    remedy: "call `accumulate` first".into(),
                });
            }
            self.step_on_sums(&Given { grads: vec![None; count], lent })
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn accumulated(&self) -> Vec<Option<&Buffer>> {
        let mut sums = self.sums.as_ref().map_or_else(Vec::new, GradientSlab::added);
        sums.resize(self.parts().len(), None);
        sums
    }

    /// Whether any gradient has been [accumulated](Self::accumulate) since the last step.
    pub fn has_sums(&self) -> bool {
        self.sums.as_ref().is_some_and(GradientSlab::has_added)
    }

    /// Forgets the gradients that have been [accumulated](Self::accumulate) since the last step.
    pub fn discard_accumulated(&mut self) -> Result<()> {
        named("discard_accumulated", || self.clear_sums())
    }

    pub(super) fn clear_sums(&self) -> Checked {
        self.sums.as_ref().map_or(Ok(()), GradientSlab::clear)
    }

    /// Refuses a call that would leave the sums out.
    pub(super) fn check_no_sums(&self) -> Checked {
        if !self.has_sums() {
            return Ok(());
        }
        Err(ErrorKind::Misuse {
            cause: "gradients have been accumulated, and this call would leave them out".into(),
            remedy: "call `step_accumulated` or `discard_accumulated` first".into(),
        })
    }

    /// The sums, with room for any tensors that have been added since they were made.
    fn sums_for_all_parts(&mut self) -> Checked<&mut GradientSlab> {
        if self.controls.is_in_callers_capture() {
            return Err(ErrorKind::Misuse {
                cause: "the replays of your graph would add to the sums unknown to the optimizer"
                    .into(),
                remedy: "in a capture, add to a `gradient_slab`, and step on its `views()`".into(),
            });
        }
        let count = self.parts().len();
        if !self.has_sums() {
            self.sums.take_if(|sums| sums.views().len() != count);
        }
        let sums = match self.sums.take_if(|sums| sums.views().len() == count) {
            Some(sums) => sums,
            None => {
                let mut sums = GradientSlab::of(&self.store.parts)?;
                if self.has_sums() {
                    sums.add_given(&Given::new(self.accumulated(), &self.store.parts)?)?;
                }
                sums
            }
        };
        Ok(self.sums.insert(sums))
    }

    /// Adds `last` to the sums, steps on them, and clears them.
    pub(super) fn step_on_sums(&mut self, last: &Given) -> Checked {
        self.check_holds_whole_tensors()?;
        CheckedGrads::new(last, &self.store.parts)?;
        let sums = self.sums_for_all_parts()?;
        let views = sums.views().iter().zip(sums.added()).zip(&last.grads);
        let grads = views.map(|((view, earlier), last)| {
            (earlier.is_some() || last.is_some()).then(|| Cow::Owned(view.clone()))
        });
        let summed = Given { grads: grads.collect(), lent: last.lent.clone() };
        let planned = self.plan(&summed)?;
        self.upload_for_step()?;

        if last.grads.iter().any(Option::is_some) {
            self.sums_for_all_parts()?.add_given(last)?;
        }
        self.run(&planned)?;
        self.clear_sums()
    }
}
