from pathlib import Path

import pytest
import torch

import stagecast
from stagecast.errors import ArtifactError, BackendError, InputError
from stagecast.runtime.backends.cuda_graphs import bucket_size
from stagecast.runtime.timing import time_stages
from tests.support import BACKENDS, HAS_GPU, assert_good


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


def test_buckets_cover_every_size_with_little_padding():
    for rows in [0, 1, 4096, 4097, 6144, 6145, *torch.randint(4096, 10**7, (200,)).tolist()]:
        assert rows <= bucket_size(rows) <= max(4096, 1.5 * rows)
        assert bucket_size(bucket_size(rows)) == bucket_size(rows)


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
