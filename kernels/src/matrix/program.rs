//! Muon's iteration, as a list of products.
//!
//! A step is `X = Z * X`, where `Z` is a polynomial of the square `R = X * X^T`. The next step's `R`
//! is `Z * R * Z`. So a *run* of steps can stay among the small squares, and multiply `X` only once,
//! by `Q`, the product of the run's `Z`. A tall `X` takes the transpose of all this.

use std::mem::swap;
use std::ops::Range;

use cubecl::prelude::*;

/// The products name their buffers by number. The first two buffers hold matrices, and the other
/// four hold squares. `X` begins in buffer 0.
pub const MATRIX_BUFFERS: usize = 2;
pub const BUFFERS: usize = 6;

/// The words through which the cubes of a kernel share a program on `count` matrices: 128 bytes for
/// each buffer, as many for the next job and for alignment, and a counter for each matrix.
#[cube]
pub fn signal_words(count: usize) -> usize {
    (BUFFERS + 2) * 32 + count
}

/// All that the list of products depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub steps: usize,
    /// Whether each step has a triple of coefficients of its own.
    pub has_schedule: bool,
    /// Whether the sides differ enough that runs save arithmetic.
    pub is_oblong: bool,
    /// Whether the matrices have more rows than columns.
    pub is_tall: bool,
}

/// What a product multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `X * X^T`, or for a tall matrix `X^T * X`.
    Gram,
    /// `a * I + b * R + c * R * R`.
    Polynomial,
    /// Two squares. They commute, so their product is symmetric, as they are.
    Squares,
    /// `Q * X`, or for a tall matrix `X * Q`.
    Back,
}

/// One product of a program.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub form: Form,
    pub out: usize,
    pub left: usize,
    pub right: usize,
    /// For the polynomial, the number of its triple of coefficients.
    pub triple: usize,
}

impl Program {
    /// The steps of each run.
    ///
    /// Each step of a run enlarges the errors that rounding has left in `R`. A later run would
    /// enlarge them again, and could end in NaN, so only the last run may have three steps. A tuned
    /// schedule has steeper polynomials, which overshoot by a fifth in such a run.
    fn runs(self) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut start = 0;
        while start < self.steps {
            let len = match self.steps - start {
                _ if !self.is_oblong => 1,
                3 if !self.has_schedule => 3,
                left => left.min(2),
            };
            runs.push(start..start + len);
            start += len;
        }
        runs
    }

    pub fn instructions(self) -> Vec<Instruction> {
        let [mut x, mut next_x, r, mut z, mut q, mut spare] = [0, 1, 2, 3, 4, 5];
        let product = |form, out, left, right| Instruction { form, out, left, right, triple: 0 };
        let mut list = Vec::new();
        for run in self.runs() {
            list.push(product(Form::Gram, r, x, x));
            for step in run.clone() {
                let triple = if self.has_schedule { step } else { 0 };
                list.push(Instruction { triple, ..product(Form::Polynomial, z, r, r) });
                if step + 1 < run.end {
                    list.push(product(Form::Squares, spare, r, z));
                    list.push(product(Form::Squares, r, z, spare));
                }
                if step == run.start {
                    swap(&mut q, &mut z);
                } else {
                    list.push(product(Form::Squares, spare, q, z));
                    swap(&mut q, &mut spare);
                }
            }
            list.push(match self.is_tall {
                true => product(Form::Back, next_x, x, q),
                false => product(Form::Back, next_x, q, x),
            });
            swap(&mut x, &mut next_x);
        }
        list
    }

    /// The buffer that `X` ends in.
    pub fn result(self) -> usize {
        self.runs().len() % MATRIX_BUFFERS
    }

    /// Each instruction, as the word that [`Fetched`] takes apart.
    fn words(self) -> Vec<u32> {
        let word = |own: Instruction| {
            let fields = [own.form as usize, own.out, own.left, own.right, own.triple];
            fields.iter().rev().fold(0, |word, &field| word << 4 | field as u32)
        };
        self.instructions().into_iter().map(word).collect()
    }
}

/// An [`Instruction`], in a kernel that runs a whole program.
#[derive(CubeType, Clone, Copy)]
pub struct Fetched {
    pub word: u32,
}

#[cube]
impl Fetched {
    /// Instruction number `index` of `program`.
    pub fn at(index: u32, #[comptime] program: Program) -> Fetched {
        let words = comptime!(program.words());
        let mut word = 0u32;
        #[unroll]
        for place in 0..comptime!(words.len()) {
            word =
                select(index == comptime!(place as u32), comptime!(words[place]).runtime(), word);
        }
        Fetched { word }
    }

    pub fn is(&self, #[comptime] form: Form) -> bool {
        self.word % 16 == comptime!(form as u32)
    }

    pub fn out(&self) -> u32 {
        (self.word >> 4) % 16
    }

    pub fn left(&self) -> u32 {
        (self.word >> 8) % 16
    }

    pub fn right(&self) -> u32 {
        (self.word >> 12) % 16
    }

    pub fn triple(&self) -> u32 {
        self.word >> 16
    }
}
