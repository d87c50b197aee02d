"""From a data set's name or path to arrays and a hash, and from a seed and a step to a batch."""
