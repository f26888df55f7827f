"""The training settings of sd-scripts and musubi-tuner, as our flags."""
