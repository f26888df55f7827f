"""Starting a run in a folder, continuing it with or without a change, or refusing to."""

import uuid
from datetime import date
from typing import Any

from ...errors import KilnError
from ...files import change, delete, read_bytes, write_bytes, write_json
from ...report import Report
from .changes import Asked, Changes, changes_since
from .events import Event
from .folder import FORMAT, Run
from .forks import Fork
from .loras import spare_name, write_lora
from .manifest import write_manifest
from .state import foreign_state, write_state


def claim(run: Run, asked: Asked, on_change: str, fork: Fork | None, report: Report) -> dict[str, Any]:
    """Records what is trained, and returns the record. A refusal changes nothing."""
    before = run.recorded() or {}
    record = {
        "format": FORMAT,
        "fork_of": run.fork_of or before.get("fork_of"),
        "started": before.get("started", date.today().isoformat()),
        "model": asked.model,
        "data": asked.cache.digest,
        "settings": asked.settings,
    }
    if before and run.work():
        record |= _continue(run, before, asked, on_change, report)
        write_json(run.settings_file, record)
        write_manifest(run, asked.cache)
    else:
        record |= _begin(run, record, asked, fork, report)
    return record


def _begin(run: Run, record: dict[str, Any], asked: Asked, fork: Fork | None, report: Report) -> dict[str, Any]:
    own: dict[str, Any] = {"id": uuid.uuid4().hex}
    curve: list[Event] = []
    state: dict[str, Any] = {}
    if fork:
        _require_steps_left(fork.parent, fork.step, asked)
        curve, mark, state = fork.inheritance(run, asked)
        curve.append(mark)
        own |= {"origin": fork.origin(), "changes": [mark]}
        report.note(mark["message"])
    delete(run.best_file)
    write_manifest(run, asked.cache)
    write_json(run.settings_file, record | own)
    # So that a kill between the first LoRA and its state doesn't look like a loss.
    write_state(run.state_file, 0, {}, own["id"])
    run.rewrite_log(curve)
    if fork and state:
        write_state(run.state_file, fork.step, state, own["id"])
    return own


def _continue(run: Run, before: dict[str, Any], asked: Asked, on_change: str, report: Report) -> dict[str, Any]:
    """The record's own part. It is written last, so after a kill the change is made again or was made whole."""
    changes = changes_since(run, asked)
    if changes and (on_change != "continue" or changes.obstacle):
        raise _refusal(run, changes)
    step, marks = _saved_step(run, before, asked), before.get("changes", [])
    own = {"id": run.identity(), "origin": before.get("origin"), "changes": marks}
    if changes:
        _require_steps_left(run, step, asked, f" with {changes}")
        number = marks[-1]["number"] + 1 if marks else 0
        own["changes"] = [*marks, _make_change(run, step, number, changes, report) | {"data_before": before["data"]}]
    elif before["settings"].get("steps") == asked.settings["steps"]:
        own["finished_at"] = before.get("finished_at")
    _forget_other_previews(run, step, before["settings"], asked.settings)
    if (precision := before["model"].get("precision", asked.model["precision"])) != asked.model["precision"]:
        report.note(f"The run was trained in {precision} so far, and goes on in {asked.model['precision']}.")
    if run.fork_of and "fork_of" not in before and run.lora.exists():
        write_bytes(spare := spare_name(run.lora), read_bytes(run.lora))
        report.note(
            f"An earlier Framekiln made {run.folder.name} and did not record whether it came from {run.fork_of}, "
            f"so its LoRA so far is kept as {spare.name}."
        )
    return own


def _refusal(run: Run, changes: Changes) -> KilnError:
    choices = (
        f", and {changes.obstacle}: set on_change to fork"
        if changes.obstacle
        else ": set on_change to continue to go on from its last step, or to fork"
    )
    return KilnError(
        f"{run.folder} was trained with {changes}{choices} for a new run beside it, "
        "or else undo the change or choose another run."
    )


def _saved_step(run: Run, record: dict[str, Any], asked: Asked) -> int:
    if not (state := run.state()):
        raise KilnError(
            f"{run.state_file} is gone, so the run cannot continue: restore it, or choose another run, "
            "which can go on from a checkpoint of this one with fork_from."
        )
    if state.run_id and state.run_id != record.get("id", state.run_id):
        raise foreign_state(run.state_file)
    if state.step > asked.settings["steps"]:
        raise KilnError(f"{run.folder} is already at step {state.step}: ask for at least that, or choose another run.")
    return state.step


def _require_steps_left(run: Run, step: int, asked: Asked, changes: str = "") -> None:
    if step >= asked.settings["steps"]:
        length = "epochs" if asked.settings["epochs"] else "steps"
        raise KilnError(
            f"{run.folder} reached step {step}{changes}, and the run is to end at step {asked.settings['steps']}: "
            f"raise the {length} to go on from there."
        )


def _make_change(run: Run, step: int, number: int, changes: Changes, report: Report) -> Event:
    """Sets aside the LoRAs that the changed run would replace."""
    sentences, kept = [f"Up to step {step}, {run.folder.name} was trained with {changes}."], {}
    if run.lora_is_current():
        write_lora(run.checkpoint(step), read_bytes(run.lora), report)
        kept = {"file": run.relative(run.checkpoint(step))}
        sentences.append(f"Its LoRA so far is kept as {kept['file']}.")
    if changes.new_validation:
        if run.best.exists():
            spare = spare_name(run.best)
            change(run.best, lambda: run.best.rename(spare))
            sentences.append(f"Earlier validation losses no longer compare, so the best so far is now {spare.name}.")
        delete(run.best_file)
    sentences.append("It goes on with its optimizer state: on_change set to fork starts a new run instead.")
    report.note(message := " ".join(sentences))
    return changes.event("continue", step, number, message, **kept)


def _forget_other_previews(run: Run, step: int, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Those of the saved step that are no longer what is asked for, so that they are made again."""
    shared = [name for name in now if name.startswith("preview_") and name not in ("preview_prompts", "preview_every")]
    same = all(before.get(name) == now[name] for name in shared)
    valid: list[tuple[int, Any]] = list(enumerate(now["preview_prompts"])) if same else []

    def outdated(event: Event) -> bool:
        shown = event["event"] in ("preview", "preview_failed") and event["step"] == step
        return shown and (event["number"], event.get("prompt")) not in valid

    events = run.events()
    if now["preview_prompts"] and any(map(outdated, events)):
        run.rewrite_log([event for event in events if not outdated(event)])
