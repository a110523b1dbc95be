"""The `tallyboost` command."""
