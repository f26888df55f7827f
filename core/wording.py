"""Advice that differs between the nodes and the command line, as neither has the other's inputs."""

_for_nodes = False


def address_node_users() -> None:
    """For the rest of the process, which is then a ComfyUI server."""
    global _for_nodes
    _for_nodes = True


def advice(*, nodes: str, command: str) -> str:
    return nodes if _for_nodes else command
