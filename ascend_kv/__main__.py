import sys

from ascend_kv.cli import main

if __name__ == "__main__":
    sys.exit(main())
