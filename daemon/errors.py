"""Failures that a person can act on. Each message is one line that names the cause."""

_LONGEST_MESSAGE = 4096


class UserError(Exception):
    """Ends a command."""


class RequestError(Exception):
    """Ends one request."""

    def __init__(
        self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        if len(message) > _LONGEST_MESSAGE:  # It quotes the request, which may be of any length.
            message = f"{message[: _LONGEST_MESSAGE // 2]} … {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def internal_error(request: str) -> RequestError:
    return RequestError(f"internal error; the log has it under {request}", status=500)
