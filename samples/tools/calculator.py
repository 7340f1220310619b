"""The tool of configs/tools.yaml. The model is shown its name, its parameters and its docstring."""


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b
