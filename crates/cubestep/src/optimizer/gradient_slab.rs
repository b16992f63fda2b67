//! Gradients that share allocations, and that micro-batches are added into.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cubestep_kernels::step::layout::factor;

use super::Optimizer;
use super::step::{Given, IntoGradients, PlanCache};
use super::store::{Part, Parts, StateSlab};
use crate::error::{Checked, Result, named};
use crate::plan::slab::{LINE, PartSize, SlabSize};
use crate::runtime::{Buffer, launch};
use crate::step::RuleKernels;
use crate::tensor::Holder;
use crate::tensor::state::{Role, StateSpec, Storage, TensorFormat, WEIGHTS};

/// An f32 gradient for each of an optimizer's [parts](Optimizer::parts), in as few allocations as the device allows.
///
/// These gradients share bindings, so many tensors do not split a step into more launches. The slab also sums
/// micro-batches:
///
/// ```
/// use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
/// # fn main() -> cubestep::Result<()> {
/// let device = Device::best()?;
/// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new())?;
/// optimizer.add([Parameter::zeros("used", 2), Parameter::zeros("idle expert", 2)])?;
/// let (mut slab, grad) = (optimizer.gradient_slab()?, Buffer::filled(&device, 2, 1.0f32)?);
///
/// optimizer.set_grad_scale(1.0 / 4.0)?;
/// slab.zero()?;
/// for _ in 0..4 {
///     slab.add([Some(&grad), None])?;
/// }
/// optimizer.step(slab.added())?;
/// assert_eq!((optimizer.step_count("used")?, optimizer.step_count("idle expert")?), (1, 0));
/// # Ok(()) }
/// ```
pub struct GradientSlab {
    views: Vec<Buffer>,
    /// For each view, whether it has been added to since it was zeroed.
    is_added: Vec<AtomicBool>,
    /// Adding is a step whose weights are the views, by a rule with no state and with factors that never change.
    parts: Parts,
    plans: PlanCache,
}

impl Optimizer {
    /// Gradients of zero for the present tensors.
    pub fn gradient_slab(&self) -> Result<GradientSlab> {
        named("gradient_slab", || GradientSlab::of(&self.store.parts))
    }
}

/// A part whose weights are f32 zeros, for each part of `model`.
fn accumulators(model: &Parts) -> Checked<Parts> {
    let device = &model.device;
    device.check_room(
        model.list.iter().map(|part| (part.range.len() * size_of::<f32>()) as u64).sum(),
    )?;
    let specs: Arc<[_]> = [StateSpec::new(WEIGHTS, Role::Weights, Storage::F32)].into();
    let mut layouts = vec![StateSlab::empty_layout(1, device.limits())];
    let mut places = Vec::new();
    for part in &model.list {
        // A gradient that lies as far into its cache line as f32 weights do moves in vectors with them.
        let is_f32 = model.slabs[part.slab].format.is_f32();
        let shift = if is_f32 { part.weights.offset() % LINE } else { 0 };
        let size = PartSize { elements: part.range.len(), shape: None, owns_weights: true, shift };
        places.push(loop {
            let last = layouts.len() - 1;
            match layouts[last].place(&specs, size) {
                Some(offsets) => break (last, offsets),
                None => layouts.push(StateSlab::empty_layout(1, device.limits())),
            }
        });
    }

    let mut parts = Parts::new(device, model.owner);
    let mut factors = [1f32.to_bits(); factor::COUNT];
    factors[factor::STEP] = 1;
    for mut layout in layouts {
        layout.fix_size(&SlabSize::default());
        let slab = StateSlab::new(
            device,
            (RuleKernels::accumulate(), 0),
            TensorFormat::F32,
            specs.clone(),
            layout,
        )?;
        slab.factors.copy_from(&factors.repeat(slab.steps.len()))?;
        parts.push_slab(slab);
    }
    for (part, (slab, offsets)) in model.list.iter().zip(places) {
        let weights = parts.slabs[slab].view(0, &offsets, part.range.len());
        parts.push(Part {
            weights,
            holder: Holder::Owned,
            slab,
            offsets,
            survey: None,
            ..part.clone()
        });
    }
    Ok(parts)
}

impl GradientSlab {
    pub(super) fn of(model: &Parts) -> Checked<Self> {
        let parts = accumulators(model)?;
        Ok(Self {
            views: parts.list.iter().map(|part| part.weights.clone()).collect(),
            is_added: parts.list.iter().map(|_| AtomicBool::new(false)).collect(),
            parts,
            plans: PlanCache::default(),
        })
    }

    /// The gradient of each part: for a backward pass to write, and for [`Optimizer::step`].
    ///
    /// A step on these views gives every tensor a gradient, even if it is all zeros. After [`add`](Self::add), step
    /// on [`added`](Self::added) instead.
    pub fn views(&self) -> &[Buffer] {
        &self.views
    }

    /// The views that [`add`](Self::add) has added to since [`zero`](Self::zero), and `None` for the others.
    ///
    /// A step on this list leaves alone a tensor that had a gradient in no micro-batch, as PyTorch does. For lent
    /// tensors, pair each view with its weights and call [`Optimizer::step_lent`].
    pub fn added(&self) -> Vec<Option<&Buffer>> {
        let views = self.views.iter().zip(&self.is_added);
        views.map(|(view, is_added)| is_added.load(Ordering::Relaxed).then_some(view)).collect()
    }

    /// Adds one micro-batch's gradients, which are given as to [`Optimizer::step`]. They may be f16 or bf16.
    /// Lent tensors need no weights here, and any that are given are not looked at.
    pub fn add<'a>(&mut self, grads: impl IntoGradients<'a>) -> Result<()> {
        named("add", || self.add_given(&Given::new(grads, &self.parts)?))
    }

    pub(super) fn add_given(&mut self, given: &Given) -> Checked {
        let given = Given { grads: given.grads.clone(), lent: Vec::new() };
        let planned = self.plans.plan(&given, &self.parts)?;
        launch::run(&self.parts.device, &planned.on(&self.parts, None).launches())?;
        for (is_added, grad) in self.is_added.iter_mut().zip(&given.grads) {
            *is_added.get_mut() |= grad.is_some();
        }
        Ok(())
    }

    pub(super) fn has_added(&self) -> bool {
        self.is_added.iter().any(|is_added| is_added.load(Ordering::Relaxed))
    }

    /// Sets every gradient to zero, even if a kernel that should have written a gradient has failed.
    pub fn zero(&self) -> Result<()> {
        named("zero", || self.clear())
    }

    pub(super) fn clear(&self) -> Checked {
        self.allocations().try_for_each(|array| array.set_all(0.0f32))?;
        self.is_added.iter().for_each(|is_added| is_added.store(false, Ordering::Relaxed));
        Ok(())
    }

    pub(super) fn allocations(&self) -> impl Iterator<Item = &Buffer> {
        self.parts.slabs.iter().flat_map(|slab| &slab.arrays)
    }
}

impl std::fmt::Debug for GradientSlab {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GradientSlab").field("views", &self.views.len()).finish_non_exhaustive()
    }
}
