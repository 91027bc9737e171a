import sys

from bridge._cli.main import main

sys.exit(main())
