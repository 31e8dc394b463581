"""Data sets, CNNs, self-training, head fitting, export, evaluation and recipes."""
