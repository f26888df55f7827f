"""Starting or continuing a run in a folder, and refusing to continue something else."""

import uuid
from collections.abc import Iterator
from dataclasses import asdict
from datetime import date
from typing import Any

from ...cache.index import Cache
from ...errors import KilnError
from ...files import delete, read_bytes, write_bytes, write_json
from ...report import Report
from ...settings.train import FREE_ON_RESUME, TrainSettings
from .folder import FORMAT, Run
from .loras import spare_name
from .manifest import other_data, write_manifest
from .state import foreign_state, write_state


def claim(run: Run, settings: dict[str, Any], model: dict[str, str], cache: Cache, report: Report) -> dict[str, Any]:
    """Records what is trained, and returns the record. A refusal changes nothing."""
    before = run.recorded() or {}
    continues = bool(before and run.work())
    if continues:
        _require_same_run(run, before, settings, model, cache)
        if (precision := before["model"].get("precision", model["precision"])) != model["precision"]:
            report.note(f"The run was trained in {precision} so far, and goes on in {model['precision']}.")
        if run.fork_of and "fork_of" not in before and run.lora.exists():
            write_bytes(spare := spare_name(run.lora), read_bytes(run.lora))
            report.note(
                f"An earlier Framekiln made {run.folder.name} and did not record whether it came from {run.fork_of}, "
                f"so its LoRA so far is kept as {spare.name}."
            )
    else:
        delete(run.best_file)
    record = {
        "format": FORMAT,
        "id": run.identity() if continues else uuid.uuid4().hex,
        "fork_of": run.fork_of or before.get("fork_of"),
        "started": before.get("started", date.today().isoformat()),
        "model": model,
        "data": cache.digest,
        "settings": settings,
    }
    write_manifest(run, cache)
    write_json(run.settings_file, record)
    if not continues:  # So that a kill between the first LoRA and its state doesn't look like a loss.
        write_state(run.state_file, 0, {}, record["id"])
    return record


def _require_same_run(
    run: Run, record: dict[str, Any], settings: dict[str, Any], model: dict[str, str], cache: Cache
) -> None:
    if changes := list(_changes(run, record, settings, model, cache)):
        raise KilnError(
            f"{run.folder} was started with {' and '.join(changes)}: go back to that to continue it, "
            "or choose another run."
        )
    if not (state := run.state()):
        raise KilnError(
            f"{run.state_file} is gone, so the run cannot continue: restore it, or choose another run, "
            "which can start from a LoRA of this one."
        )
    if state.run_id and state.run_id != record.get("id", state.run_id):
        raise foreign_state(run.state_file)
    if state.step > settings["steps"]:
        raise KilnError(f"{run.folder} is already at step {state.step}: ask for at least that, or choose another run.")


def _changes(
    run: Run, record: dict[str, Any], settings: dict[str, Any], model: dict[str, str], cache: Cache
) -> Iterator[str]:
    """A setting that a run's release didn't have is taken to have had its default."""
    recorded = asdict(TrainSettings()) | record["settings"]
    for name, value in settings.items():
        if not FREE_ON_RESUME.fullmatch(name) and recorded[name] != value:
            was, now = ("unset" if side in (None, "") else side for side in (recorded[name], value))
            yield f"{name} {was} (now {now}{', counting all ranks' if name == 'accumulation' else ''})"
    if record["model"]["identity"] != model["identity"]:
        yield f"the model {record['model']['name']} (now {model['name']}, with other weights or LoRAs)"
    elif (before := record["model"].get("quantization", model["quantization"])) != model["quantization"]:
        yield f"quantization {before} (now {model['quantization']})"
    elif record["data"] != cache.digest:
        yield other_data(run, cache)
