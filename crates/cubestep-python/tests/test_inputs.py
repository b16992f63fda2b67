"""PyTorch's own inputs for its optimizers, the bad ones too."""

import copy
import inspect
import warnings
from typing import Any

import pytest
import torch
from runs import close, copies, parameters, tensors_of, train
from torch.testing._internal.common_optimizers import optim_db

from cubestep_torch import optim

INFOS = {
    info.optim_cls.__name__: info for info in optim_db if hasattr(optim, info.optim_cls.__name__)
}
MATRICES = [(2, 3), (130, 77), (64, 128)]


def test_every_rule_that_both_have_is_here() -> None:
    assert len(INFOS) == 11


@pytest.mark.parametrize("name", INFOS)
def test_the_arguments_and_defaults_are_pytorchs(name: str) -> None:
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    assert issubclass(ours, theirs)
    wanted = list(inspect.signature(theirs).parameters.values())
    assert list(inspect.signature(ours).parameters.values())[: len(wanted)] == wanted
    tensors = parameters("cpu", shapes=MATRICES)
    assert ours(tensors).defaults == theirs(tensors).defaults


@pytest.mark.parametrize("name", INFOS)
def test_each_setting_trains_as_in_pytorch_and_switches_both_ways(name: str, device: str) -> None:
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    for case in INFOS[name].optim_inputs_func(device=device):
        start = parameters(device, shapes=MATRICES)
        unbroken = theirs(copies(start), **copy.deepcopy(case.kwargs))
        train(unbroken, range(9))

        tensors = copies(start)
        state = None
        for kind, steps in [(ours, range(3)), (theirs, range(3, 6)), (ours, range(6, 9))]:
            optimizer = kind(tensors, **copy.deepcopy(case.kwargs))
            if state is not None:
                optimizer.load_state_dict(state)
            train(optimizer, steps)
            state = optimizer.state_dict()

        assert state is not None
        close(state["state"], unbroken.state_dict()["state"])
        if name != "Muon":
            close(tensors, tensors_of(unbroken))
            continue
        # PyTorch iterates in bf16, which errs by about a hundredth.
        for got, want, first in zip(tensors, tensors_of(unbroken), start, strict=True):
            assert (got - want).norm() <= 0.02 * (want - first).norm(), case.desc


@pytest.mark.parametrize("name", INFOS)
def test_each_bad_input_is_refused(name: str, device: str) -> None:
    for bad in INFOS[name].optim_error_inputs_func(device=device, dtype=torch.float32):
        case = bad.optimizer_error_input
        tensors: Any = case.params
        if tensors is None:
            tensors = parameters(device, shapes=[(1, 1)])
        if bad.error_on.name == "CONSTRUCTION_ERROR":
            with warnings.catch_warnings(), pytest.raises(bad.error_type, match=bad.error_regex):
                warnings.simplefilter("error", UserWarning)
                getattr(optim, name)(tensors, **case.kwargs)
        else:
            # cubestep has its own words for the sparse and the complex tensors of these cases.
            with pytest.raises(ValueError, match="parameter 0 of group 0"):
                getattr(optim, name)(tensors, **case.kwargs).step()
