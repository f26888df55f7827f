"""The one exception that users are meant to see."""


class KilnError(Exception):
    """A problem the user can fix. The message is one sentence that names the file, the cause and the remedy."""
