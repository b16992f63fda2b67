//! One operation of CubeCL's IR, which becomes inline assembly in LLVM.

use ::cubecl::ir::interfaces::side_effects::{MemoryEffect, MemoryEffectsOp};
use cubecl_llvm::shared::to_llvm::prelude::*;
use pliron::builtin::attributes::{StringAttr, UnitAttr};
use pliron::opts::dce::SideEffects;
use pliron_llvm::llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr};
use pliron_llvm::types::{StructLayout, StructType};

/// In the text, `$0`, `$1` and so on are the results and then the operands. Unless its effect is
/// [`Effect::None`], it stays in order with every other such operation, and with every access to memory.
#[pliron_op(
    name = "cubestep.ptx",
    format,
    verifier = "succ",
    attributes = (ptx_text: StringAttr, ptx_pure: UnitAttr, ptx_writes: UnitAttr, ptx_in_place: UnitAttr)
)]
struct PtxOp;

/// What an operation does beside giving its results.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// Nothing, so a compiler may move it or drop it.
    None,
    /// It may work in shared memory, and read what an operand points to.
    Plain,
    /// It may also write there.
    Writes,
    /// Each result has the register of the operand in the same position.
    InPlace,
}

pub fn emit(
    scope: &Scope,
    text: &str,
    effect: Effect,
    types: Vec<TypeHandle>,
    operands: Vec<Value>,
) -> Vec<Value> {
    let ctx = scope.ctx_mut();
    let op = Operation::new(ctx, PtxOp::get_concrete_op_info(), types, operands, vec![], 0);
    let op = PtxOp { op };
    op.set_attr_ptx_text(ctx, StringAttr::new(text.into()));
    match effect {
        Effect::None => op.set_attr_ptx_pure(ctx, UnitAttr::new()),
        Effect::Plain => {}
        Effect::Writes => op.set_attr_ptx_writes(ctx, UnitAttr::new()),
        Effect::InPlace => op.set_attr_ptx_in_place(ctx, UnitAttr::new()),
    }
    scope.register(&op);
    op.get_operation().results(ctx)
}

#[op_interface_impl]
impl SideEffects for PtxOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        self.get_attr_ptx_pure(ctx).is_none()
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for PtxOp {
    /// All of shared memory, and whatever an operand points to. `WriteAll` would mark every buffer of
    /// the kernel as written.
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        if !self.has_side_effects(ctx) {
            return Vec::new();
        }
        let mut effects = vec![
            MemoryEffect::ReadAllInSpace(AddressSpace::Shared),
            MemoryEffect::WriteAllInSpace(AddressSpace::Shared),
        ];
        for operand in self.get_operation().operands(ctx) {
            if operand.is_ptr(ctx) {
                effects.push(MemoryEffect::Read(operand));
                effects.extend(self.get_attr_ptx_writes(ctx).map(|_| MemoryEffect::Write(operand)));
            }
        }
        effects
    }
}

/// LLVM's letter for the registers that hold `ty`, which is f32, a pointer, u32 or u64.
fn register_class(ctx: &Context, ty: TypeHandle) -> &'static str {
    let ty = cube_type_to_llvm(ctx, ty).deref(ctx);
    match ty.downcast_ref::<IntegerType>().map(IntegerType::width) {
        Some(32) => "r",
        None if ty.is::<FP32Type>() => "f",
        _ => "l",
    }
}

#[op_interface_impl]
impl ToLLVMDialect for PtxOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _operands: &OperandsInfo,
    ) -> Result<()> {
        let old = self.get_operation();
        let operands = old.operands(ctx);
        let types = old.results(ctx).into_iter().map(|result| result.get_type(ctx));
        let types: Vec<_> = types.map(|ty| cube_type_to_llvm(ctx, ty)).collect();

        let tied = if self.get_attr_ptx_in_place(ctx).is_some() { types.len() } else { 0 };
        let mut constraints = Vec::new();
        constraints.extend(types.iter().map(|&ty| format!("={}", register_class(ctx, ty))));
        constraints.extend((0..tied).map(|result| result.to_string()));
        for operand in &operands[tied..] {
            constraints.push(register_class(ctx, operand.get_type(ctx)).into());
        }
        let is_ordered = self.has_side_effects(ctx);
        constraints.extend(is_ordered.then(|| "~{memory}".into()));

        let returned = match types[..] {
            [] => VoidType::get(ctx).into(),
            [only] => only,
            _ => StructType::get_unnamed(ctx, (types.clone(), StructLayout::Unpacked)).into(),
        };
        let text = String::from(self.get_attr_ptx_text(ctx).expect("`emit` sets it").clone());
        let asm = llvm::InlineAsmOp::new(
            ctx,
            returned,
            operands,
            &text,
            &constraints.join(","),
            is_ordered,
        );
        let mut attributes = LlvmAttributesAttr::new();
        attributes.set("nounwind", LlvmAttrValue::Unit);
        if is_ordered {
            attributes.set("convergent", LlvmAttrValue::Unit);
        } else {
            attributes.set("memory", LlvmAttrValue::Int(0));
            attributes.set("willreturn", LlvmAttrValue::Unit);
        }
        asm.set_attr_llvm_inline_asm_attrs(ctx, attributes);
        let all = insert(ctx, rewriter, &asm);

        let mut results = Vec::new();
        if types.len() == 1 {
            results.push(all);
        } else {
            for index in 0..types.len() {
                let field = llvm::ExtractValueOp::new(ctx, all, vec![index as u32])?;
                results.push(insert(ctx, rewriter, &field));
            }
        }
        rewriter.replace_operation_with_values(ctx, old, results);
        Ok(())
    }
}
