//! Applies a recipe's choices to tensors, and refuses a choice that takes none.

use std::collections::HashSet;

use super::data::{Choice, MUON, MUON_FILTERS, Recipe, RuleChoice, Setting, Split, VERSION};
use super::planned::only_decays;
use super::selector::{Selector, shape_of};
use super::tensor::{Assignment, Layer, ModelTensor};
use crate::error::{Checked, ErrorKind, Result, named};
use crate::rules::{DEFAULT_GROUP, LR, WEIGHT_DECAY};
use crate::tensor::{Axes, MatrixLayout};

/// Whether `name` is one that embeddings commonly have.
fn is_named_as_embedding(name: &str) -> bool {
    const WHOLE_PARTS: [&str; 4] = ["wte", "wpe", "shared", "relative_attention_bias"];
    // An adapter, such as `embed.lora_A.default.weight`, belongs to the layer before those parts.
    let parts = name.rsplit('.').filter(|part| !part.starts_with("lora") && *part != "default");
    parts.take(2).map(str::to_lowercase).any(|part| {
        part.contains("embed") || part.ends_with("emb") || WHOLE_PARTS.contains(&&*part)
    })
}

/// A gain of shape [1, 1, channels] is a vector in all but name, and a bias of shape
/// [experts, 1, outputs] is a stack of vectors.
fn has_matrices(shape: &[usize], layout: &MatrixLayout) -> bool {
    let first_axis = if layout.is_stack() { shape.len().saturating_sub(2) } else { 0 };
    shape[first_axis..].iter().filter(|&&len| len > 1).count() >= 2
}

impl Split {
    /// The group of `tensor`, if it is a hidden matrix.
    fn group_of(
        &self,
        tensor: &ModelTensor,
        layout: &MatrixLayout,
    ) -> Checked<Option<&'static str>> {
        let is_declared = *layout != MatrixLayout::default();
        let group = match tensor.layer {
            Layer::Linear => Some(MUON),
            Layer::Filters => Some(MUON_FILTERS),
            // A framework does not know the layers of a user's own, such as experts.
            Layer::Other if is_declared && has_matrices(shape_of(tensor)?, layout) => {
                Some(if layout.axes == Some(Axes::Filters) { MUON_FILTERS } else { MUON })
            }
            Layer::Other | Layer::TransposedFilters => None,
            Layer::Unknown => {
                // Shared experts are no embedding, whatever their name.
                let is_embedding = !layout.is_stack()
                    && layout.blocks.is_none()
                    && tensor.names().any(is_named_as_embedding);
                let is_hidden = has_matrices(shape_of(tensor)?, layout) && !is_embedding;
                is_hidden.then_some(MUON)
            }
        };
        let is_output = self.output_layer.takes(tensor)?
            || tensor.adapts.map_or(Ok(false), |weight| self.output_layer.takes(weight))?;
        Ok(group.filter(|_| !is_output))
    }
}

/// The error for `choice`, with names from all over `tensors`.
fn empty_choice(choice: String, tensors: &[ModelTensor]) -> ErrorKind {
    const SHOWN: usize = 6;
    let spread = tensors.iter().step_by(tensors.len().div_ceil(SHOWN).max(1));
    ErrorKind::EmptyChoice { choice, examples: spread.map(|tensor| tensor.name.into()).collect() }
}

fn check_selector(owner: &str, selector: &Selector, tensors: &[ModelTensor]) -> Checked {
    match selector.idle_part(tensors)? {
        Some(Selector::Path(pattern)) => {
            Err(empty_choice(format!("for the pattern {pattern:?}, {owner}"), tensors))
        }
        Some(idle) if !std::ptr::eq(idle, selector) => {
            Err(empty_choice(format!("for {idle:?}, {owner}"), tensors))
        }
        Some(_) => Err(empty_choice(owner.into(), tensors)),
        None => Ok(()),
    }
}

impl Recipe {
    /// What each of a model's `tensors` gets. It makes every check that needs no device.
    ///
    /// ```
    /// use cubestep::{AdamW, Muon, Recipe, ModelTensor};
    /// let tensors = [ModelTensor::new("hidden", &[8, 8]), ModelTensor::new("head", &[2, 8])];
    /// let recipe = Recipe::new(AdamW::new()).muon(Muon::new(), "head");
    /// let assigned = recipe.resolve(&tensors)?;
    /// assert_eq!([&assigned[0].group, &assigned[1].group], ["muon", "default"]);
    /// assert!(recipe.no_decay("haed").resolve(&tensors).is_err());
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn resolve(&self, tensors: &[ModelTensor]) -> Result<Vec<Assignment>> {
        named("init", || {
            self.plan_groups()?;
            self.check_selectors(tensors)?;
            let assigned = tensors.iter().map(|tensor| self.assignment_of(tensor));
            let assigned = assigned.collect::<Checked<Vec<_>>>()?;
            // The first version of the recipe allowed such groups, and must train as it did.
            if self.version == VERSION {
                self.check_groups_in_use(&assigned)?;
            }
            Ok(assigned)
        })
    }

    /// What one tensor gets, such as a tensor that joins in the middle of a run.
    pub fn assign(&self, tensor: &ModelTensor) -> Result<Assignment> {
        named("add", || self.assignment_of(tensor))
    }

    fn check_selectors(&self, tensors: &[ModelTensor]) -> Checked {
        for RuleChoice { name, takes, .. } in &self.groups {
            if let Some(takes) = takes {
                check_selector(&format!("group {name:?}"), takes, tensors)?;
            }
        }
        for choice in &self.choices {
            let owner = match choice.sets {
                Setting::WeightDecay(_) => "the choice of a weight decay",
                Setting::LrFactor(_) => "`scale_lr`",
                Setting::Precision(_) => "`precision_by`",
                Setting::Average(_) => "`average_by`",
                Setting::Stack => "`stacks`",
                Setting::Filters => "`filters`",
                Setting::Blocks(_) => "`blocks`",
            };
            check_selector(owner, &choice.takes, tensors)?;
        }
        let Some(split) = &self.muon else { return Ok(()) };
        let mut has_hidden_matrix = false;
        for tensor in tensors {
            has_hidden_matrix |= split.group_of(tensor, &self.layout_of(tensor)?)?.is_some();
        }
        let is_matrix = |tensor: &&ModelTensor| tensor.shape.is_some_and(|shape| shape.len() >= 2);
        let matrices: Vec<_> = tensors.iter().filter(is_matrix).copied().collect();
        check_selector(
            "the output layer of `muon`, which must have a matrix,",
            &split.output_layer,
            &matrices,
        )?;
        if !has_hidden_matrix {
            return Err(empty_choice(format!("group {MUON:?}"), tensors));
        }
        Ok(())
    }

    /// Refuses a group whose tensors have all gone to other groups.
    fn check_groups_in_use(&self, assigned: &[Assignment]) -> Checked {
        let in_use: HashSet<_> = assigned.iter().map(|own| &*own.group).collect();
        let has_lost_all = |name: &str| {
            ErrorKind::Misuse {
            cause: format!("group {name:?} takes none of the tensors, since other groups take them"),
            remedy: "a group chooses the rule, so change a rate with `scale_lr`, and a decay with `weight_decay`".into(),
        }
        };
        if self.muon.is_some() && !in_use.contains(MUON) && !in_use.contains(MUON_FILTERS) {
            return Err(has_lost_all(MUON));
        }
        let must_take = |group: &&RuleChoice| {
            let is_by_name = group.takes.as_ref().is_some_and(|takes| !takes.may_be_empty());
            is_by_name && self.decay_chosen_by(group).is_none()
        };
        match self.groups.iter().filter(must_take).find(|group| !in_use.contains(&*group.name)) {
            Some(group) => Err(has_lost_all(&group.name)),
            None => Ok(()),
        }
    }

    pub(crate) fn assignment_of(&self, tensor: &ModelTensor) -> Checked<Assignment> {
        let layout = self.layout_of(tensor)?;
        let mut assigned = match tensor.group {
            Some(group) => Assignment::to_group(group),
            None => self.rule_of(tensor, &layout)?,
        };
        assigned.layout = layout;
        let named = self.groups.iter().find(|group| group.name == assigned.group);
        if assigned.group == DEFAULT_GROUP
            || named.and_then(|own| self.decay_chosen_by(own)).is_some()
        {
            assigned.lr_factor = self.lr_factors.get(DEFAULT_GROUP).copied().unwrap_or(1.0);
        }
        assigned.lr_factor *= self.factor_of_all_names(tensor)?;
        for choice in &self.choices {
            if choice.takes.takes(tensor)? {
                match choice.sets {
                    Setting::WeightDecay(decay) => assigned.weight_decay = Some(decay),
                    Setting::Precision(precision) => assigned.precision = Some(precision),
                    Setting::Average(average) => assigned.average = Some(average),
                    Setting::LrFactor(_)
                    | Setting::Stack
                    | Setting::Filters
                    | Setting::Blocks(_) => {}
                }
            }
        }
        Ok(assigned)
    }

    /// What the framework, the recipe's choices and the tensor itself say of its matrices. Each
    /// overrides the one before.
    fn layout_of(&self, tensor: &ModelTensor) -> Checked<MatrixLayout> {
        let is_convolution = matches!(tensor.layer, Layer::Filters | Layer::TransposedFilters);
        let mut axes = is_convolution.then_some(Axes::Filters);
        let mut blocks = None;
        for Choice { takes, sets } in &self.choices {
            match sets {
                Setting::Stack if takes.takes(tensor)? => axes = Some(Axes::Stack),
                Setting::Filters if takes.takes(tensor)? => axes = Some(Axes::Filters),
                Setting::Blocks(outputs) if takes.takes(tensor)? => blocks = Some(outputs),
                _ => {}
            }
        }
        if let Some(own) = tensor.layout {
            axes = own.axes.or(axes);
            blocks = own.blocks.as_ref().or(blocks);
        }
        Ok(MatrixLayout { axes, blocks: blocks.cloned() })
    }

    /// The product of the factors whose selectors take `tensor`.
    fn factor_of(&self, tensor: &ModelTensor) -> Checked<f64> {
        let mut product = 1.0;
        for choice in &self.choices {
            if let Setting::LrFactor(factor) = choice.sets
                && choice.takes.takes(tensor)?
            {
                product *= factor;
            }
        }
        Ok(product)
    }

    /// [`factor_of`](Self::factor_of), where the factors for different names of a tied tensor do not
    /// multiply.
    fn factor_of_all_names(&self, tensor: &ModelTensor) -> Checked<f64> {
        let together = self.factor_of(tensor)?;
        if tensor.aliases.is_empty() {
            return Ok(together);
        }
        let apart = tensor
            .names()
            .map(|name| self.factor_of(&ModelTensor { name, aliases: &[], ..*tensor }));
        let apart = apart.collect::<Checked<Vec<_>>>()?;
        if apart.contains(&together) {
            return Ok(together);
        }
        let mut scaled = apart.iter().copied().filter(|&factor| factor != 1.0);
        let first = scaled.next().unwrap_or(1.0);
        if scaled.all(|factor| factor == first) {
            return Ok(first);
        }
        let names: Vec<_> = tensor.names().collect();
        Err(ErrorKind::Misuse {
            cause: format!(
                "{names:?} are one tensor, and `scale_lr` gives them the factors {apart:?}"
            ),
            remedy: "give them one factor".into(),
        })
    }

    /// The weight decay of a group that chooses nothing else.
    fn decay_chosen_by(&self, group: &RuleChoice) -> Option<f64> {
        let name = &group.name;
        let chooses_more = self.lr_factors.contains_key(name)
            || self.precisions.contains_key(name)
            || !only_decays(&group.rule, &self.rule);
        if chooses_more { None } else { group.rule.weight_decay() }
    }

    /// The group of `tensor`, and the decay that another group gives it.
    fn rule_of(&self, tensor: &ModelTensor, layout: &MatrixLayout) -> Checked<Assignment> {
        let mut takers = Vec::new();
        for group in &self.groups {
            if let Some(takes) = &group.takes
                && takes.takes(tensor)?
            {
                takers.push(group);
            }
        }
        let of_split = match &self.muon {
            Some(split) => split.group_of(tensor, layout)?,
            None => None,
        };
        let Some(&last) = takers.last() else {
            return Ok(Assignment::to_group(of_split.unwrap_or(DEFAULT_GROUP)));
        };

        // A group that only chooses the decay, and a group that leaves the decay open, both count.
        let decay = takers.iter().rev().find_map(|group| self.decay_chosen_by(group));
        let other = takers.iter().rfind(|group| self.decay_chosen_by(group).is_none());
        let leaves_decay_open = |group: &&&RuleChoice| {
            group.rule.is_same_rule(&self.rule) && group.rule.sets(WEIGHT_DECAY) == Some(false)
        };
        let (group, weight_decay) = match other.filter(leaves_decay_open) {
            Some(&group) => (group, decay),
            None => (last, None),
        };
        if of_split.is_some() {
            self.check_means_its_rule(group, tensor)?;
        }
        Ok(Assignment { weight_decay, ..Assignment::to_group(&group.name) })
    }

    /// Refuses a group that takes a hidden matrix from Muon, and may have been meant only for its rate
    /// or its decay.
    fn check_means_its_rule(&self, group: &RuleChoice, tensor: &ModelTensor) -> Checked {
        let has_rate =
            group.rule.sets(LR) == Some(true) || self.lr_factors.contains_key(&group.name);
        let has_decay = group.rule.sets(WEIGHT_DECAY) == Some(true);
        let (changed, calls) = match (has_rate, has_decay) {
            (false, false) => return Ok(()),
            _ if !group.rule.changes_only(&self.rule, &[LR, WEIGHT_DECAY]) => return Ok(()),
            (true, false) => ("rate", "`scale_lr`"),
            (false, true) => ("decay", "`weight_decay`"),
            (true, true) => ("rate and the decay", "`scale_lr` and `weight_decay`"),
        };
        Err(ErrorKind::Misuse {
            cause: format!(
                "group {:?} changes only the {changed}, but would take {:?} away from Muon",
                group.name, tensor.name
            ),
            remedy: format!(
                "call {calls} in place of the group, or add that matrix to the output layer of `muon`"
            ),
        })
    }
}
