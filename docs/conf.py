"""Sphinx settings. `make docs` builds the manual, offline, into build/docs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from pymc_postbayes import __version__

project = html_title = "pymc-postbayes"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["templates"]
exclude_patterns = ["templates"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 3  # as on GitHub, so that one link serves both
highlight_language = "none"  # indented blocks are formulas
default_role = "py:obj"  # `name` in a docstring is a link wherever it can be

autodoc_typehints = "none"  # the docstrings give the types
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False  # or "F, H : array" is repeated for each name
napoleon_use_rtype = False
