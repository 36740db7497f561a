from importlib import metadata
from pathlib import Path
from shutil import copytree

project, author, release = "resvae", "The resvae developers", metadata.version("resvae")
copyright = "2027, the resvae developers"  # noqa: A001
extensions = [
    "matplotlib.sphinxext.plot_directive",
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
html_theme, html_title = "furo", "resvae"
html_static_path, html_css_files = ["_static"], ["tables.css"]
default_role = "literal"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_custom_sections = [("Returns", "notes_style")]
myst_enable_extensions = ["colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
plot_formats, plot_include_source = [("png", 90)], True
plot_html_show_formats = plot_html_show_source_link = False
plot_rcparams = {"savefig.bbox": "tight"}

here = Path(__file__).parent
copytree(here.parent / "notebooks", here / "notebooks", dirs_exist_ok=True)
