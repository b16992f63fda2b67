//! The step, with its gradients given at once or as the backward pass makes them.

use std::collections::HashSet;

use cubestep::adapter::{DisjointRanges, OptimizerExt};
use cubestep::{Buffer, DType, ErrorKind, Report};
use mpi::collective::SystemOperation;

use super::Optimizer;
use crate::error::{Error, Result};
use crate::exchange::Transport;

const STEP: &str = "step";

fn check_length(name: impl Fn() -> String, len: usize, other: &str, expected: usize) -> Result {
    if len == expected {
        Ok(())
    } else {
        Err(ErrorKind::Length { name: name(), len, other: other.into(), expected }.into())
    }
}

fn mixes_hand_over() -> Error {
    let first = "`hand_over`".into();
    let second = "`accumulate` in one step; give the last micro-batch to `step`".into();
    ErrorKind::Combination { first, second }.into()
}

impl Optimizer {
    /// Takes a step on the mean of the ranks' gradients, and waits for its report. Afterwards, all ranks have the same
    /// bits in their weights.
    ///
    /// `grads` has a `&Buffer`, or an `Option` of one, for each tensor in order. A gradient that only some ranks
    /// have counts as zeros on the other ranks. A tensor with no gradient on any rank is untouched,
    /// and it is an error if that is every tensor. The report covers the whole model. A bad
    /// argument changes nothing. If a device fails within the step, load a checkpoint.
    pub fn step<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<Report> {
        let given = self.one_for_each_tensor(grads);
        let taken = given.and_then(|given| {
            if self.model.sums.has_sums() {
                return Ok(self.model.sums.accumulate(given)?);
            }
            let given = given.into_iter().enumerate();
            self.take(&given.filter_map(|(tensor, grad)| Some((tensor, grad?))).collect::<Vec<_>>())
        });
        self.run(STEP, taken)?;
        self.whole_report()
    }

    fn one_for_each_tensor<'a>(
        &self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<Vec<Option<&'a Buffer>>> {
        let count = self.model.weights.len();
        let grads: Vec<_> = grads.into_iter().take(2 * count + 1).map(Into::into).collect();
        check_length(|| "the list of gradients".into(), grads.len(), "the list of tensors", count)?;
        Ok(grads)
    }

    /// Adds one micro-batch's gradients to this rank's sums in f32. The next [`step`](Self::step) adds
    /// its own gradients, and steps on the mean of the ranks' sums. It clears the sums, also if it fails.
    ///
    /// This call is not collective, and sends nothing. The sums take four bytes for each weight of the
    /// whole model.
    pub fn accumulate<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result {
        let grads = self.one_for_each_tensor(grads)?;
        self.check_can_train()?;
        if self.grads.iter().any(Option::is_some) {
            return Err(mixes_hand_over());
        }
        if matches!(self.setup.transport, Transport::Nccl(dtype) if dtype != DType::F32) {
            return Err(ErrorKind::Misuse {
                cause: "accumulated gradients are f32, and the transport sends 16 bits".into(),
                remedy: "choose `Transport::Nccl(DType::F32)`".into(),
            }
            .into());
        }
        Ok(self.model.sums.accumulate(grads)?)
    }

    /// A [`step`](Self::step) on the [accumulated](Self::accumulate) gradients alone.
    pub fn step_accumulated(&mut self) -> Result<Report> {
        self.step(vec![None; self.model.weights.len()])
    }

    /// Forgets the gradients that this rank has [accumulated](Self::accumulate) since the last step.
    pub fn discard_accumulated(&mut self) -> Result {
        Ok(self.model.sums.discard_accumulated()?)
    }

    /// Gives the next step the gradients of the tensors with these names. With NCCL, each bucket whose gradients are
    /// all there starts on its way, while the backward pass goes on. Buckets go in order, from the last tensor to the
    /// first.
    ///
    /// This call is not collective: ranks may hand over their gradients in any order. Leave the buffers alone until the
    /// step has been called. A bad argument hands over none of the gradients.
    ///
    /// A gradient that overlaps a gradient of an earlier call is an error, and makes the next step fail too, since the
    /// earlier gradient may have been overwritten. The gradients within one call are not compared.
    pub fn hand_over<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (impl AsRef<str>, &'a Buffer)>,
    ) -> Result {
        let grads = grads.into_iter().take(self.model.weights.len() + 1).map(|(name, grad)| {
            let missing = || ErrorKind::Missing { name: format!("tensor {:?}", name.as_ref()) };
            Ok((*self.model.indices.get(name.as_ref()).ok_or_else(missing)?, grad))
        });
        self.exchange.check()?;
        self.check_not_capturing()?;
        if self.model.sums.has_sums() {
            return Err(mixes_hand_over());
        }
        let grads = grads.collect::<Result<Vec<_>>>()?;
        self.take(&grads)?;
        grads.iter().for_each(|&(tensor, grad)| self.occupied.cover(tensor, grad));
        self.exchange.offer(&self.grads);
        Ok(())
    }

    /// A [`step`](Self::step) on the gradients that have been [handed over](Self::hand_over), with no report.
    ///
    /// With NCCL on a `CudaDevice` of `cubestep-foreign`, the host never waits for the device. It waits only until all
    /// ranks have made the call. It is an error if no rank has handed over a gradient. If the call fails, the
    /// gradients are forgotten.
    ///
    /// Only a later collective call learns that a rank has died within this step. So call [`report`](Self::report)
    /// before you read the weights to keep them.
    pub fn queue_step(&mut self) -> Result {
        self.run("queue_step", Ok(()))
    }

    /// Waits for the device, and returns the last step's report, which covers the whole model. This call is collective.
    pub fn report(&self) -> Result<Report> {
        self.begin_between_steps("report", || Ok(()))?;
        self.whole_report()
    }

    /// For an [adapter](cubestep::adapter) that cannot take its [`step`](Self::step): makes the other
    /// ranks' step fail with `reason`, so that they do not wait.
    pub fn refuse_step(&mut self, reason: String) -> Option<Error> {
        self.run(STEP, Err(ErrorKind::Device { reason }.into())).err()
    }

    /// Keeps all of `grads`, or none.
    fn take(&mut self, grads: &[(usize, &Buffer)]) -> Result {
        let mut seen = HashSet::new();
        for &(tensor, grad) in grads {
            let name = || self.gradient_name(tensor);
            if self.grads[tensor].is_some() || !seen.insert(tensor) {
                return Err(ErrorKind::Duplicate { name: name() }.into());
            }
            if grad.dtype() == DType::U32 {
                return Err(ErrorKind::ElementType {
                    name: name(),
                    found: DType::U32,
                    expected: DType::F32,
                }
                .into());
            }
            self.exchange.check_gradient(&name, grad)?;
            check_length(name, grad.len(), "its weights", self.model.weights[tensor].len())?;
            if let Some((_, &earlier)) = self.occupied.overlapped_by(grad) {
                self.overlap = Some([tensor, earlier]);
                return Err(self.overlap_error([tensor, earlier]));
            }
        }
        grads.iter().for_each(|&(tensor, grad)| self.grads[tensor] = Some(grad.clone()));
        Ok(())
    }

    fn gradient_name(&self, tensor: usize) -> String {
        format!("the gradient of {:?}", self.model.local.parts()[tensor].name())
    }

    fn overlap_error(&self, tensors: [usize; 2]) -> Error {
        let [name, earlier] = tensors.map(|tensor| self.gradient_name(tensor));
        ErrorKind::Overlap { name, other: earlier + ", which an earlier call handed over" }.into()
    }

    fn run(&mut self, call: &str, checked: Result) -> Result {
        let checked = checked.and(self.check_can_train());
        if !self.model.sums.has_sums() {
            return self.run_on_taken(call, checked);
        }
        self.grads =
            self.model.sums.accumulated().into_iter().map(Option::<&Buffer>::cloned).collect();
        let outcome = self.run_on_taken(call, checked);
        outcome.and(self.discard_accumulated())
    }

    fn run_on_taken(&mut self, call: &str, checked: Result) -> Result {
        let grads = std::mem::replace(&mut self.grads, vec![None; self.model.weights.len()]);
        self.occupied = DisjointRanges::default();
        let checked = self.overlap.take().map_or(checked, |pair| Err(self.overlap_error(pair)));
        self.exchange.offer_the_rest(&grads);
        let given = grads.iter().map(|grad| u8::from(grad.is_some())).collect();
        let given = self
            .begin(call, checked)
            .and_then(|()| self.ranks.reduce(given, SystemOperation::max()));
        let given = given
            .and_then(|given| if given.contains(&1) { Ok(given) } else { Err(Error::NoGradients) });
        let given = given.inspect_err(|_| self.exchange.forget())?;

        let reduced = self.exchange.reduce(&self.ranks, &grads);
        let means = self.exchange.means().iter().zip(given);
        let means: Vec<_> = means.map(|(mean, given)| (given != 0).then_some(mean)).collect();
        self.ranks.all_succeed(self.exchange.update(
            &self.ranks,
            &mut self.model.local,
            &means,
            reduced,
        ))?;
        self.gather()
    }

    /// The last step's report, with the norms of whole tensors in place of those of our pieces.
    fn whole_report(&self) -> Result<Report> {
        let report = self.model.local.report().map_err(Into::into);
        let mut report = self.ranks.all_succeed(self.exchange.check().and(report))?;
        // The scale is on the device, where the comparison of the settings does not see it.
        self.ranks.all_agree(&[format!("the loss scale {}", report.loss_scale)])?;
        let names = || self.model.local.parts().iter().map(|part| part.name());
        let norms = names().map(|name| report.tensor_norms.get(name).copied().unwrap_or(0.0));
        let squares = self
            .ranks
            .reduce(norms.map(|norm| f64::from(norm).powi(2)).collect(), SystemOperation::sum())?;
        let bad: HashSet<_> = std::mem::take(&mut report.nonfinite).into_iter().collect();
        let bad = self.ranks.reduce(
            names().map(|name| u8::from(bad.contains(name))).collect(),
            SystemOperation::max(),
        )?;
        for ((name, squares), bad) in names().zip(squares).zip(bad) {
            report.tensor_norms.entry(name.into()).and_modify(|norm| *norm = squares.sqrt() as f32);
            report.nonfinite.extend((bad != 0).then(|| name.into()));
        }
        Ok(report)
    }
}
