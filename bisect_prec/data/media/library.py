"""Loading a part of the transformers library from a folder: offline, and without any code of the folder's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import InputError

INSTALL = "pip install transformers jinja2 sentencepiece pillow soundfile"


@contextmanager
def using_the_library(task: str, advice: str) -> Iterator[None]:
    """`task` completes "Cannot". The libraries raise errors of every type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(f"Cannot {task} without the extra `media` ({_reason(error)}). Install it:", INSTALL) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"Cannot {task}, as that needs the folder's own code, which is never run. Give the inputs as an .npz."
            ) from error
        raise InputError(f"Cannot {task} ({_reason(error)}). {advice}") from error


def pretrained(kind: str, root: Path, **options: Any) -> Any:
    # It would warn that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    return getattr(transformers, kind).from_pretrained(root, local_files_only=True, trust_remote_code=False, **options)


def present(root: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(root.glob(pattern)) if path.is_file()]


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
