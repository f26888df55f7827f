"""The nodes, which `extension.py` lists. This file imports nothing, as the command line comes here before the host."""
