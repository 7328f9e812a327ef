"""A small training loop, for demo checkpoints and for models that offer `loss(samples)`."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from stagecast.errors import ConfigError, DataError
from stagecast.model.building import build_model
from stagecast.model.config import Fit, ModelConfig
from stagecast.model.samples import LABELS, copied, model_inputs, open_source
from stagecast.model.stages import class_names

REPORT_EVERY = 50


def fit(config: ModelConfig, project: Path, device: str, log: Callable[[str], None]) -> torch.nn.Module:
    """Train from seeded weights."""
    settings = config.fit
    source = settings.data or config.data.all
    if source is None:
        raise ConfigError("fit.data: name the frames to fit on.")
    model = build_model(config.model, project, seed=settings.seed).to(device).train()
    train(model, open_source(source, project, class_names(model)), settings, device, log)
    return model.eval()


def train(
    model: torch.nn.Module, frames: Sequence[Any], settings: Fit, device: str, log: Callable[[str], None]
) -> None:
    """AdamW on a one-cycle schedule."""
    loss_of = getattr(model, "loss", None)
    if loss_of is None:
        raise ConfigError(f"{type(model).__name__} has no loss(samples) method, so it cannot be fitted.")

    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.learning_rate, settings.steps + 1)
    order = list(itertools.islice(_epochs(len(frames), settings.seed), settings.steps * settings.batch_size))
    # On a GPU, reading or simulating a frame takes longer than the step that it feeds.
    workers = 0 if device == "cpu" else 2
    loader = DataLoader[Any](frames, batch_size=None, sampler=order, collate_fn=dict, num_workers=workers)  # type: ignore[arg-type]
    samples = zip(order, loader, strict=True)
    torch.manual_seed(settings.seed)
    recent = []
    for step in range(1, settings.steps + 1):
        batch = []
        for _ in range(settings.batch_size):
            index, sample = next(samples)
            if LABELS not in sample:
                raise DataError(f"frame {index} has no '{LABELS}', so nothing can be fitted to it.")
            inputs = copied(model_inputs(sample), device)
            batch.append({**inputs, LABELS: sample[LABELS]})
        loss = loss_of(batch)
        if not loss.isfinite():
            raise DataError(f"the loss is {loss.item()} at step {step}. Check the labels and the learning rate.")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 35.0)
        optimizer.step()
        schedule.step()
        recent.append(loss.item())
        if step % REPORT_EVERY == 0 or step == settings.steps:
            log(f"step {step}/{settings.steps}: loss {sum(recent) / len(recent):.3f}")
            recent.clear()


def _epochs(count: int, seed: int) -> Iterator[int]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(range(count), count)
