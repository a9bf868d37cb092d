"""Render the HTML templates. Every value is escaped unless it is `Markup`."""

from collections.abc import Mapping, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rrlab.report.formatting import TextTable, format_percent, format_points, format_ratio


@cache
def _get_environment() -> Environment:
    environment = Environment(loader=PackageLoader("rrlab.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": format_percent, "ratio": format_ratio, "points": format_points}
    return environment


def render_template(template_name: str, **variables: object) -> str:
    """Render `template_name` from report/templates/. A variable that it reads and is not given is an error."""
    return _get_environment().get_template(template_name).render(**variables)


def render_tables_page(
    headline: str,
    sentences: Sequence[str],
    tables: Mapping[str, TextTable],
    *,
    note: str | None = None,
    plot: Markup | None = None,
) -> str:
    """Render a page with a summary, an optional `note` and SVG `plot`, and one section for each title in `tables`."""
    return render_template("tables.html", headline=headline, sentences=sentences, tables=tables, note=note, plot=plot)
