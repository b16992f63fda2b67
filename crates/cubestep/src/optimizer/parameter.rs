//! Adding tensors to an optimizer.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::bank::{Bank, Fill, Seat};
use super::parts::Part;
use super::precision::Encoding;
use super::stored::Stored;
use super::{Optimizer, new_layout, table};
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::pieces;
use crate::written::Written;
use crate::{Buffer, DType, TILE, check};

/// The most tensors in an optimizer.
pub const MAX_TENSORS: usize = 100_000;

/// The most elements in a tensor.
const MAX_LEN: u64 = 1 << 40;

/// A named tensor, for [`Optimizer::add`].
#[derive(Clone, Debug)]
pub struct Parameter<'a> {
    name: Arc<str>,
    group: &'a str,
    source: Source<'a>,
    dtype: DType,
    /// The first element and the length of the whole tensor.
    range_of: Option<(usize, usize)>,
}

#[derive(Clone, Debug)]
enum Source<'a> {
    Values(&'a [f32]),
    Zeros(usize),
    Adopted(Buffer),
    Lent(usize),
}

impl<'a> Parameter<'a> {
    /// Weights that the optimizer copies from `values`, holds, and saves in its checkpoints.
    pub fn owned(name: &str, values: &'a [f32]) -> Self {
        Self::new(name, Source::Values(values))
    }

    /// Owned weights that start as `len` zeros, for a checkpoint or a kernel to fill.
    pub fn zeros(name: &str, len: usize) -> Self {
        Self::new(name, Source::Zeros(len))
    }

    /// Weights that stay the caller's, and are updated in place. They may be f32, f16 or bf16.
    /// Checkpoints leave them out, but for their master copy.
    pub fn adopted(name: &str, weights: &Buffer) -> Self {
        Self::new(name, Source::Adopted(weights.clone())).dtype(weights.dtype())
    }

    /// Weights of `len` elements that the caller lends to each [`Optimizer::step_lent`], for a framework
    /// that moves them between steps, or that needs to know that nothing else holds them.
    pub fn lent(name: &str, len: usize) -> Self {
        Self::new(name, Source::Lent(len))
    }

    fn new(name: &str, source: Source<'a>) -> Self {
        Self {
            name: name.into(),
            group: Optimizer::DEFAULT_GROUP,
            source,
            dtype: DType::F32,
            range_of: None,
        }
    }

    /// Makes the weights f16 or bf16. The default is f32, or the type of an adopted buffer.
    #[must_use]
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Puts the tensor in this group.
    #[must_use]
    pub fn group(mut self, group: &'a str) -> Self {
        self.group = group;
        self
    }

    /// Makes these weights a shard: the elements from `start` on of a tensor of `total`.
    /// The shard must begin at a multiple of [`TILE`], and end at one or at `total`.
    #[must_use]
    pub fn range_of(mut self, start: usize, total: usize) -> Self {
        self.range_of = Some((start, total));
        self
    }

    fn len(&self) -> usize {
        match &self.source {
            Source::Values(values) => values.len(),
            Source::Zeros(len) | Source::Lent(len) => *len,
            Source::Adopted(buffer) => buffer.len(),
        }
    }

    fn holder(&self) -> Holder {
        match self.source {
            Source::Values(_) | Source::Zeros(_) => Holder::Optimizer,
            Source::Adopted(_) => Holder::Both,
            Source::Lent(_) => Holder::Caller,
        }
    }

    fn adopted_weights(&self) -> Option<&Buffer> {
        match &self.source {
            Source::Adopted(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// The elements that the parameter covers, and the length of the whole tensor.
    fn extent(&self) -> Checked<(Range<usize>, usize)> {
        let (name, (start, total)) = (&self.name, self.range_of.unwrap_or((0, self.len())));
        check::at_most(format_args!("the length of {name:?}"), total as u64, MAX_LEN)?;
        let range = start..start.saturating_add(self.len());
        let range = check::range(format_args!("{name:?}"), range, 0..total)?;
        for edge in [range.start, range.end] {
            let aligned = edge % TILE == 0 || edge == total;
            let expected = "a multiple of TILE or the tensor's end";
            check::setting(format_args!("an edge of {name:?}"), edge as f64, aligned, expected)?;
        }
        Ok((range, total))
    }
}

/// Who holds a tensor's weights between steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Optimizer,
    Both,
    Caller,
}

/// A tensor that has been added.
pub(super) struct Tensor {
    pub name: Arc<str>,
    pub group: usize,
    pub range: Range<usize>,
    pub total: usize,
    pub holder: Holder,
    pub encoding: Encoding,
    pub parts: Range<usize>,
}

/// A part that has a seat, in a bank that is not yet allocated.
struct Seated {
    parameter: usize,
    /// Within the parameter.
    elements: Range<usize>,
    bank: usize,
    seat: Seat,
}

impl Optimizer {
    /// Adds tensors, with their state at zero. It can be called again between steps.
    ///
    /// Tensors that are added in one call share slabs and launches, so add a model's tensors together.
    /// Add tied weights once.
    pub fn add<'a>(&mut self, parameters: impl IntoIterator<Item = Parameter<'a>>) -> Result<()> {
        named("add", || {
            let parameters: Vec<_> = parameters.into_iter().take(MAX_TENSORS + 1).collect();
            let mut tensors = self.check_parameters(&parameters)?;
            let (fills, seated) = self.lay_out(&parameters, &mut tensors);

            let banks = fills
                .iter()
                .map(|(group, fill)| Bank::new(&self.device, &self.groups[*group], fill));
            let banks = banks.collect::<Checked<Vec<_>>>()?;
            let mut parts = Vec::new();
            for Seated { parameter, elements, bank, seat } in seated {
                let (tensor, parameter) = (&tensors[parameter], &parameters[parameter]);
                let weights = match &parameter.source {
                    Source::Adopted(weights) => weights.clone(),
                    Source::Lent(_) => banks[bank].weights.view(0..0),
                    _ => banks[bank].weights.view(seat.weights..seat.weights + elements.len()),
                };
                if let Source::Values(values) = parameter.source {
                    let master = banks[bank].master(&seat, elements.len());
                    Stored::weights(weights.clone(), master).write(0, &values[elements.clone()])?;
                }
                parts.push(Part {
                    name: tensor.name.clone(),
                    range: tensor.range.start + elements.start..tensor.range.start + elements.end,
                    weights,
                    bank: self.banks.len() + bank,
                    seat,
                    key: self.options.key(&tensor.name),
                    group_offset: self.group_place(parameter.group)?.1,
                });
            }

            // Nothing fails from here on.
            self.parts.extend(parts);
            self.banks.extend(banks);
            for tensor in tensors {
                self.tensor_indices.insert(tensor.name.clone(), self.tensors.len());
                self.tensors.push(tensor);
            }
            self.layout = new_layout();
            Ok(())
        })
    }

    /// The tensors that `parameters` would become, with no parts yet.
    fn check_parameters(&self, parameters: &[Parameter]) -> Checked<Vec<Tensor>> {
        let count = self.tensors.len() + parameters.len();
        check::at_most("the number of tensors", count as u64, MAX_TENSORS as u64)?;
        let (mut names, mut written) = (HashSet::new(), Written::default());
        let tensors = parameters.iter().map(|parameter| {
            let name = &parameter.name;
            check::name("a tensor's name", name)?;
            if self.tensor_indices.contains_key(name) || !names.insert(name) {
                return Err(ErrorKind::Duplicate { name: format!("tensor {name:?}") });
            }
            check::float_type(format_args!("{name:?}"), parameter.dtype)?;
            if let Some(weights) = parameter.adopted_weights() {
                let name = format_args!("{name:?}");
                check::operand(name, weights, &self.device, parameter.dtype)?;
                let end = weights.bytes().end as u64;
                check::at_most(
                    format_args!("the end of {name} in bytes"),
                    end,
                    self.device.max_buffer_bytes(),
                )?;
                self.parts.written().avoid(name, weights)?;
                written.claim(name.to_string(), weights)?;
            }
            if parameter.holder() != Holder::Optimizer {
                // Such weights cannot be cut, and their state or their gradient may be f32.
                let bytes = (parameter.len() as u64).saturating_mul(size_of::<f32>() as u64);
                check::at_most(
                    format_args!("the size of {name:?} in bytes, as f32,"),
                    bytes,
                    self.device.max_buffer_bytes(),
                )?;
            }
            let ((range, total), (group, _)) =
                (parameter.extent()?, self.group_place(parameter.group)?);
            let encoding = self.groups[group].encoding(parameter.dtype, total);
            table::check_bindings(
                self.groups[group].state.len() + usize::from(encoding.master),
                self.device.limits(),
            )?;
            Ok(Tensor {
                name: name.clone(),
                group,
                encoding,
                range,
                total,
                holder: parameter.holder(),
                parts: 0..0,
            })
        });
        tensors.collect()
    }

    /// Cuts `tensors` into parts, and seats them. It returns a group of each new bank, and its fill.
    fn lay_out(
        &self,
        parameters: &[Parameter],
        tensors: &mut [Tensor],
    ) -> (Vec<(usize, Fill)>, Vec<Seated>) {
        let capacity = self.device.max_buffer_bytes() as usize / size_of::<f32>();
        let (mut fills, mut open, mut seated) = (Vec::new(), HashMap::new(), Vec::new());
        for (index, (parameter, tensor)) in parameters.iter().zip(tensors).enumerate() {
            let (group, len) = (&self.groups[tensor.group], parameter.len());
            let kind = (group.kernels.id, group.state.len(), group.coefficients(), tensor.encoding);
            let offset = parameter.adopted_weights().map_or(0, Buffer::offset);
            let adopted = (tensor.holder != Holder::Optimizer).then_some(offset);
            let cuts: Vec<_> = match len <= capacity {
                true => std::iter::once(0..len).collect(),
                false => pieces(len, self.device.limits().max_piece()).collect(),
            };
            let first = self.parts().len() + seated.len();
            tensor.parts = first..first + cuts.len();
            for elements in cuts {
                // Any part fits an empty bank, so this ends with the second try.
                let (bank, seat) = loop {
                    let bank = *open.entry(kind).or_insert_with(|| {
                        fills.push((tensor.group, Fill::new(tensor.encoding)));
                        fills.len() - 1
                    });
                    match fills[bank].1.seat(elements.len(), adopted, capacity) {
                        Some(seat) => break (bank, seat),
                        None => open.remove(&kind),
                    };
                };
                seated.push(Seated { parameter: index, elements, bank, seat });
            }
        }
        (fills, seated)
    }
}
