import sys

from shunt.cli.main import main

sys.exit(main())
