"""Finds where a run stands, and refuses to continue it as a different one."""

from typing import Any

from pixelcnn import console, files
from pixelcnn.config import DATASETS
from pixelcnn.errors import UserError
from pixelcnn.storage import checkpoints
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import branch
from pixelcnn.training.job import Job
from pixelcnn.training.optimizer import cooling
from pixelcnn.training.state import TrainState

_ENVIRONMENT = ("versions", "commit", "devices", "arithmetic", "microbatch_size")


def require_same_run(job: Job, run: RunDirectory) -> dict[str, Any]:
    """The record of the run that the job continues. It is empty if there is none."""
    stored = run.record() if run.has_progress() else {}
    if stored and (changes := _changes(job, run, stored)):
        raise UserError(
            f"{run} is a different run: {'; '.join(sorted(changes))}. Restore that, or choose another workdir. "
            "A branch (--resume=RUN --step=N --workdir=NEW) can change the recipe"
        )
    if stored:
        _require_same_rates(job, run, stored)
    return stored


def starting_point(job: Job, run: RunDirectory, stored: dict[str, Any], template: TrainState) -> tuple[int, TrainState]:
    """The last step that is saved whole, and the state after it. Brings the run's records up to date."""
    record = job.record()
    # A milestone stays one, even if the command that resumes the run leaves that setting out.
    record["kept_every"] = sorted({*stored.get("kept_every", []), job.settings.keep_every_steps} - {None})
    run.remove_unfinished_saves()
    step, items, damage = checkpoints.read_newest(run)
    if step is None and len(damage) > 1:
        # More likely a fault of this machine than of the files, and starting again would cost the whole run.
        raise UserError(f"none of the {len(damage)} checkpoints opens, so nothing was changed: {damage[max(damage)]}")
    for damaged, why in damage.items():
        folder = checkpoints.set_aside(run, damaged, why)
        if run.metrics_file.exists() and folder.is_dir():  # its later lines are about to be dropped
            files.write(folder / run.metrics_file.name, run.metrics_file.read_bytes())

    if step is None and job.settings.branch_from:
        step, stored = job.start.step, job.inherited
        run.describe(job.settings, record)
        items = branch.copy_checkpoint(job.settings, run, record["branches"][-1]["checksum"])
    if step is None:
        run.describe(job.settings, record)
        return 0, TrainState.initial(job.update, job.first_params())
    state = template.filled(items, run.checkpoints / str(step))
    if step <= job.total_steps:
        run.describe(job.settings, record | _history(stored, record, step))
    size, is_alike = stored.get("microbatch_size"), stored.get("devices") == record["devices"]
    if is_alike and size != record["microbatch_size"] and step > job.start.step:
        console.warn(
            f"this run had --microbatch_size={size}; with {record['microbatch_size']} it will round differently"
        )
    console.say(f"Resuming from step {step:,}.")
    return step, state


def _require_same_rates(job: Job, run: RunDirectory, stored: dict[str, Any]) -> None:
    """A cool-down is a line, so two that agree at the last two steps taken agree at all before them."""
    was, last, total = run.settings(), max(run.saved_steps(), default=0), stored.get("steps", job.total_steps)
    for step in range(last, max(last - 2, job.start.step), -1):
        if cooling(was, step, total) != cooling(job.settings, step, job.total_steps):
            raise UserError(
                f"{run} took step {step:,} with cooldown_steps={was.cooldown_steps} of {total} steps, and "
                f"cooldown_steps={job.settings.cooldown_steps} of {job.total_steps} would have given it another "
                f"learning rate. Restore those, or start a branch: --resume={run} --step=N --workdir=NEW"
            )


def _changes(job: Job, run: RunDirectory, stored: dict[str, Any]) -> list[str]:
    was, now = run.settings().fixed(), job.settings.fixed()
    # Paths differ between machines, so what they hold is compared.
    same = dict.fromkeys(DATASETS, stored["data"]["hash"] == job.data.facts["hash"])
    same["init_from"] = stored.get("parent") == job.parent
    changes = [
        f"{name} was {was[name]}, now {now[name]}"
        for name in was.keys() & now.keys() - same.keys()
        if was[name] != now[name]
    ]
    differing = [name for name in same if not same[name] and (was[name] or now[name])]
    changes += [f"{name} was {was[name]}, now {now[name]}" for name in differing if was[name] != now[name]]
    if differing and not changes:
        return [" or ".join(f"{name} {now[name]}" for name in differing) + " no longer holds the same content"]
    return changes


def _history(stored: dict[str, Any], record: dict[str, Any], step: int) -> dict[str, Any]:
    """Keeps note of the hardware and code of earlier parts of the run, where they differ."""
    earlier = stored.get("earlier", [])
    if any(stored.get(key) != record[key] for key in _ENVIRONMENT):
        earlier = [*earlier, {"until_step": step} | {key: stored[key] for key in _ENVIRONMENT if key in stored}]
    return {"earlier": earlier} if earlier else {}
