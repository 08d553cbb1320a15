"""`python -m satura`."""

from satura.cli import main

raise SystemExit(main())
