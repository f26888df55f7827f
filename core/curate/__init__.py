"""Looking after a dataset's own files: what the dataset view and Caption Folder read and write."""
