"""Write each node's help page from its schema.

Needs a ComfyUI. Run it with `tests/support` on PYTHONPATH. A page's text above its first heading of the second level
is written by hand and kept; the tables below are replaced.
"""

import tempfile
from pathlib import Path
from typing import Any

from comfy_server import Server

PAGES = Path(__file__).resolve().parents[1] / "web" / "docs"


def table(schema: dict[str, Any]) -> str:
    rows = ["## Inputs", "", "| Input | Default | Meaning |", "|---|---|---|"] if schema["input"]["required"] else []
    for section, names in schema["input_order"].items():
        for name in names if section != "hidden" else ():
            details = schema["input"][section][name][1]
            default = f"`{details['default']}`" if details.get("default", "") != "" else ""
            meaning = details["tooltip"].replace("|", "\\|")
            rows.append(f"| `{name}`{' (advanced)' * bool(details.get('advanced'))} | {default} | {meaning} |")
    outputs = ", ".join(f"`{name}`" for name in schema["output_name"])
    return "\n".join([*rows, "", "## Outputs", "", outputs, ""]).lstrip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        for name, schema in server.call("/object_info").items():
            if name.startswith("Framekiln"):
                page = PAGES / f"{name}.md"
                page.write_text(
                    page.read_text(encoding="utf-8").split("## ")[0].rstrip() + "\n\n" + table(schema), encoding="utf-8"
                )
