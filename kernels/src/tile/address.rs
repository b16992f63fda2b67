//! Memory that a kernel finds by its address, and that is none of the kernel's arguments.
//!
//! CubeCL takes such memory for no buffer, so it keeps nothing alive and tracks no failure there.

use cubecl::ir::AddressSpace;
use cubecl::ir::types::{PointerType, RuntimeArrayType};
use cubecl::prelude::*;

/// The words of a [table](crate::tile::table) that an address takes. Each has 32 of its bits, the low half first.
pub const ADDRESS_WORDS: usize = 2;

/// The address that begins at word number `index` of a table.
#[cube]
pub(super) fn address_in(table: &[u32], index: usize) -> u64 {
    // A word of the table is as wide as an index.
    let bytes = usize::size();
    let stride = comptime!(bytes / 4);
    table[stride * index] as u64 | (table[stride * (index + 1)] as u64) << 32
}

/// The allocation that begins at `address`, as a list of one slot.
pub(super) fn slot_at<E: CubePrimitive>(
    scope: &Scope,
    address: NativeExpand<u64>,
) -> SequenceExpand<Box<[E]>> {
    /// CubeCL numbers global memory by its binding, and no binding has this number.
    const UNBOUND: AddressSpace = AddressSpace::Global(usize::MAX);
    let elements = RuntimeArrayType::get(scope.ctx(), E::__expand_as_type(scope)).into();
    let pointer_type = PointerType::get(scope.ctx(), elements, UNBOUND).into();
    let pointer = operation::pointer_at(scope, address.read_value(scope), pointer_type);
    // No kernel of ours reads the length of a slot.
    let slice = cubecl::frontend::from_raw_parts::<E>(scope, pointer, 0usize.into(), 0usize.into());
    let mut slots = Sequence::<Box<[E]>>::__expand_new(scope);
    slots.__expand_push_method(scope, slice.expand.into());
    slots
}

/// Asks for the cache line of `words[index]`, and does not wait for it.
pub(super) fn prefetch(
    scope: &Scope,
    words: &NativeExpand<Box<[u32]>>,
    index: NativeExpand<usize>,
) {
    operation::prefetch(scope, words.__expand_index_method(scope, index).value(scope));
}

#[cfg(feature = "llvm")]
mod operation {
    use ::cubecl::ir::interfaces::side_effects::{MemoryEffect, MemoryEffectsOp};
    use cubecl_llvm::shared::to_llvm::prelude::*;
    use pliron::opts::dce::SideEffects;

    /// Makes a pointer of a u64.
    #[pliron_op(name = "cubestep.pointer_at", format, verifier = "succ")]
    struct PointerAtOp;

    pub fn pointer_at(scope: &Scope, address: Value, pointer_type: TypeHandle) -> Value {
        let ctx = scope.ctx_mut();
        let info = PointerAtOp::get_concrete_op_info();
        let op = Operation::new(ctx, info, vec![pointer_type], vec![address], vec![], 0);
        scope.register(&PointerAtOp { op });
        op.results(ctx)[0]
    }

    #[op_interface_impl]
    impl SideEffects for PointerAtOp {
        fn has_side_effects(&self, _ctx: &Context) -> bool {
            false
        }
    }

    #[op_interface_impl]
    impl ToLLVMDialect for PointerAtOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _operands: &OperandsInfo,
        ) -> Result<()> {
            const GENERIC: u32 = 0;
            /// On NVIDIA's cards and on AMD's.
            const GLOBAL: u32 = 1;
            let old = self.get_operation();
            let is_gpu = ctx.target().is_gpu();
            // A GPU has quicker instructions for a pointer that is known to be global.
            let own = LlvmPointerType::get(ctx, if is_gpu { GLOBAL } else { GENERIC }).into();
            let address = old.operands(ctx)[0];
            let conversion = llvm::IntToPtrOp::new(ctx, address, own);
            let mut pointer = insert(ctx, rewriter, &conversion);
            if is_gpu {
                let generic = LlvmPointerType::get(ctx, GENERIC).into();
                let cast = llvm::AddrSpaceCastOp::new(ctx, pointer, generic);
                pointer = insert(ctx, rewriter, &cast);
            }
            rewriter.replace_operation_with_values(ctx, old, vec![pointer]);
            Ok(())
        }
    }

    #[pliron_op(name = "cubestep.prefetch", format, verifier = "succ")]
    struct PrefetchOp;

    pub fn prefetch(scope: &Scope, pointer: Value) {
        let info = PrefetchOp::get_concrete_op_info();
        let op = Operation::new(scope.ctx_mut(), info, vec![], vec![pointer], vec![], 0);
        scope.register(&PrefetchOp { op });
    }

    #[op_interface_impl]
    impl MemoryEffectsOp for PrefetchOp {
        fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
            self.get_operation().operands(ctx).into_iter().map(MemoryEffect::Read).collect()
        }
    }

    #[op_interface_impl]
    impl SideEffects for PrefetchOp {
        fn has_side_effects(&self, _ctx: &Context) -> bool {
            true
        }
    }

    #[op_interface_impl]
    impl ToLLVMDialect for PrefetchOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _operands: &OperandsInfo,
        ) -> Result<()> {
            const FOR_READING: i32 = 0;
            const INTO_EVERY_CACHE: i32 = 3;
            const AS_DATA: i32 = 1;
            let old = self.get_operation();
            let mut arguments = old.operands(ctx);
            for setting in [FOR_READING, INTO_EVERY_CACHE, AS_DATA] {
                arguments.push(insert_i32_const(ctx, rewriter, setting));
            }
            let nothing = VoidType::get(ctx).into();
            let call = call_op(ctx, "llvm.prefetch.p0", nothing, arguments);
            rewriter.insert_op(ctx, &call);
            rewriter.erase_operation(ctx, old);
            Ok(())
        }
    }
}

#[cfg(not(feature = "llvm"))]
mod operation {
    use cubecl::ir::prelude::{TypeHandle, Value};
    use cubecl::prelude::Scope;

    pub fn pointer_at(_scope: &Scope, _address: Value, _pointer_type: TypeHandle) -> Value {
        unreachable!("a device that is given addresses needs the feature `llvm`")
    }

    pub fn prefetch(_scope: &Scope, _pointer: Value) {}
}
