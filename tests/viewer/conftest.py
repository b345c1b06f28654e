from browsers import browser, tab  # noqa: F401
