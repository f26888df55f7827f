"""What each node of a workflow last did. The server keeps it, so the page is right after a reload or a restart.

A result belongs to the workflow's id and the node's id together, as node ids repeat in every workflow.
"""

import hashlib
import logging
import threading
from collections import OrderedDict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import folder_paths

from ...core.errors import KilnError, brief
from ...core.report import printable
from . import queue
from .queue import Job

MESSAGE = "framekiln.node"
_MOST_REMEMBERED = 512

_lock = threading.RLock()
_by_signature: OrderedDict[str, "Result"] = OrderedDict()
"""For the nodes that the host answers from its cache, without calling them."""


@dataclass(frozen=True)
class Result:
    kind: str
    job: str
    signature: str
    status: str = "running"
    """Or done, failed or cancelled. The page is also told of `stopped`: running, in a server that is gone."""
    text: str = ""
    """The report, or the error."""
    images: list[dict[str, str]] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    name: str | None = None
    """A training node's run name."""
    runs: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each run name that the node has had, the `run` folder and the `id` that it led to."""

    def answers(self, job: Job, node: str) -> bool:
        """Whether `job` made it, or has no reason to make another."""
        return self.job == job.id or (self.signature, self.status) == (job.signatures[node], "done")


def remembered(node: Any) -> Any:
    """`node`, keeping its results."""

    def execute(cls: Any, **inputs: Any) -> Any:
        from comfy.model_management import InterruptProcessingException

        name = inputs.get("run_name")
        update(status="running", text="", images=[], defaults={}, name=name.strip() if isinstance(name, str) else None)
        try:
            output = node.execute.__func__(cls, **inputs)
        except InterruptProcessingException:
            update(status="cancelled")
            raise
        except Exception as error:
            sentence = str(error) if isinstance(error, KilnError) else f"{type(error).__name__}: {brief(error)}"
            update(status="failed", text=printable(sentence))
            raise
        ui = output.ui if isinstance(output.ui, dict) else {}
        text, images = "\n".join(ui.get("text", ())), [dict(each) for each in ui.get("images", ())]
        update(status="done", text=text, images=images, defaults=next(iter(ui.get("defaults", ())), {}))
        return output

    return type(node.__name__, (node,), {"execute": classmethod(execute)})


def tell(node: str, report: str, images: list[dict[str, str]]) -> None:
    """For a node whose report comes later, while another node runs."""
    update(node, status="done", text=printable(report), images=images)


def update(node: str | None = None, **changes: Any) -> None:
    """Of the running job's `node`, by default the one that is being executed. `runs` adds to the earlier ones."""
    if not (executing := queue.executing()):
        return
    job, node = executing[0], node or executing[1]
    if node not in job.signatures:  # Made by another node's expansion.
        return
    with _lock:
        results = _read(job.workflow) if job.workflow else {}
        result = Result(job.graph[node]["class_type"], job.id, job.signatures[node])
        before = results.get(node) or _by_signature.get(result.signature)
        if before and before.kind == result.kind:
            result = before if before.job == job.id else replace(result, name=before.name, runs=before.runs)
        result = replace(result, **changes | {"runs": result.runs | changes.get("runs", {})})
        _by_signature[result.signature] = result
        _by_signature.move_to_end(result.signature)
        if len(_by_signature) > _MOST_REMEMBERED:
            _by_signature.popitem(last=False)
        if job.workflow:
            _write(job.workflow, results | {node: result})
            queue.server().send_sync(MESSAGE, {"workflow": job.workflow, "node": node, "prompt_id": job.id})


def of_workflow(workflow: str) -> dict[str, Any]:
    """The results by node id, and the nodes that wait for their turn."""
    with _lock:  # No node begins or ends between looking at the queue and at the results.
        running, queued = queue.unfinished(workflow)
        results = _read(workflow)
        if (latest := running or queue.last_ended(workflow)) and (cached := _from_cache(latest, results)):
            _write(workflow, results := results | cached)
    waiting = {node for job in queued for node in job.signatures}
    if running:
        waiting |= {
            node for node in running.signatures if not (node in results and results[node].answers(running, node))
        }
    nodes = {}
    for node, result in results.items():
        stopped = result.status == "running" and not (running and running.id == result.job)
        images = [image for image in result.images if _is_there(image)]
        nodes[node] = asdict(replace(result, images=images, status="stopped" if stopped else result.status))
    return {"nodes": nodes, "waiting": sorted(waiting)}


def _from_cache(job: Job, results: dict[str, Result]) -> dict[str, Result]:
    """The nodes of `job` whose inputs have a result that was made for another node, or before the node's own."""
    found = {}
    for node, signature in job.signatures.items():
        known, own = _by_signature.get(signature), results.get(node)
        if known and known.status == "done" and not (own and own.answers(job, node)):
            led_to = {name: run for name, run in known.runs.items() if name == known.name}
            found[node] = replace(known, runs=(own.runs if own else {}) | led_to)
    return found


def _is_there(image: dict[str, str]) -> bool:
    """The host empties its temporary folder when it starts."""
    folder = folder_paths.get_directory_by_type(image["type"])
    return bool(folder) and Path(folder, image["subfolder"], image["filename"]).is_file()


def _file(workflow: str) -> Path:
    name = hashlib.sha256(printable(workflow).encode()).hexdigest()[:32]
    return Path(folder_paths.get_output_directory(), "framekiln", "reports", f"{name}.json")


def _read(workflow: str) -> dict[str, Result]:
    from ...core.train.run.records import read_rows

    return {node: Result(**result) for node, result in read_rows(_file(workflow))}


def _write(workflow: str, results: dict[str, Result]) -> None:
    from ...core.train.run.records import write_rows

    try:
        write_rows(_file(workflow), [[node, asdict(result)] for node, result in results.items()])
    except KilnError as error:
        logging.warning("Framekiln cannot keep this workflow's reports for the page. %s", error)
