"""Trains one branch on a replay buffer, for a number of steps or of minutes, resumably."""

import math
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebuild_stages.replay import CHUNK_SIZE, ReplayBuffer
from tfedge.errors import TrainingError
from tfedge.models.network import Network
from tfedge.training.optimizer import WarmHoldDecay, create_optimizer
from tfedge.utils.files import write_atomically

SCHEDULE_STEPS = 3000  # The schedule's resolution, which makes the warm-up 3% of the run.
MAX_ROUND_STEPS = 300  # The learning rate is constant within a round.
CHECKPOINT_INTERVAL = 150  # Seconds.


class Budget(NamedTuple):
    """Training ends at whichever limit comes first."""

    steps: int
    minutes: float = math.inf

    def compute_progress(self, step: int, seconds: float) -> float:
        return max(step / self.steps, seconds / (60 * self.minutes))


def train_branch(
    model: Network,
    buffer: ReplayBuffer,
    peak_rate: float,
    budget: Budget,
    checkpoint_path: Path,
) -> None:
    """Fit `model` in place, resuming from the .npz file `checkpoint_path` if it exists."""
    scheduled = create_optimizer(model, peak_rate, SCHEDULE_STEPS)
    optimizer = scheduled.from_config(scheduled.get_config() | {"learning_rate": 0.0})
    model.compile(optimizer)
    optimizer.build(model.trainable_variables)
    variables = [*model.weights, *optimizer.variables]
    step, seconds = 0, 0.0
    if checkpoint_path.exists():
        with np.load(checkpoint_path) as stored:
            step, seconds = int(stored["step"]), float(stored["seconds"])
            for index, variable in enumerate(variables):
                variable.assign(stored[f"arr_{index}"])

    schedule, batches = WarmHoldDecay(peak_rate, SCHEDULE_STEPS), buffer.generate_batches()
    saved_seconds, is_compiled = seconds, False
    while (progress := budget.compute_progress(step, seconds)) < 1:
        optimizer.learning_rate = float(schedule(progress * SCHEDULE_STEPS + 0.5))
        round_steps = min(MAX_ROUND_STEPS, 20 + step // 3, budget.steps - step)
        start = time.monotonic()
        history = model.fit(
            (batch for batch in islice(batches, round_steps)),
            steps_per_epoch=round_steps,
            shuffle=False,
            verbose=0,
        ).history
        # Compilation takes most of the first round, and is not training time.
        step, seconds = step + round_steps, seconds + (time.monotonic() - start) * is_compiled
        is_compiled = True
        if not math.isfinite(history["loss"][-1]):
            raise TrainingError(f"the loss of {model.config.name} is not finite at step {step}")
        losses = " ".join(f"{name} {values[-1]:.3f}" for name, values in history.items())
        counts = f"{buffer.sampled_count[0] * CHUNK_SIZE} of {buffer.count_written() * CHUNK_SIZE}"
        print(f"{model.config.name} step {step}, {seconds:.0f} s, {counts}: {losses}", flush=True)
        if seconds > saved_seconds + CHECKPOINT_INTERVAL:
            with write_atomically(checkpoint_path) as partial_path:
                np.savez(
                    partial_path, *(item.numpy() for item in variables), step=step, seconds=seconds
                )
            saved_seconds = seconds
