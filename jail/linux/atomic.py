"""Writing one of jail's own files so that a reader, or a kill, finds it whole or not at all."""

import contextlib
import os


def write(path: str, content: bytes, *, durable: bool = False, make_directory: bool = True) -> None:
    """With `durable`, a power cut leaves it whole too."""
    if make_directory:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
    temporary = f"{os.path.dirname(path)}/.new-{os.urandom(8).hex()}"
    try:
        with open(temporary, "xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
