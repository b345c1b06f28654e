"""`asking="confidence"`: the agent drafts every reply, and asks when it is unsure of one."""
