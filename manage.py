#!/usr/bin/env python
"""The same entry point as the installed `turnlens` command."""

import sys

from webapp.cli import main

if __name__ == "__main__":
    sys.exit(main())
