"""The feature cache: a frozen backbone's feature maps, computed once and stored on disk."""
