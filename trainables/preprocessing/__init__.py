"""Features that are computed from graphs, or fitted on a training set, as input to a model."""
