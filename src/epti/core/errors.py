"""Errors that are reported to the user without a traceback."""


class EptiError(Exception):
    """An expected failure. The command prints its message and exits with status 1."""

    # The `error_code` of the JSON output.
    code = "failed"


class DomainNotFoundError(EptiError):
    """No domain has the given name or UUID."""

    code = "no-domain"


class AmbiguousDomainError(EptiError):
    """The command requires one domain, but several have the given name or UUID."""

    code = "ambiguous-domain"
