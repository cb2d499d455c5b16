"""The manual's links work, and it shows every command and public name."""

import re
from dataclasses import fields
from functools import cache

import click
import pytest
from markdown_it import MarkdownIt

import mlflow_bench
from mlflow_bench.cli import commands
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.request import installed
from tests.support.bench import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("projects/*/README.md"))]
COMMANDS = {name: commands.get_command(None, name) for name in commands.list_commands(None)}


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def tokens(page):
    return [token for block in blocks(page) for token in (block, *(block.children or ()))]


def code(*pages):
    """All code of these pages, inline or in blocks, with each piece on its own lines."""
    kinds = ("fence", "code_block", "code_inline")
    return "\n".join(token.content for page in pages for token in tokens(ROOT / page) if token.type in kinds)


def anchors(page):
    headings = [blocks(page)[at + 1].content for at, each in enumerate(blocks(page)) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    broken = []
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


def test_every_parameter_and_option_has_help():
    with Inspector() as inspector:
        workloads = {name: inspector.describe(target) for name, target in installed().items()}
    built_in = {name: each for name, each in workloads.items() if each.target.startswith("mlflow_bench.")}
    assert {"pretrain", "script"} <= set(built_in)
    assert all(parameter.help for each in built_in.values() for parameter in each.parameters.values())
    options = [each for command in COMMANDS.values() for each in command.params]
    assert all(each.help for each in options if isinstance(each, click.Option))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_shown(name):
    assert f"mlflow-bench {name}" in code(*PAGES)


def test_every_public_name_and_method_in_python_is_shown():
    text = code(*PAGES)
    methods = [
        f"{kind.__name__.lower()}.{name}"
        for kind in (mlflow_bench.Trial, mlflow_bench.Step)
        for name in dir(kind)
        if not name.startswith("_")
    ]
    attributes = [f"case.{each.name}" for each in fields(mlflow_bench.Case)]
    names = [*mlflow_bench.__all__, *methods, *attributes]
    assert not [name for name in names if not re.search(rf"\b{re.escape(name)}\b", text)]
