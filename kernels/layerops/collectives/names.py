"""The all-reduce's implementations, each with the module that holds it."""

NAME = "all_reduce"
IMPLEMENTATIONS = {
    "reference": "backend",
    "backend": "backend",
    "one_shot": "cpu",
    "two_shot": "cpu",
    "symmetric": "gpu",
}


def require(name: str) -> None:
    if name not in IMPLEMENTATIONS:
        known = ", ".join(IMPLEMENTATIONS)
        raise ValueError(f"{NAME} has no implementation {name!r}; it has {known}")
