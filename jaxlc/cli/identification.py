"""`jaxlc identify`: fit a system to a log."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

_COLUMNS = "Columns"


def identify(
    log: Annotated[Path, typer.Argument(help="A CSV file of times, states and actions, of at most 1 GiB.")],
    scheme: Annotated[str, typer.Option(help="'exact', or 'euler' for the paper's estimator.")] = "exact",
    offset: Annotated[
        bool, typer.Option("--offset/--no-offset", help="Fit b. Leave it out only if it is known to be 0.")
    ] = True,
    study: Annotated[Path | None, typer.Option(help="Write the fit to this study file, for `jaxlc run`.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the study file if it exists.")] = False,
    time: Annotated[str | None, typer.Option(help="By default t, time or timestamp.", rich_help_panel=_COLUMNS)] = None,
    states: Annotated[
        str | None,
        typer.Option(help="Such as 'angle,rate' or 'temp*'. By default x1, x2, ...", rich_help_panel=_COLUMNS),
    ] = None,
    actions: Annotated[
        str | None, typer.Option(help="Likewise; '' for none. By default a1, ... or u1, ...", rich_help_panel=_COLUMNS)
    ] = None,
    episode: Annotated[
        str | None, typer.Option(help="'' for none. By default episode, run or trial.", rich_help_panel=_COLUMNS)
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="'.' or ',', if the numbers leave it open.")] = None,
    time_format: Annotated[str | None, typer.Option(help="Such as '%d/%m/%Y %H:%M:%S', unless it is ISO 8601.")] = None,
) -> None:
    """Fit dX = (A X + B a + b) dt + noise to a log, with standard errors."""
    import csv
    import re

    from jaxlc.analysis.identification.fit import IdentifiabilityWarning
    from jaxlc.analysis.logs.reader import read_log

    def listed(names: str | None) -> list[str] | None:
        return None if names is None else [name for name in next(csv.reader([names], skipinitialspace=True)) if name]

    def with_flags(text: str) -> str:
        text = re.sub(r"the option '(\w+)'", lambda option: f"--{option[1].replace('_', '-')}", text)
        text = text.replace("set --offset to false", "use --no-offset")
        return text.replace("scheme='euler'", "--scheme euler")

    if study is not None and study.exists() and (not force or study.samefile(log)):
        advice = "it is the log itself" if force else "choose another name, or replace it with --force"
        raise FileExistsError(f"{study} already exists: {advice}")
    try:
        table = read_log(
            log,
            time=time,
            states=listed(states),
            actions=listed(actions),
            episode=episode,
            decimal=decimal,
            time_format=time_format,
        )
        if table.unused:
            typer.echo(f"Columns not used: {', '.join(map(repr, table.unused))}. See --states and --actions.", err=True)
        with warnings.catch_warnings(action="ignore", category=IdentifiabilityWarning):  # the fit's own text says it
            fit = table.identify(scheme, offset=offset)
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from None
    typer.echo(f"{with_flags(repr(fit))}\n\nRates are per {table.time_unit}.")
    if study is not None:
        from jaxlc.cli.fitted_study import study_text
        from jaxlc.studies.files import write_atomically

        write_atomically(study, study_text(table, fit, log.name).encode())
        typer.echo(f"Wrote {study}. Edit its [cost], then give it to `jaxlc run`.")
