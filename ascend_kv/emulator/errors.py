"""The emulator's errors: statuses that the real library returns, and violations that it would not report."""


class ViolationError(AssertionError):
    """The caller did something that hardware would accept silently, or with an undefined result.

    It is not a `RuntimeError`, so code that handles statuses cannot swallow it.
    """


class NotEmulatedError(ViolationError):
    """The real library has this feature and the emulator does not."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not emulated; docs/emulator.md lists what is")


class StatusError(Exception):
    """A failure inside the engine. The API turns it into the release's own exception or return code."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def require(condition: object, detail: str, status: str = "PARAM_INVALID") -> None:
    """Enforce a rule that the real library checks too."""
    if not condition:
        raise StatusError(status, detail)


def forbid(condition: object, detail: str) -> None:
    """Enforce a rule that the real library leaves to its caller."""
    if condition:
        raise ViolationError(detail)
