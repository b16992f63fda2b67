//! The calls that take a step.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use cubestep::{Buffer, DType, Measurement, Optimizer, Recording};

use super::Run;
use crate::compare::{equal, refused};
use crate::programs::arena::{Arena, Item};
use crate::programs::check;
use crate::programs::model::number::Number;
use crate::programs::model::{
    Changes, Holder, Member, Values, inputs, judge, loss_scale_after_skip, norm,
};
use crate::programs::program::{Gradients, Numbers, Route};
use crate::programs::subject::{agreed, id_of};

/// A gradient, or none, for each part of each shard.
type Views = Vec<Vec<Option<Buffer>>>;

/// Gradients on the device.
pub struct Uploaded {
    values: Values,
    arena: Arena,
    pub views: Views,
}

/// The last recording, and the gradients that it reads.
pub struct Recorded {
    recording: Recording,
    grads: Uploaded,
    /// Whether tensors have been added since, or the optimizer has been replaced.
    pub is_stale: bool,
}

impl Run<'_> {
    /// The route that is nearest to `route` of those that this optimizer can take.
    fn possible(&self, route: Route) -> Route {
        let form = &self.subject.form;
        let lent = self.subject.members().filter(|member| member.holder == Holder::Lent).count();
        match route {
            _ if form.shards > 1 && form.judges() => Route::Halves,
            _ if lent > 0 && lent == self.before.tensors.len() => Route::Lend,
            Route::Lend if lent == 0 => Route::Step,
            _ => route,
        }
    }

    /// Lays out `gradients` for the tensors that `route` can step.
    pub fn upload(&self, route: Route, gradients: &Gradients) -> Result<Uploaded> {
        let form = &self.subject.form;
        let dtype = |member: &Member| match gradients.in_f32 {
            true => DType::F32,
            false => form.formats[member.tensor.group].grad,
        };
        let stepped = self.subject.members().filter(|member| {
            (member.holder == Holder::Lent) == (route == Route::Lend)
                && !gradients.missing.contains(&member.tensor.id)
        });
        let values = stepped.map(|m| (m.tensor.id, gradients.numbers.values(&m.tensor, dtype(m))));
        let values: Values = values.collect();

        let mut items = Vec::new();
        let mut places = Vec::new();
        for shard in &self.subject.shards {
            let own = shard.parts().iter().map(|part| {
                let id = id_of(part);
                let range = part.range();
                let idle =
                    |all: &&Vec<f32>| form.empty_shards_idle && range.len() < all.len().min(1);
                items.push(Item {
                    values: &values.get(&id).filter(|all| !idle(all))?[range.clone()],
                    dtype: dtype(&self.before.tensors[&id].member),
                    offset: gradients.offset,
                    pool: if gradients.apart { id % 2 } else { 0 },
                });
                Some(items.len() - 1)
            });
            places.push(own.collect::<Vec<_>>());
        }
        let arena = Arena::new(&self.subject.device, items)?;
        let view = |item: &Option<usize>| item.map(|item| arena.view(item)).transpose();
        let views =
            places.iter().map(|own| own.iter().map(view).collect()).collect::<Result<_>>()?;
        Ok(Uploaded { values, arena, views })
    }

    pub fn step(
        &mut self,
        route: Route,
        gradients: &Gradients,
        changes: &mut Changes,
    ) -> Result<()> {
        let route = self.possible(route);
        let grads = self.upload(route, gradients)?;
        self.send(route, &grads.views, &grads.values)?;
        self.expect(route, &grads.views, &grads.values, changes)?;
        grads.arena.check_untouched()
    }

    pub fn micro_batches(
        &mut self,
        route: Route,
        batches: &[Gradients],
        changes: &mut Changes,
    ) -> Result<()> {
        let route = self.possible(route);
        let batches = batches.iter().map(|gradients| self.upload(route, gradients));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        if self.slabs.is_empty() {
            let slabs = self.subject.shards.iter().map(Optimizer::gradient_slab);
            self.slabs = slabs.collect::<Result<_, _>>()?;
        }
        let ids: BTreeSet<_> = batches.iter().flat_map(|batch| batch.values.keys()).collect();
        let mut sums: Values = ids.into_iter().map(|&id| (id, Vec::new())).collect();
        let mut views = Views::new();
        for (shard, slab) in self.slabs.iter_mut().enumerate() {
            slab.zero()?;
            batches.iter().try_for_each(|batch| slab.add(&batch.views[shard]))?;
            let parts = self.subject.shards[shard].parts();
            let given =
                |part: usize| batches.iter().any(|batch| batch.views[shard][part].is_some());
            let given: Vec<_> = (0..parts.len()).map(given).collect();
            let own: Vec<_> = slab.added().into_iter().map(Option::<&Buffer>::cloned).collect();
            equal("the list of added parts", own.iter().map(Option::is_some).collect(), given)?;
            views.push(own);

            for (part, view) in parts.iter().zip(slab.views()) {
                let got = view.read_f32()?;
                let mut want = vec![Number::exactly(0.0); view.len()];
                for values in batches.iter().filter_map(|batch| batch.values.get(&id_of(part))) {
                    let terms = inputs(&values[part.range()]);
                    want = want.into_iter().zip(terms).map(|(sum, term)| sum + term).collect();
                }
                check::array("the slab", &got, &want).with_context(|| part.name().to_owned())?;
                sums.entry(id_of(part)).and_modify(|sum| sum.extend(got));
            }
        }
        self.send(route, &views, &sums)?;
        self.expect(route, &views, &sums, changes)?;
        batches.iter().try_for_each(|batch| batch.arena.check_untouched())
    }

    /// Records a step. Shards are left out, since a recording would judge each on its own.
    pub fn record(&mut self, gradients: &Gradients) -> Result<()> {
        if self.subject.shards.len() == 1 {
            let grads = self.upload(Route::Graph, gradients)?;
            let whole = &mut self.subject.shards[0];
            let report = format!("{:?}", whole.report()?);
            if grads.views[0].iter().all(Option::is_none) {
                return refused(whole.record(&grads.views[0]), "no tensor has a gradient");
            }
            let recording = whole.record(&grads.views[0])?;
            equal("the last step's report", format!("{:?}", whole.report()?), report)?;
            self.recorded = Some(Recorded { recording, grads, is_stale: false });
        }
        Ok(())
    }

    pub fn replay(&mut self, numbers: &Numbers, changes: &mut Changes) -> Result<()> {
        let Some(Recorded { recording, grads, is_stale }) = &mut self.recorded else {
            return Ok(());
        };
        let whole = &mut self.subject.shards[0];
        if *is_stale {
            return refused(whole.replay(recording), "replay");
        }
        let parts = whole.parts().iter().zip(&grads.views[0]);
        let given = parts.filter_map(|(part, view)| Some((part, view.as_ref()?.dtype())));
        for (item, (part, dtype)) in given.enumerate() {
            let values = numbers.values(&self.before.tensors[&id_of(part)].member.tensor, dtype);
            grads.arena.write(item, &values[part.range()])?;
            grads.values.insert(id_of(part), values);
        }
        whole.replay(recording)?;
        grads.arena.check_untouched()?;
        let views = grads.views.clone();
        let values = grads.values.clone();
        self.expect(Route::Graph, &views, &values, changes)
    }

    /// Steps every shard on `views`, which hold `values`.
    fn send(&mut self, route: Route, views: &Views, values: &Values) -> Result<()> {
        let mut total = Measurement::default();
        if route == Route::Halves {
            for (shard, grads) in self.subject.shards.iter_mut().zip(views) {
                total = total.merge(shard.measure(grads)?);
            }
            let want = norm(values.values().flatten(), 1.0);
            check::number("the measured norm", total.0.sqrt(), want)?;
        }
        for (shard, grads) in self.subject.shards.iter_mut().zip(views) {
            match route {
                Route::Step => shard.step(grads)?,
                Route::Halves => shard.apply(grads, total)?,
                Route::Graph if grads.iter().all(Option::is_none) => shard.step(grads)?,
                Route::Graph => {
                    let recording = shard.record(grads)?;
                    shard.replay(&recording)?;
                }
                Route::Lend => {
                    let lent = shard.parts().iter().map(|part| {
                        let whole = self.subject.views.get(&id_of(part));
                        whole.map(|whole| whole.slice(part.range())).transpose()
                    });
                    let lent = lent.collect::<Result<Vec<_>, _>>()?;
                    shard.step_lent(
                        lent.iter().zip(grads).map(|(w, g)| w.as_ref().zip(g.as_ref())),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Checks the reports of the step that has just been taken, and notes what it must have changed.
    fn expect(
        &self,
        route: Route,
        views: &Views,
        values: &Values,
        changes: &mut Changes,
    ) -> Result<()> {
        let form = &self.subject.form;
        let scale = self.before.loss_scale;
        let verdict =
            judge(form, values, self.grad_scale / f64::from(scale), route == Route::Halves);
        let skips =
            self.subject.shards.iter().zip(views).enumerate().map(|(index, (shard, views))| {
                let report = shard.report()?;
                if form.judges() {
                    let given = shard.parts().iter().zip(views).filter(|(_, view)| view.is_some());
                    let mut ids: Vec<_> = given.map(|(part, _)| id_of(part)).collect();
                    ids.dedup();
                    let own = |id| self.before.tensors[&id].member.shard(index, form.shards);
                    let grads: Vec<_> =
                        ids.into_iter().map(|id| (id, &values[&id][own(id)])).collect();
                    check::report(&report, &verdict, &grads)?;
                } else {
                    equal("the verdict", (report.norm, report.skipped), (None, false))?;
                }
                let next = if report.skipped { loss_scale_after_skip(form, scale) } else { scale };
                equal("the reported loss scale", report.loss_scale, next)?;
                Ok(report.skipped)
            });
        if agreed("skipped", skips)? {
            changes.loss_scale = Some(loss_scale_after_skip(form, scale));
            return Ok(());
        }
        for (id, held) in &self.before.tensors {
            if let Some(decay) = form.formats[held.member.tensor.group].average {
                changes.tensors.insert(*id, held.idle(decay));
            }
        }
        for (id, grad) in values {
            let held = &self.before.tensors[id];
            let group = held.member.tensor.group;
            let (group, decay) = (&self.groups[group], form.formats[group].average);
            changes.tensors.insert(*id, held.stepped(group, decay, grad, verdict.factor));
        }
        Ok(())
    }
}
