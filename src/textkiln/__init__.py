"""Raw text to trained, evaluated language models. The interface is the workflow; these modules are internal."""

from pathlib import Path

__version__ = "0.1.0"

_PACKAGE = Path(__file__).parent
# A wheel carries the workflow within the package. In a checkout it lies at the top.
SNAKEFILE = str((_PACKAGE / "workflow" if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parents[1]) / "Snakefile")
