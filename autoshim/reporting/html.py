"""The report as HTML. Every value passes through `_tag` or `escape`, so users' text stays text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib import resources
from string import Template

from autoshim.reporting import wording
from autoshim.reporting.wording import AMOUNT_HEADERS, AMOUNTS, Data

_BARS = 12


def page(report: Data) -> str:
    """One self-contained page, with a chart and sortable tables."""
    body = [_tag("p", wording.headline(report), "headline")]
    if report["rows"]:
        body += [_tag("h2", "Where the time went"), _chart(report)]
        body += [_tag("h2", "By op"), _by_op(report), _tag("h2", "By line"), _by_line(report)]
    body += [_tag("p", note, "note") for note in wording.footnotes(report)]
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(body="\n".join(body))


def fragment(report: Data) -> str:
    """For a notebook, which brings its own style."""
    notes = "".join(_tag("p", note) for note in wording.footnotes(report))
    return _tag("p", wording.headline(report)) + (_by_op(report) if report["rows"] else "") + notes


def _tag(name: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"


def _side(row: Data) -> str:
    return "off" if row["route"] in wording.OFF_DEVICE else "on"


def _chart(report: Data) -> str:
    longest = report["rows"][0]["seconds"] or 1
    bars = [
        _tag("span", f"{wording.op_name(row)} ({row['route']})")
        + f'<div><div class="bar {_side(row)}" style="width:{row["seconds"] / longest:.1%}"></div></div>'
        + _tag("span", wording.duration(row["seconds"]), "number")
        for row in report["rows"][:_BARS]
    ]
    legend = '<p class="note"><i class="bar off"></i> left the device <i class="bar on"></i> stayed on it</p>'
    return f'<div class="chart">{"".join(bars)}</div>{legend}'


def _amount_cells(entry: Data) -> str:
    cells = zip(AMOUNTS, wording.amounts(entry), strict=True)
    return "".join(f'<td class="number" data-value="{entry[name]:.9f}">{escape(text)}</td>' for name, text in cells)


def _table(headers: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(_tag("th", header, "number" if header in AMOUNT_HEADERS else "") for header in headers)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>"


def _by_op(report: Data) -> str:
    def cells(row: Data) -> str:
        why = _tag("div", row["reason"]) + (_tag("pre", row["remedy"], "remedy") if row["remedy"] else "")
        why += "".join(_tag("div", f"{wording.place(site)} ({site['calls']:,}x)", "site") for site in row["sites"])
        names = _tag("td", wording.op_name(row), "op") + _tag("td", row["route"], _side(row))
        return f"{names}{_amount_cells(row)}<td>{why}</td>"

    return _table(("Op", "Route", *AMOUNT_HEADERS, "Why and where"), map(cells, report["rows"]))


def _by_line(report: Data) -> str:
    rows = (
        _tag("td", total["place"], "site") + _amount_cells(total) + _tag("td", ", ".join(total["ops"]))
        for total in wording.by_line(report)
    )
    return _table(("Line", *AMOUNT_HEADERS, "Ops"), rows)
