"""The studies that come with jaxlc."""

from __future__ import annotations

from pathlib import Path


def examples() -> dict[str, Path]:
    """The bundled study files, by name."""
    return dict(sorted((path.stem, path) for path in (Path(__file__).parent / "examples").glob("*.toml")))


def bundled(name: str) -> Path:
    """The bundled study file of this name."""
    if name not in examples():
        raise ValueError(f"no bundled study is named {name}; they are {', '.join(examples())}")
    return examples()[name]


def locate(name: str | Path) -> Path:
    """The study file at this path, or else the bundled one of this name."""
    path = Path(name)
    return path if path.is_file() or path.suffix or len(path.parts) > 1 else bundled(str(name))
