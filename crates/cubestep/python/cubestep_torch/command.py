"""Convert between cubestep checkpoints and the state of PyTorch's optimizers.

    cubestep-torch from-torch train.pt optimizer.safetensors
    cubestep-torch to-torch train.pt optimizer.safetensors --out resumed.pt

`train.pt` is a dict with the state dicts of the model and of the optimizer. It may also be a
checkpoint folder of Hugging Face's Trainer. `to-torch` writes a copy of it that holds the
checkpoint's state.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .convert import from_torch, to_torch
from .errors import ConversionWarning
from .run import Hints


def _pair(text: str) -> tuple[str, str]:
    left, sign, right = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return left, right


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _counter(text: str) -> tuple[str, int]:
    name, value = _pair(text)
    return name, _count(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cubestep-torch",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("direction", choices=["from-torch", "to-torch"])
    add("torch_file", type=Path, help="a file of torch.save, or a Trainer's checkpoint folder")
    add("checkpoint", type=Path, help="a cubestep file; to-torch also reads a folder of shares")
    add("--out", type=Path, help="the file or the new folder that to-torch writes")
    add(
        "--weights",
        type=Path,
        metavar="FILE",
        help="to-torch takes the model's weights from this file, if the checkpoint lacks them",
    )
    add(
        "--set",
        type=_counter,
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="to-torch sets this counter, such as epoch; may be repeated",
    )
    add("--adopted", action="store_true", help="from-torch leaves the weights out")
    add(
        "--metadata",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="from-torch stores this item of your own; may be repeated",
    )
    add("--groups", metavar="NAME,...", help="cubestep's name for each parameter group, in order")

    add = parser.add_argument_group("flags that an error may ask for").add_argument
    add(
        "--names",
        type=Path,
        metavar="FILE",
        help="the parameters' names in the optimizer's order, one on each line",
    )
    add(
        "--in-model-order",
        action="store_true",
        help="each group has its parameters in the order of model.parameters()",
    )
    add(
        "--frozen",
        action="append",
        default=[],
        metavar="PATTERN",
        help="weights that the optimizer does not have, such as 'encoder.*'; may be repeated",
    )
    add(
        "--tied",
        type=_pair,
        action="append",
        default=[],
        metavar="COPY=NAME",
        help="the model ties two weights that the file holds apart; may be repeated",
    )
    add("--rule", choices=["adam", "adamw", "sgd"], help="an older optimizer's class")
    add(
        "--ignore-key",
        action="append",
        default=[],
        metavar="KEY",
        help="a key that your program added to PyTorch's own optimizer; may be repeated",
    )
    add(
        "--steps", type=_count, metavar="N", help="the run's steps, which SGD and Muon do not count"
    )
    add("--average-key", metavar="KEY", help="the file's key for the average of the weights")
    add("--no-average", action="store_true", help="leave the average of the weights behind")
    add(
        "--rename",
        type=_pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="to-torch replaces this text in the checkpoint's names; may be repeated",
    )
    add(
        "--transpose",
        action="append",
        metavar="PATTERN",
        help="matrices that the checkpoint holds transposed, or '' for none; may be repeated",
    )
    add("--weights-layout", choices=["burn", "torch"], help="the layout of Linear in --weights")
    add("--model", type=Path, metavar="FILE", help="the model's state, if it has its own file")
    add("--model-key", metavar="KEY", help="the file's key for the model's state")
    add(
        "--optimizer-key",
        action="append",
        default=[],
        metavar="KEY",
        help="the file's key for the optimizer's state; repeat it for Muon beside AdamW",
    )
    add(
        "--trust-pickle",
        action="store_true",
        help="load any Python object in the file, which lets the file run code",
    )
    return parser


def _convert(args: argparse.Namespace) -> None:
    lines = None if args.names is None else args.names.read_text(encoding="utf-8").splitlines()
    hints = Hints(
        names=None if lines is None else [line.strip() for line in lines if line.strip()],
        in_model_order=args.in_model_order,
        frozen=args.frozen,
        tied=args.tied,
        groups=None if args.groups is None else args.groups.split(","),
        rule=args.rule,
        model_key=args.model_key,
        optimizer_keys=args.optimizer_key,
        trust_pickle=args.trust_pickle,
        ignore_keys=args.ignore_key,
        model=args.model,
        average_key=args.average_key,
        no_average=args.no_average,
        steps=args.steps,
        weights=args.weights,
        weights_layout=args.weights_layout,
        counters=dict(args.set),
        transpose=args.transpose,
        rename=args.rename,
    )
    if args.out is None:
        metadata = dict(args.metadata)
        from_torch(
            args.torch_file, args.checkpoint, hints, owned=not args.adopted, metadata=metadata
        )
    else:
        to_torch(args.torch_file, args.checkpoint, args.out, hints)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. What it refuses ends the process with one line and the status 1."""
    parser = _parser()
    args = parser.parse_args(argv)
    if (args.direction == "to-torch") != (args.out is not None):
        parser.error("--out goes with to-torch")
    if args.metadata and args.out is not None:
        parser.error("--metadata goes with from-torch")
    for flag in ("weights", "weights_layout", "set", "transpose", "rename"):
        if getattr(args, flag) and args.out is None:
            parser.error(f"--{flag.replace('_', '-')} goes with to-torch")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConversionWarning)
        try:
            _convert(args)
        except (ValueError, OSError) as error:
            parser.exit(1, f"error: {' '.join(str(error).splitlines())}\n")
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"warning: {message}", file=sys.stderr)
