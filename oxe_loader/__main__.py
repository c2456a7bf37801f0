import sys

from oxe_loader.cli import main

if __name__ == "__main__":
    sys.exit(main())
