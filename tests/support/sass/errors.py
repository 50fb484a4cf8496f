class NotModelled(Exception):
    """The executor does not know an instruction, a modifier or an operand. It never guesses."""


class Fault(Exception):
    """The code did what a GPU would trap on, or what would give it an undefined result."""
