//! Each operation on one large tensor.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, Moments, Step};
use cubestep_tests::compare::{close, relatively_close};
use cubestep_tests::oracle::{self, Settings, Tensor};

use crate::input::{self, cpu_threads, ends, flat_shape};
use crate::timing::{Row, Table};

/// Three inputs, and two arrays that are written.
struct Arrays {
    x: [Buffer; 3],
    y: [Buffer; 2],
}

/// Times `op`, once `check` has passed on the result of one run, with the outputs zero before it.
fn time(
    pieces: &[Arrays],
    (name, bytes): (&str, usize),
    op: impl Fn(&Arrays) -> cubestep::Result<()>,
    check: impl Fn(&[Vec<f32>; 3], &[Vec<f32>; 5]) -> Result<()>,
) -> Result<Row> {
    let last = &pieces[pieces.len() - 1];
    let len = last.x[0].len();
    for range in ends(len) {
        let read = |buffer: &Buffer| buffer.slice(range.clone())?.read::<f32>();
        let ([a, b, c], [d, e]) = (&last.x, &last.y);
        last.y.iter().try_for_each(|y| y.fill(0.0f32))?;
        let before = [read(a)?, read(b)?, read(c)?];
        op(last)?;
        check(&before, &[read(a)?, read(b)?, read(c)?, read(d)?, read(e)?])?;
    }
    Row::time(
        last.x[0].device(),
        ("flat", name),
        bytes * len * pieces.len(),
        || pieces.iter().try_for_each(&op),
        || last.y[0].sync(),
    )
}

pub fn measure(device: &Device, table: &mut Table) -> Result<()> {
    let (len, buffers) = flat_shape(device);
    let piece = len / buffers;
    let pieces = (0..buffers).map(|_| {
        let (x, y) =
            (|seed| input::upload(device, seed, 0..piece), || Buffer::zeros(device, piece));
        Ok(Arrays { x: [x(0)?, x(1)?, x(2)?], y: [y()?, y()?] })
    });
    let pieces = pieces.collect::<Result<Vec<_>>>()?;

    let total = Buffer::zeros(device, 1)?;
    let want = oracle::sumsq(&input::values(0, 0..piece));
    let sumsq = |Arrays { x, .. }: &Arrays| cubestep::sumsq(&x[0], &total);
    table.push(time(&pieces, ("sumsq", 4), sumsq, |_, _| {
        relatively_close("sumsq", &total.read()?, &[want], 2e-6)
    })?);

    let divide = |Arrays { x, y }: &Arrays| cubestep::divide(&x[0], &x[1], &y[0]);
    table.push(time(&pieces, ("divide", 12), divide, |[a, b, _], [.., y, _]| {
        relatively_close("y", y, &oracle::divide(a, b), 2e-6)
    })?);

    let backward =
        |Arrays { x, y }: &Arrays| cubestep::divide_backward(&x[0], &x[1], &x[2], &y[0], &y[1]);
    table.push(time(&pieces, ("divide_backward", 20), backward, |[a, b, dy], [.., da, db]| {
        let want = oracle::divide_backward(a, b, dy);
        relatively_close("da", da, &want.0, 2e-6)?;
        relatively_close("db", db, &want.1, 2e-6)
    })?);

    for (name, decoupled) in [("adam", false), ("adamw", true)] {
        let settings = Settings { of: AdamW::new(), decoupled };
        let step = Step::number(1);
        let update = |Arrays { x, y }: &Arrays| {
            let moments = Moments::new(y[0].clone(), y[1].clone());
            match decoupled {
                true => cubestep::adamw(&settings.of, &step, &x[0], &x[1], &moments),
                false => cubestep::adam(&settings.adam(), &step, &x[0], &x[1], &moments),
            }
        };
        table.push(time(&pieces, (name, 28), update, |[weights, grad, _], [w, _, _, m, v]| {
            let mut want = Tensor::new(weights);
            want.advance(&settings, grad, 1.0);
            close("weights", w, &want.weights, 1e-6)?;
            close("exp_avg", m, &want.exp_avg, 1e-6)?;
            close("exp_avg_sq", v, &want.exp_avg_sq, 1e-6)
        })?);
    }

    drop(pieces);
    if let Some(threads) = cpu_threads(device) {
        table.push(plain_rust(device, len, threads)?);
    }
    Ok(())
}

/// AdamW in place, as a loop that the compiler vectorises.
fn plain_adamw(w: &mut [f32], g: &[f32], m: &mut [f32], v: &mut [f32]) {
    for (((w, m), v), g) in w.iter_mut().zip(m).zip(v).zip(g) {
        *m = 0.9 * *m + 0.1 * g;
        *v = 0.999 * *v + 0.001 * g * g;
        *w = *w * 0.99999 - 1.1e-3 * *m / (v.sqrt() * 1.1 + 1e-8);
    }
}

/// `adamw_run`, beside one thread that copies the three arrays which it returns and runs the plain loop on them.
pub fn host_helper(device: &Device, table: &mut Table) -> Result<()> {
    const LEN: usize = 1 << 21;
    let [w, g, m, mut v] = [0, 1, 2, 3].map(|seed| input::values(seed, 0..LEN));
    v.iter_mut().for_each(|v| *v = v.abs());
    let ours = || {
        let moments = Moments::new(&m[..], &v[..]);
        cubestep::adamw_run(device, &AdamW::new(), &Step::number(1), &w, &g, &moments)
            .map(|new| drop(std::hint::black_box(new)))
    };
    table.push(Row::time(device, ("run", "adamw_run"), 28 * LEN, ours, || anyhow::Ok(()))?);
    let plain = || {
        let mut w = w.clone();
        let mut m = m.clone();
        let mut v = v.clone();
        plain_adamw(&mut w, &g, &mut m, &mut v);
        std::hint::black_box((w, m, v));
        anyhow::Ok(())
    };
    table.push(Row::time(device, ("run", "copy_and_plain_rust"), 28 * LEN, plain, || {
        anyhow::Ok(())
    })?);
    Ok(())
}

/// A peer on the CPU: the plain loop on a thread for each core.
fn plain_rust(device: &Device, len: usize, threads: usize) -> Result<Row> {
    let [mut w, g, mut m, mut v] = [0, 1, 2, 3].map(|seed| input::values(seed, 0..len));
    v.iter_mut().for_each(|v| *v = v.abs());
    let share = len.div_ceil(threads);
    let step = || {
        std::thread::scope(|scope| {
            let written = w.chunks_mut(share).zip(m.chunks_mut(share)).zip(v.chunks_mut(share));
            for (((w, m), v), g) in written.zip(g.chunks(share)) {
                scope.spawn(move || plain_adamw(w, g, m, v));
            }
        });
        anyhow::Ok(())
    };
    let row = Row::time(device, ("flat", "adamw_in_plain_rust"), 28 * len, step, || anyhow::Ok(()));
    std::hint::black_box(w);
    row
}
