import sys

from nnjax._cli import main

sys.exit(main())
