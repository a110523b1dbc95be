"""The tree learner: grows trees from integer histograms, identically on CPUs and GPUs."""
