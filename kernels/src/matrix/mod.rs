//! Muon's iteration, on a *stack*: some matrices of one shape, one after another in memory.
//!
//! [`program`] lists the iteration's products. Each has the form
//!
//! ```text
//! out = scale * (A * B + of_left * A + of_diagonal * I)
//! ```
//!
//! and is summed in f32. Where the result is symmetric, only its lower triangle is computed, and
//! then mirrored. That holds for every element: a square that is symmetric only up to rounding makes
//! the iteration's error ten times as large. The other modules are ways to compute those products:
//!
//! | Module | Numbers | For | A launch runs |
//! |---|---|---|---|
//! | `nvidia::hopper` | f16 | NVIDIA's H100 and H200 | the whole program |
//! | [`resident`] | f16 | matrices with a short side, on any matrix instructions | the whole program |
//! | `nvidia::ampere` | f16 | NVIDIA's other cards, from the A100 on | one product |
//! | [`cores`] | f16 | any matrix instructions | one product |
//! | [`plain`] | f32 | any GPU | one product |
//! | [`threads`] | f32 | the CPU | one product |
//!
//! [`staged`] makes stacks of those tensors that are not stacks as they lie in memory.

pub mod cores;
pub mod fragments;
#[cfg(feature = "nvidia")]
pub mod nvidia;
pub mod plain;
pub mod product;
pub mod program;
pub mod resident;
pub mod staged;
pub mod threads;
