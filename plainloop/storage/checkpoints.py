"""Save and resume whatever the loop holds in its `state`, and write best/ and final/."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from filelock import FileLock
from torch.optim import Optimizer
from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.errors import Abandoned, exit_on_error
from plainloop.hardware.parallel import Parallel, all_meet_an_error
from plainloop.hardware.signals import StopSignal
from plainloop.models.lora import has_adapter, merge_adapter
from plainloop.models.save import save_weights
from plainloop.models.weights import added_parameters, restore, save_added, save_own_tensors
from plainloop.storage import own_state
from plainloop.storage.bf16 import round_to_bf16
from plainloop.storage.checkpoint_files import (
    check_weights,
    checkpoint_path,
    list_checkpoints,
    load_scaler,
    remove_old_checkpoints,
    save_scaler,
    step_of,
    write_progress,
)
from plainloop.storage.files import cannot_write, carry_over, remove, saving, temporary_name
from plainloop.storage.optimizer_state import check_shares, load_optimizer, save_optimizer, save_shares
from plainloop.storage.ownership import checkpoint_files
from plainloop.storage.run_folder import RunFolder, final_models, mark_as_checkpointed
from plainloop.tasks.base import Task
from plainloop.tasks.saving import save_all_parts
from plainloop.training.progress import Progress


class Checkpoints:
    """Every rank must make the same calls. The main process writes, and every rank reads."""

    def __init__(self, folder: RunFolder, task: Task, state: own_state.Parts, parallel: Parallel) -> None:
        self.accelerator, self.config = folder.accelerator, folder.config
        self.folder, self.task, self.state, self.parallel = folder, task, state, parallel
        self.added = added_parameters(parallel.model, task.loaded_names)
        self.saved: Progress | None = None
        self.unsaved: Progress | None = None  # After the last step, until the next one changes the weights.
        self.is_in_a_step = False
        self.stop: StopSignal | None = None
        self.lock = threading.Lock()  # A thread that saves a hung run holds it, so that the weights stay as they are.

    def resume(self) -> Progress:
        """Restore each part of `state` from the newest whole checkpoint, if there is one."""
        model = self.state["model"]
        optimizers, others = self._parts()
        own_state.check_storable(others)
        for optimizer in optimizers.values() if self.parallel.in_lockstep else []:
            check_shares(optimizer)
        self._try_saving(model)
        checkpoint, progress = self.folder.find_start()
        if checkpoint:
            restore(model, checkpoint / "model.safetensors")
            for file, optimizer in optimizers.items():
                if (checkpoint / file).exists():
                    load_optimizer(optimizer, model, self.parallel.names, checkpoint / file)
                else:
                    say(f"Note: {checkpoint} has no {file}, so that optimizer starts afresh.")
            load_scaler(self.accelerator, checkpoint)
            own_state.restore(self.accelerator, others, checkpoint)
            self.saved = replace(progress)
            say(f"Resuming from {checkpoint}.")
        self.folder.begin(model, progress, resumed=bool(checkpoint))  # Only now, when the checkpoint is known to fit.
        return progress

    def _try_saving(self, model: PreTrainedModel) -> None:
        """A model that cannot be saved must not be trained first. Saving best/ at step 0 shows that too."""
        folder = self.folder
        if not folder.data.train or self.config.earlier_run.get("checkpointed"):
            return
        if folder.data.best and self.config.eval.on_start:
            return
        with self._whole(model):
            if folder.writes:
                with saving(trial := temporary_name(folder.path / "final")) as partial:
                    save_weights(model, partial, self.config.model, self.added)
                    save_all_parts(self.task, model, partial)
                remove(trial)

    def _parts(self) -> tuple[dict[str, Optimizer], own_state.Parts]:
        """The optimizers by their files' names, and the other parts but the model."""
        optimizers, others = own_state.sort_parts(self.accelerator, self.state)
        files = [f"optimizer_{number}.bin" if number else "optimizer.bin" for number in range(len(optimizers))]
        return dict(zip(files, optimizers, strict=True)), others

    def save(self, progress: Progress) -> None:
        if progress != self.saved:
            self._save(progress, self.folder.writes)
            if self.folder.writes:
                remove_old_checkpoints(self.folder.path, self.config.checkpoint.keep, progress.best_step)
            self.folder.note_checkpoint(progress.step)
        self.saved, self.unsaved = replace(progress), None
        self.accelerator.wait_for_everyone()  # A rank that left now would have the launcher end the one that saves.

    def _save(self, progress: Progress, writes: bool) -> None:
        model, names = self.state["model"], self.parallel.names
        path = checkpoint_path(self.folder.path, progress.step)
        optimizers, others = self._parts()
        own_states = own_state.collect(others)
        with self._whole(model):
            shares = {}
            for file, optimizer in optimizers.items() if self.parallel.in_lockstep else []:
                shares[file] = temporary_name(path.parent / file)
                save_shares(optimizer, names, shares[file])  # Each rank writes its own.
            if not writes:
                return
            self.folder.sync_log()  # The log must never fall behind a checkpoint.
            check_weights(model, progress.step)
            with saving(path) as partial:
                save_own_tensors(model, partial)
                for file, optimizer in optimizers.items():
                    save_optimizer(optimizer, names, partial / file)
                for file, staged in shares.items():
                    staged.rename((partial / file).with_suffix(""))
                save_scaler(self.accelerator, partial)
                own_state.write(own_states, partial)
                save_all_parts(self.task, model, partial)
                save_added(model, self.added, partial)
                write_progress(partial, progress)
                carry_over(path, partial, checkpoint_files(path))

    @contextmanager
    def _whole(self, model: PreTrainedModel, with_frozen: bool = False) -> Iterator[None]:
        try:
            with self.parallel.whole(model, self.folder.path, with_frozen):
                yield
        except OSError as error:
            raise cannot_write(self.folder.path, error) from None

    # Models for from_pretrained

    def save_model(self, model: PreTrainedModel, name: str, step: int) -> None:
        """Saving "merged" folds the adapter in, for good."""
        with self._whole(model, with_frozen=name == "merged"):
            if not self.folder.writes:
                return
            check_weights(model, step)
            with self.folder.writing_model(name) as partial:
                save_added(model, self.added, partial)  # First, as some may hang on peft's wrapper.
                if name == "merged" and has_adapter(model):
                    model = merge_adapter(model)
                save_weights(model, partial, self.config.model, self.added)
                save_all_parts(self.task, model, partial)
                if self.config.checkpoint.dtype:
                    round_to_bf16(partial)

    def save_final(self, model: PreTrainedModel, step: int) -> None:
        for name in final_models(self.config):
            self.save_model(model, name, step)

    # Saving after an error

    def step_begins(self) -> None:
        """From here until `step_is_done`, the task's state and the user's may be half way between two steps."""
        self.is_in_a_step = True

    def weights_are_changing(self) -> None:
        """An error from here until `step_is_done` must not save them."""
        with self.lock:
            self.unsaved = None
        if self.stop:
            self.stop.watchdog.allow_more_time()

    def step_is_done(self, progress: Progress) -> None:
        self.unsaved = replace(progress)
        self.is_in_a_step = False

    @contextmanager
    def saving_on_error(self, stop: StopSignal) -> Iterator[None]:
        """After an error, or a signal to a step that hangs, save the last complete step if that can be done exactly."""
        self.stop = stop
        try:
            with stop.insisting(self._can_save_now, lambda: self._save_and_exit(stop.number)):
                yield
        except BaseException:
            with suppress(Exception), self.lock:  # The first error is the one to show.
                if self.unsaved:
                    self._rescue(self.unsaved)
            raise

    def _can_save_now(self) -> bool:
        """Whether this rank alone could save the last whole step, in the middle of the next."""
        return bool(self.unsaved) and not self.folder.needs_every_rank and not self._parts()[1]

    def _save_and_exit(self, signal: int) -> None:
        """From a thread, as the main one is stuck in native code, or waits for a rank that is."""
        with self.lock, exit_on_error():
            if self.unsaved and not self.folder.needs_every_rank:
                self._rescue(self.unsaved)
            raise Abandoned(signal)

    def _rescue(self, progress: Progress) -> None:
        _, others = self._parts()
        if self.is_in_a_step and others:
            print("\nYour own state may be half way through a step. The last checkpoint stands.", file=sys.stderr)
        elif not self.folder.needs_every_rank:
            with FileLock(self.folder.path / ".plainloop-saving"):  # By itself, as the others may be waiting for it.
                self._save_unless_saved(progress, writes=True)
        elif all_meet_an_error(self.accelerator):
            self.parallel.recover()
            self._save_unless_saved(progress, self.folder.writes)
            self.accelerator.wait_for_everyone()
        else:
            print("\nA rank of this run cannot save alone. The last checkpoint stands.", file=sys.stderr)

    def _save_unless_saved(self, progress: Progress, writes: bool) -> None:
        if progress.step not in map(step_of, list_checkpoints(self.folder.path)):
            self._save(progress, writes)
            if writes:
                mark_as_checkpointed(self.folder.path, self.folder.data)
                print(f"\nSaved step {progress.step}. The same command carries on from there.", file=sys.stderr)
