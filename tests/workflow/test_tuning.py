import os
import subprocess
import sys
from pathlib import Path

import pytest

import stagecast
from stagecast.errors import ArtifactError
from stagecast.model.stages import Backend
from stagecast.runtime.loading import PipelineCache
from stagecast.runtime.paths import KERNELS, WARM_UP_FRAME
from stagecast.runtime.records import Manifest
from stagecast.workflow import tuner
from stagecast.workflow.step import ConfiguredModel
from tests.support import assert_good
from tests.workflow.small import NET, start

OFFERING = NET.replace('("y",),', '("y",), accelerated=self.last,')
COMPILING = """
from pathlib import Path
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from stagecast.runtime.backends.triton_cache import collecting_kernels, install_kernels

@triton.jit
def fill(place):
    tl.store(place, 1.0)

def compile_in(cache):
    triton.knobs.cache.dir = cache
    return triton.compile(triton.compiler.ASTSource(fill, {"place": "*fp32"}), GPUTarget("cuda", 86, 32)).kernel

triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
with collecting_kernels() as files:
    binary = compile_in("first")
triton.knobs.cache.dir = "second"
install_kernels(files)
Path("first").rename("gone")
assert compile_in("second") == binary
"""


def test_a_module_is_chosen_only_where_the_frame_is_clearly_faster():
    savings = {"forced": 1.0, "fast": 4.0, "slow": -2.0, "alike": 0.1}
    tuning = tuner.choose_runners(["forced"], ["slow", "fast", "alike"], lambda on: 10 - sum(map(savings.get, on)))
    assert tuning.accelerated == ["forced", "fast"]
    assert "9.000 ms with the engine, and 5.000 ms with the module" in tuning.notes[1]


def test_collected_kernels_are_found_in_another_cache(project):
    """In a process of its own, since here Triton may be interpreting."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, project.write("compiling.py", COMPILING)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["False", "True"], result.stderr
    assert result.returncode == 0, result.stderr


def test_what_tuning_leaves_is_published_and_bundled_until_it_is_turned_off(project, monkeypatch):
    def on_the_cpu(paths, manifest, accelerated):
        pipeline = PipelineCache(paths, manifest).get(Backend.PYTORCH, "cpu")
        pipeline.pretended_ms = 2 - len(accelerated)
        return pipeline

    monkeypatch.setattr(ConfiguredModel, "is_tuned", property(lambda model: model.config.tensorrt.tune))
    monkeypatch.setattr(tuner, "open_pipeline", on_the_cpu)
    monkeypatch.setattr(tuner, "_frame_ms", lambda pipeline, frames: pipeline.pretended_ms)
    start(project).write("net.py", OFFERING)
    project.write("config/config.yaml", "bundle_partial: true")
    project.edit(tensorrt={"tune": True, "gpu": "portable"})
    project.make("bundle")
    assert [stage.accelerated for stage in project.report().stages] == [False, True]
    assert any("last: runs on its accelerated module" in note for note in project.report().notes)
    (bundle,) = Path("results/net/fp16").glob("*/bundle")
    target = bundle.parent
    assert {WARM_UP_FRAME, f"{target.name}/{KERNELS}"} < set(
        Manifest.read(bundle / target.name / "manifest.json").files
    )
    assert (bundle / WARM_UP_FRAME).exists() and (bundle / target.name / KERNELS).exists()

    project.edit(tensorrt={"tune": False, "gpu": "portable"})
    assert [stage.accelerated for stage in project.deploy().stages] == [False, False]
    assert not (target / KERNELS).exists() and not (target / WARM_UP_FRAME).exists()


@pytest.mark.gpu
def test_a_tuned_variant_is_warm_when_it_is_loaded(project):
    project.use_shipped("bevfusion_demo", stages={}, precisions=["fp16"]).run()
    report, variant = project.report("bevfusion_demo"), Path("results/bevfusion_demo/fp16")
    assert_good(report)
    assert any(note.startswith("sparse_encoder: runs on") for note in report.notes)
    assert stagecast.load(variant).graph_count
    assert not stagecast.load(variant, warm_up=False).graph_count
    next(variant.glob(f"*/{KERNELS}")).write_bytes(b"cut")
    with pytest.raises(ArtifactError, match="differs"):
        stagecast.load(variant)
