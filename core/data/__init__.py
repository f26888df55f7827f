"""Datasets: folders, kohya configs, media, captions and buckets."""
