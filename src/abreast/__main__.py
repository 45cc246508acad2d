import sys

from abreast.cli import main

sys.exit(main())
