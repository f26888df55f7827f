"""Bounds on what a dataset may ask for. All are far above real use: they exist so that absurd input fails fast."""

MIN_SIDE = 16
MAX_RESOLUTION = 8192
MAX_WINDOW_FRAMES = 10_000
MAX_WINDOW_PIXELS = 1_000_000_000

MAX_CAPTION_BYTES = 64 * 1024
MAX_CONFIG_BYTES = 1024 * 1024
MAX_YAML_BYTES = 256 * 1024
"""PyYAML parses in Python, and takes seconds for a megabyte."""
MAX_METADATA_BYTES = 256 * 1024 * 1024
MAX_VARIANTS = 256

MAX_DEPTH = 32

MAX_REPEATS = 100_000
MAX_BATCH_SIZE = 4096
MAX_ITEMS = 2_000_000
MAX_EPOCH_SAMPLES = 5_000_000
MAX_SUBSETS = 10_000
