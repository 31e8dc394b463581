"""An image classification service that keeps learning while it serves."""
