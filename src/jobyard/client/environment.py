"""Settings from the environment, where a secret may be given as a file."""

import os

from jobyard.model.errors import ConfigurationError

_LONGEST = 64 * 1024


def variable(name: str) -> str | None:
    """`$NAME`, or else the one line of the file that `$NAME_FILE` names."""
    if value := os.environ.get(name):
        return value
    if not (path := os.environ.get(f"{name}_FILE")):
        return None
    # The path is not repeated: it may be the secret itself, put in the wrong variable.
    source = f"the file that ${name}_FILE names"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LONGEST + 1)
    except OSError as error:
        raise ConfigurationError(f"{source} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{source} is not UTF-8 text") from None
    if len(text) > _LONGEST or len(text.strip().splitlines()) != 1:
        raise ConfigurationError(f"{source} must hold one line, of at most 64 KiB")
    return text.strip()
