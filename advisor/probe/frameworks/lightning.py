"""Lightning's loops over epochs, training batches and evaluation batches."""

import math
import os
from typing import Any

from ..faults import safely
from ..hooks import chores
from ..hooks.imports import wrap
from ..process.channel import Channel, Message
from ..spec import Spec
from .followed import COUNTERS, EPOCH, STEP, Followed, evaluation_key, must_reach_everything

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
VALIDATING = "trainer|validating"


def follow(spec: Spec, package: Any) -> None:
    """Before version 2, the loops had no underscore, and a loop of its own went over evaluation batches."""
    loops, fit = package.loops, _Fit(spec)
    mark = "_" if hasattr(loops, "_FitLoop") else ""
    epochs, steps, evaluations, predictions = (
        getattr(loops, f"{mark}{name}Loop") for name in ("Fit", "TrainingEpoch", "Evaluation", "Prediction")
    )
    wrap(epochs, "run")(fit.run)
    wrap(epochs, "on_advance_start")(fit.begin_epoch)
    wrap(epochs, "on_run_end")(fit.end)
    wrap(steps, "run")(fit.run_epoch)
    wrap(steps, "on_advance_end")(fit.end_step)
    wrap(steps, "_should_check_val_fx")(fit.should_validate)
    batches = (
        [(evaluations, "_evaluation_step"), (predictions, "_predict_step")]
        if mark
        else [(loops.EvaluationEpochLoop, "advance"), (loops.PredictionEpochLoop, "advance")]
    )
    for owner, step in zip((evaluations, predictions), batches, strict=True):
        evaluation = _Evaluation(spec, fit)
        wrap(owner, "reset")(evaluation.begin)
        wrap(*step)(evaluation.step)
        wrap(owner, "on_run_end")(evaluation.end)
        if spec.mode == "scout" and owner is evaluations:
            wrap(owner, "run")(evaluation.time)
    if spec.mode == "scout":
        wrap(package.callbacks.ModelCheckpoint, "_save_checkpoint")(_time_saving)


def _time_saving(save: Any, saver: Any, trainer: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    is_last = saver.CHECKPOINT_NAME_LAST in os.path.basename(path)
    key = _saving_key(saver, is_last and saver.save_last)
    with chores.timed(key, "saving", is_optional=saver.monitor is not None and saver.save_top_k > 0 and not is_last):
        return save(saver, trainer, path, *args, **kwargs)


def _saving_key(saver: Any, is_last: bool) -> str:
    return f"trainer|saving|{saver.state_key}|{bool(is_last)}"


def _expect_chores(trainer: Any) -> None:
    epochs = _epochs_left(trainer)
    batches = min(epochs * trainer.num_training_batches, _batches_left(trainer))
    if not math.isfinite(batches) or not math.isfinite(trainer.num_training_batches):
        return
    every, every_epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    validations = 0
    if trainer.enable_validation and every and math.isfinite(every):
        whole_epochs, rest = divmod(batches, trainer.num_training_batches)
        in_epochs = whole_epochs // (every_epochs or 1) * (trainer.num_training_batches // every) + rest // every
        validations = int(in_epochs if every_epochs else batches // every)
        chores.expect(VALIDATING, "evaluation", EPOCH, validations)
    for saver in (each for each in trainer.checkpoint_callbacks if hasattr(each, "_every_n_train_steps")):
        if saver._every_n_train_steps:
            saves = batches // trainer.accumulate_grad_batches // saver._every_n_train_steps
        elif saver._every_n_epochs:
            saves = (epochs if saver._should_save_on_train_epoch_end(trainer) else validations) // saver._every_n_epochs
        else:
            continue
        for is_last in [False] * bool(saver.save_top_k) + [True] * (saver.save_last is True):
            chores.expect(_saving_key(saver, is_last), "saving", EPOCH, int(saves))


def ask_for_ranks(spec: Spec, module: Any) -> None:
    """Lightning would start the other ranks as programs that we do not see. It leaves that to torchrun, or to us."""

    @wrap(module._SubprocessScriptLauncher, "_call_children_scripts")
    def _(start: Any, launcher: Any) -> None:
        if launcher.num_processes == 1:
            return start(launcher)  # type: ignore[no-any-return]
        channel = Channel(spec, "child")
        channel.send(Message("needs ranks", ranks=launcher.num_processes))
        channel.wait()
        os._exit(0)


class _Fit:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.epochs: Followed | None = None
        self.steps: Followed | None = None
        self.validated = self.shortened = self.owes_validation = False

    def run(self, run: Any, loop: Any) -> None:
        self.epochs, self.shortened = None, False
        steps = loop.epoch_loop
        automatic, manual = (
            (steps.batch_loop.optimizer_loop, steps.batch_loop.manual_loop)
            if hasattr(steps, "batch_loop")
            else (steps.automatic_optimization, steps.manual_optimization)
        )
        updates = [automatic.optim_progress, manual.optim_step_progress]
        COUNTERS[STEP] = [steps.batch_progress, steps.scheduler_progress, *updates]
        COUNTERS[EPOCH] = [loop.epoch_progress, *COUNTERS[STEP]]
        try:
            run(loop)
        finally:
            if self.epochs:
                self.epochs.close()

    def begin_epoch(self, begin: Any, loop: Any) -> None:
        if not self.epochs and self.spec.mode == "scout":
            safely(_expect_chores, loop.trainer)
        self.epochs = self.epochs or Followed(self.spec, EPOCH, _epochs_left(loop.trainer))
        if not self.epochs.advance():
            raise StopIteration  # which Lightning takes for the end of the loop
        begin(loop)

    def end(self, end: Any, loop: Any) -> None:
        if self.epochs:
            self.epochs.close()
            if self.shortened or self.epochs.was_cut:
                _save_if_never_due(loop.trainer)
        end(loop)

    def run_epoch(self, run: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        self.validated = self.owes_validation = False
        batches = loop.trainer.num_training_batches - loop.batch_progress.current.ready * loop.restarting
        self.steps = Followed(self.spec, STEP, min(batches, _batches_left(loop.trainer)))
        self.steps.advance()
        try:
            run(loop, *args, **kwargs)
        finally:
            self.steps.close()

    def end_step(self, validate_if_due: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        """The step ends first, so that validation after the last one belongs to the epoch."""
        assert self.steps
        if loop._is_training_done:
            self.steps.close()
        elif not self.steps.advance():
            self.shortened = loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            self.owes_validation = not self.validated and _validates_in_this_epoch(loop)
        if not self.steps.is_open and must_reach_everything(self.spec):
            self.owes_validation = loop.trainer.enable_validation
        validate_if_due(loop, *args, **kwargs)
        if self.steps.was_cut and chores.needs_rehearsal(VALIDATING):
            loop.trainer.validating = True
            with chores.rehearsal():
                loop.val_loop.run()
            loop.trainer.training = True

    def should_validate(self, is_due: Any, *args: Any, **kwargs: Any) -> bool:
        due = bool(self.owes_validation or is_due(*args, **kwargs))
        self.validated |= due
        return due


class _Evaluation:
    def __init__(self, spec: Spec, fit: _Fit) -> None:
        self.spec, self.fit = spec, fit
        self.batches: Followed | None = None

    def time(self, run: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        within_fit = loop.trainer.state.fn == "fit" and not loop.trainer.sanity_checking
        with chores.timed(VALIDATING if within_fit else "trainer|testing", "evaluation"):
            try:
                return run(loop, *args, **kwargs)
            finally:
                if self.batches:  # a rehearsal that was stopped
                    self.batches.close()

    def begin(self, reset: Any, loop: Any) -> None:
        # Several loaders run one after the other, and a cut would lose the later ones' metrics.
        lengths = loop._get_max_batches() if hasattr(loop, "_get_max_batches") else loop.max_batches
        if len(lengths) == 1 and not loop.trainer.sanity_checking:
            self.batches = Followed(self.spec, evaluation_key(self.fit.epochs, self.fit.steps), lengths[0])
            self.batches.advance()
        reset(loop)

    def step(self, step: Any, *args: Any, **kwargs: Any) -> None:
        step(*args, **kwargs)
        if self.batches and not self.batches.advance() and self.batches.was_cut:
            raise StopIteration

    def end(self, end: Any, loop: Any) -> Any:
        if self.batches:
            self.batches.close()
        self.batches = None
        return end(loop)


def _batches_left(trainer: Any) -> float:
    if trainer.max_steps < 0:
        return math.inf
    batches_per_update = trainer.accumulate_grad_batches / max(1, len(trainer.optimizers))
    return math.ceil(float(trainer.max_steps - trainer.global_step) * float(batches_per_update))


def _epochs_left(trainer: Any) -> float:
    by_epochs = math.inf if trainer.max_epochs < 0 else trainer.max_epochs - trainer.current_epoch
    if trainer.max_steps < 0:
        return by_epochs
    return min(by_epochs, max(1, math.ceil(_batches_left(trainer) / trainer.num_training_batches)))


def _validates_in_this_epoch(loop: Any) -> bool:
    """Had it run in full."""
    every = loop.trainer.val_check_batch
    return bool(loop._should_check_val_epoch() and every and every <= loop.trainer.num_training_batches)


def _save_if_never_due(trainer: Any) -> None:
    """The code after `fit` may load a checkpoint that the whole run would have saved."""
    for saver in trainer.checkpoint_callbacks:
        if hasattr(saver, "_save_topk_checkpoint") and not (saver.best_model_path or trainer.fast_dev_run):
            metrics = saver._monitor_candidates(trainer)
            if saver.monitor is None or saver.monitor in metrics:
                saver._save_topk_checkpoint(trainer, metrics)
            saver._save_last_checkpoint(trainer, metrics)
