"""Recording and comparing runs in MLflow."""
