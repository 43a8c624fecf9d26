"""Sphinx's settings for the site, which `make docs` builds."""

import re
from typing import Any

project = "jblend"
author = "The jblend contributors"
html_title = "jblend"
html_theme = "furo"
html_show_copyright = False
html_static_path = html_css_files = ["site.css"]
smartquotes = False  # a quoted value must stay one that can be pasted

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["**/.ipynb_checkpoints"]
myst_heading_anchors = 3  # links to headings work as they do on GitHub
nb_execution_mode = "off"  # the notebooks hold their outputs, which `make tutorials` renews

default_role = "literal"  # docstrings put code in single backticks
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_default_options = {"members": True}
napoleon_custom_sections = [("Attributes", "params_style")]  # a list, as for arguments
toc_object_entries_show_parents = "hide"


def mark_examples_as_code(app: Any, what: str, name: str, member: Any, options: Any, lines: list[str]) -> None:
    """Make a docstring's `Example:` section a code block, which napoleon would take for prose."""
    text = re.sub(r"^Example:\n", ".. rubric:: Example\n\n.. code-block:: python\n\n", "\n".join(lines), flags=re.M)
    lines[:] = text.split("\n")


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", mark_examples_as_code, priority=400)  # before napoleon
