"""The dataset configs of trainers other than sd-scripts and musubi-tuner, put into our terms."""
