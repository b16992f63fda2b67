//! Each target's compiler, and what its output must satisfy.

use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cubecl::ir::amd::GfxArch;
use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::KernelDefinition;
use cubecl::{Compiler, VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::metal::Source;
use super::profile::Profile;

/// The kernels that move whole tensors.
const HOT: [&str; 5] = ["update_one", "update_many", "measure_one", "measure_many", "divide"];

pub struct Target {
    pub name: &'static str,
    pub profile: Profile,
    /// Compiles and checks a variant, given the name of its function and its identity.
    pub compile: fn(&str, &str, KernelDefinition) -> Result<()>,
}

pub fn all() -> Vec<Target> {
    let target = |name, profile, compile| Target { name, profile, compile };
    // On AMD's cards, CubeCL has matrix instructions only where a plane has 32 units.
    let llvm = |runtime, plane| Profile {
        runtime,
        plane: Some(plane),
        has_matrix_cores: plane == 32,
        ..Profile::default()
    };
    let wgpu = |runtime, max_bindings, wide, plane| Profile {
        runtime,
        max_bindings,
        wide,
        plane,
        ..Profile::default()
    };
    vec![
        target("ptx", Profile { is_hopper: true, ..llvm("cuda", 32) }, ptx),
        target("gfx90a", llvm("hip", 64), |_, _, kernel| amd("gfx90a", kernel)),
        target("gfx942", llvm("hip", 64), |_, _, kernel| amd("gfx942", kernel)),
        target("gfx1100", llvm("hip", 32), |_, _, kernel| amd("gfx1100", kernel)),
        target("gfx1201", llvm("hip", 32), |_, _, kernel| amd("gfx1201", kernel)),
        target("metal", Profile::metal(), |_, _, kernel| Source::of(kernel).map(drop)),
        target("spirv", wgpu("wgpu<spirv>", 1024, true, Some(32)), spirv),
        target("wgsl", wgpu("wgpu<wgsl>", 28, false, None), wgsl),
    ]
}

/// Writes `code` to a new file in the folder `CUBESTEP_CODE_DIR`, if that variable is set.
fn keep(prefix: &str, suffix: &str, code: &[u8]) -> Result<()> {
    if let Some(folder) = std::env::var_os("CUBESTEP_CODE_DIR") {
        let mut builder = tempfile::Builder::new();
        builder.prefix(prefix).suffix(suffix).disable_cleanup(true);
        builder.tempfile_in(folder)?.write_all(code)?;
    }
    Ok(())
}

fn ptx(function: &str, identity: &str, kernel: KernelDefinition) -> Result<()> {
    let options = PlironOptions {
        sm_arch: Some(SmArch::new(90, true)),
        ptx_version: PtxVersion::for_driver(12_080),
        grid_constants: true,
        ..PlironOptions::default()
    };
    let target = LlvmTarget::Nvptx;
    let PlironArtifact::NvptxCode(module) = PlironCompiler { target }.compile(kernel, &options)?
    else {
        bail!("no PTX came out");
    };
    let text = String::from_utf8_lossy(bytemuck::cast_slice(&module.ptx));
    let noted = format!("/* {identity} */\n{}", text.trim_end_matches('\0'));
    keep(function, ".ptx", noted.as_bytes())?;
    // Four elements: 128 bits, or 64 of a 16-bit array.
    let narrow = identity.contains("narrow: true");
    let wide = [".v4.f32", ".v4.b32", ".v2.b64", ".v2.b32"];
    let is_wide_load = |line: &str| {
        line.contains("ld.global")
            && wide[..3 + usize::from(narrow)].iter().any(|ty| line.contains(ty))
    };
    ensure!(!HOT.contains(&function) || text.lines().any(is_wide_load), "it loads no vector");
    Ok(())
}

fn amd(arch: &str, kernel: KernelDefinition) -> Result<()> {
    let options = PlironOptions { arch: Some(GfxArch::parse(arch)), ..PlironOptions::default() };
    let target = LlvmTarget::AmdGpu;
    match (PlironCompiler { target }).compile(kernel, &options)? {
        PlironArtifact::AmdGpuCode(module) if module.code_object.starts_with(b"\x7fELF") => {
            keep(arch, ".hsaco", &module.code_object)
        }
        _ => bail!("no code object came out"),
    }
}

fn spirv(_: &str, _: &str, kernel: KernelDefinition) -> Result<()> {
    let options = WgpuCompilationOptions {
        supports_u64: true,
        supports_vulkan_compiler: true,
        supports_msl_compiler: false,
        vulkan: VulkanCompilationOptions {
            // Without this extension, CubeCL 0.11.3 gives shared memory a type that is not valid.
            supports_explicit_smem: true,
            supports_uniform_standard_layout: true,
            max_spirv_version: (1, 6),
            max_vector_size: 4,
            push_constant_size: 128,
            ..VulkanCompilationOptions::default()
        },
    };
    let module = cubecl_spirv::SpirvCompiler.compile(kernel, &options)?;
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytemuck::cast_slice(&module.assembled_module))?;
    let output = Command::new("spirv-val")
        .args(["--target-env", "vulkan1.3", "--uniform-buffer-standard-layout"])
        .arg(file.path())
        .output()
        .context("spirv-val, of SPIRV-Tools, did not start")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn wgsl(_: &str, _: &str, kernel: KernelDefinition) -> Result<()> {
    let options = WgpuCompilationOptions::default();
    let source = cubecl_wgpu::WgslCompiler.compile(kernel, &options)?.to_string();
    let module = naga::front::wgsl::parse_str(&source)
        .map_err(|error| anyhow!(error.emit_to_string(&source)))?;
    let capabilities = Capabilities::default() | Capabilities::SHADER_FLOAT16;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module)?;
    let options = naga::back::msl::Options { lang_version: (3, 0), ..Default::default() };
    let (_, translated) =
        naga::back::msl::write_string(&module, &info, &options, &Default::default())?;
    translated.entry_point_names.into_iter().try_for_each(|name| Ok(name.map(drop)?))
}
