"""Training. `loop.train` runs it, and `step.py` has the loss and the update."""
