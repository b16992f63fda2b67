//! Installs what a build or a run needs and the machine lacks.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::root;

/// The release of the LLVM bundle that CubeCL's runtimes ask for. `system-llvm` names it too.
const BUNDLE: &str = "23.1.0-4";

const LLVM_PACKAGES: [&str; 7] = [
    "llvm-22-dev",
    "liblld-22-dev",
    "libpolly-22-dev",
    "libz3-dev",
    "libzstd-dev",
    "zlib1g-dev",
    "libxml2-dev",
];

pub fn succeeds(command: Cmd) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}

pub fn may_install() -> bool {
    env::var_os("CUBESTEP_NO_INSTALL").is_none()
}

/// How to get what Debian has in `package`, on macOS or Windows.
fn advice(system: &str, package: &str) -> String {
    let command = match (system, package) {
        ("macos", "clang" | "libclang-dev") => "xcode-select --install".into(),
        (_, "chromium") => {
            return "Install Chrome or Chromium, and set CHROMIUM to its program.".into();
        }
        ("macos", "xz-utils") => "brew install xz".into(),
        ("macos", _) => format!("brew install {package}"),
        ("windows", "clang" | "libclang-dev") => "winget install LLVM.LLVM".into(),
        ("windows", "mpich") => "winget install Microsoft.msmpi Microsoft.msmpisdk".into(),
        ("windows", "spirv-tools") => "winget install KhronosGroup.VulkanSDK".into(),
        _ => return "Install it, and put it on the PATH.".into(),
    };
    format!("Install it with:\n\n    {command}")
}

/// Installs Debian `packages`, or fails with the command that would.
fn install(shell: &Shell, purpose: &str, packages: &[&str]) -> Result<()> {
    if !cfg!(target_os = "linux") {
        bail!("{purpose} is missing. {}", advice(env::consts::OS, packages[0]));
    }
    let format = "--showformat=${db:Status-Status},";
    let states = cmd!(shell, "dpkg-query --show {format} {packages...}");
    if states
        .quiet()
        .ignore_stderr()
        .read()
        .is_ok_and(|states| states == "installed,".repeat(packages.len()))
    {
        return Ok(());
    }
    let list = packages.join(" ");
    let is_root = cmd!(shell, "id -u").quiet().read().is_ok_and(|id| id == "0");
    let allowed = may_install()
        && succeeds(cmd!(shell, "apt-get --version"))
        && (is_root || succeeds(cmd!(shell, "sudo -n true")));
    if !allowed {
        bail!(
            "{purpose} is missing. On Debian or Ubuntu, install it with:\n\n    sudo apt-get install {list}"
        );
    }
    eprintln!("Installing {purpose}: {list}");
    let launcher = if is_root { "env" } else { "sudo" };
    let apt = || {
        cmd!(shell, "{launcher} DEBIAN_FRONTEND=noninteractive apt-get -qq --yes")
            .quiet()
            .ignore_stdout()
    };
    apt().arg("update").run()?;
    Ok(apt().args(["install", "--no-install-recommends"]).args(packages).run()?)
}

/// Makes sure that the program `name` starts.
pub fn program(shell: &Shell, name: &str, package: &str) -> Result<()> {
    if succeeds(cmd!(shell, "{name} --version")) {
        Ok(())
    } else {
        install(shell, name, &[package])
    }
}

/// An XDG base directory.
fn base_dir(variable: &str, under_home: &str) -> Result<PathBuf> {
    let default = || Some(env::home_dir()?.join(under_home));
    env::var_os(variable).map(PathBuf::from).or_else(default).context("there is no home folder")
}

/// Where the tools go that no package manager holds.
pub fn cache_dir() -> Result<PathBuf> {
    Ok(base_dir("XDG_CACHE_HOME", ".cache")?.join("cubestep"))
}

/// The folder of an environment with these `packages` of conda-forge's, which is made if need be.
pub fn conda_environment(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(name);
    let list = packages.join(" ");
    // The list is written last, so an installation that was interrupted is made again.
    let installed = prefix.join("installed");
    if shell.read_file(&installed).is_ok_and(|text| text == list) {
        return Ok(prefix);
    }
    ensure!(
        may_install() && succeeds(cmd!(shell, "micromamba --version")),
        "these packages of conda-forge are missing: {list}. `cargo xtask` installs them if micromamba \
         is on the PATH, and CUBESTEP_NO_INSTALL is not set"
    );
    eprintln!("Installing {list} in {}", prefix.display());
    shell.remove_path(&prefix)?;
    let options = ["--quiet", "--yes", "--channel", "conda-forge", "--prefix"];
    cmd!(shell, "micromamba create {options...} {prefix} {packages...}").quiet().run()?;
    shell.write_file(installed, list)?;
    Ok(prefix)
}

/// CubeCL's build downloads LLVM. Where it cannot, this points it at the system's.
pub fn llvm(shell: &Shell) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Ok(());
    }
    let config = root().join(".cargo/local.toml");
    let ours = cache_dir()?.join("llvm");
    let has_llvm = |data: &Path| {
        data.join(format!("tracel/tracel-llvm-{BUNDLE}/.tracel-llvm-installed")).exists()
    };
    if !config.exists() && !has_llvm(&ours) {
        program(shell, "curl", "curl")?;
        let release = format!("https://github.com/tracel-ai/tracel-llvm/releases/tag/v{BUNDLE}");
        if has_llvm(&base_dir("XDG_DATA_HOME", ".local/share")?)
            || succeeds(cmd!(shell, "curl --fail --head --location --max-time 20 {release}"))
        {
            return Ok(());
        }
        eprintln!(
            "CubeCL's LLVM bundle cannot be downloaded, so the system's LLVM takes its place."
        );
    }

    install(shell, "LLVM", &LLVM_PACKAGES)?;
    let script = root().join("xtask/system-llvm");
    cmd!(shell, "bash {script} {ours}").quiet().run()?;
    if !config.exists() {
        eprintln!("Writing {}, which points cargo at {}", config.display(), ours.display());
        shell.write_file(
            config,
            format!("[env]\nXDG_DATA_HOME = {{ value = {ours:?}, force = true }}\n"),
        )?;
    }
    Ok(())
}

/// Any MPI that the machine has, or else MPICH. The `mpi` crate reads its headers with libclang.
pub fn mpi(shell: &Shell) -> Result<()> {
    let is_installed = match cfg!(windows) {
        true => env::var_os("MSMPI_INC").is_some(),
        false => succeeds(cmd!(shell, "mpicc -show")) && succeeds(cmd!(shell, "mpirun --version")),
    };
    if !is_installed {
        install(shell, "MPI", &["mpich", "libmpich-dev"])?;
    }
    let libraries = cmd!(shell, "/sbin/ldconfig -p").quiet().ignore_stderr().read();
    let is_libclang = |line: &str| line.contains("libclang") && !line.contains("libclang-cpp");
    if libraries.is_ok_and(|list| !list.lines().any(is_libclang))
        && env::var_os("LIBCLANG_PATH").is_none()
    {
        install(shell, "libclang", &["libclang-dev"])?;
    }
    Ok(())
}

/// Installs what a backend, or the feature `compile`, needs at run time.
pub fn backend(shell: &Shell, name: &str) -> Result<()> {
    match name {
        "wgpu" => vulkan_driver(shell),
        "metal-on-cpu" => program(shell, "clang++", "clang"),
        "compile" => program(shell, "spirv-val", "spirv-tools"),
        _ => Ok(()),
    }
}

/// With no GPU, wgpu needs a Vulkan driver that runs in software.
fn vulkan_driver(shell: &Shell) -> Result<()> {
    let has_gpu =
        ["/dev/dri/renderD128", "/dev/nvidiactl"].iter().any(|node| Path::new(node).exists());
    let has_driver =
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].iter().any(|name| env::var_os(name).is_some());
    let drivers = shell.read_dir("/usr/share/vulkan/icd.d").unwrap_or_default();
    let has_lavapipe = drivers.iter().any(|driver| driver.to_string_lossy().contains("lvp_icd"));
    if !cfg!(target_os = "linux") || has_gpu || has_driver || has_lavapipe {
        return Ok(());
    }
    install(shell, "a software Vulkan driver", &["mesa-vulkan-drivers", "libvulkan1"])
}
