"""Lets `longship prepare` run from a checkout, where nothing has installed what it imports."""

import shlex
import sys
from pathlib import Path

from longship_prepare.options import parse_options

try:
    from longship_prepare.decode import DECODE_FLAG, run_decoder

    # Before the other imports, which are slow and which decoding does not need.
    if sys.argv[1:] == [DECODE_FLAG]:
        sys.exit(run_decoder())
    from longship_prepare.command import main
except ModuleNotFoundError as error:
    if {"-h", "--help"} & set(sys.argv):
        parse_options(["--help"])
    package_directory = shlex.quote(str(Path(__file__).resolve().parent))
    print(
        f"longship: prepare needs the Python package {error.name}, which {sys.executable} lacks. "
        f"Run `pipx install {package_directory}`, "
        f"or in a virtual environment `pip install {package_directory}`",
        file=sys.stderr,
    )
    sys.exit(2)

sys.exit(main())
