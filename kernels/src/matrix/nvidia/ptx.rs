//! The instructions that CubeCL 0.11 lacks, as functions that a `#[cube]` function can call.
//!
//! An address in shared memory is a `u32`, and an address in global memory a `u64`. Only CubeCL's
//! LLVM compiler takes these functions.

#![allow(unused_variables, reason = "only the expansion of an intrinsic reads its arguments")]

use cubecl::ir::dialect::memory::StoreOp;
use cubecl::prelude::*;

use crate::number::ptx::{Effect, emit};

macro_rules! instructions {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $ty:ty),*) $(-> $out:ty)? = $text:literal;)*) => {$(
        $(#[$doc])*
        pub fn $name($($arg: $ty),*) $(-> $out)? {
            cubecl::unexpanded!()
        }

        pub mod $name {
            use super::*;

            #[allow(clippy::too_many_arguments, reason = "they are the instruction's")]
            pub fn expand(scope: &Scope, $($arg: NativeExpand<$ty>),*) $(-> NativeExpand<$out>)? {
                let types = vec![$(<$out>::__expand_as_type(scope))?];
                let operands = vec![$($arg.read_value(scope)),*];
                let results = emit(scope, $text, Effect::Plain, types, operands);
                $(NativeExpand::<$out>::from(results[0]))?
            }
        }
    )*};
}

instructions! {
    /// Starts to copy 16 bytes, of which the first `bytes` are read and the others are zeros.
    fn copy_16(to: u32, from: u64, bytes: u32) = "cp.async.cg.shared.global [$0], [$1], 16, $2;";
    /// Makes a *group* of this unit's latest such copies.
    fn end_group() = "cp.async.commit_group;";

    // The other instructions are Hopper's.

    /// Makes a barrier in 8 bytes of shared memory. A *phase* of it ends after `arrivals` arrivals.
    fn barrier_init(barrier: u32, arrivals: u32) = "mbarrier.init.shared::cta.b64 [$0], $1;";
    /// Waits for the end of the latest phase whose number has this `parity`.
    fn barrier_wait(barrier: u32, parity: u32) =
        "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }";
    fn arrive(barrier: u32) = "mbarrier.arrive.shared::cta.b64 _, [$0];";
    /// A branch among the products would make the assembler wait for each of them.
    fn arrive_if_zero(barrier: u32, value: u32) =
        "{ .reg .pred p; setp.eq.u32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }";
    /// Arrives, and makes the phase last until copies have brought `bytes`.
    fn arrive_expecting(barrier: u32, bytes: u32) =
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;";

    /// Adds 1 to a counter, and returns its old value.
    fn take_next(counter: u64) -> u32 = "atom.relaxed.gpu.global.add.u32 $0, [$1], 1;";
    /// Adds 1 to a counter. Whoever [acquires](acquire()) the new value sees this unit's earlier writes.
    fn release_one(counter: u64) = "red.release.gpu.global.add.u32 [$0], 1;";
    fn acquire(counter: u64) -> u32 = "ld.acquire.gpu.global.u32 $0, [$1];";

    /// Orders this unit's ordinary accesses to shared memory with copies and products.
    fn fence_shared() = "fence.proxy.async.shared::cta;";
    /// The same for global memory.
    fn fence_global() = "fence.proxy.async.global;";

    /// Fills in a zeroed *map* in shared memory. The map describes `count` matrices of f16 to the copy
    /// engine, which moves them in boxes of 64 by 64, swizzled in 128 bytes. Distances are in bytes.
    fn describe_stack(
        map: u32, address: u64, columns: u32, rows: u32, count: u32, row_pitch: u64, matrix_pitch: u64
    ) = "
        tensormap.replace.tile.global_address.shared::cta.b1024.b64 [$0], $1;
        tensormap.replace.tile.rank.shared::cta.b1024.b32 [$0], 2;
        tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [$0], 0, 64;
        tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [$0], 1, 64;
        tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [$0], 2, 1;
        tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [$0], 0, $2;
        tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [$0], 1, $3;
        tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [$0], 2, $4;
        tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [$0], 0, $5;
        tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [$0], 1, $6;
        tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [$0], 0, 1;
        tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [$0], 1, 1;
        tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [$0], 2, 1;
        tensormap.replace.tile.elemtype.shared::cta.b1024.b32 [$0], 6;
        tensormap.replace.tile.interleave_layout.shared::cta.b1024.b32 [$0], 0;
        tensormap.replace.tile.swizzle_mode.shared::cta.b1024.b32 [$0], 3;
        tensormap.replace.tile.fill_mode.shared::cta.b1024.b32 [$0], 0;";
    /// Copies a map to global memory. The whole plane must make the call.
    fn publish_map(to: u64, map: u32) =
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [$0], [$1], 128;";
    /// Comes before a unit's first use of a map. The empty group of copies supplies a fence that some
    /// assemblers leave out.
    fn acquire_map(map: u64) = "
        fence.proxy.tensormap::generic.acquire.gpu [$0], 128;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;";

    /// Starts to load a box, with zeros where the matrix has ended. `barrier` counts its bytes.
    fn load_box(to: u32, map: u64, column: u32, row: u32, matrix: u32, barrier: u32) =
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {$2, $3, $4}], [$5];";
    /// Starts to store as much of a box as lies within the matrix.
    fn store_box(from: u32, map: u64, column: u32, row: u32, matrix: u32) =
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$1, {$2, $3, $4}], [$0];";
    /// Waits until this unit's stores have read their boxes.
    fn wait_until_boxes_are_read() = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;";
    /// Waits until those stores have written global memory too.
    fn wait_until_boxes_are_stored() = "cp.async.bulk.wait_group 0;";

    /// Come before and after some calls of [`multiply()`], which then form a *batch*.
    fn begin_batch() = "wgmma.fence.sync.aligned;";
    fn end_batch() = "wgmma.commit_group.sync.aligned;";
    fn wait_for_all_batches_but_one() = "wgmma.wait_group.sync.aligned 1;";

    /// Stores four matrices of 8 by 8, of which a unit holds one pair each. The units give the
    /// addresses of the 32 rows.
    fn store_quarters(row: u32, a: u32, b: u32, c: u32, d: u32) =
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};";
    /// The same, but it transposes each of the four.
    fn store_quarters_turned(row: u32, a: u32, b: u32, c: u32, d: u32) =
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};";

    /// This unit's pair of the transpose of a matrix of 8 by 8.
    fn transposed_pair(pair: u32) -> u32 = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;";

    fn pair_of(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 $0, $2, $1;";
    fn low_of(pair: u32) -> f32 = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, a; }";
    fn high_of(pair: u32) -> f32 = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, b; }";
}

/// Runs `text`, whose results are the first `count` elements of `array`.
fn emit_into<E: Scalar>(
    scope: &Scope,
    text: &str,
    effect: Effect,
    array: &mut NativeExpand<Array<E>>,
    count: usize,
    others: impl IntoIterator<Item = cubecl::ir::prelude::Value>,
) {
    let mut places = Vec::new();
    let mut operands = Vec::new();
    for index in 0..count {
        let place = array.__expand_index_mut_method(scope, NativeExpand::<usize>::from(index));
        let place = place.value(scope);
        if effect == Effect::InPlace {
            operands.push(cubecl::ir::read_value(scope, place));
        }
        places.push(place);
    }
    operands.extend(others);
    let values = emit(scope, text, effect, vec![E::__expand_as_type(scope); count], operands);
    for (place, value) in places.into_iter().zip(values) {
        scope.register(&StoreOp::new(scope.ctx_mut(), place, value));
    }
}

/// The reverse of [`store_quarters()`].
#[cube]
pub fn load_quarters(quarters: &mut Array<u32>, row: u32) {
    intrinsic!(|scope| {
        let text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];";
        emit_into(scope, text, Effect::Plain, quarters, 4, [row.read_value(scope)]);
    })
}

/// Starts `sums += left * right^T` in a group of 128 units, for 64 rows, `columns` columns and 16
/// terms. The operands are [descriptors](describe_boxes()). If `keep` is 0, the old sums are left out.
#[cube]
pub fn multiply(
    sums: &mut Array<f32>,
    left: u64,
    right: u64,
    keep: u32,
    #[comptime] columns: u32,
    #[comptime] left_is_turned: bool,
    #[comptime] right_is_turned: bool,
) {
    intrinsic!(|scope| {
        let count = columns as usize / 2;
        let registers: Vec<_> = (0..count).map(|index| format!("${index}")).collect();
        let text = format!(
            "{{ .reg .pred p; setp.ne.u32 p, ${keep}, 0; \
             wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 \
             {{{registers}}}, ${left}, ${right}, p, 1, 1, {left_is_turned}, {right_is_turned}; }}",
            registers = registers.join(","),
            left = 2 * count,
            right = 2 * count + 1,
            keep = 2 * count + 2,
            left_is_turned = u8::from(left_is_turned),
            right_is_turned = u8::from(right_is_turned),
        );
        let others = [left.read_value(scope), right.read_value(scope), keep.read_value(scope)];
        emit_into(scope, &text, Effect::InPlace, sums, count, others);
    })
}

/// Waits for all batches. The sums pass through the wait, or LLVM could read them before it.
#[cube]
pub fn wait_for_sums(sums: &mut Array<f32>, #[comptime] columns: u32) {
    intrinsic!(|scope| {
        let text = "wgmma.wait_group.sync.aligned 0;";
        emit_into(scope, text, Effect::InPlace, sums, columns as usize / 2, []);
    })
}

/// The descriptor of the boxes from `address` on, for [`multiply()`].
///
/// Its fields count 16 bytes: the address, the distance between two boxes from bit 16 on, and that
/// between two sets of eight rows from bit 32 on. Bit 62 selects the swizzle of 128 bytes.
#[cube]
pub fn describe_boxes(address: u32) -> u64 {
    u64::cast_from(address >> 4) | comptime!((8192u64 / 16) << 16 | (1024 / 16) << 32 | 1 << 62)
}

/// Waits until at most `pending` of this unit's [groups](end_group()) of copies are unfinished.
#[cube]
pub fn wait_for_groups(#[comptime] pending: usize) {
    intrinsic!(|scope| {
        emit(scope, &format!("cp.async.wait_group {pending};"), Effect::Plain, vec![], vec![]);
    })
}

#[cube]
pub fn shared_address<E: CubePrimitive>(first: &E) -> u32 {
    intrinsic!(|scope| {
        let text = "{ .reg .u64 a; cvta.to.shared.u64 a, $1; cvt.u32.u64 $0, a; }";
        let types = vec![u32::__expand_as_type(scope)];
        emit(scope, text, Effect::Plain, types, vec![first.value(scope)])[0].into()
    })
}

/// The address of a buffer. CubeCL then counts the buffer as read by the kernel, and with
/// `is_written` as written too.
#[cube]
pub fn global_address<E: CubePrimitive>(first: &E, #[comptime] is_written: bool) -> u64 {
    intrinsic!(|scope| {
        let effect = if is_written { Effect::Writes } else { Effect::Plain };
        let types = vec![u64::__expand_as_type(scope)];
        emit(scope, "mov.u64 $0, $1;", effect, types, vec![first.value(scope)])[0].into()
    })
}
