"""A tool as TRL's GRPOTrainer takes it: a function with type hints and a docstring."""


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)
