"""The pages of docs/ that are generated from the code. They come out the same on every machine."""

from pathlib import Path

from scripts.pages import operations, support

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {DOCS / "operations.md": operations.page, DOCS / "support.md": support.page}
