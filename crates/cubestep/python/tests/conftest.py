from pathlib import Path

import pytest


@pytest.fixture
def path(tmp_path: Path) -> Path:
    """Where a test keeps its cubestep checkpoint."""
    return tmp_path / "checkpoint.safetensors"
