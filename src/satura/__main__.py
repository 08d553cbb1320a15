"""`python -m satura`."""

from satura.cli.arguments import main

raise SystemExit(main())
