"""The workflow names some of torch's private modules. If one were renamed, nothing else would fail."""

from importlib.util import find_spec
from pathlib import Path

import torch

from stagecast.workflow import server, watcher


def test_what_the_server_imports_ahead_exists():
    for module in (*server.FIRST, *server.LATER, server.PAGES, server.TRACER):
        assert find_spec(module), module


def test_the_folders_of_torch_whose_reads_are_ignored_exist():
    folders = [tool.removeprefix("/torch/") for tool in watcher._TOOLS if tool.startswith("/torch/")]
    assert folders
    for folder in folders:
        assert (Path(torch.__file__).parent / folder).is_dir(), folder
