"""`python3 -m epti`."""

import sys

from .cli.entry_point import main

sys.exit(main())
