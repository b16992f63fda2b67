//! Muon's iteration, one [round](crate::plan::rounds) after another.
//!
//! A step is `X = Z * X`, where `Z` is a polynomial of the square `R = X * X^T`. The next step's `R` is `Z * R * Z`, so a
//! run of steps can stay among the small squares, and multiply `X` once by `Q`, the product of its `Z`.

use std::mem::swap;

use cubestep_kernels::matrix::cores::multiply_on_cores;
use cubestep_kernels::matrix::plain::{multiply_plainly, tile_size};
use cubestep_kernels::matrix::product::{ProductLaunch, Turned};
use cubestep_kernels::rules::surveyed::muon::{MuonDescent, MuonUpdate, WORK_SCALE, k};
use cubestep_kernels::step::layout::factor;

use super::step::SlabStep;
use super::update::TilePass;
use crate::plan::batch::Round;
use crate::plan::limits::Work;
use crate::plan::rounds::{MatrixKind, tiling};
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Binding, Call, Launch};

/// One product, for each matrix of a round.
#[derive(Clone, Copy)]
struct Product {
    rows: usize,
    columns: usize,
    depth: usize,
    turned: Turned,
    is_symmetric: bool,
    scale: f32,
    /// The number of the triple, for the polynomial.
    triple: Option<usize>,
}

impl Product {
    /// Of two squares. They commute, so the result is symmetric, as they are.
    fn of_squares(kind: MatrixKind) -> Self {
        let (side, turned) = (kind.short_side(), Turned { left: false, right: false });
        Self {
            rows: side,
            columns: side,
            depth: side,
            turned,
            is_symmetric: true,
            scale: 1.0,
            triple: None,
        }
    }

    /// `X * X^T`, or for a tall matrix `X^T * X`.
    fn gram(kind: MatrixKind) -> Self {
        let is_tall = kind.rows > kind.columns;
        let (depth, turned) =
            (kind.rows.max(kind.columns), Turned { left: is_tall, right: is_tall });
        Self { depth, turned, scale: WORK_SCALE.recip(), ..Self::of_squares(kind) }
    }

    /// `Q * X`, or for a tall matrix `X * Q`.
    fn back(kind: MatrixKind) -> Self {
        let (MatrixKind { rows, columns, .. }, is_symmetric) = (kind, false);
        let turned = Turned { left: false, right: rows <= columns };
        Self { rows, columns, turned, is_symmetric, ..Self::of_squares(kind) }
    }

    /// The tiles of each result.
    fn tiles(&self, size: usize) -> usize {
        let (down, across) = (self.rows.div_ceil(size), self.columns.div_ceil(size));
        if self.is_symmetric { down * (down + 1) / 2 } else { down * across }
    }

    fn launch<'a>(
        self,
        step: &SlabStep<'a>,
        round: &'a Round,
        [out, left, right]: [&'a Buffer; 3],
    ) -> Launch<'a> {
        // The two operands may be one buffer. Bound twice, it needs no kernel of its own.
        let [left, right] =
            [left, right].map(|operand| Binding::planned(Access::Read, [Some(operand)]));
        let bindings = [
            Binding::updates([out]),
            left,
            right,
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        let (limits, address) = (out.device().limits(), step.batches.address);
        let factors = factor::COUNT + step.coefficients;
        let argument = move |call: &Call, tiles: usize| {
            ProductLaunch::new(
                self.rows,
                self.columns,
                self.depth,
                self.is_symmetric.into(),
                tiles,
                call.jobs(tiles * round.count),
                self.scale,
                self.triple.map_or(0, |triple| factor::COUNT + k::COUNT + 3 * triple),
                factors,
                round.first_entry,
            )
        };
        if round.kind.halves {
            let tiling = tiling(self.rows, self.columns, limits);
            let tiles = self.tiles(tiling.size);
            let shape = limits.cubes_of(tiling.units(), tiles * round.count, address);
            // SAFETY: the round was planned to fit the work memory, the result is not an operand, and the table has
            // an entry for each of the round's matrices, whose part has the triple among its factors.
            return unsafe {
                Launch::new(
                    shape,
                    bindings,
                    (self.turned, tiling),
                    move |call, [out, left, right, factors, table], (turned, tiling)| {
                        let product = argument(&call, tiles);
                        multiply_on_cores::launch_unchecked(
                            call.client,
                            call.cubes,
                            call.units,
                            call.address,
                            out.slice(),
                            left.slice(),
                            right.slice(),
                            factors.slice(),
                            table.slice(),
                            product,
                            turned,
                            tiling,
                        );
                    },
                )
            };
        }
        let vectors = limits.vectors(false);
        let tiles = self.tiles(tile_size(limits.team(vectors, Work::Product), vectors.lanes));
        let terms = [self.rows, self.columns, self.depth]
            .into_iter()
            .fold(round.count, usize::saturating_mul);
        let shape = limits.shape(vectors, Work::Product, tiles * round.count, terms / 8, address);
        // SAFETY: as above.
        unsafe {
            Launch::new(
                shape,
                bindings,
                self.turned,
                move |call, [out, left, right, factors, table], turned| {
                    let product = argument(&call, tiles);
                    multiply_plainly::launch_unchecked(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        call.lanes,
                        out.slice(),
                        left.slice(),
                        right.slice(),
                        factors.slice(),
                        table.slice(),
                        product,
                        turned,
                        call.team,
                    );
                },
            )
        }
    }
}

pub(super) fn rounds_phase<'a>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let Some((iteration, work)) = step.iteration else { return };
    for round in &step.batches.rounds[step.segments.rounds.clone()] {
        let (batches, kind) = (&step.batches.list[round.batches.clone()], round.kind);
        let ([mut x, mut next], [r, mut z, mut q, mut spare]) =
            (work.matrices.each_ref(), work.squares.each_ref());
        launches.extend(
            batches.iter().map(|batch| TilePass::update::<MuonUpdate>().into_work(step, batch, x)),
        );

        let mut multiply =
            |product: Product, buffers| launches.push(product.launch(step, round, buffers));
        let of_squares = Product::of_squares(kind);
        for run in kind.runs(iteration.steps) {
            multiply(Product::gram(kind), [r, x, x]);
            for index in run.clone() {
                let triple = Some(if iteration.has_schedule { index } else { 0 });
                multiply(Product { triple, ..of_squares }, [z, r, r]);
                if index + 1 < run.end {
                    multiply(of_squares, [spare, r, z]);
                    multiply(of_squares, [r, z, spare]);
                }
                if index == run.start {
                    swap(&mut q, &mut z);
                } else {
                    multiply(of_squares, [spare, q, z]);
                    swap(&mut q, &mut spare);
                }
            }
            multiply(
                Product::back(kind),
                if kind.rows > kind.columns { [next, x, q] } else { [next, q, x] },
            );
            swap(&mut x, &mut next);
        }
        launches.extend(
            batches
                .iter()
                .map(|batch| TilePass::update::<MuonDescent>().out_of_work(step, batch, x)),
        );
    }
}
