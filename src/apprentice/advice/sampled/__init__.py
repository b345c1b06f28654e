"""`asking="sampled"`: asking is a tool call that the model samples, as in AGILE."""
