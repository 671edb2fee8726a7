"""The names of the files that `stored` writes. A study looks for them without importing torch."""

DETECTIONS_FILE = "detections.npz"  # in a run's folder
SPLITS_FOLDER = "scored_splits"  # in a sweep's folder, with a folder for each split that its runs were scored on
LABELS_FILE = "labels.npz"  # in each of those
