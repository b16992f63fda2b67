//! Starts a program as several MPI ranks.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

/// What Open MPI needs to start ranks as MPICH does, which ignores these variables.
const OPEN_MPI: [(&str, &str); 6] = [
    // Versions 4 and 5 would each refuse more ranks than cores.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    // They would bind a rank to one core, which all the CPU backend's workers would then share.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    // They would refuse to run as root, which is the only user of many containers.
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

/// The command that runs this program again, with `args`, as `count` ranks.
pub fn mpirun(count: u32, args: &[impl AsRef<OsStr>]) -> Result<Command> {
    Ok(mpirun_program(count, &std::env::current_exe()?, args))
}

/// The command that runs `program` with `args` as `count` ranks.
///
/// Ranks may share a GPU, which NCCL allows only to ranks of different hosts. So each rank claims a host of its
/// own, and they talk over the loopback interface.
pub fn mpirun_program(count: u32, program: &Path, args: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new("mpirun");
    command.envs(OPEN_MPI).envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
    for rank in 0..count {
        if rank > 0 {
            command.arg(":");
        }
        command.args(["-n", "1"]);
        if cfg!(target_os = "linux") {
            command.arg("env").arg(format!("NCCL_HOSTID={rank}"));
        }
        command.arg(program).args(args);
    }
    command
}
