import sys

from ncf_jax.cli.main import main

sys.exit(main())
