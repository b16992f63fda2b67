from pathlib import Path

import pytest


@pytest.fixture
def file(tmp_path: Path) -> Path:
    """Where a test keeps its file of `torch.save`."""
    return tmp_path / "train.pt"


@pytest.fixture
def path(tmp_path: Path) -> Path:
    """Where a test keeps its cubestep checkpoint."""
    return tmp_path / "checkpoint.safetensors"
