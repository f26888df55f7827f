"""The host's jobs, as far as the page's state depends on them."""

import hashlib
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_RECENT_JOBS = 64


def server() -> Any:
    from server import PromptServer

    return PromptServer.instance


@dataclass(frozen=True)
class Job:
    id: str
    workflow: str | None
    """The id that the page gave the workflow. A headless job has none."""
    graph: dict[str, Any]
    outputs: list[str]

    @classmethod
    def of(cls, item: Any) -> "Job":
        _, job, graph, extras, outputs, *_ = item
        try:
            workflow = str(extras["extra_pnginfo"]["workflow"]["id"])
        except (KeyError, TypeError):
            workflow = None
        return cls(job, workflow, graph, outputs)

    @cached_property
    def signatures(self) -> dict[str, str]:
        """For each node that the outputs need, a hash of its inputs and of all that leads to them."""
        found: dict[str, str] = {}

        def signature(node: str) -> str:
            if node not in found:
                found[node] = ""  # The host does not look for cycles behind an input that a node doesn't have.
                entry = self.graph[node]
                inputs = {name: resolved(value) for name, value in entry.get("inputs", {}).items()}
                text = json.dumps([entry["class_type"], inputs], sort_keys=True, default=str)
                found[node] = hashlib.sha256(text.encode()).hexdigest()
            return found[node]

        def resolved(value: Any) -> Any:
            is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
            return [signature(value[0]), value[1]] if is_link and value[0] in self.graph else value

        for output in self.outputs:
            signature(output)
        return found


def executing() -> tuple[Job, str] | None:
    """The running job, and its node that made this call. A host that has changed costs the page, and no node."""
    try:
        from comfy_execution.utils import get_executing_context

        context = get_executing_context()
        started = server().prompt_queue.get_current_queue_volatile()[0] if context else ()
        return next(((Job.of(item), context.node_id) for item in started if item[1] == context.prompt_id), None)
    except (ImportError, AttributeError) as error:
        logging.warning("Framekiln cannot show reports in this version of ComfyUI (%s).", error)
        return None


def unfinished(workflow: str) -> tuple[Job | None, list[Job]]:
    """The workflow's job that is running, and those that wait."""
    started, queued = (
        [job for job in map(Job.of, items) if job.workflow == workflow]
        for items in server().prompt_queue.get_current_queue_volatile()
    )
    return next(iter(started), None), queued


def last_ended(workflow: str) -> Job | None:
    entries = server().prompt_queue.get_history(max_items=_RECENT_JOBS).values()
    ended = (Job.of(entry["prompt"]) for entry in reversed(entries))
    return next((job for job in ended if job.workflow == workflow), None)
