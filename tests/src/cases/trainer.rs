//! What a splat trainer asks of packed Adam: plain Adam, lent weights, a moment for each row, and resets.

use anyhow::Result;
use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
use cubestep::{Buffer, Checkpoint, Device, LoadOptions, PackedAdam, SaveOptions};

use super::smallest;
use crate::compare::{close, equal, refused, same_bits};
use crate::data::uniform;
use crate::oracle::widen;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    plain_adam_has_no_limits,
    a_row_may_share_one_second_moment,
    a_lent_scene_matches_plain_adam_through_gaps_resets_growth_and_a_load,
    adopted_weights_are_saved_once_they_have_moved,
    an_attribute_that_the_file_lacks_keeps_its_step_count,
    an_unchecked_row_number_gives_zeros,
    misuse_of_lent_weights_and_row_moments_is_refused,
];

const LR: f64 = 0.1;

/// One attribute under plain Adam, row-major. Each element has a `v`, which a row's elements may share.
#[derive(Clone)]
struct Want {
    width: usize,
    shares_v: bool,
    steps: i32,
    /// `[weight, m, v]`.
    elements: Vec<[f64; 3]>,
}

impl Want {
    fn new(width: usize, shares_v: bool, weights: &[f32]) -> Self {
        Self {
            width,
            shares_v,
            steps: 0,
            elements: weights.iter().map(|&w| [w.into(), 0.0, 0.0]).collect(),
        }
    }

    fn step(&mut self, grad: &[f32], visible: &[u32]) {
        self.steps += 1;
        let (grad, bias) = (widen(grad), [0.9f64, 0.999].map(|beta| 1.0 - beta.powi(self.steps)));
        let rows = self.elements.chunks_mut(self.width).zip(grad.chunks(self.width)).zip(visible);
        for ((row, grad), _) in rows.filter(|(_, seen)| **seen != 0) {
            let mean = grad.iter().map(|g| g * g).sum::<f64>() / self.width as f64;
            for ([w, m, v], g) in row.iter_mut().zip(grad) {
                *m = 0.9 * *m + 0.1 * g;
                *v = 0.999 * *v + 0.001 * if self.shares_v { mean } else { g * g };
                *w -= LR * *m / bias[0] / ((*v / bias[1]).sqrt() + 1e-8);
            }
        }
    }

    fn reset(&mut self, mask: &[u32]) {
        let rows =
            self.elements.chunks_mut(self.width).zip(mask).filter(|(_, chosen)| **chosen != 0);
        rows.flat_map(|(row, _)| row).for_each(|element| *element = [element[0], 0.0, 0.0]);
    }

    fn array(&self, index: usize) -> Vec<f64> {
        let stride = if index == 2 && self.shares_v { self.width } else { 1 };
        self.elements.iter().step_by(stride).map(|element| element[index]).collect()
    }

    fn check(&self, weights: &[f32], adam: &PackedAdam, name: &str, layout: Layout) -> Result<()> {
        let rows = adam.rows();
        let arrays =
            [weights.to_vec(), adam.read(name, "exp_avg")?, adam.read(name, "exp_avg_sq")?];
        arrays.iter().enumerate().try_for_each(|(index, got)| {
            close(
                &format!("array {index} of {name}"),
                got,
                &laid_out(&self.array(index), rows, layout),
                2e-6,
            )
        })
    }
}

/// A row-major table of `rows` rows, in `layout`.
fn laid_out<T: Copy>(table: &[T], rows: usize, layout: Layout) -> Vec<T> {
    let transposed = |index| index % rows * (table.len() / rows) + index / rows;
    (0..table.len())
        .map(|index| table[if layout == Layout::ColumnMajor { transposed(index) } else { index }])
        .collect()
}

fn mask(seed: u64, rows: usize) -> Vec<u32> {
    uniform(seed, rows).iter().map(|&x| u32::from(x > 0.0)).collect()
}

fn reload(from: &PackedAdam, to: &mut PackedAdam) -> cubestep::Result<()> {
    let bytes = from.to_bytes(&SaveOptions::new())?;
    to.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new()).map(drop)
}

fn plain_adam_has_no_limits(device: &Device) -> Result<()> {
    let settings = Settings::plain(4.0).columns(1..2, Column::plain(1e9));
    equal("the JSON", &serde_json::from_value(serde_json::to_value(&settings)?)?, &settings)?;
    let mut adam = PackedAdam::new(
        device,
        &settings,
        1,
        [Attribute::owned("a", 2, Layout::RowMajor, &[1.0, 2e9])],
    )?;
    adam.step([&Buffer::from_slice(device, &[1e10f32, -50.0])?], None)?;
    let got = [adam.read("a", "weights")?, adam.read("a", "exp_avg")?].concat();
    crate::compare::relatively_close(
        "the weights and first moments",
        &got,
        &[-3.0, 3e9, 1e9, -5.0],
        1e-6,
    )?;
    refused(PackedAdam::new(device, &Settings::plain(-1.0), 0, []), "lr is -1")
}

fn a_row_may_share_one_second_moment(device: &Device) -> Result<()> {
    // On the smallest device, the weights fit one buffer and their moments do not.
    const ROWS: usize = 3000;
    const WIDTH: usize = 5;
    for (device, layout) in
        [(device.clone(), Layout::RowMajor), (smallest(device)?, Layout::ColumnMajor)]
    {
        let (weights, settings) = (uniform(0, ROWS * WIDTH), Settings::plain(LR));
        let new = |rows, weights: &[f32]| {
            let attribute = Attribute::owned("sh", WIDTH, layout, weights).second_moment_per_row();
            PackedAdam::new(&device, &settings, rows, [attribute])
        };
        let (mut adam, mut want) =
            (new(ROWS, &laid_out(&weights, ROWS, layout))?, Want::new(WIDTH, true, &weights));
        for step in 1..5 {
            let (grad, seen) = (
                uniform(step, ROWS * WIDTH),
                if step == 1 { vec![1; ROWS] } else { mask(step, ROWS) },
            );
            let visible = (step > 1).then(|| Buffer::from_slice(&device, &seen)).transpose()?;
            adam.step(
                [&Buffer::from_slice(&device, &laid_out(&grad, ROWS, layout))?],
                visible.as_ref(),
            )?;
            want.step(&grad, &seen);
            if step == 2 {
                let floats: Vec<_> =
                    mask(9, ROWS).iter().map(|&chosen| [-0.0f32, 0.5][chosen as usize]).collect();
                adam.reset_moments_where(.., &Buffer::from_slice(&device, &floats)?)?;
                want.reset(&mask(9, ROWS));
                let saved = std::mem::replace(&mut adam, new(0, &[])?);
                reload(&saved, &mut adam)?;
            }
        }
        want.check(&adam.read("sh", "weights")?, &adam, "sh", layout)?;
    }
    Ok(())
}

fn a_lent_scene_matches_plain_adam_through_gaps_resets_growth_and_a_load(
    device: &Device,
) -> Result<()> {
    const NAMES: [&str; 3] = ["position", "sh", "opacity"];
    let new = |rows| {
        let sh = Attribute::lent("sh", 9).second_moment_per_row();
        let attributes = [Attribute::lent("position", 3), sh, Attribute::lent("opacity", 1)];
        PackedAdam::new(device, &Settings::plain(LR), rows, attributes)
    };
    let mut adam = new(700)?;
    let mut weights = [3, 9, 1].map(|width| uniform(width as u64, 700 * width));
    let mut wants =
        [0, 1, 2].map(|index| Want::new(weights[index].len() / 700, index == 1, &weights[index]));
    for step in 1..=6u64 {
        let (rows, mut pairs) = (adam.rows(), Vec::new());
        for (index, want) in wants.iter_mut().enumerate() {
            // Each attribute misses one step, and the weights are in new buffers each time.
            let grad = (step != 2 + index as u64)
                .then(|| uniform(10 * step + index as u64, rows * want.width));
            grad.iter().for_each(|grad| want.step(grad, &mask(step, rows)));
            let grad = grad.map(|grad| Buffer::from_slice(device, &grad)).transpose()?;
            pairs.push((Buffer::from_slice(device, &weights[index])?, grad));
        }
        let lent = pairs.iter().map(|(weights, grad)| Some((weights, grad.as_ref()?)));
        adam.step_lent(lent, Some(&Buffer::from_slice(device, &mask(step, rows))?))?;
        weights
            .iter_mut()
            .zip(&pairs)
            .try_for_each(|(own, pair)| pair.0.read().map(|new| *own = new))?;

        if step == 2 {
            adam.reset_moments_where(
                adam.columns_of("opacity")?,
                &Buffer::from_slice(device, &mask(0, rows))?,
            )?;
            wants[2].reset(&mask(0, rows));
        } else if step == 3 {
            let (kept, parents): (Vec<u32>, Vec<u32>) =
                ((100..700).rev().collect(), (0..300).collect());
            let (keep, spawn) =
                (Buffer::from_slice(device, &kept)?, Buffer::from_slice(device, &parents)?);
            adam.densify(&[Rows::Keep(&keep), Rows::Spawn(&spawn)])?;
            for (want, weights) in wants.iter_mut().zip(&mut weights) {
                let width = want.width;
                let picks = || {
                    kept.iter()
                        .chain(&parents)
                        .flat_map(|&row| (row as usize * width..).take(width))
                };
                *weights = picks().map(|index| weights[index]).collect();
                want.elements = picks().map(|index| want.elements[index]).collect();
                want.reset(&[vec![0; kept.len()], vec![1; parents.len()]].concat());
            }
        } else if step == 4 {
            let saved = std::mem::replace(&mut adam, new(1)?);
            reload(&saved, &mut adam)?;
            equal("the rows and the steps", (adam.rows(), adam.step_count()), (900, 4))?;
        }
    }
    (0..3).try_for_each(|index| {
        wants[index].check(&weights[index], &adam, NAMES[index], Layout::RowMajor)
    })
}

fn adopted_weights_are_saved_once_they_have_moved(device: &Device) -> Result<()> {
    let adopting = |values: &[f32]| {
        let weights = Buffer::from_slice(device, values)?;
        let attribute = Attribute::adopted("a", 1, Layout::RowMajor, &weights);
        anyhow::Ok((
            PackedAdam::new(device, &Settings::plain(LR), values.len(), [attribute])?,
            weights,
        ))
    };
    let (mut adam, _) = adopting(&[1.0, 2.0])?;
    let (mut loaded, callers) = adopting(&[8.0, 9.0])?;
    reload(&adam, &mut loaded)?;
    same_bits("weights that had not moved", &callers.read()?, &[8.0, 9.0])?;

    adam.densify(&[Rows::All])?;
    reload(&adam, &mut loaded)?;
    same_bits("weights of as many rows", &callers.read()?, &[1.0, 2.0])?;
    let (mut third, callers) = adopting(&[6.0, 7.0])?;
    reload(&loaded, &mut third)?;
    same_bits("weights of as many rows, saved again", &callers.read()?, &[1.0, 2.0])?;

    adam.densify(&[Rows::All, Rows::Zeros(1)])?;
    reload(&adam, &mut loaded)?;
    let mut owning = PackedAdam::new(
        device,
        &Settings::new(),
        0,
        [Attribute::owned("a", 1, Layout::RowMajor, &[])],
    )?;
    reload(&loaded, &mut owning)?;
    same_bits("weights of more rows, saved again", &owning.read("a", "weights")?, &[1.0, 2.0, 0.0])
}

fn an_attribute_that_the_file_lacks_keeps_its_step_count(device: &Device) -> Result<()> {
    let scene = |names: &[&str]| {
        let attributes =
            names.iter().map(|name| Attribute::owned(name, 1, Layout::RowMajor, &[0.0]));
        PackedAdam::new(device, &Settings::plain(LR), 1, attributes)
    };
    let (mut old, mut new, grad) =
        (scene(&["a"])?, scene(&["a", "b"])?, Buffer::filled(device, 1, 1.0f32)?);
    (0..9).try_for_each(|_| old.step([&grad], None))?;
    let bytes = old.to_bytes(&SaveOptions::new())?;
    new.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new().allow_missing())?;
    new.step([&grad, &grad], None)?;
    close("ten steps", &new.read("a", "weights")?, &[-10.0 * LR], 1e-5)?;
    close("a first step", &new.read("b", "weights")?, &[-LR], 1e-5)
}

fn an_unchecked_row_number_gives_zeros(device: &Device) -> Result<()> {
    let attribute = Attribute::owned("a", 1, Layout::RowMajor, &[1.0, 2.0]);
    let mut adam = PackedAdam::new(device, &Settings::new(), 2, [attribute])?;
    adam.densify_assuming_in_range(&[Rows::Keep(&Buffer::from_slice(
        device,
        &[1u32, 2, u32::MAX, 0],
    )?)])?;
    same_bits("the weights", &adam.read("a", "weights")?, &[2.0, 0.0, 0.0, 1.0])
}

fn misuse_of_lent_weights_and_row_moments_is_refused(device: &Device) -> Result<()> {
    let new = |attributes: &[Attribute]| {
        PackedAdam::new(device, &Settings::plain(LR), 2, attributes.to_vec())
    };
    let (lent, owned) =
        (Attribute::lent("a", 2), Attribute::owned("b", 2, Layout::RowMajor, &[0.0; 4]));
    refused(new(&[lent.clone(), owned.clone()]), "only one of the two is lent")?;
    let (weights, grad) = (Buffer::filled(device, 4, 1.0f32)?, Buffer::filled(device, 4, 1.0f32)?);
    refused(new(&[owned])?.step_lent([Some((&weights, &grad))], None), "is not lent")?;

    let mut adam = new(&[lent.clone(), Attribute::lent("b", 2).second_moment_per_row()])?;
    refused(adam.step([&grad, &grad], None), "which is lent")?;
    refused(adam.step_lent([Some((&weights, &grad)); 2], None), "overlaps")?;
    refused(adam.step_lent([Some((&weights, &weights)), None], None), "overlaps")?;
    refused(
        adam.step_lent([Some((&weights, &grad)), None], Some(&weights.slice(..2)?)),
        "the mask overlaps",
    )?;
    refused(adam.step_lent([Some((&weights.slice(1..)?, &grad)), None], None), "has 3 elements")?;
    refused(adam.weights("a"), "the lent attribute")?;
    refused(adam.read("a", "weights"), "the lent attribute")?;
    refused(adam.write("a", "weights", &[0.0; 4]), "the lent attribute")?;
    refused(adam.reset_moments(..3), "only some columns")?;
    refused(adam.reset_moments_where(.., &grad), "the mask has 4 elements")?;
    refused(reload(&adam, &mut new(&[lent, Attribute::lent("b", 2)])?), "exp_avg_sq")?;
    equal("the steps", adam.step_count(), 0)?;
    same_bits("the weights", &weights.read()?, &[1.0; 4])
}
