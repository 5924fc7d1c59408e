"""The one exception that the launcher turns into a last line and an exit status."""

USAGE = 2
NOT_FOUND = 127


class LaunchError(Exception):
    """Why the job did not start or did not succeed, in words for the user."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
