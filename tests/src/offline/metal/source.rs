//! A kernel as Metal source, held to Metal's limits.

use anyhow::{Context, Result, ensure};
use cubecl::Compiler;
use cubecl::prelude::KernelDefinition;
use cubecl_server::kernel::BufferIOAttr;

/// Buffers in the argument table of a Metal function.
const MAX_BUFFERS: usize = 31;
const MAX_SHARED_BYTES: usize = 32 << 10;

pub struct Source {
    text: String,
    function: String,
    /// For each of the function's parameters, its built-in attribute, or `None` for a buffer.
    parameters: Vec<Option<String>>,
    units: [u32; 3],
    /// Whether the kernel reads each buffer, and whether it writes it. On Metal too, a kernel may run on a buffer
    /// that has failed only if the compiler has found that the kernel does not read it.
    pub(super) io: Vec<BufferIOAttr>,
}

impl Source {
    pub fn of(kernel: KernelDefinition) -> Result<Self> {
        let units = kernel.settings.cube_dim;
        let compiled = cubecl_cpp::MslCompiler::default().compile(kernel, &Default::default())?;
        let (function, parameters) = signature(&compiled.source).context("there is no kernel")?;
        // The buffer of scalars has no attribute.
        let buffers = parameters.iter().filter(|builtin| builtin.is_none()).count();
        ensure!(buffers <= MAX_BUFFERS, "it binds {buffers} buffers");
        let shared = compiled.shared_memory_size;
        ensure!(shared <= MAX_SHARED_BYTES, "it has {shared} bytes of shared memory");
        Ok(Self {
            text: compiled.source,
            function,
            parameters,
            units: [units.x, units.y, units.z],
            io: compiled.io,
        })
    }

    /// The source as C++, with the function `launch` that `metal_stdlib` describes.
    pub(super) fn for_host(&self) -> String {
        let Self { text, function, parameters, units: [x, y, z], .. } = self;
        let mut next_buffer = 0..;
        let arguments = parameters.iter().map(|builtin| match builtin {
            Some(builtin) => format!("unit.{builtin}"),
            None => format!("buffers[{}]", next_buffer.next().unwrap_or_default()),
        });
        let arguments = arguments.collect::<Vec<_>>().join(", ");
        let has_barriers = text.contains("threadgroup_barrier");
        let text = text.replace(") threadgroup char ", ") static char ");
        format!(
            "{text}
            static void run_unit(const host::Buffer* buffers, const host::Unit& unit) {{ {function}({arguments}); }}
            extern \"C\" void launch(const host::Buffer* buffers, const uint* cubes) {{
                host::Launch<run_unit, {x}, {y}, {z}, {has_barriers}>::run(buffers, cubes);
            }}"
        )
    }
}

fn signature(source: &str) -> Option<(String, Vec<Option<String>>)> {
    let (function, rest) = source.split_once("[[kernel]] void ")?.1.split_once('(')?;
    let builtin = |parameter: &str| {
        let attribute = parameter.split_once("[[")?.1.trim_end_matches(']');
        (!attribute.starts_with("buffer(")).then(|| attribute.into())
    };
    Some((function.into(), rest.split_once(") {")?.0.split(", ").map(builtin).collect()))
}
