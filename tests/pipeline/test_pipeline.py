import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import stagecast
from stagecast.errors import ArtifactError, BackendError, InputError
from stagecast.runtime.backends.cuda_graphs import bucket_size, buckets_between
from stagecast.runtime.timing import time_stages
from stagecast.runtime.transfer import copy_on
from tests.support import BACKENDS, HAS_GPU, assert_good, on_both


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("waits", [False, True])
def test_frames_of_any_size_give_the_models_result_and_keep_it(project, backend, waits):
    report = project.use("Pooling", args={"waits": waits}, verification={"tolerance": 0.05}).deploy()
    assert_good(report)
    pipeline, model = project.load(backend), project.load("pytorch").model
    # 6,500 rows fit the engine although their bucket does not.
    frames = [torch.randn(rows, 8) for rows in (4000, 10, 5000, 0, 6500, 4096, 1)]
    results = [pipeline({"x": frame, "labels": "ignored"}) for frame in frames]
    for frame, result in zip(frames, results, strict=True):
        torch.testing.assert_close(result, model(frame), atol=1e-5 * len(frame), rtol=0)  # 0.001 a row
    with pytest.raises(
        InputError, match="net/body: this frame has 7,001 on axis 'rows'; the model's capacity is 7,000"
    ):
        pipeline({"x": torch.randn(7001, 8)})
    assert list(time_stages(pipeline, {"x": frames[0]}, 1)) == ["body", "pool", "assemble_predictions"]
    if backend == "tensorrt":
        assert pipeline.graph_count == 2
        assert any(
            ("because stage 'pool' waits" if waits else "replays as one CUDA graph") in note for note in report.notes
        )


@on_both
def test_a_warm_pipeline_takes_arrays_as_they_come_and_is_freed_without_the_collector(project):
    # A tuned variant would be warm already.
    assert_good(project.use("Pooling", verification={"tolerance": 0.05}, tensorrt={"tune": False}).deploy())
    backend, frame = "tensorrt" if HAS_GPU else "onnx", np.random.default_rng(0).random((5000, 8), np.float32)
    with project.load(backend) as pipeline:
        pipeline.warm_up({"x": frame})
        few = torch.tensor(frame[:100])
        torch.testing.assert_close(pipeline({"x": few}), project.load("pytorch").model(few), atol=1e-3, rtol=0)
        assert pipeline.graph_count == HAS_GPU  # the engine is too small for a larger bucket
        expected, buffer = pipeline({"x": torch.tensor(frame)}), pipeline.host_buffer((6000, 8))
        buffer[:5000] = frame
        read_only = np.frombuffer(frame.tobytes(), np.float32).reshape(-1, 8)
        for array in (frame, buffer[:5000], read_only, frame.astype(">f4"), frame[::-1].copy()[::-1]):
            torch.testing.assert_close(pipeline({"x": array}), expected)
        parts = [weakref.ref(each) for each in (pipeline.model, *pipeline.runners.values())]
        gc.disable()
    try:
        assert not any(part() for part in parts)
        with pytest.raises(BackendError, match="net has been closed"):
            pipeline({"x": frame})
        pipeline = project.load(backend)
        pipeline.warm_up({"x": frame})
        parts = [weakref.ref(each) for each in (pipeline, *pipeline.runners.values())]
        del pipeline
        assert not any(part() for part in parts)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_large_frames_reach_the_device_whole_while_it_is_busy():
    device, frames = torch.device("cuda"), torch.randn(4, 300_001, 5)
    sources = [*frames, frames[0].t(), frames[1].pin_memory()[:200_000], frames[2].pin_memory()[:, :4], frames[None]]
    torch.cuda._sleep(200_000_000)
    copies = [copy_on(device, source) for source in sources]
    assert all(torch.equal(copy.cpu(), source) for copy, source in zip(copies, sources, strict=True))


def test_buckets_cover_every_size_with_little_padding():
    for rows in [0, 1, 4096, 4097, 6144, 6145, *torch.randint(4096, 10**7, (200,)).tolist()]:
        assert rows <= bucket_size(rows) <= max(4096, 1.5 * rows)
        assert bucket_size(bucket_size(rows)) == bucket_size(rows) == buckets_between(0, rows)[-1]


def test_load_refuses_what_was_not_verified(project):
    with pytest.raises(ArtifactError, match="has no manifest"):
        project.load("onnx")
    project.use("OneGraph", verification={"tolerance": 1e-9}).deploy()
    with pytest.raises(ArtifactError, match="failed verification"):
        project.load("onnx")
    assert project.load("onnx", allow_failed=True)({"x": torch.ones(3, 8)})["y"].shape == (3, 8)
    with Path("results/net/fp16/body.onnx").open("ab") as stream:
        stream.write(b"\0")
    with pytest.raises(ArtifactError, match=r"body\.onnx differs"):
        project.load("onnx", allow_failed=True)


def test_nothing_falls_back_to_the_cpu(project):
    project.use("OneGraph").deploy()
    with pytest.raises(BackendError, match="only on a CUDA device"):
        project.load("tensorrt", device="cpu")
    with pytest.raises(BackendError, match="CUDA devices"):
        stagecast.load("results/net/fp16", "pytorch", "cuda:99" if HAS_GPU else "cuda")
