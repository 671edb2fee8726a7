"""The limits past which input is refused, far above what real work needs. docs/reference-data.md lists them."""

PIXELS = 178_000_000  # of an image
BOXES = 10_000  # of an image
JSON_BYTES = 8 * 10**9
LABEL_BYTES = 16 * 10**6  # of one image's XML or text file
NAME_BYTES = 1024  # of an image's id or file name
FILES = 5_000_000  # below data.root
INPUT_SIDE = 4096
TILES = 10_000  # of an image
DEFAULT_BOXES = 1_000_000
VARIANTS = 5_000
FOLDS = 100
