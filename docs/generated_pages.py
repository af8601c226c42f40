"""An MkDocs hook for the pages that are generated from the code, or that live at the repository's root."""

import importlib
import posixpath
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
SECTIONS = {
    "Valuing": ("seriatim.valuation", "seriatim.runs", "seriatim.standards", "seriatim.examples"),
    "Inputs": ("seriatim.inputs", "seriatim.io.format"),
    "Analysis": ("seriatim.analysis", "seriatim.reporting", "seriatim.display"),
    "Writing products": ("seriatim_kernels",),
    "Claims": ("seriatim.assignment",),
    "Errors, events and benchmarks": ("seriatim",),
}
"""Each public name goes under the first section that lists the module in which it is defined."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {page: (ROOT / name).read_text("utf-8") for name, page in ROOT_PAGES.items()}
    for page, content in (pages | {"api.md": api_page(), "commands.md": commands_page()}).items():
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Change the links that suit the repository into those that suit the site."""
    folder = "" if page.file.src_uri in ROOT_PAGES.values() else "docs"

    def relinked(link: re.Match[str]) -> str:
        text, target = link[1], posixpath.normpath(posixpath.join(folder, link[2]))
        is_on_site = target.startswith("docs/") or target in ROOT_PAGES
        return f"[{text}]({ROOT_PAGES.get(target, target.removeprefix('docs/'))})" if is_on_site else text

    return re.sub(r"\[([^\]]*)\]\((?!https?:|#)([^)]+)\)", relinked, markdown)


def api_page() -> str:
    """Return a page that documents each public function and class once."""
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for package in map(importlib.import_module, ("seriatim", "seriatim.assignment")):
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name)):
            public = getattr(package, name)
            if getattr(public, "__qualname__", None) == name and public.__module__.startswith("seriatim"):
                title = next(title for title in SECTIONS if public.__module__.startswith(SECTIONS[title]))
                sections[title].append(f"::: {public.__module__}.{name}\n")
    lines = ["# Python API\n", "Import these from `seriatim` or, for claims, from `seriatim.assignment`.\n"]
    for title, entries in sections.items():
        lines += [f"## {title}\n", *dict.fromkeys(entries)]
    return "\n".join(lines)


def commands_page() -> str:
    """Return Typer's own reference of every command."""
    command = [sys.executable, "-m", "typer", "--app", "app", "seriatim.cli.app", "utils", "docs"]
    return subprocess.check_output([*command, "--name", "seriatim", "--title", "Commands"], text=True)
