"""`doctor --self-test`: `graphs` has the models, `steps` runs in the workers, and `run` gathers the report."""
