"""The training state of one fit: its batches, learning rate, early stopping and pruning."""

import math

import numpy as np

from trainables.nn.dropout import PERIOD
from trainables.training.optimiser import NO_OP_FACTORS, compute_adam_factors
from trainables.training.step import EpochBatches
from trainables.types import Fit

# A fit that is still improving is not pruned: slowly converging fits often end with the best loss.
MIN_STALLED_EPOCHS = 4
_COSINE_FLOOR = 0.1  # as a fraction of the initial learning rate


class TrainingState:
    """The order of its batches depends only on `fit.seed`."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.random = fit, np.random.default_rng(fit.seed)
        self.train_loss: list[float] = []
        self.valid_loss: list[float] = []
        self.valid_score: list[float] = []  # only with `stop_on: auc`
        self.best_loss, self.best_epoch, self.step_count = math.inf, 0, 0
        self.status = "running"
        self.scaling = fit.split.target.compute_scaling(
            fit.split.labels[list(fit.split.outer_train)]
        )
        self.y_true = (fit.split.labels - self.scaling[0]) / self.scaling[1]  # standardised
        self._best_criterion = (math.inf, math.inf)

    @property
    def curves(self) -> dict[str, list[float]]:
        losses = {"train_loss": self.train_loss, "valid_loss": self.valid_loss}
        return losses | ({"valid_score": self.valid_score} if self.valid_score else {})

    def record_epoch(
        self, train_loss: float, valid_loss: float, logits: np.ndarray | None = None
    ) -> bool:
        """Record an epoch's losses, update `status`, and return whether the epoch is the best so far.

        `stop_on: auc` needs the validation `logits`. `valid_loss` breaks ties in the score.
        """
        self.train_loss.append(train_loss)
        self.valid_loss.append(valid_loss)
        epoch, settings, score = len(self.valid_loss), self.fit.settings, 0.0
        if settings.get("stop_on") == "auc" and logits is not None and math.isfinite(valid_loss):
            target, split = self.fit.split.target, self.fit.split
            score = float(
                np.nan_to_num(
                    target.compute_score(
                        split.labels[split.valid], target.convert_to_predictions(logits)
                    )
                )
            )
            self.valid_score.append(score)
        self.best_loss = min(self.best_loss, valid_loss)
        if math.isfinite(valid_loss) and (-score, valid_loss) < self._best_criterion:
            self._best_criterion, self.best_epoch = (-score, valid_loss), epoch
        thresholds = [
            threshold
            for first_epoch, threshold in settings.get("prune_at", ())
            if first_epoch <= epoch
        ]
        if not math.isfinite(train_loss + valid_loss):
            self.status = "diverged"
        elif epoch in (settings["epochs"], self.best_epoch + (settings["patience"] or math.inf)):
            self.status = "finished"
        elif (
            thresholds
            and self.best_loss > thresholds[-1]
            and epoch - self.best_epoch >= MIN_STALLED_EPOCHS
        ):
            self.status = "pruned"
        return self.best_epoch == epoch


def draw_epoch_batches(states: list[TrainingState], batch_size: int) -> EpochBatches:
    """Return the next epoch's batches. A fit with fewer steps than another is padded with no-ops."""
    row_counts = np.array([len(state.fit.split.train) for state in states])
    step_counts = -(-row_counts // batch_size)
    steps = np.arange(step_counts.max())[:, None]
    orders = np.zeros((len(states), row_counts.max()), np.int64)
    seeds = np.ones((len(steps), len(states), 1))
    mixup_weights = np.zeros((len(steps), len(states), 1))
    for i, (state, step_count) in enumerate(zip(states, step_counts.tolist(), strict=True)):
        orders[i, : row_counts[i]] = state.random.permutation(state.fit.split.train)
        seeds[:step_count, i, 0] = state.random.integers(1, PERIOD, step_count)
        if mixup := state.fit.settings.get("mixup"):
            mixup_weights[:step_count, i, 0] = state.random.beta(mixup, mixup, step_count)
        state.step_count += step_count
    indices = steps[..., None] * batch_size + np.arange(batch_size)  # [steps, 1, size]
    # The order is random, so the next row in it is a random mixup partner.
    rows, partners = (
        orders[np.arange(len(states))[:, None], (indices + shift) % row_counts[:, None]]
        for shift in (0, 1)
    )
    settings = [state.fit.settings for state in states]
    lr, weight_decay, epochs, is_cosine = np.array(
        [(s["lr"], s["weight_decay"], s["epochs"], s.get("lr_schedule") == "cosine") for s in settings]
    ).T  # fmt: skip
    global_steps = np.array([state.step_count for state in states]) - step_counts + steps
    decay = (1 - np.cos(np.pi * global_steps / (epochs * step_counts))) / 2
    factors = compute_adam_factors(
        global_steps + 1, lr * (1 - is_cosine * (1 - _COSINE_FLOOR) * decay), weight_decay
    )
    factors[steps >= step_counts] = NO_OP_FACTORS
    return EpochBatches(
        rows, indices < row_counts[:, None], partners, mixup_weights, seeds, factors
    )
