"""The Hugging Face Trainer's loops over epochs, updates and evaluation batches."""

import math
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

from ..hooks import chores
from ..hooks.imports import wrap
from ..spec import Spec
from .followed import COUNTERS, EPOCH, STEP, Followed, evaluation_key, must_reach_everything, watched

EVALUATING, SAVING = "trainer|evaluating", "trainer|saving"


def follow(spec: Spec, module: Any) -> None:
    training = _Training(spec)
    wrap(module.Trainer, "train")(training.train)
    wrap(module.Trainer, "evaluation_loop")(training.evaluate)
    wrap(module.CallbackHandler, "on_epoch_begin")(training.begin_epoch)
    wrap(module.CallbackHandler, "on_step_end")(training.end_step)
    wrap(module.CallbackHandler, "on_epoch_end")(training.end_epoch)
    wrap(module.CallbackHandler, "on_train_end")(training.end)
    if spec.mode == "scout":
        wrap(module.Trainer, "_evaluate" if hasattr(module.Trainer, "_evaluate") else "evaluate")(_time_evaluation)
        wrap(module.Trainer, "_save_checkpoint")(_time_saving)


def _time_evaluation(evaluate: Any, *args: Any, **kwargs: Any) -> Any:
    with chores.timed(EVALUATING, "evaluation"):
        return evaluate(*args, **kwargs)


def _time_saving(save: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with chores.timed(SAVING, "saving", is_optional=trainer.args.save_strategy == "best"):
        return save(trainer, *args, **kwargs)


def _expect_chores(args: Any, state: Any) -> None:
    """The last step is followed by each of them too."""
    if args.eval_strategy == "steps":
        chores.expect(EVALUATING, "evaluation", EPOCH, _times(state, state.eval_steps))
    if args.save_strategy == "steps":
        chores.expect(SAVING, "saving", EPOCH, _times(state, state.save_steps))


def _times(state: Any, every: int) -> int:
    return int(math.ceil(state.max_steps / every) - state.global_step // every) if every > 0 else 0


def _rehearse_chores(trainer: Any, do_what_is_due: Any) -> None:
    for key, flag in ((EVALUATING, "should_evaluate"), (SAVING, "should_save")):
        if chores.needs_rehearsal(key):
            kept = dict(vars(trainer.state)), dict(vars(trainer.control))
            setattr(trainer.control, flag, True)
            with chores.rehearsal():
                do_what_is_due()
            vars(trainer.state).update(kept[0])
            vars(trainer.control).update(kept[1])


class _Training:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.epochs: Followed | None = None
        self.steps: Followed | None = None
        self.updates_left = 0
        self.evaluated = self.saved = self.epoch_is_over = False

    def train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self.saved = False
        # On the instance, since subclasses replace this method.
        wrap(trainer, "_maybe_log_save_evaluate")(partial(self._do_chores, trainer))
        try:
            return train(trainer, *args, **kwargs)
        finally:
            vars(trainer).pop("_maybe_log_save_evaluate", None)
            self._close()

    def begin_epoch(self, begin: Any, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        per_epoch = _updates_per_epoch(handler, args, state)
        if not self.epochs:
            self.updates_left = state.max_steps - state.global_step
            self.epochs = Followed(self.spec, EPOCH, math.ceil(self.updates_left / per_epoch))
            self.epochs.advance()
            _expect_chores(args, state)
        COUNTERS[STEP] = [state]
        control = begin(handler, args, state, *rest, **kwargs)
        self.steps, self.evaluated = Followed(self.spec, STEP, min(per_epoch, self.updates_left)), False
        self.updates_left -= per_epoch
        self.steps.advance()
        return control

    def end_step(self, end: Any, *args: Any, **kwargs: Any) -> Any:
        control = end(*args, **kwargs)
        if self.steps and not self.steps.advance() and self.steps.was_cut:
            control.should_epoch_stop = True
        self.saved |= control.should_save
        return control

    def end_epoch(self, end: Any, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        assert self.steps
        self.steps.close()
        control = end(handler, args, state, *rest, **kwargs)
        by_steps = args.eval_strategy == "steps" and not self.evaluated
        if by_steps and self.steps.was_cut and state.eval_steps <= (self.steps.length or 0):
            control.should_evaluate = True  # the whole epoch would have had one
        if must_reach_everything(self.spec):
            control.should_evaluate |= by_steps
            control.should_save |= args.save_strategy == "steps" and not self.saved
        self.saved |= control.should_save
        self.epoch_is_over = True
        return control

    def _do_chores(self, trainer: Any, do_what_is_due: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An epoch ends after its logging, evaluation and saving."""
        result = do_what_is_due(*args, **kwargs)
        if self.epoch_is_over:
            _rehearse_chores(trainer, partial(do_what_is_due, *args, **kwargs))
        if self.epoch_is_over and self.epochs:
            self.epoch_is_over = False
            if trainer.control.should_training_stop:
                self.epochs.close()
            elif not self.epochs.advance():
                trainer.control.should_training_stop = True
        return result

    def end(self, end: Any, *args: Any, **kwargs: Any) -> Any:
        self._close()
        return end(*args, **kwargs)

    def _close(self) -> None:
        for loop in filter(None, (self.steps, self.epochs)):
            loop.close()
        self.epochs = None

    def evaluate(self, loop: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self.evaluated = True
        batches = _WatchedLoader(self.spec, dataloader, evaluation_key(self.epochs, self.steps))
        return loop(trainer, batches, *args, **kwargs)


class _WatchedLoader:
    def __init__(self, spec: Spec, loader: Any, key: str) -> None:
        self._spec, self._loader, self._key = spec, loader, key

    def __iter__(self) -> Iterator[Any]:
        return iter(watched(self._spec, self._loader, self._key))

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _updates_per_epoch(handler: Any, args: Any, state: Any) -> int:
    batches: Sized = handler.train_dataloader
    try:
        return max(1, math.ceil(len(batches) / int(args.gradient_accumulation_steps)))
    except TypeError:  # a stream, which runs until `max_steps`
        return int(state.max_steps)
