//! The ways in which a caller hands over one step's gradients.

use std::borrow::Cow;

use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::optimizer::store::{Parts, TensorId};
use crate::runtime::{Buffer, operand};

/// One step's gradients, by the name or the id of their tensors. A tensor that is left out has no gradient.
///
/// Unlike a list, this does not depend on the order in which tensors were added, or on how the device cuts
/// them into [parts](crate::Optimizer::parts). It holds views of the buffers, so it can serve many steps.
///
/// ```
/// use cubestep::{Buffer, Device, Gradients, Optimizer, Options, Parameter, Sgd};
/// # fn main() -> cubestep::Result<()> {
/// let device = Device::best()?;
/// let mut optimizer = Optimizer::new(&device, Sgd::new().lr(1.0), Options::new())?;
/// optimizer.add([Parameter::zeros("owned", 2), Parameter::zeros("frozen", 2), Parameter::lent("lent", 2)])?;
///
/// let (ones, weights) = (Buffer::filled(&device, 2, 1.0f32)?, Buffer::zeros(&device, 2)?);
/// let mut grads = Gradients::new();
/// grads.insert("owned", &ones).insert_lent(optimizer.id("lent")?, &weights, &ones);
/// optimizer.step(&grads)?;
///
/// assert_eq!(weights.read::<f32>()?, [-1.0, -1.0]);
/// assert_eq!((optimizer.step_count("owned")?, optimizer.step_count("frozen")?), (1, 0));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    items: Vec<Item>,
}

#[derive(Clone, Debug)]
struct Item {
    tensor: Key,
    grad: Option<Buffer>,
    /// The index in the tensor of the gradient's first element, if the gradient is a piece.
    start: Option<usize>,
    lent: Option<Buffer>,
}

/// The name of a tensor, or its [`TensorId`]. Both convert to this.
#[derive(Clone, Debug)]
pub struct TensorKey(Key);

#[derive(Clone, Debug)]
enum Key {
    Name(String),
    Id(TensorId),
}

impl<T: AsRef<str> + ?Sized> From<&T> for TensorKey {
    fn from(name: &T) -> Self {
        Self(Key::Name(name.as_ref().into()))
    }
}

impl From<String> for TensorKey {
    fn from(name: String) -> Self {
        Self(Key::Name(name))
    }
}

impl From<TensorId> for TensorKey {
    fn from(id: TensorId) -> Self {
        Self(Key::Id(id))
    }
}

impl Gradients {
    /// No gradients yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives an owned or an adopted tensor its gradient. The step refuses a tensor that is given two gradients.
    pub fn insert(&mut self, tensor: impl Into<TensorKey>, grad: &Buffer) -> &mut Self {
        self.push(tensor.into(), Some(grad), None, None)
    }

    /// Gives a [lent](crate::Parameter::lent) tensor its gradient, and the weights that the step updates.
    pub fn insert_lent(
        &mut self,
        tensor: impl Into<TensorKey>,
        weights: &Buffer,
        grad: &Buffer,
    ) -> &mut Self {
        self.push(tensor.into(), Some(grad), None, Some(weights))
    }

    /// Gives a [lent](crate::Parameter::lent) tensor its weights in a step that has no gradient for it. The weights
    /// stay as they are, and the tensor's [average](crate::Optimizer::set_average) moves towards them.
    ///
    /// If a step is not given the weights, the average takes that step's share from the weights that are lent next.
    pub fn insert_idle(&mut self, tensor: impl Into<TensorKey>, weights: &Buffer) -> &mut Self {
        self.push(tensor.into(), None, None, Some(weights))
    }

    /// Gives the gradient from element `start` on, for a tensor that is too large for one buffer. Each piece must
    /// cover one or more whole [parts](crate::Optimizer::parts), and together the pieces must cover all the
    /// tensor's parts.
    pub fn insert_piece(
        &mut self,
        tensor: impl Into<TensorKey>,
        start: usize,
        grad: &Buffer,
    ) -> &mut Self {
        self.push(tensor.into(), Some(grad), Some(start), None)
    }

    /// Removes all gradients.
    pub fn clear(&mut self) {
        self.items.clear();
    }

    fn push(
        &mut self,
        tensor: TensorKey,
        grad: Option<&Buffer>,
        start: Option<usize>,
        lent: Option<&Buffer>,
    ) -> &mut Self {
        self.items.push(Item { tensor: tensor.0, grad: grad.cloned(), start, lent: lent.cloned() });
        self
    }
}

/// What a step takes: [`&Gradients`](Gradients), or a list with a `&Buffer` or an `Option` of one for each of
/// the optimizer's [parts](crate::Optimizer::parts). It cannot be implemented outside this crate.
pub trait IntoGradients<'a>: sealed::Sealed<'a> {}

impl<'a> IntoGradients<'a> for &'a Gradients {}
impl<'a, I: IntoIterator<Item: Into<Option<&'a Buffer>>>> IntoGradients<'a> for I {}

mod sealed {
    use super::{Buffer, Gradients};

    pub enum Form<'a, List> {
        Named(&'a Gradients),
        Listed(List),
    }

    pub trait Sealed<'a> {
        fn into_form(self) -> Form<'a, impl Iterator<Item = Option<&'a Buffer>>>;
    }

    impl<'a> Sealed<'a> for &'a Gradients {
        fn into_form(self) -> Form<'a, impl Iterator<Item = Option<&'a Buffer>>> {
            Form::<std::iter::Empty<_>>::Named(self)
        }
    }

    impl<'a, I: IntoIterator<Item: Into<Option<&'a Buffer>>>> Sealed<'a> for I {
        fn into_form(self) -> Form<'a, impl Iterator<Item = Option<&'a Buffer>>> {
            Form::Listed(self.into_iter().map(Into::into))
        }
    }
}

/// The gradient of each part, in whichever way it was handed over.
pub(in crate::optimizer) struct Given<'a> {
    pub grads: Vec<Option<Cow<'a, Buffer>>>,
    /// The weights that are lent to each part. If no weights are lent, the list may be empty.
    pub lent: Vec<Option<&'a Buffer>>,
}

impl<'a> Given<'a> {
    pub fn new(grads: impl IntoGradients<'a>, parts: &Parts) -> Checked<Self> {
        match grads.into_form() {
            sealed::Form::Named(gradients) => Self::of_named(gradients, parts),
            sealed::Form::Listed(list) => {
                let list = list.map(|grad| grad.map(Cow::Borrowed));
                let grads =
                    operand::one_for_each_part("the list of gradients", list, parts.list.len())?;
                Ok(Self { grads, lent: Vec::new() })
            }
        }
    }

    /// The gradients, and then the lent weights.
    pub fn buffers(&self) -> impl Iterator<Item = Option<&Buffer>> {
        self.grads.iter().map(Option::as_deref).chain(self.lent.iter().copied())
    }

    pub fn of_pairs(
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
        parts: &Parts,
    ) -> Checked<Self> {
        let pairs =
            operand::one_for_each_part("the list of pairs", pairs, parts.list.len())?.into_iter();
        let (lent, grads) = pairs
            .map(|pair| pair.map(|(weights, grad)| (weights, Cow::Borrowed(grad))).unzip())
            .unzip();
        Ok(Self { grads, lent })
    }

    fn of_named(gradients: &'a Gradients, parts: &Parts) -> Checked<Self> {
        let mut given = Self { grads: vec![None; parts.list.len()], lent: Vec::new() };
        for Item { tensor, grad, start, lent } in &gradients.items {
            let tensor = match tensor {
                Key::Name(name) => parts.index_of(name)?,
                Key::Id(id) => parts.index_of_id(*id)?,
            };
            let first = parts.of_tensors[tensor].start;
            let own = parts.of_tensor(tensor);
            let name = format_args!("the gradient of {:?}", own[0].name);
            if lent.is_some() {
                given.lent.resize(parts.list.len(), None);
                if std::mem::replace(&mut given.lent[first], lent.as_ref()).is_some() {
                    return Err(ErrorKind::Duplicate { name: name.to_string() });
                }
            }
            let Some(grad) = grad else { continue };
            let held = own[0].range.start..own[own.len() - 1].range.end;
            let range = match *start {
                Some(start) => check::range(name, start..start.saturating_add(grad.len()), held)?,
                None => {
                    check::length(name, grad.len(), "its weights", held.len()).map(|()| held)?
                }
            };
            for edge in [range.start, range.end] {
                let is_edge =
                    own.iter().any(|part| edge == part.range.start || edge == part.range.end);
                check::setting(
                    format_args!("an edge of {name}"),
                    edge as f64,
                    is_edge,
                    "an edge of a part",
                )?;
            }
            for (index, part) in (first..)
                .zip(own)
                .filter(|(_, part)| range.start <= part.range.start && part.range.end <= range.end)
            {
                let piece = match part.range == range {
                    true => Cow::Borrowed(grad),
                    false => Cow::Owned(
                        grad.view(part.range.start - range.start..part.range.end - range.start),
                    ),
                };
                if given.grads[index].replace(piece).is_some() {
                    return Err(ErrorKind::Duplicate { name: name.to_string() });
                }
            }
        }
        Ok(given)
    }
}
