"""`Pipeline`: a model whose layers are spread over the ranks of a job, used as if it were whole."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from stagewire.checkpoints.torch_shares import Share
from stagewire.pipeline.checkpoint import check_mode, count_checkpointed
from stagewire.pipeline.costs import merge
from stagewire.pipeline.devices import choose_device, making_current, move_loss
from stagewire.pipeline.errors import Refusal
from stagewire.pipeline.group import Group
from stagewire.pipeline.hollow import refuse_torchs_clipping
from stagewire.pipeline.layout import Wishes
from stagewire.pipeline.loss import Loss, LossFunction, Normalizer
from stagewire.pipeline.planner import Planner
from stagewire.pipeline.ready import Microbatch
from stagewire.pipeline.rehearsal import traits_of
from stagewire.pipeline.report import Report, make_report
from stagewire.pipeline.runner import Runner
from stagewire.pipeline.scaling import GradScaler
from stagewire.pipeline.schedule import parse_schedule
from stagewire.pipeline.stage import Stage, check_same_everywhere
from stagewire.pipeline.stopwatch import Stopwatch
from stagewire.pipeline.storage import Optimizers, Storage
from stagewire.transport import Streams

Path = str | os.PathLike[str]


class Pipeline:
    """One pipeline over the job's ranks, each of which runs one stage of `model`.

    The constructor and the methods that say so are joint: every rank calls them in the same order
    with the same arguments. If all turn the arguments down, the pipeline stays open. After any
    other error it closes, and the other ranks raise a `PeerError` that carries the traceback.

    Args:
        model: Any module that runs layers one after another, built on every rank. Training starts
            from rank 0's weights. This rank's layers are trained in place, and the weights of the
            others are freed.
        microbatches: How many pieces to cut each replica's batch into, at most.
        loss_fn: `loss_fn(output, target)`, written as for the whole batch. It must have no side
            effects, since it is also called on stand-in outputs. By default, the model's own loss.
        normalizer: What the loss divides by, for one where the pipeline cannot find that out.
        split: The first layer of each chunk after the first, by name or by index. By default the
            chunks are balanced.
        sample: A batch to measure the layers on: the model's argument, a tuple of its arguments or
            a dict of its keyword arguments.
        schedule: `"auto"`, `"gpipe"`, `"1f1b"`, `"interleaved"`, `"zb-h1"` or `"zb-v"`.
        memory: How much activation memory `"auto"` may use, as a multiple of what 1F1B does.
        checkpoint: Which micro-batches drop their activations and recompute them for the backward
            pass: `"always"` (or True), `"except_last"` or `"never"` (or False).
        replicas: How many copies of the pipeline share the ranks, and each batch.
        batches: `"global"` if every rank is given the whole batch, or `"replica"` if each is given
            only its replica's share.
        weights: A safetensors file or a directory of them, for a model on the meta device.
        device: Where this rank's layers run: by default where the model is. `"cuda"` is the GPU of
            this process's local rank, and `"auto"` is that if there is one.
        streams: The ranks to run on, which the pipeline takes over. By default, the whole job.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        microbatches: int = 8,
        loss_fn: LossFunction | None = None,
        normalizer: Normalizer | None = None,
        split: Sequence[str | int] | None = None,
        sample: Any = None,
        schedule: str = "auto",
        memory: float = 1.0,
        checkpoint: str | bool = "never",
        replicas: int = 1,
        batches: str = "global",
        weights: Path | None = None,
        device: torch.device | str | int | None = None,
        streams: Streams | None = None,
    ) -> None:
        streams = Streams.join("pipeline") if streams is None else streams
        everyone = Group(streams)
        with everyone.operation("Pipeline()"):
            _check_count("microbatches", microbatches)
            _check_count("replicas", replicas)
            if everyone.size % replicas:
                raise ValueError(f"{everyone.size} ranks cannot form {replicas} equal replicas")
            if batches not in ("global", "replica"):
                raise ValueError(f"batches must be 'global' or 'replica', not {batches!r}")
            if isinstance(checkpoint, bool):
                checkpoint = "always" if checkpoint else "never"
            check_mode(checkpoint)
            schedule = parse_schedule(schedule)
            if not isinstance(model, nn.Module):
                raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
            device = choose_device(device, model)
            settings = [f"{microbatches=}", f"{schedule=}", f"{memory=}", f"{replicas=}"]
            given = [f"loss_fn: {loss_fn is not None}", f"sample: {sample is not None}"]
            check_same_everywhere(everyone, [*settings, f"{batches=}", *given, device.type])
            if device.type == "cuda":
                streams.use_device(device)

        self._group = group = Group(streams, replicas)
        with group.operation("Pipeline()"):
            gather = partial(group.gather, among=group.copies_of(group.stage))
            traits = traits_of(model)
            self._loss = Loss(loss_fn, normalizer, gather if replicas > 1 else None, traits)
            wishes = Wishes(split, sample, schedule, microbatches, memory, device)
            self._stage = stage = Stage(model, group, wishes, weights, watch_loss=loss_fn is None)
            move_loss(loss_fn, device)
            self._layout = layout = stage.layout
            costs = merge([cost for _, cost in layout.runs], layout.cuts)
            self._planner = Planner(schedule, layout.placement, costs, memory)
            self._storage = Storage(
                layout.model, layout.parameters, layout.buffers, group, layout.stage_of_layers()
            )
        weakref.finalize(self, stage.close, "")
        self._microbatches, self._memory, self._checkpoint = microbatches, memory, checkpoint
        per_replica = batches == "replica"
        self._runner = Runner(stage, group, self._loss, microbatches, per_replica=per_replica)
        self._device = device
        self._scaler: GradScaler | None = None
        self._stopwatch: Stopwatch | None = None
        self._steps = 0
        self._evaluations = 0  # Since the last step.

    @property
    def rank(self) -> int:
        """This process's, among all replicas: `replica * stages + stage`."""
        return self._group.rank

    @property
    def stage(self) -> int:
        return self._group.stage

    @property
    def stages(self) -> int:
        """The number of ranks in one replica."""
        return self._group.stages

    @property
    def replica(self) -> int:
        return self._group.replica

    @property
    def replicas(self) -> int:
        return self._group.replicas

    @property
    def split(self) -> tuple[str, ...]:
        """The name of the first layer of each chunk after the first."""
        return self._layout.split

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def steps(self) -> int:
        """How often `step` has run. `save` and `load` keep it, and random numbers depend on it."""
        return self._steps

    def step(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """Run `model(*args, **kwargs)` forward and backward, adding to each `grad`. Joint.

        Returns the whole batch's loss, detached, on every rank. A list of `Microbatch` may stand in
        place of all arguments.
        """
        group, stage, executor = self._group, self._stage, self._stage.executor
        given = Microbatch(*args, target=target, **kwargs)
        taking = self._runner.taking("step", given, self._steps, 0)
        with group.operation("step"), taking as (batch, calls, seed):
            count = len(batch.sizes)
            program = self._planner.schedule(count)[group.stage]
            recomputed = count_checkpointed(self._checkpoint, count)
            scale = None if self._scaler is None else self._scaler.scale
            with stage.running(), stage.gradients.collecting():
                loss = self._loss.training(batch, scale) if executor.has_last else None
                stopwatch = executor.train(program, calls, seed, loss, recomputed)
                value = self._runner.share(None if loss is None else loss.finish())
            self._steps, self._evaluations, self._stopwatch = self._steps + 1, 0, stopwatch
            if self._planner.end_step():
                self._planner.observe(group.gather(stopwatch.timeline())[: group.stages])
            return cast(Tensor, value)

    def evaluate(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Any:
        """Run the whole batch forward without gradients, in the mode set by `train` or `eval`.

        Joint. Returns the model's output on every rank or, given a `target`, the loss.
        """
        given = Microbatch(*args, target=target, **kwargs)
        with (
            self._group.operation("evaluate"),
            # Writes in place are found by their versions, which inference mode does not count.
            torch.inference_mode(False),
            torch.no_grad(),
            self._runner.taking("evaluate", given, self._steps, self._evaluations + 1) as work,
        ):
            self._evaluations += 1
            collector = self._loss.evaluating(work.batch) if self._stage.executor.has_last else None
            return self._runner.forward(work.calls, len(work.batch.sizes), work.seed, collector)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Scale the gradients so that the whole model's norm is at most `max_norm`. Joint.

        Returns that norm before scaling, on every rank.
        """
        with self._group.operation("clip_grad_norm_"):
            try:
                max_norm, norm_type = float(max_norm), float(norm_type)
                if not norm_type > 0:
                    raise ValueError(f"norm_type must be positive, not {norm_type}")
            except (TypeError, ValueError) as error:
                self._group.decline("clip_grad_norm_", error)
            self._group.agree(f"clip_grad_norm_({max_norm}, {norm_type})")
            norm = self._stage.gradients.norm(norm_type).to(self._device)
            if error_if_nonfinite and not norm.isfinite():
                raise Refusal(f"cannot clip gradients whose norm is {norm.item()}")
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm

    def grad_scaler(self, **options: Any) -> torch.amp.GradScaler:
        """A `GradScaler` that all ranks share. From now on, `step` scales the loss with it."""
        self._scaler = GradScaler(self._group, self._device, **options)
        return self._scaler

    def save(self, path: Path, optimizer: Optimizers = None) -> None:
        """Write the weights, and the optimizer's state, to a directory, atomically. Joint."""
        with self._group.operation("save"):
            self._group.agree("save")
            self._storage.save(path, optimizer, self._steps)

    def load(self, path: Path, optimizer: Optimizers = None) -> None:
        """Read what `save` wrote, under any split and number of ranks. Joint."""
        with self._group.operation("load"):
            self._group.agree("load")
            if (steps := self._storage.load(path, optimizer)) is not None:
                self.resume_at(steps)

    def held_share(self) -> Share:
        """What this rank holds, by name. With `resume_at`, this is how `elastic.State` sees it."""
        return self._storage.share

    def resume_at(self, steps: int) -> None:
        """Set `steps`, after the weights have been restored."""
        self._steps, self._evaluations = steps, 0

    def state_dict(self, ranks: int | Iterable[int] | None = None) -> dict[str, Any]:
        """A copy of the whole model's, on `ranks` or by default on all. Joint."""
        with self._group.operation("state_dict"):
            self._group.agree("state_dict")
            return self._storage.state_dict(ranks)

    def report(self) -> Report:
        """Where the time and the memory of the last step went. Joint."""
        layout = self._layout
        with self._group.operation("report"), making_current(self._device):
            self._group.agree("report")
            if self._stopwatch is None:
                raise Refusal("there is nothing to report yet: call step first")
            return make_report(
                self._group,
                self._stopwatch.timeline(),
                layout.placement,
                self._planner.name,
                layout.runs,
                layout.cuts,
                self._microbatches,
                self._memory,
            )

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the names that the whole model gives them."""
        for weight in self._stage.parameters:
            yield weight.name, cast(nn.Parameter, weight.tensor)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters, for its optimizer."""
        if self.stages > 1:
            refuse_torchs_clipping()
        for _, parameter in self.named_parameters():
            yield parameter

    def train(self, mode: bool = True) -> Self:
        """Put the model in training mode, or take it out of it."""
        self._layout.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def close(self) -> None:
        """Leave the pipeline now. Exiting or dropping the last reference does the same."""
        self._stage.close(f"{self._group.name} called close()")


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
