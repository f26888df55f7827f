"""The tree as users get it: a wheel, a git URL and a registry pack."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from comfy_server import QUIET
from kit import pictures, run_process
from oracles import REPO


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's files, committed in a repository of their own."""
    folder = tmp_path_factory.mktemp("clone") / "ComfyUI-Framekiln"
    for name in run_process("git", "ls-files", "-co", "--exclude-standard", cwd=REPO).splitlines():
        if (REPO / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(REPO / name, folder / name)
    for arguments in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm tree"):
        run_process("git", *arguments.split(), cwd=folder)
    return folder


def shipped(clone):
    tops = ("core", "kernels", "nodes", "assets", "web", "example_workflows")
    return {file.relative_to(clone).as_posix() for top in tops for file in (clone / top).rglob("*") if file.is_file()}


def test_an_install_from_a_git_url_holds_everything_and_runs_elsewhere(clone, tmp_path):
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "site",
        f"git+{clone.as_uri()}",
    )
    package = tmp_path / "site/framekiln"
    assert shipped(clone) <= shipped(package) and not (package / "tests").exists()
    script = "import sys; from framekiln.core.cli import main; print(main.__file__); sys.exit(main.main())"
    flags = ["sample", "--model", "tiny-anima", "--prompt", "a red circle", "--steps", "2", "--out", "out"]
    printed = run_process(
        sys.executable, "-P", "-c", script, *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(package.parent)}
    )
    assert printed.startswith(str(package)) and list(tmp_path.glob("out/*.png"))


def test_the_registry_accepts_the_pack(clone):
    scripts = sysconfig.get_path("scripts")
    settings = {"cwd": clone, "env": os.environ | QUIET | {"PATH": scripts + os.pathsep + os.environ["PATH"]}}
    comfy = [Path(scripts, "comfy"), "--skip-prompt", "node"]
    validated = subprocess.run([*comfy, "validate"], capture_output=True, text=True, check=True, **settings)
    assert (
        "passed" in validated.stdout + validated.stderr
        and "warning" not in (validated.stdout + validated.stderr).lower()
    )
    run_process(*comfy, "pack", **settings)
    names = set(zipfile.ZipFile(clone / "node.zip").namelist())
    assert shipped(clone) | {"__init__.py", "requirements.txt"} <= names and not any(
        n.startswith("tests/") for n in names
    )


def test_torch_is_never_a_requirement():
    extras = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = [*(REPO / "requirements.txt").read_text().split(), *(line for extra in extras.values() for line in extra)]
    assert lines and not [line for line in lines if line.startswith("torch")]


def test_every_family_runs_without_peft_and_accelerate(tmp_path):
    """The tests have both, and users need neither."""
    data = pictures(tmp_path / "data", 2)
    small = "--prompt a --out out --width 64 --height 64"
    commands = [
        f"train {data.name} --model tiny-anima --run run --steps 1",
        f"sample --model tiny-anima --lora run/lora.safetensors --steps 1 {small}",
        f"sample --model tiny-hunyuan15 --image data/0.png --steps 1 {small}",
        f"world --model tiny-sana-wm --image data/0.png --actions w-24 {small}",
    ]
    script = (
        "import sys; sys.modules.update(peft=None, accelerate=None); from framekiln.core.cli.main import main; "
        "sys.exit(max(main(command.split()) for command in sys.argv[1:]))"
    )
    run_process(sys.executable, "-P", "-c", script, *commands, cwd=tmp_path)
    assert sorted(file.suffix for file in (tmp_path / "out").iterdir()) == [".mp4", ".mp4", ".png"]


def test_the_import_check_catches_each_kind_of_fault(tmp_path):
    violations = runpy.run_path(REPO / "scripts/check_imports.py")["violations"]
    (tmp_path / "core/data").mkdir(parents=True)
    lines = [
        "from ..train import loop",
        "import framekiln.core",
        "import comfy.sd",
        "import subprocess",
        "from .. import errors",
    ]
    (tmp_path / "core/data/bad.py").write_text("\n".join(lines))
    assert [found.split(":")[1] for found in violations(tmp_path)] == ["1", "2", "3", "4"]
