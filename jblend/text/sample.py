"""The sample documents, about an invented island, and questions that they answer."""

from pathlib import Path

SYSTEM = "Answer from the documents."
QUESTIONS = (
    "Which is the rarest animal on the island, and where does it live?",
    "How long does the ferry crossing take in calm weather?",
    "In which year was the lighthouse finished?",
    "What is the stew called brannock made from?",
    "How many members does the council have?",
)


def documents() -> list[str]:
    """Return ten documents of about 200 tokens, each a title line and a paragraph.

    They describe an invented island, so a model can answer about it only by reading them.
    """
    return Path(__file__).with_name("orrowmere.txt").read_text(encoding="utf-8").strip().split("\n\n")
