"""The manual's links lead somewhere, and it describes every setting."""

import functools
import re
from pathlib import Path
from typing import get_args
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel

from app.config.server import ServerConfig
from app.protocol.requests import SpeculationParams
from proposers.vllm_speculators import SpeculatorOptions

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@functools.cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


def links(page):
    """The file and the anchor of each relative link and image."""
    urls = [urlsplit(url) for span in spans(page) if (url := span.attrGet("href") or span.attrGet("src"))]
    return [
        ((page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment))
        for url in urls
        if not url.scheme
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = blocks(page)
    titles = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(span.content for span in title.children) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def names_in_code(*pages):
    found = [span for page in pages for span in spans(ROOT / "docs" / page)]
    return {name for span in found if span.type == "code_inline" for name in re.findall(r"\w+", span.content)}


def keys(annotation):
    """Those of a settings class, and of every one inside it."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(keys(field.annotation) for field in fields.values()))
    return set().union(*map(keys, get_args(annotation)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert not set(PAGES[1:]) - {path for path, _ in links(README)}


def test_every_key_of_the_config_is_documented():
    assert not set(ServerConfig.model_fields) - names_in_code(
        "configuration.md", "operating.md", "fine-tunes.md"
    )


def test_every_key_of_a_proposer_is_documented():
    proposers = keys(ServerConfig.model_fields["speculative_config"].annotation) | keys(SpeculatorOptions)
    assert {"prompt_lookup_max", "folder", "moe_backend"} <= proposers  # it reaches the nested classes
    assert not proposers - names_in_code("proposers.md", "configuration.md")


def test_every_key_of_a_requests_speculation_is_documented():
    assert not keys(SpeculationParams) - names_in_code("api.md")
