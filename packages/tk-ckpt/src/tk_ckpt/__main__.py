import sys

from tk_ckpt._cli import main

if __name__ == "__main__":
    sys.exit(main())
