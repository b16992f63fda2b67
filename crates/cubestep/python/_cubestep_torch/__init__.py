"""The implementation of `cubestep_torch`. Import that module instead of this package."""
