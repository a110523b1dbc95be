"""The linear learner: SGD in partitions whose models are combined. See docs/linear.md."""
