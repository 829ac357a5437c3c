"""The matplotlib style and colors of every plot."""

from typing import Any

STYLE: Any = {
    "text.parse_math": False,  # user-supplied names are drawn literally
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.hashsalt": "supcon-mpl",  # else each file has random ids
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")  # Okabe-Ito palette
