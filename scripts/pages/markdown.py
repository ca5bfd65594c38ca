"""The pieces that a generated page is made of."""

from collections.abc import Iterable, Sequence

NOTICE = "<!-- Written by scripts/generate-docs. Change the code that it reads, and run it again. -->"


def document(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def names(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)
