"""Read the separators with which a client marks off documents inside one string."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Separator:
    """The server's `separator`, if it has one. The model never sees it."""

    text: str | None

    def split(self, text: str) -> list[str]:
        return text.split(self.text) if self.text else [text]

    def as_blank_lines(self, text: str) -> str:
        """Return the text as the model would see it if all its parts but the last were documents."""
        *earlier_parts, last_part = self.split(text)
        return "".join(part.rstrip() + "\n\n" for part in earlier_parts if part.strip()) + last_part
