"""The manual's policies and report can be read, and its links lead somewhere."""

import inspect
import re

import pytest
from support import ROOT

import autoshim
from autoshim import Report
from autoshim.policy import conditions, reader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_each_policy_is_valid():
    policies = [reader.parse(block, "the manual") for block in blocks("toml")]
    assert policies
    assert all(policy.rules or policy.stand_ins or policy.patches for policy in policies)


def test_each_condition_is_documented():
    assert [name for name in conditions.CONDITIONS if f"`{name}" not in text(ROOT / "docs" / "policies.md")] == []


def test_a_report_in_the_documented_format_opens(tmp_path):
    (block,) = blocks("json")
    (tmp_path / "cost.json").write_text(block, encoding="utf-8")
    (row,) = Report.load(tmp_path / "cost.json").to_dict()["rows"]
    assert (row["op"], row["bytes_to_host"], row["sites"][0]["line"]) == ("aten::digamma", 96, 31)


def test_the_interface_page_has_each_public_name_and_argument():
    page = text(ROOT / "docs" / "api.md")
    members = [name for name in vars(Report) if not name.startswith("_")]
    assert [name for name in (*autoshim.__all__, *members) if not re.search(rf"[`.]{name}\b", page)] == []
    for function in (autoshim.enable, autoshim.profile):
        defaults = [f"{name}={each.default}" for name, each in inspect.signature(function).parameters.items()]
        assert [each for each in defaults if each not in page] == []
