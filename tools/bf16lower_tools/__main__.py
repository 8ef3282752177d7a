import sys

from bf16lower_tools.main import main

sys.exit(main())
