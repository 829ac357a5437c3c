"""A run's records, and their copy in MLflow: the only importer of mlflow."""
