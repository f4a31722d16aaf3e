"""Add the files that the manual links to outside docs/, such as the examples, to the MkDocs site.

The pages use plain relative links, so that they also work in the repository. MkDocs can only link
to files inside docs/. So each linked file becomes a page under repository/, and the links to it are
rewritten.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
GENERATED = "repository/"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that a page links to."""
    linked = {
        _resolve(link, f"docs/{page.src_uri}")
        for page in files.documentation_pages()
        for link in RELATIVE_LINK.findall(page.content_string)
    }
    for path in sorted(linked):
        # MkDocs itself reports a link to a file that does not exist.
        if not path.startswith("docs/") and (ROOT / path).is_file():
            files.append(File.generated(config, _site_path(path), content=_as_markdown(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Rewrite a page's links from paths in the repository to paths in the site."""
    uri = page.file.src_uri
    source = uri.removeprefix(GENERATED) if uri.startswith(GENERATED) else f"docs/{uri}"
    if uri.startswith(GENERATED) and not (ROOT / source).is_file():
        return markdown  # The page shows a source file, which has no links.

    def rewrite(link: re.Match[str]) -> str:
        target = _site_path(_resolve(link[0], source))
        return posixpath.relpath(target, posixpath.dirname(uri) or ".")

    return RELATIVE_LINK.sub(rewrite, markdown)


def _resolve(link: str, source: str) -> str:
    """Return the path, from the repository's root, of a link in the file `source`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _site_path(path: str) -> str:
    """Return the path in the site of a file in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{GENERATED}{path.removesuffix('.md')}.md"


def _as_markdown(path: str) -> str:
    """Return a Markdown file's text, or a page that shows any other file as code."""
    text = (ROOT / path).read_text(encoding="utf-8")
    if path.endswith(".md"):
        return text
    return f"# `{path}`\n\n````{Path(path).suffix.removeprefix('.')}\n{text}````\n"
