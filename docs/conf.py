"""The settings of the docs site, which `make docs` builds with Sphinx."""

project = html_title = "satlab"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
html_static_path = ["_static"]
html_css_files = ["wide.css"]
