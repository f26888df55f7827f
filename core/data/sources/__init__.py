"""Finding a dataset's files: folders, configs and metadata."""
