//! Adding tensors, each with what the recipe chooses for it.

use super::settings::GroupList;
use super::store::{MAX_TENSORS, Parameter, Seat};
use super::{Optimizer, next_generation};
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::recipe::Recipe;
use crate::runtime::Device;

impl Recipe {
    /// An optimizer for a whole model. It refuses a choice that takes none of `parameters`.
    pub fn init<'a>(
        &self,
        device: &Device,
        parameters: impl IntoIterator<Item = Parameter<'a>>,
    ) -> Result<Optimizer> {
        let parameters = self.whole_model(parameters)?;
        let mut optimizer = Optimizer::with_recipe(device, self)?;
        optimizer.add(parameters)?;
        Ok(optimizer)
    }

    /// `parameters`, once each choice is known to take some of them.
    pub(super) fn whole_model<'a>(
        &self,
        parameters: impl IntoIterator<Item = Parameter<'a>>,
    ) -> Result<Vec<Parameter<'a>>> {
        let parameters: Vec<_> = parameters.into_iter().take(MAX_TENSORS + 1).collect();
        self.resolve(&parameters.iter().map(Parameter::info).collect::<Vec<_>>())?;
        Ok(parameters)
    }

    /// Finds a tensor its group and its row of the controls, and makes either if need be.
    pub(super) fn seat(&self, parameter: &Parameter, groups: &mut GroupList) -> Checked<Seat> {
        let chosen = match parameter.assignment {
            Some(chosen) => chosen.clone(),
            None => self.assignment_of(&parameter.info())?,
        };
        let mut index = groups.index_of(&chosen.group)?;
        if let Some(decay) = chosen.weight_decay {
            index = groups.with_decay(index, decay)?;
        }
        let group = &groups.list[index];
        let precision = group.check_precision(chosen.precision.unwrap_or(group.precision))?;
        let average = chosen.average.map(|average| group.check_average(average)).transpose()?;
        let name = format_args!("the factor on the rate of {:?}", parameter.info().name);
        let lr_factor = check::non_negative(name, chosen.lr_factor)?;
        Ok(Seat {
            row: groups.shared_row(index, lr_factor, average),
            precision,
            layout: chosen.layout,
        })
    }
}

impl Optimizer {
    /// Adds tensors, with their state as it is before a first step. You can add more tensors between
    /// steps. If the optimizer was made from a [`Recipe`], its choices apply to those tensors too.
    ///
    /// Tensors that are added in one call share slabs and launches, so add a model's tensors together.
    /// Add tied weights once.
    pub fn add<'a>(&mut self, parameters: impl IntoIterator<Item = Parameter<'a>>) -> Result<()> {
        self.change_settings("add", |optimizer| {
            optimizer.check_no_callers_capture()?;
            let parameters: Vec<_> = parameters.into_iter().take(MAX_TENSORS + 1).collect();
            let mark = optimizer.groups.mark();
            optimizer.seat_and_add(&parameters).inspect_err(|_| optimizer.groups.truncate(mark))
        })
    }

    fn seat_and_add(&mut self, parameters: &[Parameter]) -> Checked {
        let first = self.store.tensors.len();
        let count = (first + parameters.len()) as u64;
        check::at_most("the number of tensors", count, MAX_TENSORS as u64)?;
        let seats =
            parameters.iter().map(|parameter| self.recipe.seat(parameter, &mut self.groups));
        let seats = seats.collect::<Checked<Vec<_>>>()?;
        let room = self.controls.room_for(self.groups.controls())?;
        self.store.add(parameters, &seats, &self.groups, &self.options)?;

        // Nothing fails from here on.
        self.controls.move_into(room);
        self.groups.rows_of_tensors.extend(seats.iter().map(|seat| seat.row));
        let mut added = self.store.tensors[first..].iter();
        let shard = added.position(|tensor| tensor.range.len() != tensor.total);
        self.first_shard = self.first_shard.or(shard.map(|index| first + index));
        self.generation = next_generation();
        Ok(())
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn rename(&mut self, tensor: &str, name: &str) -> Result<()> {
        named("rename", || {
            let index = self.store.parts.index_of(tensor)?;
            check::name("a tensor's name", name)?;
            if self.store.parts.has(name) {
                return Err(ErrorKind::Duplicate { name: format!("tensor {name:?}") });
            }
            let name = name.into();
            self.store.parts.rename(index, &name, self.options.noise_key(&name));
            self.store.tensors[index].name = name;
            self.outdate_plans();
            Ok(())
        })
    }
}
