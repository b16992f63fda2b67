"""The native module, which is a wheel of its own so that the converter needs no Rust."""

try:
    from cubestep_native import Device, Optimizer, check_choices, describe, resolve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cubestep_torch.optim needs the package cubestep-native: run `cargo xtask wheel` in "
        "cubestep's repository, and install both files of target/wheels",
        name=error.name,
    ) from error

__all__ = ["Device", "Optimizer", "check_choices", "describe", "resolve"]
