//! Packed Adam on a scene of 3 M splats with 59 columns, whole and with a tenth of its rows visible.

use anyhow::Result;
use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
use cubestep::{Buffer, Device, PackedAdam};
use cubestep_tests::compare::close;
use cubestep_tests::oracle::Packed;

use crate::input::{self, ends, flat_shape};
use crate::timing::{Row, Table};

/// The columns of positions, scales, rotations, opacities and two parts of the colours.
const WIDTHS: [usize; 6] = [3, 3, 4, 1, 3, 45];
const COLUMN: Column = Column::new().lr(1e-3);
const SHARED: Packed = Packed { eps: 1e-15, ..Packed::DEFAULT };

/// A tenth of the rows, in runs of `run`, each of which is visible by chance.
fn mask(rows: usize, run: usize) -> Vec<u32> {
    let draws = cubestep_tests::data::uniform(1, rows.div_ceil(run));
    (0..rows).map(|row| (draws[row / run] < -0.8).into()).collect()
}

fn time(
    device: &Device,
    op: &str,
    widths: &[usize],
    layout: Layout,
    visible: &[u32],
) -> Result<Row> {
    let names: Vec<_> = (0..widths.len()).map(|index| index.to_string()).collect();
    let attributes =
        names.iter().zip(widths).map(|(name, &width)| Attribute::owned(name, width, layout, &[]));
    let settings = Settings::new().eps(SHARED.eps).columns(0..59, COLUMN);
    let mut adam = PackedAdam::new(device, &settings, 0, attributes)?;
    adam.densify(&[Rows::Zeros(visible.len())])?;
    let grads = adam.parts().map(|part| {
        part.weights().write(&input::values(0, 0..part.weights().len()))?;
        input::upload(device, 1, 0..part.weights().len())
    });
    let grads = grads.collect::<Result<Vec<_>>>()?;
    let seen = visible.iter().filter(|&&flag| flag != 0).count();
    let mask = (seen < visible.len()).then(|| Buffer::from_slice(device, visible)).transpose()?;

    adam.step(&grads, mask.as_ref())?;
    let parts: Vec<_> = adam.parts().cloned().collect();
    for part in &parts {
        let rows = part.rows();
        let len = part.weights().len();
        let row_of = |i: usize| {
            rows.start
                + if layout == Layout::ColumnMajor {
                    i % rows.len()
                } else {
                    i / (len / rows.len())
                }
        };
        for range in ends(len) {
            let old =
                input::values(0, range.clone()).into_iter().zip(input::values(1, range.clone()));
            let want = old.zip(range.clone()).map(|((w, g), i)| match visible[row_of(i)] {
                0 => w.into(),
                _ => SHARED.update(&COLUMN, 1, [w.into(), 0.0, 0.0], g)[0],
            });
            close(
                "weights",
                &part.weights().slice(range)?.read()?,
                &want.collect::<Vec<_>>(),
                1e-6,
            )?;
        }
    }
    Row::time(
        device,
        ("splat", op),
        28 * 59 * seen,
        || adam.step(&grads, mask.as_ref()),
        || parts[0].weights().sync(),
    )
}

pub fn measure(device: &Device, table: &mut Table) -> Result<()> {
    // A quarter of the scene where `flat` is a quarter too.
    let rows = 3_000_000 / ((1 << 28) / flat_shape(device).0);
    let all = vec![1; rows];
    let runs = mask(rows, 1024);
    let random = mask(rows, 1);
    let cases: [(_, &[_], _, _); 7] = [
        ("step", &[59], Layout::RowMajor, &all),
        ("column_major_step", &[59], Layout::ColumnMajor, &all),
        ("separate_step", &WIDTHS, Layout::RowMajor, &all),
        ("tenth_in_runs", &[59], Layout::RowMajor, &runs),
        ("tenth_at_random", &[59], Layout::RowMajor, &random),
        ("separate_tenth_in_runs", &WIDTHS, Layout::RowMajor, &runs),
        ("separate_tenth_at_random", &WIDTHS, Layout::RowMajor, &random),
    ];
    for (op, widths, layout, visible) in cases {
        table.push(time(device, op, widths, layout, visible)?);
    }
    Ok(())
}
