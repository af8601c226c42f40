"""What ties compiled code and checkpoints to the engine that made them."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def code_hash(package: Path = Path(__file__).parent) -> str:
    """SHA-256 of a package's source, whatever its line ends. By default, of the kernels."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        digest.update(f"{name}\0{(package / name).read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()
