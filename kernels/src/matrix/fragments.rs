//! *Fragments* of 16 by 16, which a plane multiplies with one matrix instruction.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// Every side of a matrix in f16 is a multiple of this, so 16 bytes lie either within it or outside it.
pub const LANES: usize = 8;
/// The units in a plane.
pub const PLANE: usize = 32;
pub const FRAGMENT: usize = 16;

pub type Halves = Vector<f16, Const<LANES>>;
pub type Singles = Vector<f32, Const<4>>;
pub type Sums = Vector<f32, Const<LANES>>;

/// The fragment whose first vector is `data[first]`, with `pitch` vectors in each stored row.
#[cube]
pub(super) fn fragment_at<N: Size>(
    data: &[Vector<f16, N>],
    first: usize,
    #[comptime] pitch: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] is_transposed: bool,
) -> Matrix<f16> {
    let lanes = N::value();
    let layout =
        comptime!(if is_transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    // SAFETY: the load that follows writes all of the fragment.
    let mut fragment =
        unsafe { Matrix::<f16>::uninitialized(ident, FRAGMENT, FRAGMENT, FRAGMENT, layout) };
    let source = &data[first..first + comptime!((FRAGMENT - 1) * pitch + FRAGMENT / lanes)];
    cmma::load(&mut fragment, source, comptime!((pitch * lanes) as u32));
    fragment
}

/// `count` fragments of sums, which begin as 0.
#[cube]
pub(super) fn zero_sums(#[comptime] count: usize) -> Sequence<Matrix<f32>> {
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..count {
        sums.push(Matrix::<f32>::from_value(
            MatrixIdent::Accumulator,
            FRAGMENT,
            FRAGMENT,
            FRAGMENT,
            MatrixLayout::Undefined,
            0.0,
        ));
    }
    sums
}

/// The vectors of `exchange` that each plane has.
const EXCHANGED: usize = FRAGMENT * FRAGMENT / 4;

/// Half a row of `sums` in `layout`, for each unit of a plane in turn. The sums pass through this
/// plane's piece of `exchange`, since only the hardware knows which unit holds which sum.
#[cube]
pub(super) fn sums_of_unit(
    exchange: &mut [Singles],
    sums: &Matrix<f32>,
    #[comptime] layout: MatrixLayout,
) -> Sums {
    let unit = UNIT_POS as usize;
    let first = unit / PLANE * EXCHANGED;
    cmma::store(&mut exchange[first..first + EXCHANGED], sums, comptime!(FRAGMENT as u32), layout);
    sync_plane();
    let low = exchange[2 * unit];
    let high = exchange[2 * unit + 1];
    sync_plane();
    let mut value = Sums::zeroed();
    #[unroll]
    for lane in 0..4usize {
        value.insert(lane, low.extract(lane));
        value.insert(comptime!(lane + 4), high.extract(lane));
    }
    value
}

/// The reverse of [`sums_of_unit()`], in row-major order.
#[cube]
pub(super) fn set_sums(exchange: &mut [Singles], sums: &mut Matrix<f32>, value: Sums) {
    let unit = UNIT_POS as usize;
    #[unroll]
    for half in 0..2usize {
        let mut part = Singles::zeroed();
        #[unroll]
        for lane in 0..4usize {
            part.insert(lane, value.extract(comptime!(4 * half + lane)));
        }
        exchange[2 * unit + half] = part;
    }
    sync_plane();
    let first = unit / PLANE * EXCHANGED;
    let source = &exchange[first..first + EXCHANGED];
    cmma::load_with_layout(sums, source, comptime!(FRAGMENT as u32), MatrixLayout::RowMajor);
    sync_plane();
}
