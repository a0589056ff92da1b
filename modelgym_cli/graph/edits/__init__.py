"""Makes the changes that `--freeze` and `--cut-at` ask for."""
