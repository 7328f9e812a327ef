import os
from unittest import mock

import pytest

from stagecast.workflow import gpu_lock
from stagecast.workflow.gpu_lock import own_gpu


@pytest.mark.parametrize(("jobs_per_gpu", "alone"), [(1, False), (2, True)])
def test_jobs_spread_over_the_cards_and_then_wait(project, jobs_per_gpu, alone):
    cards, given = ["0", "GPU-b"], []
    with mock.patch.dict(os.environ), own_gpu(cards, jobs_per_gpu):
        given.append(os.environ["CUDA_VISIBLE_DEVICES"])
        with own_gpu(cards, jobs_per_gpu):
            given.append(os.environ["CUDA_VISIBLE_DEVICES"])
            waiting = mock.patch.object(gpu_lock.time, "sleep", side_effect=TimeoutError)
            with waiting, pytest.raises(TimeoutError), own_gpu(cards, jobs_per_gpu, alone):
                pass
        with own_gpu(cards, jobs_per_gpu, alone):
            given.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert given == ["0", "GPU-b", "GPU-b"]
