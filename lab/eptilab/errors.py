"""The lab's exceptions."""


class LabError(Exception):
    """A failure of the lab or of a command that it runs. The message is shown to the user."""


class LabTimeoutError(LabError):
    """A wait operation exceeded its timeout."""
