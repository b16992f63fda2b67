//! Calls that must be refused, and must change nothing. Where it can, the fault comes after good input.

use std::fmt;

use anyhow::{Result, ensure};
use cubestep::{Buffer, Measurement, Optimizer, Parameter, TILE};
use fastrand::Rng;

use super::Run;
use crate::compare::equal;
use crate::programs::model::Holder;
use crate::programs::palette::pick;
use crate::programs::program::{Gradients, Route, name};
use crate::programs::rules::Needs;
use crate::programs::subject::{group_name, id_of};

/// Makes a wrong call on the first shard, and says whether it was accepted. Where this optimizer gives no
/// occasion for the call, it makes none.
type Attempt = fn(&mut Run) -> Result<bool>;

/// A wrong call, by name.
#[derive(Clone, Copy)]
pub struct Refusal(&'static str, Attempt);

/// A refusal joins the programs with a line here.
const REFUSALS: &[Refusal] = &[
    Refusal("a gradient too many", |run| step_with(run, |grads, _| grads.push(None))),
    Refusal("a gradient of another length", longer_gradient),
    Refusal("weights as their own gradient", weights_as_gradient),
    Refusal("a plain step on lent weights", step_on_lent),
    Refusal("a negative measurement", negative_measurement),
    Refusal("a name that is taken", taken_name),
    Refusal("weights that are adopted twice", adopted_twice),
    Refusal("a group that is not there", |run| add(run, Parameter::zeros("lost", 3).group("none"))),
    Refusal("a tensor that its rule cannot take", unfit_tensor),
    Refusal("no average to swap out", |run| Ok(first(run).swap_out_average().is_ok())),
    Refusal("a negative rate", |run| Ok(first(run).set_lr(&group_name(0), -1.0).is_ok())),
    Refusal("a grad_scale of NaN", |run| Ok(first(run).set_grad_scale(f64::NAN).is_ok())),
    Refusal("wrong settings", wrong_settings),
    Refusal("a write past the end", write_past_the_end),
    Refusal("a truncated checkpoint", truncated_checkpoint),
];

impl Refusal {
    pub fn draw(rng: &mut Rng) -> Self {
        pick(rng, REFUSALS)
    }

    /// Makes the call. The arrays are compared afterwards, as they are after any call.
    pub fn attempt(&self, run: &mut Run) -> Result<()> {
        let state = |optimizer: &Optimizer| -> Result<String> {
            Ok(format!(
                "{:?}",
                (optimizer.describe()?, optimizer.parts().len(), optimizer.report()?)
            ))
        };
        let before = state(first(run))?;
        ensure!(!self.1(run)?, "a call with {} is accepted", self.0);
        equal("the optimizer", state(first(run))?, before)
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

fn first<'a>(run: &'a mut Run) -> &'a mut Optimizer {
    &mut run.subject.shards[0]
}

/// Steps on good gradients that `spoil` has changed. It is given the index of the last part.
fn step_with(run: &mut Run, spoil: impl FnOnce(&mut Vec<Option<Buffer>>, usize)) -> Result<bool> {
    let mut grads = run.upload(Route::Step, &Gradients::plain(0))?.views.swap_remove(0);
    let last = grads.len().saturating_sub(1);
    spoil(&mut grads, last);
    Ok(first(run).step(&grads).is_ok())
}

fn longer_gradient(run: &mut Run) -> Result<bool> {
    let Some(len) = first(run).parts().last().map(|part| part.range().len()) else {
        return Ok(false);
    };
    let wrong = Buffer::zeros(&run.subject.device, if len > 100 { len - 1 } else { len + 1 })?;
    step_with(run, |grads, last| grads[last] = Some(wrong))
}

fn weights_as_gradient(run: &mut Run) -> Result<bool> {
    let weights = first(run).parts().last().map(|part| part.weights().clone());
    let Some(weights) = weights.filter(|weights| !weights.is_empty()) else { return Ok(false) };
    step_with(run, |grads, last| grads[last] = Some(weights))
}

fn step_on_lent(run: &mut Run) -> Result<bool> {
    let mut parts = run.subject.shards[0].parts().iter().enumerate();
    let Some((index, part)) = parts.rfind(|(_, part)| {
        run.before.tensors[&id_of(part)].member.holder == Holder::Lent && !part.range().is_empty()
    }) else {
        return Ok(false);
    };
    let grad = Buffer::filled(&run.subject.device, part.range().len(), 1f32)?;
    step_with(run, |grads, _| grads[index] = Some(grad))
}

fn negative_measurement(run: &mut Run) -> Result<bool> {
    let grads = run.upload(Route::Halves, &Gradients::plain(0))?;
    Ok(first(run).apply(&grads.views[0], Measurement(-1.0)).is_ok())
}

/// Adds a good tensor and `wrong` in one call.
fn add(run: &mut Run, wrong: Parameter) -> Result<bool> {
    Ok(first(run).add([Parameter::zeros("good", 5), wrong]).is_ok())
}

fn taken_name(run: &mut Run) -> Result<bool> {
    let taken = run.before.tensors.keys().next().map_or("good".into(), |id| name(*id));
    add(run, Parameter::zeros(&taken, 3))
}

fn adopted_twice(run: &mut Run) -> Result<bool> {
    let weights =
        first(run).parts().iter().map(|part| part.weights()).find(|view| !view.is_empty());
    let Some(weights) = weights.cloned() else { return Ok(false) };
    add(run, Parameter::adopted("again", &weights.slice(weights.len() - 1..)?))
}

fn unfit_tensor(run: &mut Run) -> Result<bool> {
    let mut accepted = false;
    for group in 0..run.groups.len() {
        let needs = run.groups[group].rule.needs();
        let group = group_name(group);
        let unfit = || Parameter::zeros("unfit", TILE).group(&group);
        for (need, parameter) in [
            (Needs::Whole, unfit().range_of(0, 2 * TILE).shape(&[2, TILE])),
            (Needs::Shape, unfit()),
            (Needs::Matrix, unfit().shape(&[TILE])),
        ] {
            accepted |= needs >= need && add(run, parameter)?;
        }
    }
    Ok(accepted)
}

fn wrong_settings(run: &mut Run) -> Result<bool> {
    let mut groups = run.groups.iter().enumerate();
    Ok(groups.any(|(index, group)| {
        let optimizer = &mut run.subject.shards[0];
        let name = group_name(index);
        group.rule.refused().iter().any(|rule| rule.set_group(optimizer, &name).is_ok())
    }))
}

fn write_past_the_end(run: &mut Run) -> Result<bool> {
    let Some(part) = first(run).parts().last().cloned() else { return Ok(false) };
    let values = vec![7.0; part.range().len() + 1];
    Ok(first(run).write(part.name(), "weights", part.range().start, &values).is_ok())
}

fn truncated_checkpoint(run: &mut Run) -> Result<bool> {
    let path = run.folder.path().join("truncated.safetensors");
    // An earlier checkpoint shows more, since loading any of it would change the state.
    match run.saved.as_ref().filter(|saved| saved.path.is_file()) {
        Some(saved) => drop(std::fs::copy(&saved.path, &path)?),
        None => run.subject.shards[0].save(&path, &Default::default())?,
    }
    let file = std::fs::File::options().write(true).open(&path)?;
    file.set_len(file.metadata()?.len() - 1)?;
    Ok(first(run).load(&path).is_ok())
}
