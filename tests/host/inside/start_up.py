"""Loads the pack as ComfyUI does, after its own nodes, and prints the other packages' modules that this imported."""

import asyncio
import json
import sys

import comfy.options

pack = sys.argv.pop(1)
comfy.options.enable_args_parsing()

import nodes  # noqa: E402


async def main():
    await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
    before = set(sys.modules)
    assert await nodes.load_custom_node(pack)
    added = [name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names]
    print(json.dumps(sorted(name for name in added if not name.startswith(pack.replace(".", "_x_")))))


asyncio.run(main())
