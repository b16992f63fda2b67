//! The memory that an optimizer holds, or would hold.

use cubestep_kernels::step::layout::factor;

use crate::backend::Backend;
use crate::error::{Checked, Result, named};
use crate::optimizer::Optimizer;
use crate::optimizer::settings::GroupList;
use crate::optimizer::store::{NewTensor, Parameter, Scratch};
use crate::plan::limits::Limits;
use crate::recipe::Recipe;
use crate::runtime::Buffer;
use crate::tensor::state::Role;

/// Bytes of memory, from [`Optimizer::footprint`] or [`Recipe::footprint`]. All but `host` are on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights that the optimizer owns.
    pub weights: u64,
    /// The f32 copies of 16-bit weights, or the remainders of a split master.
    pub master_weights: u64,
    /// The rules' arrays, such as Adam's moments, and the averages of the weights.
    pub state: u64,
    /// Step counts, settings, the tables and partial sums of the last two plans, the scratch memory of rules such as
    /// Muon, the sums of accumulated gradients, any weights that are set aside for their averages, and the window for
    /// state on the host.
    pub other: u64,
    /// The state, masters and averages that live [on the host](crate::Precision::on_host).
    pub host: u64,
}

impl Footprint {
    /// The bytes on the device.
    pub fn total(&self) -> u64 {
        self.weights + self.master_weights + self.state + self.other
    }

    fn count(&mut self, role: Role, is_on_host: bool, bytes: u64) {
        let field = match role {
            _ if is_on_host => &mut self.host,
            Role::Weights => &mut self.weights,
            Role::Master => &mut self.master_weights,
            Role::Rule | Role::Average => &mut self.state,
        };
        *field = field.saturating_add(bytes);
    }
}

fn bytes<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> u64 {
    buffers.into_iter().map(|buffer| buffer.bytes().len() as u64).sum()
}

impl Optimizer {
    /// The bytes that the optimizer holds, padding included. Gradient slabs and recordings are not counted.
    pub fn footprint(&self) -> Footprint {
        let set_aside = self.set_aside.iter().flat_map(|set_aside| set_aside.buffers());
        let sums = self.sums.iter().flat_map(|sums| sums.allocations());
        let plan = self
            .plans
            .memory()
            .chain(self.idle_plans.memory())
            .chain(self.store.parts.scratch.buffers())
            .chain(set_aside)
            .chain(sums);
        let controls = self.controls.buffers();
        let mut footprint =
            Footprint { other: bytes(plan.chain(controls)), ..Footprint::default() };
        for slab in &self.store.parts.slabs {
            footprint.other += bytes([&slab.steps, &slab.factors]);
            for (spec, array) in slab.specs.iter().zip(&slab.arrays) {
                footprint.count(spec.role, array.is_on_host(), bytes([array]));
            }
        }
        footprint
    }
}

impl Recipe {
    /// What [`Optimizer::footprint`] will give after a step, for these `parameters` on a usual device of `backend`. It
    /// needs no device, nor the backend's feature, and refuses what [`init`](Self::init) would refuse of the recipe.
    ///
    /// [`Parameter::lent`] describes weights that your framework holds, and [`Parameter::zeros`] weights that are to be
    /// counted. Gradients and activations are never counted. Muon's work memory is counted in f32 on all backends but
    /// CUDA, and takes half of that on a card with matrix instructions.
    ///
    /// ```
    /// use cubestep::{AdamW, Backend, DType, Options, Parameter, Precision, Recipe, Rounding};
    /// let model = [Parameter::lent("w", 1 << 30).dtype(DType::Bf16)];
    /// let split = Precision::new().rounding(Rounding::Split);
    /// let recipe = |precision| Recipe::new(AdamW::new()).options(Options::new().precision(precision));
    ///
    /// assert_eq!(recipe(split).footprint(Backend::Cuda, model.clone())?.total() >> 30, 10);
    /// let away = recipe(split.on_host()).footprint(Backend::Cuda, model)?;
    /// assert_eq!((away.total() >> 30, away.host >> 30), (0, 10));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn footprint<'a>(
        &self,
        backend: Backend,
        parameters: impl IntoIterator<Item = Parameter<'a>>,
    ) -> Result<Footprint> {
        let parameters = self.whole_model(parameters)?;
        named("footprint", || {
            let limits = &Limits::typical(backend);
            let mut groups = GroupList::default();
            for group in self.plan_groups()? {
                groups.push(group)?;
            }
            let seats = parameters.iter().map(|parameter| self.seat(parameter, &mut groups));
            let seats = seats.collect::<Checked<Vec<_>>>()?;
            let mut footprint = Footprint::default();
            let mut scratch = Scratch::default();
            for tensor in NewTensor::all(&parameters, &seats, &groups, limits)? {
                for array in tensor.arrays() {
                    footprint.count(array.role, array.is_on_host, array.bytes);
                }
                for elements in tensor.cuts(limits) {
                    tensor.count_in(&mut scratch, elements.len(), limits);
                    // A part has a step count and its factors.
                    footprint.other += 4 * (1 + factor::COUNT + tensor.coefficients()) as u64;
                }
            }
            footprint.other += scratch.wanted_bytes(limits, &self.options)?;
            Ok(footprint)
        })
    }
}
