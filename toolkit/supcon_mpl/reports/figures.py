"""The report's charts as vector files."""

import base64
import io
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

from supcon_mpl.common.files import slugify_name
from supcon_mpl.common.plotting import STYLE
from supcon_mpl.reports import charts
from supcon_mpl.reports.comparison import Comparison

PAGE_DPI = 100


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    title: str
    case: str | None
    """None for a figure that covers all cases."""
    width: int
    svg: bytes
    pdf: bytes

    @property
    def svg_base64(self) -> str:
        return base64.b64encode(self.svg).decode()


def render_figures(comparison: Comparison) -> list[RenderedFigure]:
    figures, cases = [], comparison.cases
    with matplotlib.rc_context(STYLE):
        if comparison.predictions:
            figures.append(_render_figure(charts.plot_heat_map(comparison), "heat-map", "Train by test", None))
        for case in cases:
            prefix = f"{slugify_name(case)}-" if len(cases) > 1 else ""
            for name, title, figure in charts.plot_case_charts(comparison, case):
                figures.append(_render_figure(figure, prefix + name, title, case))
    return figures


def _render_figure(figure: Figure, name: str, title: str, case: str | None) -> RenderedFigure:
    """Render `figure` as SVG and PDF without timestamps, so that equal results give identical files."""
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    figure.set_layout_engine("none")  # layout takes as long as drawing
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(name, title, case, round(figure.get_figwidth() * PAGE_DPI), svg.getvalue(), pdf.getvalue())
