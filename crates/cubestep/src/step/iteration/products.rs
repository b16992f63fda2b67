//! The launch of one product, for each matrix of a stack.

use cubestep_kernels::matrix::cores::multiply_on_cores;
use cubestep_kernels::matrix::plain::multiply_plainly;
use cubestep_kernels::matrix::product::{ProductLaunch, Turned};
use cubestep_kernels::matrix::program::{Form, Instruction};
use cubestep_kernels::matrix::threads::{self, multiply_on_threads};
use cubestep_kernels::rules::surveyed::muon::WORK_SCALE;

use super::stack::Stack;
use crate::plan::limits::Work;
use crate::runtime::launch::{Access, Binding, Call, Launch, call_kernel};
use crate::step::slab::SlabOperands;

#[derive(Clone, Copy)]
struct Product<'a> {
    stack: Stack<'a>,
    instruction: Instruction,
    rows: usize,
    columns: usize,
    depth: usize,
}

pub(super) fn launch<'a>(
    step: &SlabOperands<'a>,
    stack: Stack<'a>,
    instruction: Instruction,
) -> Launch<'a> {
    let kind = stack.kind;
    let side = kind.short_side();
    let (rows, columns, depth) = match instruction.form {
        Form::Gram => (side, side, kind.long_side()),
        Form::Polynomial | Form::Squares => (side, side, side),
        Form::Back => (kind.rows, kind.columns, side),
    };
    let product = Product { stack, instruction, rows, columns, depth };
    if kind.halves {
        #[cfg(feature = "nvidia")]
        if let Some(tiling) = stack.limits().tiling_with_copies(rows, columns, depth) {
            return product.with_copies(step, tiling);
        }
        product.on_cores(step)
    } else if stack.limits().is_cpu {
        product.on_threads(step)
    } else {
        product.plainly(step)
    }
}

impl<'a> Product<'a> {
    /// A square is symmetric, so a kernel may read it in whichever way is the faster.
    fn turned(&self, squares: Turned) -> Turned {
        match (self.instruction.form, self.stack.program.is_tall) {
            (Form::Gram, is_tall) => Turned { left: is_tall, right: is_tall },
            (Form::Back, true) => Turned { left: false, ..squares },
            (Form::Back, false) => Turned { right: true, ..squares },
            (Form::Polynomial | Form::Squares, _) => squares,
        }
    }

    fn is_symmetric(&self) -> bool {
        self.instruction.form != Form::Back
    }

    /// The tiles of each result, if a tile has `size` rows and columns.
    fn tiles(&self, size: usize) -> usize {
        let down = self.rows.div_ceil(size);
        let across = self.columns.div_ceil(size);
        if self.is_symmetric() { down * (down + 1) / 2 } else { down * across }
    }

    fn jobs(&self, size: usize) -> usize {
        self.tiles(size) * self.stack.count()
    }

    fn argument(&self, call: &Call, size: usize) -> ProductLaunch {
        let form = self.instruction.form;
        ProductLaunch::new(
            self.rows,
            self.columns,
            self.depth,
            self.is_symmetric().into(),
            self.tiles(size),
            call.jobs(self.jobs(size)),
            if form == Form::Gram { WORK_SCALE.recip() } else { 1.0 },
            (form == Form::Polynomial).into(),
            self.instruction.triple,
            self.stack.owners(),
        )
    }

    fn bindings(&self, step: &SlabOperands<'a>) -> [Binding<'a>; 5] {
        let buffers = &self.stack.work.buffers;
        // The two operands may be one buffer. Bound twice, it needs no kernel of its own.
        let operand = |buffer: usize| Binding::planned(Access::Read, [Some(&buffers[buffer])]);
        [
            Binding::updates([&buffers[self.instruction.out]]),
            operand(self.instruction.left),
            operand(self.instruction.right),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ]
    }

    fn on_cores(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let limits = self.stack.limits();
        let tiling = limits.tiling_on_cores(self.rows, self.columns, self.depth);
        let shape = limits.cubes_of(tiling.units(), self.jobs(tiling.size), step.batches.address);
        let turned = self.turned(Turned { left: false, right: false });
        // SAFETY: the stack was planned to fit the work memory, the result is not an operand, and the
        // table has a record for each of the stack's tensors, whose part has the triple among its factors.
        unsafe {
            Launch::new(
                shape,
                self.bindings(step),
                (turned, tiling),
                move |call, [out, left, right, factors, table], (turned, tiling)| {
                    let product = self.argument(&call, tiling.size);
                    call_kernel!(
                        call,
                        multiply_on_cores::launch_unchecked,
                        tiling.lanes,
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
        }
    }

    #[cfg(feature = "nvidia")]
    fn with_copies(
        self,
        step: &SlabOperands<'a>,
        tiling: cubestep_kernels::matrix::cores::tiling::Tiling,
    ) -> Launch<'a> {
        use cubestep_kernels::matrix::nvidia::ampere::multiply_with_copies;

        let shape = self.stack.limits().cubes_of(
            tiling.units(),
            self.jobs(tiling.size),
            step.batches.address,
        );
        let turned = self.turned(Turned { left: false, right: false });
        // SAFETY: as in `on_cores`.
        unsafe {
            Launch::new(
                shape,
                self.bindings(step),
                (turned, tiling),
                move |call, [out, left, right, factors, table], (turned, tiling)| {
                    let product = self.argument(&call, tiling.size);
                    call_kernel!(
                        call,
                        multiply_with_copies::launch_unchecked,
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
        }
    }

    fn plainly(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let limits = self.stack.limits();
        let tiling = limits.plain_tiling(self.rows, self.columns, self.depth);
        let shape = limits.cubes_of(tiling.units(), self.jobs(tiling.size()), step.batches.address);
        let turned = self.turned(Turned { left: true, right: true });
        // SAFETY: as in `on_cores`.
        unsafe {
            Launch::new(
                shape,
                self.bindings(step),
                (turned, tiling),
                move |call, [out, left, right, factors, table], (turned, tiling)| {
                    let product = self.argument(&call, tiling.size());
                    call_kernel!(
                        call,
                        multiply_plainly::launch_unchecked,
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
        }
    }

    fn on_threads(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let limits = self.stack.limits();
        let sizes = [self.rows, self.columns, self.depth];
        let terms = sizes.into_iter().fold(self.stack.count(), usize::saturating_mul);
        // A term takes a small part of the time that a step has for an element.
        let as_elements = terms / threads::LANES;
        let jobs = self.jobs(threads::SIZE);
        let shape = limits.shape(
            limits.vectors(false),
            Work::Rows,
            jobs,
            as_elements,
            step.batches.address,
        );
        let turned = self.turned(Turned { left: false, right: true });
        let vectors = limits.vectors_in_a_patch(self.columns);
        // SAFETY: as in `on_cores`.
        unsafe {
            Launch::new(
                shape,
                self.bindings(step),
                (turned, vectors),
                move |call, [out, left, right, factors, table], (turned, vectors)| {
                    let product = self.argument(&call, threads::SIZE);
                    call_kernel!(
                        call,
                        multiply_on_threads::launch_unchecked,
                        out.slice(),
                        left.slice(),
                        right.slice(),
                        factors.slice(),
                        table.slice(),
                        product,
                        turned,
                        vectors,
                        call.team,
                    );
                },
            )
        }
    }
}
