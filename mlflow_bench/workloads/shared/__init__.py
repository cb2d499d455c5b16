"""What several built-in workloads need: models, text and framework set-up."""
