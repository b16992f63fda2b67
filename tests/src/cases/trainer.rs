//! What a splat trainer asks of packed Adam: plain Adam, lent weights, a moment for each row, and resets.

use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicUsize, Ordering};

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
    adopted_weights_are_saved_and_restored,
    a_checkpoint_from_before_a_densification_loads_whole,
    rows_that_a_load_would_keep_must_be_in_the_files_order,
    a_file_without_weights_fits_only_a_scene_in_its_order,
    an_attribute_that_the_file_lacks_keeps_its_step_count,
    half_a_load_of_a_scene_is_neither_stepped_nor_saved,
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
        let grad = widen(grad);
        let bias = [0.9f64, 0.999].map(|beta| 1.0 - beta.powi(self.steps));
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
        let weights = uniform(0, ROWS * WIDTH);
        let settings = Settings::plain(LR);
        let new = |rows, weights: &[f32]| {
            let attribute = Attribute::owned("sh", WIDTH, layout, weights).second_moment_per_row();
            PackedAdam::new(&device, &settings, rows, [attribute])
        };
        let mut adam = new(ROWS, &laid_out(&weights, ROWS, layout))?;
        let mut want = Want::new(WIDTH, true, &weights);
        for step in 1..5 {
            let grad = uniform(step, ROWS * WIDTH);
            let seen = if step == 1 { vec![1; ROWS] } else { mask(step, ROWS) };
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
        let rows = adam.rows();
        let mut pairs = Vec::new();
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
            let keep = Buffer::from_slice(device, &kept)?;
            let spawn = Buffer::from_slice(device, &parents)?;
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

/// A scene of one adopted column, and the caller's buffer.
fn adopting(device: &Device, values: &[f32]) -> Result<(PackedAdam, Buffer)> {
    let weights = Buffer::from_slice(device, values)?;
    let attribute = Attribute::adopted("a", 1, Layout::RowMajor, &weights);
    Ok((PackedAdam::new(device, &Settings::plain(LR), values.len(), [attribute])?, weights))
}

fn restore(adam: &mut PackedAdam, bytes: &[u8], options: &LoadOptions) -> cubestep::Result<()> {
    adam.restore(&mut Checkpoint::from_bytes(bytes)?, options).map(drop)
}

fn keep_rows(adam: &mut PackedAdam, device: &Device, rows: &[u32]) -> cubestep::Result<()> {
    adam.densify(&[Rows::Keep(&Buffer::from_slice(device, rows)?)])
}

fn a_checkpoint_from_before_a_densification_loads_whole(device: &Device) -> Result<()> {
    let state = |adam: &PackedAdam| -> Result<_> {
        Ok([adam.read("a", "weights")?, adam.read("a", "exp_avg")?].concat())
    };
    let (mut adam, _) = adopting(device, &[1.0, 2.0])?;
    adam.step([&Buffer::from_slice(device, &[10.0f32, -20.0])?], None)?;
    let saved = state(&adam)?;
    let bytes = adam.to_bytes(&SaveOptions::new())?;
    for rows in [&[1, 0][..], &[1, 1, 0]] {
        keep_rows(&mut adam, device, rows)?;
        restore(&mut adam, &bytes, &LoadOptions::new())?;
        same_bits("the scene that went back", &state(&adam)?, &saved)?;
    }

    let (mut reordered, callers) = adopting(device, &[2.5, 0.5])?;
    restore(&mut reordered, &bytes, &LoadOptions::new())?;
    same_bits("a new scene in another order", &state(&reordered)?, &saved)?;
    same_bits("the caller's buffer", &callers.read()?, &saved[..2])
}

fn rows_that_a_load_would_keep_must_be_in_the_files_order(device: &Device) -> Result<()> {
    const REFUSAL: &str = "another order of splats";
    let keep_weights = LoadOptions::new().keep_weights();
    let (mut adam, _) = adopting(device, &[1.0, 2.0])?;
    adam.write("a", "exp_avg", &[3.0, 4.0])?;
    let before = adam.to_bytes(&SaveOptions::new())?;
    keep_rows(&mut adam, device, &[1, 0])?;
    let after = adam.to_bytes(&SaveOptions::new())?;
    refused(restore(&mut adam, &before, &keep_weights), REFUSAL)?;
    same_bits("the moments", &adam.read("a", "exp_avg")?, &[4.0, 3.0])?;
    restore(&mut adam, &after, &keep_weights)?;

    // A load passes the order on, and another densification from there gives another order.
    let (mut resumed, _) = adopting(device, &[1.0, 2.0])?;
    restore(&mut resumed, &before, &keep_weights)?;
    refused(restore(&mut resumed, &after, &keep_weights), REFUSAL)?;
    keep_rows(&mut resumed, device, &[0, 0])?;
    refused(restore(&mut resumed, &after, &keep_weights), REFUSAL)?;

    let attributes =
        ["a", "b"].map(|name| Attribute::owned(name, 1, Layout::RowMajor, &[1.0, 2.0]));
    let mut wider = PackedAdam::new(device, &Settings::plain(LR), 2, attributes)?;
    keep_rows(&mut wider, device, &[1, 0])?;
    refused(restore(&mut wider, &before, &LoadOptions::new().allow_missing()), "rows of \"b\"")
}

fn a_file_without_weights_fits_only_a_scene_in_its_order(device: &Device) -> Result<()> {
    // The first release saved adopted weights as lent weights are saved: not at all.
    let mut lent = PackedAdam::new(device, &Settings::plain(LR), 2, [Attribute::lent("a", 1)])?;
    lent.write("a", "exp_avg", &[3.0, 4.0])?;
    let bytes = &lent.to_bytes(&SaveOptions::new())?;
    let (mut adam, callers) = adopting(device, &[8.0, 9.0])?;
    restore(&mut adam, bytes, &LoadOptions::new())?;
    same_bits("the weights", &callers.read()?, &[8.0, 9.0])?;
    same_bits("the moments", &adam.read("a", "exp_avg")?, &[3.0, 4.0])?;
    keep_rows(&mut adam, device, &[1, 0])?;
    refused(restore(&mut adam, bytes, &LoadOptions::new()), "another order of splats")
}

fn adopted_weights_are_saved_and_restored(device: &Device) -> Result<()> {
    let adopting = |values: &[f32]| adopting(device, values);
    let (mut adam, _) = adopting(&[1.0, 2.0])?;
    let (mut loaded, callers) = adopting(&[8.0, 9.0])?;
    reload(&adam, &mut loaded)?;
    same_bits("weights that had not moved", &callers.read()?, &[1.0, 2.0])?;
    callers.write(&[8.0f32, 9.0])?;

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
    let mut old = scene(&["a"])?;
    let mut new = scene(&["a", "b"])?;
    let grad = Buffer::filled(device, 1, 1.0f32)?;
    (0..9).try_for_each(|_| old.step([&grad], None))?;
    let bytes = old.to_bytes(&SaveOptions::new())?;
    new.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new().allow_missing())?;
    new.step([&grad, &grad], None)?;
    close("ten steps", &new.read("a", "weights")?, &[-10.0 * LR], 1e-5)?;
    close("a first step", &new.read("b", "weights")?, &[-LR], 1e-5)
}

/// A reader that fails once it has given `left` bytes.
struct Failing<'a> {
    bytes: Cursor<&'a [u8]>,
    left: &'a AtomicUsize,
}

impl Read for Failing<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.bytes.read(out)?;
        if self.left.fetch_sub(len, Ordering::Relaxed) < len {
            return Err(io::Error::other("stale"));
        }
        Ok(len)
    }
}

impl Seek for Failing<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
}

fn half_a_load_of_a_scene_is_neither_stepped_nor_saved(device: &Device) -> Result<()> {
    const ROWS: usize = 1000;
    const REFUSAL: &str = "a load did not finish";
    let bytes = adopting(device, &[7.0; ROWS])?.0.to_bytes(&SaveOptions::new())?;
    let (mut adam, callers) = adopting(device, &[0.0; ROWS])?;
    let grad = Buffer::zeros(device, ROWS)?;

    let left = AtomicUsize::new(usize::MAX);
    let mut checkpoint =
        Checkpoint::from_reader(Failing { bytes: Cursor::new(&bytes), left: &left })?;
    checkpoint.verify()?;
    // That is the first of the three arrays, and half of the second.
    left.store(6 * ROWS, Ordering::Relaxed);
    refused(adam.restore(&mut checkpoint, &LoadOptions::new()), "stale")?;
    refused(adam.step([&grad], None), REFUSAL)?;
    refused(adam.densify(&[Rows::All]), REFUSAL)?;
    refused(adam.to_bytes(&SaveOptions::new()), REFUSAL)?;

    restore(&mut adam, &bytes, &LoadOptions::new())?;
    adam.step([&grad], None)?;
    same_bits("the weights", &callers.read()?, &[7.0; ROWS])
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
    let lent = Attribute::lent("a", 2);
    let owned = Attribute::owned("b", 2, Layout::RowMajor, &[0.0; 4]);
    refused(new(&[lent.clone(), owned.clone()]), "only one of the two is lent")?;
    let weights = Buffer::filled(device, 4, 1.0f32)?;
    let grad = Buffer::filled(device, 4, 1.0f32)?;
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
