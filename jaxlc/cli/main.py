"""The `jaxlc` command. Each subcommand imports what it needs when it is called, so that help is instant."""

import contextlib
import gc
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import jaxlc
from jaxlc.cli import catalogue
from jaxlc.cli.identification import identify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_INTERRUPTED = 130


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, FloatingPointError) as error:
        typer.echo(f"Error: {' '.join(str(error).split()) or type(error).__name__}", err=True)
        raise typer.Exit(1) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(jaxlc.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Learn to control linear jump-diffusions with convex costs. Start with: jaxlc run paper"""


@app.command()
def run(
    study: Annotated[str, typer.Argument(metavar="EXAMPLE|FILE.toml", help="A bundled study's name, or a file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default results/NAME.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Replaces the study's own.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Replaces the study's own.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Replaces the study's own.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Run a study, or resume it, and write result.nc and its figures."""
    with _one_line_errors():
        try:
            from jaxlc.cli.session import run_study

            run_study(study, out, scheduler, runs=runs, episodes=episodes, seed=seed)
        except KeyboardInterrupt:
            typer.echo("Interrupted. Finished runs are stored, and the same command resumes.", err=True)
            raise typer.Exit(_INTERRUPTED) from None


@app.command()
def examples() -> None:
    """List the bundled studies."""
    bundled = catalogue.examples()
    for name, path in bundled.items():
        description = tomllib.loads(path.read_text("utf-8"))["description"]
        typer.echo(f"{name:{max(map(len, bundled))}}  {description}")


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="A bundled study.")] = "paper",
    file: Annotated[Path | None, typer.Argument(help="By default NAME.toml.")] = None,
) -> None:
    """Write out a bundled study, to edit."""
    with _one_line_errors():
        text, file = catalogue.bundled(name).read_bytes(), file or Path(f"{name}.toml")
        if file.exists():
            raise FileExistsError(f"{file} exists already: name another file, as in jaxlc init {name} mine.toml")
        with file.open("xb") as copy:
            copy.write(text)
    typer.echo(f"Wrote {file}. Edit it, then: jaxlc run {file}")


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished study's folder.")]) -> None:
    """Print a study's summary, redraw its figures, and export result.csv."""
    with _one_line_errors():
        from jaxlc.cli.session import report_study

        report_study(folder)


app.command()(_one_line_errors()(identify))


def main() -> None:
    """The entry point."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads only spin against XLA's
    gc.set_threshold(200_000)  # importing and tracing make many objects and little garbage
    try:
        app(prog_name="jaxlc")
    except SystemExit as leaving:
        if leaving.code == _INTERRUPTED:
            os._exit(_INTERRUPTED)  # a chunk in flight cannot be stopped, and Python would wait for its thread
        gc.freeze()  # or Python searches them all for garbage on its way out
        raise
