"""`sidecar serve`, under the name that SGLang's users type."""

import sys

from sidecar.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
