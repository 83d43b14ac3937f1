"""`examples`: copy the bundled models, data and rules."""

from pathlib import Path

from onnx_ski.errors import SkiError
from onnx_ski.files import PathLike, atomic_write


def examples(folder: PathLike = ".") -> list[Path]:
    """Write `models/` and `rules/` into a folder. A file that has been changed there stops it."""
    package = Path(__file__).parents[1]
    # A wheel carries them inside the package, and a checkout beside it.
    root = package / "examples" if (package / "examples").is_dir() else package.parent
    sources = [path for part in ("models", "rules") for path in sorted((root / part).iterdir())]
    contents = {
        Path(folder, path.relative_to(root)): path.read_bytes()
        for path in sources
        if path.is_file() and ".ski." not in path.name
    }
    try:
        for target, content in contents.items():
            if target.exists() and target.read_bytes() != content:
                raise SkiError(
                    f"{target} exists and differs from the example. Choose another folder."
                )
        for target, content in contents.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as file:
                file.write(content)
    except OSError as error:
        raise SkiError(f"cannot write to {folder}: {error.strerror}") from error
    return list(contents)
