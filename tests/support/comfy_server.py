"""A real ComfyUI on loopback, with this checkout as a custom node and its own scratch folders."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from oracles import REPO

_WORKSPACE = Path.home() / ("comfy" if sys.platform == "linux" else "Documents/comfy") / "ComfyUI"
COMFYUI = Path(os.environ.get("COMFYUI_PATH") or _WORKSPACE)
QUIET = {"DO_NOT_TRACK": "1", "COMFY_NO_TELEMETRY": "1", "COMFY_NO_UPDATE_CHECK": "1", "HF_HUB_OFFLINE": "1"}
PACK = "ComfyUI-Framekiln"

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def host_python():
    homes = [folder / name for folder in (COMFYUI, COMFYUI.parent) for name in (".venv", "venv")]
    pythons = [home / tail for home in homes for tail in ("bin/python", "Scripts/python.exe")]
    return next((python for python in pythons if python.exists() and (COMFYUI / "main.py").exists()), None)


def host_command(script, hidden=()):
    """Runs a script in the host's environment, which is never changed.

    What the pack adds to a ComfyUI is borrowed from this environment, behind the host's own packages.
    Importing a package named in `hidden` fails.
    """
    prelude = (
        "import runpy, sys\n"
        f"sys.path.insert(0, {str(COMFYUI)!r}); sys.path.append({sysconfig.get_path('purelib')!r})\n"
        f"sys.modules.update(dict.fromkeys({list(hidden)!r}))\n"
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    return [str(host_python()), "-P", "-c", prelude, str(script)]


class Failure(Exception):
    """A workflow was refused, failed or was interrupted."""


class Server:
    def __init__(self, base, hidden=(), pack=REPO):
        self.base, self.log = base, base / "server.log"
        for folder in ("custom_nodes", "datasets", "input", "output", "user"):
            (base / folder).mkdir(parents=True, exist_ok=True)
        if not (base / "custom_nodes" / PACK).exists():
            (base / "custom_nodes" / PACK).symlink_to(pack, target_is_directory=True)
        (base / "custom_nodes" / "probe_nodes.py").write_bytes((Path(__file__).parent / "probe_nodes.py").read_bytes())
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            self.port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        flags = ["--cpu", "--listen", "127.0.0.1", "--port", str(self.port), "--disable-api-nodes"]
        flags += ["--base-directory", str(base), "--database-url", f"sqlite:///{base / 'user' / 'comfyui.db'}"]
        self._command = [*host_command(COMFYUI / "main.py", hidden), *flags]
        self._start()

    def _start(self):
        with self.log.open("wb") as log:
            environment = os.environ | QUIET
            self.process = subprocess.Popen(self._command, cwd=self.base, stdout=log, stderr=log, env=environment)

    @contextmanager
    def crashed(self):
        """Kills it, and afterwards starts it again on the same port and folders."""
        self.__exit__()
        try:
            yield
        finally:
            self._start()
            self.__enter__()

    def __enter__(self):
        try:
            self.until(self._is_up, 240)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def _is_up(self):
        try:
            return self.call("/system_stats")
        except OSError:
            return None

    def until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-3000:]
            time.sleep(0.05)
        return result

    def fetch(self, route, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, headers or {"Content-Type": "application/json"})
        with _OPENER.open(request, timeout=120) as response:
            return response.read()

    def call(self, route, body=None):
        return json.loads(self.fetch(route, body) or "null")

    def queue(self, graph, **extras):
        try:
            reply = self.call("/prompt", {"prompt": graph, **extras})
        except urllib.error.HTTPError as error:
            raise Failure(error.read().decode()) from None
        if reply["node_errors"]:
            raise Failure(json.dumps(reply["node_errors"]))
        return reply["prompt_id"]

    def result(self, prompt_id, seconds=300):
        """Each node's shown output, by node id."""
        entry = self.until(lambda: self.call(f"/history/{prompt_id}").get(prompt_id), seconds)
        for kind, details in entry["status"]["messages"]:
            if kind == "execution_interrupted":
                raise Failure("interrupted")
            if kind == "execution_error":
                raise Failure(f"{details['exception_message']}\n{''.join(details['traceback'][-4:])}")
        return entry["outputs"]

    def run(self, graph, seconds=300):
        return self.result(self.queue(graph), seconds)

    def cancel(self):
        self.call("/interrupt", {})

    def comfy_run(self, graph):
        """Through comfy-cli. Returns the finished job's outputs."""
        file = self.base / "workflow.json"
        file.write_text(json.dumps(graph))
        command = [str(Path(sysconfig.get_path("scripts"), "comfy")), "--skip-prompt", "--where", "local", "run"]
        command += [
            "--workflow",
            str(file),
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--wait",
            "--timeout",
            "300",
        ]
        done = subprocess.run(
            command, cwd=self.base, env=os.environ | QUIET, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return self.result(list(self.call("/history"))[-1])


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def example(name):
    return json.loads((REPO / "example_workflows" / "api" / f"{name}.json").read_text(encoding="utf-8"))


def find(graph, kind):
    """The id of the graph's first node of this kind."""
    return next(key for key, entry in graph.items() if entry["class_type"] == kind)


def downloads(entry):
    """The files that an example's node loads, each with its name, url and directory."""
    return entry.get("_meta", {}).get("models", [])


def list_example_files(base):
    """Empty files under the names that the examples choose, so that the page's lists hold them."""
    files = []
    for twin in (REPO / "example_workflows" / "api").glob("*.json"):
        for entry in example(twin.stem).values():
            files += [base / "models" / file["directory"] / file["name"] for file in downloads(entry)]
            if entry["class_type"] == "FramekilnLoadModelFolder" and not twin.stem.endswith("_tiny"):
                files.append(base / "models" / "diffusers" / entry["inputs"]["folder"] / "sana_dit" / "model.pt")
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (base / "input").mkdir(exist_ok=True)
    shutil.copyfile(COMFYUI / "input" / "example.png", base / "input" / "example.png")


def with_defaults(graph, schemas):
    """Every optional widget that the graph leaves out, at its default."""
    for entry in graph.values():
        for name, (kind, details) in schemas[entry["class_type"]]["input"].get("optional", {}).items():
            options = details.get("options", ()) if kind == "COMBO" else kind if isinstance(kind, list) else ()
            if "default" in details or options:
                entry["inputs"].setdefault(name, details["default"] if "default" in details else options[0])
    return graph
