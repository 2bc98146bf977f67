"""What every figure shares. Nothing here uses pyplot or changes matplotlib's settings."""

from __future__ import annotations

import io
import math
import textwrap

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_SUPERSCRIPTS = str.maketrans("-0123456789", "\N{SUPERSCRIPT MINUS}⁰¹²³⁴⁵⁶⁷⁸⁹")


class Picture(Figure):
    """A figure that a notebook shows, whether or not pyplot has been imported."""

    def png(self) -> bytes:
        """The figure as a PNG file."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130, pil_kwargs={"compress_level": 3})
        return image.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def canvas(rows: int, columns: int, margins: dict[str, float] | None = None) -> tuple[Picture, list[Axes]]:
    """A figure, and its axes row by row. Fitting the layout doubles the time to draw, which fixed `margins` save."""
    figure = Picture(figsize=(4.6 * columns, 3.4 * rows + 0.4), layout=None if margins else "constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25, linewidth=0.6)
    return figure, axes


def log_axes(ax: Axes, which: str = "xy") -> None:
    """Make the "x" axis, the "y" axis or both logarithmic, with plain labels, which draw much faster than mathtext."""
    for name in which:
        getattr(ax, f"set_{name}scale")("log")
        axis = getattr(ax, f"{name}axis")
        axis.set_major_locator(_Decades(numticks=8))
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _plain(value)))
        axis.set_minor_locator(ticker.NullLocator())


class _Decades(ticker.LogLocator):
    """Powers of ten, with steps between them if there are too few."""

    def tick_values(self, vmin: float, vmax: float) -> list[float]:
        ratio = vmax / vmin if vmin > 0 else math.inf
        if ratio < 4:
            return [value for value in ticker.MaxNLocator(4).tick_values(vmin, vmax) if value > 0]
        return list(ticker.LogLocator(subs=(1, 2, 5) if ratio < 100 else (1,), numticks=8).tick_values(vmin, vmax))


def _plain(value: float) -> str:
    if 1e-4 <= value < 1e5 or not 0 < value < math.inf:
        return f"{value:g}"
    mantissa, power = f"{value:.2e}".split("e")
    factor = "" if float(mantissa) == 1 else f"{float(mantissa):g}\N{MULTIPLICATION SIGN}"
    return f"{factor}10{str(int(power)).translate(_SUPERSCRIPTS)}"


def literal(text: str) -> str:
    """A user's `text`, such that matplotlib neither reads it as mathtext nor hides it from a legend."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def heading(figure: Figure, *lines: str) -> None:
    """Put these lines of plain text above a figure, each cut to its width."""
    width = int(13 * figure.get_figwidth())
    figure.suptitle("\n".join(literal(textwrap.shorten(line, width)) for line in lines if line), fontsize=10)
