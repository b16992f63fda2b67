import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="the name or the folder of a small pretrained BERT",
    )


@pytest.fixture
def device(request: pytest.FixtureRequest) -> str:
    return str(request.config.getoption("--device"))
