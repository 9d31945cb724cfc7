"""The errors that end a command with a message and no traceback."""


class UserError(Exception):
    """A fault in the recipe, the data or the user's code. The message names the cause. Exit status 2."""


class TrainingDiverged(Exception):
    """The numbers stopped being finite. Exit status 1."""
