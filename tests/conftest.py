import os

import pytest
import torch

# Without a GPU, Triton's interpreter runs the kernels. It must be chosen before Triton is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Mirrors of Hugging Face ask for a timeout of decades, which overflows in httpcore2.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from tests.support import REAL_DATA, Project


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(2 if torch.cuda.is_available() else 1)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "a project é+"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return Project(folder)


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip(f"the real frames are not at {REAL_DATA}")
    return REAL_DATA
