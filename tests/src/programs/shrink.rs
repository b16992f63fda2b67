//! Makes a failing program as small as it can be while it fails in the same way.

use cubestep::{DType, MomentType};

use super::program::{Call, Form, Format, Gradients, Lending, Numbers, Program, Route, Tensor};

/// The most programs that are tried.
const BUDGET: usize = 600;

/// The smallest program found that still `fails`.
pub fn shrink(mut program: Program, mut fails: impl FnMut(&Program) -> bool) -> Program {
    let mut next = 0;
    let mut improved = false;
    for _ in 0..BUDGET {
        match simpler_programs(&program).into_iter().nth(next) {
            Some(simpler) if fails(&simpler) => (program, improved) = (simpler, true),
            Some(_) => next += 1,
            None if improved => (next, improved) = (0, false),
            None => break,
        }
    }
    program
}

/// Copies of `value` with one of `edits` made to each, but for those that it leaves as they were.
fn edited<T: Clone + std::fmt::Debug>(value: &T, edits: &[&dyn Fn(&mut T)]) -> Vec<T> {
    let copies = edits.iter().map(|edit| {
        let mut copy = value.clone();
        edit(&mut copy);
        copy
    });
    copies.filter(|copy| format!("{copy:?}") != format!("{value:?}")).collect()
}

/// Copies of `list` with one item made simpler.
fn with_one_simpler<T: Clone>(list: &[T], simpler: impl Fn(&T) -> Vec<T>) -> Vec<Vec<T>> {
    let replaced = |i: usize, item| [&list[..i], &[item], &list[i + 1..]].concat();
    let each = |(i, item)| simpler(item).into_iter().map(move |item| replaced(i, item));
    list.iter().enumerate().flat_map(each).collect()
}

/// Copies of `list` with one item left out, from the last to the first, and then with one made simpler.
fn simpler_lists<T: Clone>(list: &[T], simpler: impl Fn(&T) -> Vec<T>) -> Vec<Vec<T>> {
    let shorter = (0..list.len()).rev().map(|i| [&list[..i], &list[i + 1..]].concat());
    shorter.chain(with_one_simpler(list, simpler)).collect()
}

fn simpler_programs(program: &Program) -> Vec<Program> {
    let calls = simpler_lists(&program.calls, simpler_calls).into_iter();
    let forms = simpler_forms(&program.form).into_iter();
    (calls.map(|calls| Program { calls, ..program.clone() }))
        .chain(without_last_group(program))
        .chain(forms.map(|form| Program { form, ..program.clone() }))
        .chain(program.max_bindings.map(|_| Program { max_bindings: None, ..program.clone() }))
        .collect()
}

fn without_last_group(program: &Program) -> Option<Program> {
    let (mut program, last) = (program.clone(), program.rules.len() - 1);
    program.rules.truncate(last);
    program.form.formats.truncate(last);
    for call in &mut program.calls {
        match call {
            Call::Add(tensors) if tensors.iter().any(|tensor| tensor.group == last) => return None,
            Call::SetGroup(group, _) | Call::SetLr(group, _) | Call::SetAverage(group, _)
                if *group == last =>
            {
                return None;
            }
            Call::Restart { form, .. } => form.formats.truncate(last),
            _ => {}
        }
    }
    (last > 0).then_some(program)
}

fn simpler_calls(call: &Call) -> Vec<Call> {
    fn all<T>(values: Vec<T>, call: impl Fn(T) -> Call) -> Vec<Call> {
        values.into_iter().map(call).collect()
    }
    let mut calls = match call {
        Call::Add(tensors) => all(simpler_lists(tensors, simpler_tensors), Call::Add),
        Call::Step(route, grads) => {
            all(simpler_gradients(grads), |grads| Call::Step(*route, grads))
        }
        Call::MicroBatches(route, batches) => {
            all(simpler_lists(batches, simpler_gradients), |rest| Call::MicroBatches(*route, rest))
        }
        Call::Record(grads) => all(simpler_gradients(grads), Call::Record),
        Call::Replay(numbers) => all(simpler_numbers(numbers), Call::Replay),
        Call::Restart { form, keep_weights } => {
            all(simpler_forms(form), |form| Call::Restart { form, keep_weights: *keep_weights })
        }
        _ => Vec::new(),
    };
    match call {
        Call::Step(route, grads) if *route != Route::Step => {
            calls.push(Call::Step(Route::Step, grads.clone()));
        }
        Call::MicroBatches(route, batches) => {
            calls.extend(batches.iter().map(|grads| Call::Step(*route, grads.clone())));
        }
        _ => {}
    }
    calls
}

fn simpler_tensors(tensor: &Tensor) -> Vec<Tensor> {
    edited(
        tensor,
        &[
            &|tensor| (tensor.len, tensor.matrix) = (tensor.len.min(1), None),
            &|tensor| (tensor.len, tensor.matrix) = (tensor.len / 2, None),
            &|tensor| {
                if tensor.matrix.is_some() {
                    (tensor.len, tensor.matrix) = (6, Some(&[2, 3][..]));
                }
            },
            &|tensor| tensor.group = 0,
            &|tensor| tensor.owned = true,
            &|tensor| tensor.offset = Some(0),
            &|tensor| tensor.in_f32 = false,
        ],
    )
}

fn simpler_numbers(numbers: &Numbers) -> Vec<Numbers> {
    edited(numbers, &[&|numbers| numbers.spike = None, &|numbers| numbers.size = 1.0])
}

fn simpler_gradients(gradients: &Gradients) -> Vec<Gradients> {
    edited(
        gradients,
        &[
            &|gradients| gradients.numbers.spike = None,
            &|gradients| gradients.numbers.size = 1.0,
            &|gradients| gradients.missing.clear(),
            &|gradients| gradients.offset = Some(0),
            &|gradients| gradients.apart = false,
            &|gradients| gradients.in_f32 = false,
        ],
    )
}

fn simpler_formats(format: &Format) -> Vec<Format> {
    edited(
        format,
        &[
            &|format| *format = Format::PLAIN,
            &|format| format.moments = MomentType::F32,
            &|format| format.weights = DType::F32,
            &|format| format.grad = DType::F32,
            &|format| format.f32_below = 0,
            &|format| format.average = None,
        ],
    )
}

fn simpler_forms(form: &Form) -> Vec<Form> {
    let mut forms = edited(
        form,
        &[
            &|form| form.shards = 1,
            &|form| form.empty_shards_idle = false,
            &|form| form.lending = Lending::None,
            &|form| (form.skip_nonfinite, form.max_grad_norm) = (form.judges(), None),
            &|form| (form.skip_nonfinite, form.loss_scale) = (form.judges(), None),
        ],
    );
    forms.extend(form.judges().then(|| Form {
        max_grad_norm: None,
        loss_scale: None,
        skip_nonfinite: false,
        ..form.clone()
    }));
    let formats = with_one_simpler(&form.formats, simpler_formats).into_iter();
    forms.extend(formats.map(|formats| Form { formats, ..form.clone() }));
    forms
}
