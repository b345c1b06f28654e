"""One loop for every stage of training. A stage is a source, annotators and an objective."""
