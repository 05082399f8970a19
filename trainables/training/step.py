"""The device operations of an epoch: Adam steps, then validation. On a GPU each is a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.training.optimiser import NO_OP_FACTORS
from trainables.training.vectorised import VectorisedModel, pad_rows

Operation = Callable[[], None]
Capture = Callable[[Operation], Operation | None]  # returns a replay function, or None


class EpochBatches(NamedTuple):
    """An epoch's batches, each field [steps, fits, columns]. All are exact in float32."""

    rows: np.ndarray
    mask: np.ndarray  # 0 for padding rows
    partners: np.ndarray  # the mixup partner of each row
    mixup_weight: np.ndarray  # the weight of the partners
    seed: np.ndarray  # the dropout seed
    factors: np.ndarray  # from `compute_adam_factors`


class EpochRunner:
    """`run_epoch` only enqueues operations. They write their results to `losses` and `logits`."""

    def __init__(
        self,
        model: VectorisedModel,
        y_true: np.ndarray,
        valid_rows: Sequence[np.ndarray],
        batch_size: int,
        moments: Tensor,
        capture: Capture,
        uses_mixup: bool = False,
    ) -> None:
        """`y_true` [fits, recordings] is standardised, and `valid_rows` has one array per fit."""
        self.model = model
        self.batch_size = batch_size
        self.moments = moments
        self.uses_mixup = uses_mixup
        self.losses = model.flat_weights.new_zeros(len(y_true))  # each fit's sum over the epoch
        self._y_true = model.inputs.convert_to_tensor(y_true.astype("f4"))
        self._valid_rows = model.inputs.convert_to_tensor(pad_rows(valid_rows))
        self.logits = model.flat_weights.new_zeros(
            *self._valid_rows.shape, model.target.output_count
        ).squeeze(2)
        self._column_counts = [batch_size, batch_size, batch_size, 1, 1, len(NO_OP_FACTORS)]
        self._batch = model.flat_weights.new_zeros(len(y_true), sum(self._column_counts))
        self._replays = capture(self._run_training_step), capture(self._run_validation)

    def run_epoch(self, batches: EpochBatches) -> None:
        """Train, then validate. `batches` is transferred as one tensor, and copied per step."""
        train = self._replays[0] or self._run_training_step
        validate = self._replays[1] or self._run_validation
        self.losses.zero_()
        for batch in self.model.inputs.convert_to_tensor(
            np.concatenate(batches, -1, dtype=np.float32)
        ):
            self._batch.copy_(batch)
            train()
        validate()

    def _run_training_step(self) -> None:
        with self.model.backend.configure_tensor_cores(self.losses.device):
            self._update_weights()

    def _update_weights(self) -> None:
        model = self.model
        rows, mask, partners, mixup_weight, seeds, factors = self._batch.split(
            self._column_counts, 1
        )
        if not model.vectorised:  # a single fit needs no padding
            row_count = int(mask.sum())
            rows, mask, partners = rows[:, :row_count], mask[:, :row_count], partners[:, :row_count]
        rows = rows.long()
        y_true = self._y_true.gather(1, rows)
        labels = {"labels": y_true} if model.target.class_count else {}
        mixup = (partners.long(), mixup_weight) if self.uses_mixup else None
        outputs = model.forward(rows, seeds[:, 0].long(), mixup, mask=mask, **labels)
        losses = model.target.compute_training_losses(outputs["logits"], y_true)
        if mixup:
            partner_losses = model.target.compute_training_losses(
                outputs["logits"], self._y_true.gather(1, mixup[0])
            )
            losses = losses + mixup_weight * (partner_losses - losses)
        loss_sums = (losses * mask).sum(1)
        loss = loss_sums / mask.sum(1).clamp(min=1)
        if "penalty" in outputs:
            loss = loss + outputs["penalty"]
        gradients = torch.autograd.grad(loss.sum(), model.leaves, materialize_grads=True)
        with torch.no_grad():
            self.losses += loss_sums
            gradient = torch.cat([g.reshape(len(rows), -1) for g in gradients], 1)
            model.backend.apply_adam(model.flat_weights, gradient, self.moments, factors)

    def _run_validation(self) -> None:
        self.logits.copy_(
            self.model.evaluate_rows(
                self._valid_rows, get_evaluation_chunk_size(self.model, self.batch_size)
            )["logits"]
        )


def get_evaluation_chunk_size(model: VectorisedModel, batch_size: int) -> int:
    """Return the rows per evaluation pass, which saves no tensors for backward and so fits more."""
    return (3 if model.vectorised else 2) * batch_size
