//! Packed Adam's step: layouts, visibility, limits and bad input.

use anyhow::Result;
use cubestep::packed::{Attribute, Column, Input, Layout, Rows, Settings};
use cubestep::{Buffer, Checkpoint, Device, LoadOptions, PackedAdam, SaveOptions, packed_adam_run};
use proptest::prelude::*;

use super::failures::failed_gradients;
use super::scene::{MIXED, Scene, column, lay_out, random_table, settings};
use super::{Fenced, has_graphs, smallest};
use crate::compare::{close, equal, expect, refused, relatively_close, same_bits};
use crate::data::{for_all, uniform};
use crate::oracle::Packed;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    the_callers_buffers_match_the_oracle_in_any_layout_and_at_any_offset,
    both_orders_give_the_same_bits,
    unseen_rows_keep_their_bits,
    masked_attributes_may_be_many_and_share_an_allocation,
    non_finite_and_huge_values_are_cleaned,
    an_eps_of_1e_15_works,
    no_gradient_moves_a_weight_farther_than_adam_can,
    a_callers_capture_is_refused_and_changes_nothing,
    settings_change_between_steps,
    a_scene_larger_than_one_buffer_works,
    zero_rows_are_no_error,
    bad_scenes_and_settings_are_refused,
    a_bad_step_changes_nothing,
];

fn the_callers_buffers_match_the_oracle_in_any_layout_and_at_any_offset(
    device: &Device,
) -> Result<()> {
    let shape = (prop::sample::select(&[1, 3, 59][..]), 0..3usize);
    let strategy = (
        shape,
        prop_oneof![1..70usize, 250..270usize, 4000..4200usize],
        [0..5usize, 0..5],
        any::<[bool; 2]>(),
    );
    for_all(20, strategy, |((width, kind), rows, offsets, [masked, bias_correction])| {
        let layout = [Layout::ColumnMajor, Layout::RowMajor, Layout::Pitched(width + 5)][kind];
        let shared = Packed { bias_correction, eps: 1e-3, ..Packed::DEFAULT };
        let mut buffers = Vec::new();
        let mut scene =
            Scene::new(device, shared, &[("all", width, layout)], rows, |(weights, count)| {
                buffers = vec![
                    Fenced::new(device, weights, offsets[0])?,
                    Fenced::new(device, &vec![0.0; 2 * count], offsets[1])?,
                ];
                Ok(Some([buffers[0].view.clone(), buffers[1].view.clone()]))
            })?;
        for step in 0..2 {
            let visible = |row: usize| !masked || (row + step).is_multiple_of(3);
            let mask = Buffer::from_slice(
                device,
                &(0..=rows).map(|row| visible(row + 2) as u32).collect::<Vec<_>>(),
            )?;
            scene.step(masked.then_some(&mask.slice(1..)?), visible)?;
        }
        // The padding is NaN, and must stay so.
        let want = lay_out(&scene.want, 0, width, layout, Some([f64::NAN; 3]));
        close(
            "the caller's weights",
            &buffers[0].read()?,
            &want.iter().map(|element| element[0]).collect::<Vec<_>>(),
            5e-6,
        )?;
        let want = lay_out(&scene.want, 0, width, layout, None);
        close(
            "the caller's pairs",
            &buffers[1].read()?,
            &want.iter().flat_map(|&[_, m, v]| [m, v]).collect::<Vec<_>>(),
            5e-6,
        )?;
        scene.check()
    })
}

fn both_orders_give_the_same_bits(device: &Device) -> Result<()> {
    let rows = 1001;
    let width = 59;
    let tables = [0, 1, 2].map(|seed| random_table(seed, rows, width));
    let mask: Vec<_> = (0..rows as u32).map(|row| row % 5).collect();
    let run = |layout| -> Result<Vec<f32>> {
        let [weights, grad, m] =
            tables.each_ref().map(|table| lay_out(table, 0, width, layout, None));
        let pairs: Vec<_> = m.iter().map(|&m| [m, m * m]).collect();
        let input = if layout == Layout::RowMajor { Input::row_major } else { Input::column_major };
        let input = input(rows, &weights, &grad).moments(&pairs).visible(&mask);
        let (weights, pairs) =
            packed_adam_run(device, &settings(&Packed::DEFAULT, width), 7, input)?;
        let index =
            |i: usize| if layout == Layout::RowMajor { i } else { i % width * rows + i / width };
        Ok((0..rows * width)
            .map(index)
            .flat_map(|i| [weights[i], pairs[i][0], pairs[i][1]])
            .collect())
    };
    same_bits("the row-major result", &run(Layout::RowMajor)?, &run(Layout::ColumnMajor)?)
}

fn unseen_rows_keep_their_bits(device: &Device) -> Result<()> {
    let floats = Buffer::from_slice(device, &[0.0, 1e-30, -0.0, -2.0, f32::NAN])?;
    let integers = Buffer::from_slice(device, &[0, 1, 0, 1 << 31, u32::MAX])?;
    for mask in [floats, integers] {
        let mut scene = Scene::owned(device, &MIXED, 5)?;
        scene.step(Some(&mask), |row| row != 0 && row != 2)?;
        scene.check()?;

        // Not even a NaN or a weight out of bounds is cleaned up.
        let odd = [f32::NAN, 0.0, 3e38, 0.0, 0.0];
        scene.adam.write("opacity", "weights", &odd)?;
        scene.adam.write("opacity", "exp_avg_sq", &odd)?;
        scene.step(Some(&mask), |_| false)?;
        for array in ["weights", "exp_avg_sq"] {
            let got = scene.adam.read("opacity", array)?;
            same_bits(array, &[got[0], got[2]], &[odd[0], odd[2]])?;
        }
    }
    Ok(())
}

/// With a mask, a GPU takes several attributes in one launch.
fn masked_attributes_may_be_many_and_share_an_allocation(device: &Device) -> Result<()> {
    const ROWS: usize = 700;
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k"];
    let shape = |(index, name): (usize, &'static str)| match index {
        2 => (name, 2, Layout::ColumnMajor),
        4 => (name, 3, Layout::Pitched(4)),
        _ => (name, [3, 1, 9][index % 3], Layout::RowMajor),
    };
    let shapes: Vec<_> = names.into_iter().enumerate().map(shape).collect();
    let visible = uniform(1, ROWS);
    let mask: Vec<_> = visible.iter().map(|&x| u32::from(x > 0.3)).collect();
    for is_shared in [false, true] {
        let whole = Buffer::zeros(device, 200 * ROWS)?;
        let mut used = 0;
        let mut take = |len: usize| {
            used += len + 1;
            whole.slice(used - len..used)
        };
        let mut scene = Scene::new(device, Packed::DEFAULT, &shapes, ROWS, |(weights, count)| {
            let buffers = [take(weights.len())?, take(2 * count)?];
            buffers[0].write(weights)?;
            Ok(is_shared.then_some(buffers))
        })?;
        scene.steps(1)?;
        scene.step(Some(&Buffer::from_slice(device, &mask)?), |row| visible[row] > 0.3)?;
        scene.check()?;
    }
    Ok(())
}

/// One step on one column, with every mix of `values` as the weight, gradient and moments.
fn all_mixes(device: &Device, shared: Packed, column: Column, values: &[f32]) -> Result<()> {
    let count = values.len();
    let nth = |place: u32| (0..count.pow(4)).map(move |i| values[i / count.pow(place) % count]);
    let (weights, grad): (Vec<_>, Vec<_>) = nth(0).zip(nth(1)).unzip();
    let pairs: Vec<_> = nth(2).zip(nth(3)).map(Into::into).collect();
    let input = Input::column_major(weights.len(), &weights, &grad).moments(&pairs);
    let (got, got_pairs) =
        packed_adam_run(device, &settings(&shared, 0).columns(0..1, column), 3, input)?;
    for (i, [m, v]) in pairs.into_iter().enumerate() {
        let want = shared.update(&column, 3, [weights[i], m, v].map(f64::from), grad[i]);
        let name = format!("[w, m, v] from {:?} and gradient {}", [weights[i], m, v], grad[i]);
        relatively_close(&name, &[got[i], got_pairs[i][0], got_pairs[i][1]], &want, 5e-6)?;
    }
    Ok(())
}

fn non_finite_and_huge_values_are_cleaned(device: &Device) -> Result<()> {
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, 3.0, -7e9];
    all_mixes(device, Packed::DEFAULT, Column::new().lr(0.01), &values)?;
    all_mixes(
        device,
        Packed::DEFAULT,
        Column::new().lr(1.0).min(Some(2.0)).max(Some(2.0)),
        &values,
    )?;
    let off = Packed { huge: f64::INFINITY, max_update: f64::INFINITY, ..Packed::DEFAULT };
    all_mixes(device, off, Column::new().lr(0.01).grad_clip(None).min(None).max(None), &values)?;
    all_mixes(device, Packed { eps: 0.0, ..Packed::DEFAULT }, Column::new().lr(0.01), &[0.0])
}

fn an_eps_of_1e_15_works(device: &Device) -> Result<()> {
    all_mixes(
        device,
        Packed { eps: 1e-15, ..Packed::DEFAULT },
        Column::new().lr(0.01),
        &[0.0, 1e-15, 3e-14],
    )
}

/// With the default betas, Adam's first step is the rate, and none of its first 12 steps is more
/// than 1.1 times the rate.
fn no_gradient_moves_a_weight_farther_than_adam_can(device: &Device) -> Result<()> {
    const LR: f64 = 1e-3;
    let sizes = [1e-30f32, -1e-23, 1e-19, 1.0, 1e5, -1e7, 1e12, 1e20, 1e21, -1e30, f32::MAX];
    // Each size comes at every step, at the first step alone, or at the sixth step alone.
    let grad_at = |step: usize| -> Vec<f32> {
        let rows = sizes.iter().flat_map(|&size| {
            let among_ordinary = |spike| if step == spike { size } else { 0.5 };
            [size, among_ordinary(1), among_ordinary(6)]
        });
        rows.flat_map(|grad| [grad; 2]).collect()
    };
    let rows = 3 * sizes.len();
    let start = vec![0.0; 2 * rows];
    let all_settings = [
        Settings::plain(LR),
        Settings::plain(LR).eps(0.0),
        Settings::plain(LR).eps(1e-30),
        Settings::plain(LR).huge(Some(100.0)),
        Settings::new().columns(0..2, Column::new().lr(LR).grad_clip(None)),
    ];
    for settings in &all_settings {
        let plain = Attribute::owned("a", 2, Layout::RowMajor, &start);
        for attribute in [plain.clone(), plain.second_moment_per_row()] {
            let mut adam = PackedAdam::new(device, settings, rows, [attribute])?;
            let mut before = start.clone();
            for step in 1..=12 {
                let grad = grad_at(step);
                adam.step([&Buffer::from_slice(device, &grad)?], None)?;
                let after = adam.read("a", "weights")?;
                for (index, &grad) in grad.iter().enumerate() {
                    let moved = f64::from(before[index] - after[index]) / LR;
                    // A gradient that is too large for `v` still takes Adam's first step.
                    let is_right = if step == 1 && grad.abs() >= 1.0 {
                        (moved - f64::from(grad.signum())).abs() < 1e-5
                    } else {
                        moved.abs() <= 1.1
                    };
                    expect(is_right, || {
                        format!("step {step} moved {index} by {moved} rates, under {settings:?}")
                    })?;
                }
                before = after;
            }
        }
    }
    Ok(())
}

fn a_callers_capture_is_refused_and_changes_nothing(device: &Device) -> Result<()> {
    let client = device.client();
    let mut scene = Scene::owned(device, &MIXED, 5)?;
    let grads = scene.upload(&random_table(9, 5, 11))?;
    let bytes = scene.adam.to_bytes(&SaveOptions::new())?;
    scene.steps(1)?;

    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    equal("whether the device captures", captures, has_graphs(device))?;
    if captures {
        let warm_up = scene.adam.step(&grads, None);
        client.start_capture()?;
        let outcomes = [
            warm_up,
            scene.adam.step(&grads, None),
            scene.adam.densify(&[Rows::All]),
            Checkpoint::from_bytes(&bytes)
                .and_then(|mut file| scene.adam.restore(&mut file, &LoadOptions::new()))
                .map(drop),
        ];
        let _empty_graph = client.stop_capture();
        for outcome in outcomes {
            refused(outcome, "call it outside the capture")?;
        }
    }
    scene.steps(1)?;
    equal("the step count", scene.adam.step_count(), 2)?;
    scene.check()
}

fn settings_change_between_steps(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(device, &MIXED, 300)?;
    let bounded = Column::new().lr(0.04).min(Some(0.0)).max(Some(0.1));
    scene.adam.set_columns(scene.adam.columns_of("scale")?, bounded)?;
    scene.columns[4..6].fill(bounded);
    for step in 1..=4 {
        scene.adam.set_lr(..3, 0.04 / f64::from(step))?;
        scene.columns[..3].iter_mut().for_each(|column| column.lr = 0.04 / f64::from(step));
        scene.steps(1)?;
    }
    equal(
        "the settings and the count",
        (scene.adam.columns(), scene.adam.step_count()),
        (&scene.columns[..], 4),
    )?;
    scene.check()
}

fn a_scene_larger_than_one_buffer_works(device: &Device) -> Result<()> {
    let device = smallest(device)?;
    let rows = 9001;
    let mask = Buffer::from_slice(
        &device,
        &uniform(1, rows).iter().map(|x| x.max(0.0)).collect::<Vec<_>>(),
    )?;
    let mut scene = Scene::owned(&device, &MIXED, rows)?;
    let visible = uniform(1, rows);
    scene.steps(1)?;
    scene.step(Some(&mask), |row| visible[row] > 0.0)?;
    scene.check()?;
    refused(scene.adam.weights("colour"), "the number of parts of \"colour\" is 3")?;
    refused(scene.adam.moments("opacity"), "the moments of \"opacity\" is 2")?;

    let weights = uniform(2, 3 * rows);
    let grad = uniform(3, 3 * rows);
    let input = Input::column_major(rows, &weights, &grad);
    let (got, pairs) = packed_adam_run(&device, &settings(&Packed::DEFAULT, 3), 1, input)?;
    let want = (0..3 * rows).map(|i| {
        Packed::DEFAULT.update(&column(i / rows), 1, [weights[i].into(), 0.0, 0.0], grad[i])
    });
    let (want, exp_avg): (Vec<_>, Vec<_>) = want.map(|[w, m, _]| (w, m)).unzip();
    close("the helper's weights", &got, &want, 5e-6)?;
    close(
        "the helper's exp_avg",
        &pairs.iter().map(|pair| pair[0]).collect::<Vec<_>>(),
        &exp_avg,
        5e-6,
    )
}

fn zero_rows_are_no_error(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(device, &MIXED, 0)?;
    scene.step(Some(&Buffer::zeros(device, 0)?), |_| true)?;
    scene.adam.reset_moments(..)?;
    scene.check()?;
    let result = packed_adam_run(
        device,
        &settings(&Packed::DEFAULT, 3),
        1,
        Input::column_major(0, &[], &[]),
    )?;
    equal("the helper's result", result, (vec![], vec![]))
}

fn bad_scenes_and_settings_are_refused(device: &Device) -> Result<()> {
    let six = [1.0; 6];
    let new = Settings::new;
    let run = |settings: Settings, input| packed_adam_run(device, &settings, 1, input);
    let good = Input::column_major(3, &six, &six);
    let with = |column| new().columns(0..1, column);
    refused(
        run(new(), Input::column_major(4, &six, &six)),
        "the number of weights is 6.0, but must be a multiple of the 4 rows",
    )?;
    refused(run(new(), Input::column_major(0, &six, &six)), "a multiple of the 0 rows")?;
    refused(
        run(new(), Input::column_major(3, &six, &six[1..])),
        "grad has 5 elements, weights have 6",
    )?;
    refused(run(new(), good.visible(&[1, 1])), "the mask has 2 elements, a column has 3")?;
    refused(run(new(), good.moments(&[[0.0; 2]])), "the list of pairs has 1 elements")?;
    refused(
        run(new().columns(1..3, Column::new()), good),
        "the columns with settings: 1..3 is not within 0..2",
    )?;
    refused(
        run(with(Column::new().min(Some(2.0)).max(Some(1.0))), good),
        "min is 2.0, but must be at most max, which is 1.0",
    )?;
    refused(run(with(Column::new().min(Some(f64::NAN))), good), "min is NaN")?;
    refused(run(with(Column::new().max(Some(f64::NAN))), good), "max is NaN")?;
    refused(run(with(Column::new().lr(-1.0)), good), "lr is -1")?;
    refused(run(with(Column::new().grad_clip(Some(-1.0))), good), "grad_clip is -1")?;
    refused(run(new().huge(Some(f64::NAN)), good), "huge is NaN")?;
    refused(run(new().max_update(Some(-1.0)), good), "max_update is -1")?;
    refused(run(new().betas((0.9, 1.0)), good), "beta2 is 1")?;
    refused(packed_adam_run(device, &new(), 0, good), "step is 0")?;

    let buffer = Buffer::zeros(device, 12)?;
    let build = |attributes: &[Attribute]| PackedAdam::new(device, &new(), 3, attributes.to_vec());
    let adopted = |name, columns, layout| Attribute::adopted(name, columns, layout, &buffer);
    let fits = adopted("a", 4, Layout::RowMajor);
    refused(
        build(&[adopted("a", 3, Layout::RowMajor)]),
        "\"a\" has 12 elements, a table of 3 rows of 3 has 9",
    )?;
    refused(build(&[adopted("a", 3, Layout::Pitched(5))]), "a table of 3 rows of 5 has 15")?;
    refused(build(&[adopted("a", 5, Layout::Pitched(4))]), "the pitch of \"a\" is 4")?;
    refused(build(&[adopted("a", 0, Layout::RowMajor)]), "the number of columns of \"a\" is 0")?;
    refused(build(&[adopted("a", usize::MAX, Layout::RowMajor)]), "the limit is 4096")?;
    refused(build(&[fits.clone(), fits.clone()]), "attribute \"a\" is listed twice")?;
    refused(build(&[fits.clone(), adopted("b", 4, Layout::RowMajor)]), "\"b\" overlaps \"a\"")?;
    refused(build(&[fits.moments(&buffer)]), "has 12 elements, a pair for each weight has 24")?;
    // The last row needs no padding.
    Ok(build(&[adopted("a", 2, Layout::Pitched(5))]).map(drop)?)
}

fn a_bad_step_changes_nothing(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(device, &MIXED, 5)?;
    let grads = scene.upload(&random_table(1, 5, 11))?;
    let (weights, [_, failed]) =
        (scene.adam.weights("colour")?.clone(), failed_gradients(device, 25)?);
    for (last, message) in [
        (&grads[0], "the gradient of \"colour\" has 20 elements, a table of 5 rows of 5 has 25"),
        (&weights, "the gradient of \"colour\" overlaps \"colour\""),
        (&failed, "packed_adam: the device reported"),
    ] {
        refused(scene.adam.step(grads[..3].iter().chain([last]), None), message)?;
    }
    refused(
        scene.adam.step(&grads[..3], None),
        "the list of gradients has 3 elements, the list of parts has 4",
    )?;
    refused(scene.adam.step(&grads, Some(&grads[0])), "the mask has 20 elements, a column has 5")?;
    refused(scene.adam.step(&grads, Some(&weights.slice(..5)?)), "the mask overlaps \"colour\"")?;
    refused(scene.adam.set_lr(11..12, 0.1), "set_lr: the columns: 11..12 is not within 0..11")?;
    scene.steps(1)?;
    scene.check()
}
