//! An optimizer on lent tensors, which are numbered as they were added.

use std::collections::HashMap;
use std::{ptr, slice};

use cubestep::adapter::{OptimizerExt, ParameterExt, StateExt};
use cubestep::{AnyRule, DType, ModelTensor, MomentType, Parameter, Precision, Recipe, Sgd};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::device::{Device, FloatType, IS_DEVICE_THREAD, Place};
use crate::error::{Error, Result};
use crate::loan::{Lent, Loan};
use crate::recipe::Choices;

#[derive(Deserialize)]
struct NewTensor {
    name: String,
    group: String,
    dtype: FloatType,
    shape: Vec<usize>,
    choices: Choices,
}

/// The name and the length of an array, whether it has a number for each element, whether it fits bf16, and its place.
type Array = (&'static str, usize, bool, bool, Option<Place>);

struct Open {
    inner: cubestep::Optimizer,
    loan: Loan,
}

/// An optimizer on one device. Its default group stays empty.
#[pyclass(module = "cubestep_native")]
pub(crate) struct Optimizer {
    device: Device,
    open: Option<Open>,
}

impl Optimizer {
    /// Runs `task` without the GIL.
    fn run<T: Send>(
        &mut self,
        py: Python,
        task: impl FnOnce(&mut Open, &Device) -> Result<T> + Send,
    ) -> Result<T> {
        let device = &self.device;
        device.get()?;
        let open = self.open.as_mut().ok_or_else(|| Error::runtime("the optimizer is closed"))?;
        py.detach(|| task(open, device))
    }

    /// Runs a `step`, and then leaves Muon's work memory to the next forward pass.
    fn run_step(
        &mut self,
        py: Python,
        step: impl FnOnce(&mut Open, &Device) -> Result + Send,
    ) -> Result {
        self.run(py, |open, device| {
            step(open, device)?;
            if open.inner.release_work_memory() { device.free_unused() } else { Ok(()) }
        })
    }
}

#[pymethods]
impl Optimizer {
    #[new]
    fn new(py: Python, device: Device, options: &str) -> Result<Self> {
        let options = serde_json::from_str(options)?;
        let inner = py.detach(|| -> Result<_> {
            Ok(cubestep::Optimizer::new(device.get()?, Sgd::new(), options)?)
        })?;
        Ok(Self { device, open: Some(Open { inner, loan: Loan::default() }) })
    }

    /// Returns whether the rule needs whole tensors, and whether its state can be bf16.
    fn add_group(&mut self, py: Python, name: &str, rule: &str) -> Result<(bool, bool)> {
        let rule: AnyRule = serde_json::from_str(rule)?;
        self.run(py, |Open { inner, .. }, _| {
            inner.add_group(name, rule)?;
            // Each tensor has a precision of its own, so the group's makes no difference.
            let takes_bf16 =
                inner.set_precision(name, Precision::new().moments(MomentType::Bf16)).is_ok();
            Ok((inner.needs_whole_tensors(name)?, takes_bf16))
        })
    }

    fn set_group(&mut self, py: Python, name: &str, rule: &str) -> Result {
        let rule: AnyRule = serde_json::from_str(rule)?;
        self.run(py, |open, _| Ok(open.inner.set_group(name, rule)?))
    }

    fn set_lr(&mut self, py: Python, name: &str, lr: f64) -> Result {
        self.run(py, |open, _| Ok(open.inner.set_lr(name, lr)?))
    }

    fn set_max_grad_norm(&mut self, py: Python, max_norm: f64) -> Result {
        self.run(py, |open, _| Ok(open.inner.set_max_grad_norm(max_norm)?))
    }

    /// Adds a JSON list of [`NewTensor`].
    fn add(&mut self, py: Python, tensors: &str) -> Result {
        let tensors: Vec<NewTensor> = serde_json::from_str(tensors)?;
        self.run(py, |Open { inner, loan }, device| {
            let unchosen = Recipe::new(Sgd::new()).assign(&ModelTensor::shapeless("any"))?;
            let mut assignments = vec![unchosen; tensors.len()];
            for (assignment, NewTensor { group, choices, .. }) in
                assignments.iter_mut().zip(&tensors)
            {
                assignment.group = group.clone();
                assignment.precision = Some(choices.precision);
                assignment.average = choices.average;
                assignment.layout = choices.layout.clone();
            }
            let len = |tensor: &NewTensor| tensor.shape.iter().product();
            let parameters = tensors.iter().zip(&assignments).map(|(own, assignment)| {
                Parameter::lent(&own.name, len(own))
                    .dtype(own.dtype.into())
                    .shape(&own.shape)
                    .assigned(assignment)
            });
            let added = inner.add(parameters);
            inner.release_work_memory();
            device.free_unused()?;
            added?;
            for tensor in &tensors {
                loan.push(
                    tensor.name.clone(),
                    inner.id(&tensor.name)?,
                    tensor.dtype.into(),
                    len(tensor),
                );
            }
            Ok(())
        })
    }

    fn arrays(&mut self, py: Python, tensor: usize) -> Result<Vec<Array>> {
        self.run(py, |Open { inner, loan }, device| {
            let arrays = inner.stored_arrays(&loan.tensor(tensor)?.name)?.into_iter().map(|own| {
                let place = own.view.map(|view| device.place_of(&view)).transpose()?;
                Ok((own.name, own.len, own.is_of_elements, own.fits_bf16, place))
            });
            arrays.collect()
        })
    }

    /// Waits for the device, and writes an array to the `length` f32 at `address` on the host.
    fn read(
        &mut self,
        py: Python,
        tensor: usize,
        array: &str,
        address: usize,
        length: usize,
    ) -> Result {
        self.run(py, |Open { inner, loan }, _| {
            let out = match length {
                0 => &mut [],
                // SAFETY: the Python half passes a new tensor of this length.
                _ => unsafe {
                    slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), length)
                },
            };
            Ok(inner.read_stored(&loan.tensor(tensor)?.name, array, out)?)
        })
    }

    /// Replaces arrays by the f32 at these addresses on the host. An array with no address gets its first values.
    fn load(
        &mut self,
        py: Python,
        tensor: usize,
        arrays: Vec<(String, Option<usize>, usize)>,
    ) -> Result {
        self.run(py, |Open { inner, loan }, device| {
            let arrays = arrays.iter().map(|(name, address, length)| {
                // SAFETY: the Python half holds a tensor of this length until the call returns.
                let numbers = |address| unsafe {
                    slice::from_raw_parts(ptr::with_exposed_provenance(address), *length)
                };
                (name.as_str(), address.filter(|_| *length > 0).map(numbers))
            });
            inner.load_stored(&loan.tensor(tensor)?.name, &arrays.collect::<Vec<_>>())?;
            device.free_unused()
        })
    }

    /// Replaces the weights at `address` by their average.
    fn write_average(&mut self, py: Python, tensor: usize, address: u64) -> Result {
        self.run(py, |Open { inner, loan }, device| {
            let tensor = loan.tensor(tensor)?;
            // SAFETY: the Python half passes weights that fit the tensor.
            Ok(inner.write_average(&tensor.name, &unsafe {
                device.wrap(address, tensor.dtype, tensor.len)
            }?)?)
        })
    }

    fn loss_scale(&mut self, py: Python) -> Result<Place> {
        self.run(py, |open, device| device.place_of(open.inner.loss_scale()))
    }

    /// Says what the next [`step`](Self::step), or its two halves, work on. `grad_types` has, by tensor, each type that
    /// is not the weights'.
    fn lend(
        &mut self,
        py: Python,
        tensors: Vec<usize>,
        weights: Vec<u64>,
        grads: Vec<Option<u64>>,
        grad_types: HashMap<usize, String>,
    ) -> Result {
        let types = grad_types.into_iter().map(|(tensor, name)| {
            Ok((tensor, serde_json::from_value::<FloatType>(name.into())?.into()))
        });
        let types = types.collect::<Result<HashMap<_, DType>>>()?;
        self.run(py, |open, device| {
            let lent =
                tensors.into_iter().zip(weights).zip(grads).map(|((tensor, weights), grad)| Lent {
                    tensor,
                    weights,
                    grad,
                    grad_type: types.get(&tensor).copied(),
                });
            // SAFETY: the Python half has checked each tensor, and lends anew whenever an address has changed.
            unsafe { open.loan.renew(device, lent) }
        })
    }

    /// With `is_continued`, the call is a further piece of the last call's step.
    fn step(&mut self, py: Python, is_continued: bool) -> Result {
        self.run_step(py, |Open { inner, loan }, _| {
            if !is_continued {
                return Ok(inner.step(&loan.gradients())?);
            }
            inner.continue_step_lent(loan.pairs())?;
            if loan.idle().any(|weights| weights.is_some()) {
                inner.move_idle_averages(loan.idle())?;
            }
            Ok(())
        })
    }

    /// Measures the gradients into the four f32 at `address` on the device.
    fn measure(&mut self, py: Python, address: u64) -> Result {
        self.run(py, |Open { inner, loan }, device| {
            // SAFETY: the Python half passes a tensor of this length.
            let out = unsafe { device.wrap(address, DType::F32, 4) }?;
            Ok(inner.measure_into(&loan.gradients(), &out)?)
        })
    }

    /// A step that is decided by the measurements in the `length` f32 at `address` on the device.
    fn apply(&mut self, py: Python, address: u64, length: usize) -> Result {
        self.run_step(py, |Open { inner, loan }, device| {
            // SAFETY: the Python half passes a tensor of this length.
            let measurements = unsafe { device.wrap(address, DType::F32, length) }?;
            Ok(inner.apply_from(&loan.gradients(), &measurements)?)
        })
    }

    /// Waits for the device, and returns the last step's norm, whether that step was skipped, and all skipped steps.
    fn summary(&mut self, py: Python) -> Result<(Option<f32>, bool, u32)> {
        self.run(py, |open, _| {
            let summary = open.inner.summary()?.wait()?;
            Ok((summary.norm, summary.skipped, summary.skipped_steps))
        })
    }

    /// The bytes on the device, and those on the host.
    fn footprint(&mut self, py: Python) -> Result<(u64, u64)> {
        self.run(py, |open, _| {
            let footprint = open.inner.footprint();
            Ok((footprint.total(), footprint.host))
        })
    }

    /// Gives up all memory.
    fn close(&mut self, py: Python) -> Result {
        let Some(open) = self.open.take() else { return Ok(()) };
        let device = self.device.clone();
        if device.get().is_err() {
            // A forked process must not touch its parent's device.
            std::mem::forget(open);
            return Ok(());
        }
        let free = move || {
            drop(open);
            device.free_unused()
        };
        if IS_DEVICE_THREAD.get() {
            // That thread cannot wait for itself.
            std::thread::spawn(free);
            return Ok(());
        }
        py.detach(free)
    }
}
