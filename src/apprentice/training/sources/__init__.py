"""Where a stage's episodes come from."""
